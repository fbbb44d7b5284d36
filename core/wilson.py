"""Wilson's interval for a share, which holds near 0 and 1."""

import math

Z_95 = 1.959964


def wilson(share: float, trials: float, z: float = Z_95) -> tuple[float, float]:
    spread = z * z / trials
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread * spread / 4) / (1 + spread)
    return (max(0.0, centre - half) if share > 0 else 0.0), (min(1.0, centre + half) if share < 1 else 1.0)
