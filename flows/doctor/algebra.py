"""The doctor's check on the algebra systems: each one that is installed computes in the sandbox."""

import asyncio

from qedflow.core.config.settings import Settings
from qedflow.core.diagnosis import Diagnosis, ok, warning
from qedflow.core.ports import Job
from qedflow.core.wording import listed
from qedflow.tools.algebra.systems import SMALL_GROUPS, SYSTEMS
from qedflow.tools.algebra.workbench import Workbench
from qedflow.tools.sandbox.running import why_unavailable

_LARGE = ("sage", "macaulay2")


async def try_algebra(settings: Settings) -> list[Diagnosis]:
    if not settings.offers_algebra:
        return [ok("algebra", "The algebra systems are switched off.")]
    if why := await asyncio.to_thread(why_unavailable):
        return [warning("algebra", "The algebra systems will be off.", why)]
    bench = Workbench(settings)
    present = [found.system for found in bench.installed.values()]
    results = await asyncio.gather(*(bench.run(system.name, system.trial, Job()) for system in present))
    working, found = [], []
    for system, ran in zip(present, results, strict=True):
        if not ran.fault and "641" in ran.output.split():
            working.append(system.title)
            continue
        message = f"{system.title} is installed, but failed in the sandbox. {ran.fault} {ran.output[-300:]}"
        fix = f'Name its folder in algebra.read, or set algebra.without = ["{system.name}"].'
        found.append(warning("algebra", " ".join(message.split()), fix))
    if working:
        found.insert(0, ok("algebra", f"Models can compute with {listed(working)}."))
    if (gap := bench.installed.get("gap")) and SMALL_GROUPS not in gap.libraries:
        fix = f"On Debian or Ubuntu, run: {gap.system.install}"
        found.append(warning("algebra", "GAP has no library of small groups.", fix))
    for system in SYSTEMS:
        if system not in present and system.name not in settings.algebra.without:
            message = f"{system.title} is not installed, so models are not offered it."
            how = f"On Debian or Ubuntu, `{system.install}` adds it."
            if system.name in _LARGE:
                found.append(ok("algebra", f"{system.title} is optional, and is not installed. {how}"))
            else:
                found.append(warning("algebra", message, how))
    return found
