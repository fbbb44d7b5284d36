"""Curves against a bench's users or a training's steps, as one HTML page that needs nothing else."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from qedflow.reports.page.charts import short_count
from qedflow.reports.page.environment import environment

LEFT, RIGHT, TOP, BOTTOM = 46, 330, 20, 200
_LABEL_WIDTH = 22


@dataclass(frozen=True)
class Curve:
    title: str
    values: Sequence[float | None]
    """One for each number of users. None is not drawn."""


@dataclass(frozen=True)
class _Dot:
    x: float
    y: float
    users: int
    label: str


@dataclass(frozen=True)
class _CurvePlot:
    title: str
    dots: list[_Dot]
    grid: list[tuple[float, str]]


def curves_page(
    title: str,
    caption: str,
    users: Sequence[int],
    curves: Sequence[Curve],
    *,
    unit: str = "users",
    failed: Collection[int] = (),
    table: Sequence[Sequence[str]] = (),
    notes: Sequence[str] = (),
) -> str:
    """``users`` rises. ``failed`` holds the numbers of users at which some request failed."""
    places = {count: round(LEFT + (RIGHT - LEFT) * count / max(users), 1) for count in users}
    labelled: dict[int, float] = {}
    for count, x in reversed(places.items()):
        if all(other - x >= _LABEL_WIDTH for other in labelled.values()):
            labelled[count] = x
    template = environment().get_template("curves.html.j2")
    return template.render(
        title=title,
        caption=caption,
        unit=unit,
        plots=[_plot(curve, places) for curve in curves],
        labelled=labelled,
        failed=failed,
        table=table,
        notes=notes,
        left=LEFT,
        right=RIGHT,
        bottom=BOTTOM,
    )


def _plot(curve: Curve, places: dict[int, float]) -> _CurvePlot:
    known = {count: value for count, value in zip(places, curve.values, strict=True) if value is not None}
    lowest = min([0, *known.values()])
    span = max([0, *known.values()]) - lowest or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next((size * power for size in (1, 2, 5) if 5 * size * power >= span), 10 * power)
    first, last = math.floor(lowest / step), math.ceil((lowest + span) / step)

    def height(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value / step - first) / (last - first), 1)

    return _CurvePlot(
        curve.title,
        [_Dot(places[count], height(value), count, short_count(value)) for count, value in known.items()],
        [(height(line * step), short_count(line * step)) for line in range(first, last + 1)],
    )
