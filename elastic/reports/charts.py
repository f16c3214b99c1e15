"""Line charts as inline SVG, so that a report needs no script and no library."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Literal

Point = tuple[float, float | None]
"""None breaks the line."""

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 12, 40
_MOST_DOTS = 60


@dataclass(frozen=True)
class Series:
    label: str
    style: str
    """A class of the page's style sheet."""
    points: Sequence[Point]
    dots: bool = False


@dataclass(frozen=True)
class Mark:
    """A ring around a point or, with no `y`, a vertical line."""

    label: str
    style: str
    x: float
    y: float | None
    tooltip: str


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False
    whole: bool = False

    def at(self, value: float) -> float:
        """The pixel of a value."""
        low, high, value = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            ticks = [m * 10.0**p for p in powers for m in (1, 2, 5) if self.low <= m * 10.0**p <= self.high]
            return ticks[:: math.ceil(len(ticks) / 8)]
        rough = (self.high - self.low) / max(4, abs(self.end - self.start) // 130)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = min((m * power for m in (1, 2, 5, 10)), key=lambda gap: abs(math.log(gap / rough)))
        gap = max(gap, 1) if self.whole else gap
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    marks: Sequence[Mark] = (),
    *,
    y_scale: Literal["fit", "from zero", "count"] = "from zero",
    wide: bool = False,
) -> str:
    """A figure with its caption and legend."""
    legend = {one.label: one.style for one in series if one.points} | {one.label: one.style for one in marks}
    keys = "".join(f'<span class="key {style}">{escape(label)}</span>' for label, style in legend.items())
    opening = f'<figure class="{"wide" if wide else "half"}"><figcaption><h2>{escape(title)}</h2>'
    opening += f"{keys if len(legend) > 1 else ''}</figcaption>"
    ys = [y for one in series for _, y in one.points if y is not None]
    if not ys:
        return f'{opening}<p class="muted">Nothing has been recorded yet.</p></figure>'
    width, height = (1080, 320) if wide else (520, 220)
    last = max([x for one in series for x, _ in one.points] + [mark.x for mark in marks])
    across = _Axis(0, last or 1, _LEFT, width - _RIGHT, whole=x_label == "step")
    up = _value_axis(ys + [mark.y for mark in marks if mark.y is not None], y_scale, height)
    shapes = [
        *_grid(across, up, x_label),
        *(shape for one in series for shape in _lines(one, across, up)),
        *(_mark(mark, across, up) for mark in marks),
    ]
    svg = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
    return f"{opening}{svg}{''.join(shapes)}</svg></figure>"


def _value_axis(values: list[float], scale: str, height: int) -> _Axis:
    low, high = min(values), max(values)
    ends = (height - _BOTTOM, _TOP)
    if scale != "fit":
        return _Axis(0, high * 1.08 or 1, *ends, whole=scale == "count")
    # On a linear axis, one spike or a steep start would flatten the rest of the curve.
    if low > 0 and high > 10 * low:
        return _Axis(low / 1.1, high * 1.1, *ends, log=True)
    margin = (high - low) * 0.06 or abs(high) * 0.06 or 1
    return _Axis(low - margin, high + margin, *ends)


def _grid(across: _Axis, up: _Axis, x_label: str) -> Iterator[str]:
    for tick in up.ticks():
        y = up.at(tick)
        yield f'<path class="grid" d="M{across.start} {y}H{across.end}"/>'
        yield f'<text x="{across.start - 8}" y="{y + 4}" text-anchor="end">{_short(tick)}</text>'
    for tick in across.ticks():
        yield f'<text x="{across.at(tick)}" y="{up.start + 17}" text-anchor="middle">{_short(tick)}</text>'
    yield f'<path class="axis" d="M{across.start} {up.start}H{across.end}"/>'
    middle = (across.start + across.end) / 2
    yield f'<text x="{middle}" y="{up.start + 35}" text-anchor="middle">{escape(x_label)}</text>'


def _lines(series: Series, across: _Axis, up: _Axis) -> Iterator[str]:
    drawn = [(across.at(x), None if y is None else up.at(y)) for x, y in series.points]
    path, pen = [], "M"
    # A pixel shows only its lowest and highest value, so the page stays small and no spike is lost.
    for _, group in groupby(drawn, key=lambda point: int(point[0])):
        points = list(group)
        known = [(x, y) for x, y in points if y is not None]
        if len(known) > 4:
            known = sorted({min(known, key=lambda p: p[1]), max(known, key=lambda p: p[1]), known[-1]})
        for x, y in known:
            path.append(f"{pen}{x} {y}{'h0' if pen == 'M' else ''}")
            pen = "L"
        if points[-1][1] is None:
            pen = "M"
    yield f'<path class="line {series.style}" d="{"".join(path)}"/>'
    if series.dots and len(drawn) <= _MOST_DOTS:
        for (x, height), (step, value) in zip(drawn, series.points, strict=True):
            if value is not None:
                tooltip = f"<title>{escape(series.label)} at step {step:.0f}: {value:.4f}</title>"
                yield f'<circle class="dot {series.style}" cx="{x}" cy="{height}" r="3">{tooltip}</circle>'


def _mark(mark: Mark, across: _Axis, up: _Axis) -> str:
    x, tooltip = across.at(mark.x), f"<title>{escape(mark.tooltip)}</title>"
    if mark.y is None:
        return f'<path class="mark {mark.style}" d="M{x} {up.start}V{up.end}">{tooltip}</path>'
    return f'<circle class="mark {mark.style}" cx="{x}" cy="{up.at(mark.y)}" r="7">{tooltip}</circle>'


def _short(value: float) -> str:
    for limit, unit, suffix in [(1e12, 1, ""), (1e6, 1e6, "M"), (1e4, 1e3, "k")]:
        if abs(value) >= limit:
            return f"{value / unit:.4g}{suffix}"
    return (
        f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:.5g}"
    )
