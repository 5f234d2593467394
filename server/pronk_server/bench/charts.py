"""Turns values into the coordinates of an SVG chart. The report's template draws it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

_HEIGHT = 236
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 18, 12, 40
_SMALLEST = 0.01  # on a logarithmic axis
_MOST_TICKS = 7

Style = Literal["line", "dashed", "dots", "big-dots", "failures"]


class Axis(NamedTuple):
    title: str
    ticks: list[float]  # the first and the last are its ends
    log: bool = False

    @classmethod
    def linear(cls, title: str, values: Iterable[float]) -> Self:
        top = max(*values, 0, _SMALLEST)
        unit = 10.0 ** math.floor(math.log10(top / (_MOST_TICKS - 1)))
        step = next(unit * each for each in (1, 2, 5, 10, 20) if unit * each * (_MOST_TICKS - 1) >= top)
        return cls(title, [step * index for index in range(math.ceil(top / step - 1e-9) + 1)])

    @classmethod
    def logarithmic(cls, title: str, values: Iterable[float]) -> Self:
        known = [max(value, _SMALLEST) for value in values] or [1.0]
        low, high = min(known) / 1.01, max(known) * 1.01
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in (1, 2, 5), (1, 3), (1,):
            marks = [step * 10.0**decade for decade in decades for step in steps]
            first, last = max(each for each in marks if each <= low), min(each for each in marks if each >= high)
            if len(ticks := [each for each in marks if first <= each <= last]) <= _MOST_TICKS:
                break
        return cls(title, ticks, log=True)

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        low, high = self.ticks[0], self.ticks[-1]
        return math.log(max(value, low) / low) / math.log(high / low) if self.log else (value - low) / (high - low)


class Mark(NamedTuple):
    style: Style
    run: int  # which gives the colour
    path: str


@dataclass
class Chart:
    title: str
    key: str  # says what the styles mean
    x_axis: Axis
    y_axis: Axis
    width: int
    marks: list[Mark] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # paths

    height, left, top, bottom = _HEIGHT, _LEFT, _TOP, _HEIGHT - _BOTTOM

    @property
    def right(self) -> int:
        return self.width - _RIGHT

    def x(self, value: float) -> float:
        return round(self.left + self.x_axis.share(value) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        return round(self.bottom - self.y_axis.share(value) * (self.bottom - self.top), 1)

    def line(self, style: Style, run: int, points: Sequence[tuple[float, float]]) -> None:
        if points:
            self.marks.append(Mark(style, run, "M" + "L".join(f"{self.x(x)} {self.y(y)}" for x, y in points)))

    def dots(self, style: Style, run: int, points: Iterable[tuple[float, float]]) -> None:
        """Each is a stroke of no length with round ends. One for each pixel is enough, which bounds the page's size."""
        if pixels := sorted({(round(self.x(x)), round(self.y(y))) for x, y in points}):
            self.marks.append(Mark(style, run, "".join(f"M{x} {y}h0" for x, y in pixels)))

    def failures(self, run: int, moments: Iterable[float]) -> None:
        if pixels := sorted({round(self.x(moment)) for moment in moments}):
            self.marks.append(Mark("failures", run, "".join(f"M{x} {self.top - 9}v7" for x in pixels)))

    def x_target(self, value: float) -> None:
        self.targets.append(f"M{self.x(value)} {self.top}V{self.bottom}")

    def y_target(self, value: float) -> None:
        self.targets.append(f"M{self.left} {self.y(value)}H{self.right}")


def tick_label(value: float) -> str:
    size, suffix = next(unit for unit in ((1e6, "M"), (1e3, "k"), (1, "")) if value >= unit[0] or unit[0] == 1)
    return f"{value / size:g}{suffix}"
