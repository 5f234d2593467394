"""What the report draws. A run is a result's place in the list, and keeps one colour throughout."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pronk_server.bench import tables
from pronk_server.bench.charts import Axis, Chart
from pronk_server.bench.result import Point, Record, Result, Spread, Summary

_PAGE_WIDTH = 1200
_CARD_MARGIN = 40
_MOST_COLUMNS = 3
_LEVELS = np.linspace(0, 100, 401)

Points = list[tuple[int, Point]]  # each with its run


class Bar(NamedTuple):
    run: int
    parts: dict[str, float]  # mean milliseconds
    total: float
    modelled_link_ms: float | None


class Split(NamedTuple):
    title: str
    bars: list[Bar]


class Detail(NamedTuple):
    """The runs that have one load in common."""

    load: str
    runs: int
    distributions: list[Chart]
    splits: list[Split]
    timelines: list[Chart]


def columns(count: int) -> int:
    return 2 if count == 4 else min(max(count, 1), _MOST_COLUMNS)


class Figures:
    def __init__(self, results: list[Result], labels: list[str]) -> None:
        self._labels = labels
        self._points = [(run, point) for run, result in enumerate(results) for point in tables.ordered(result)]
        self._ttft_targets = {result.targets.ttft_ms for result in results if result.targets.ttft_ms}
        self._tpot_targets = {result.targets.tpot_ms for result in results if result.targets.tpot_ms}

    def against_load(self) -> Iterator[list[Chart]]:
        """A row of charts for rates and one for concurrencies, if they differ."""
        for title, is_open in ("arrivals/s", True), ("requests kept open", False):
            points = [(run, point) for run, point in self._points if (point.load.rate is not None) == is_open]
            if len({point.load.size for _, point in points}) > 1:
                yield self._sweep(Axis.linear(title, [point.load.size for _, point in points]), points)

    def details(self) -> list[Detail]:
        by_load: dict[str, Points] = {}
        for run, point in sorted(self._points, key=lambda each: (each[1].load.rate is None, each[1].load.size)):
            by_load.setdefault(str(point.load), []).append((run, point))
        return [
            Detail(
                load,
                len(points),
                list(self._distributions(points)),
                [split for length in _classes(points) if (split := _split(points, length)).bars],
                self._timelines(points),
            )
            for load, points in by_load.items()
        ]

    def _sweep(self, x_axis: Axis, points: Points) -> list[Chart]:
        classes = _classes(points)
        width = _width(len(classes) + 1 + (len(classes) == 1))

        def latency(title: str, length: int | None, pick: Callable[[Summary], Spread | None], to: set[float]) -> Chart:
            spreads = [(run, point.load.size, pick(each)) for run, point in points if (each := _summary(point, length))]
            pairs = [(run, size, spread.p99, spread.p50) for run, size, spread in spreads if spread]
            y_axis = Axis.logarithmic("ms", [*(value for pair in pairs for value in pair[2:]), *to])
            chart = _with_pairs(Chart(title, "p99 solid, p50 dashed", x_axis, y_axis, width), pairs)
            for target in to:
                chart.y_target(target)
            return chart

        charts = [
            latency(_title("TTFT", length), length, lambda summary: summary.ttft_ms, self._ttft_targets)
            for length in classes
        ]
        if len(classes) == 1:
            charts.append(latency("Time per token", None, lambda summary: summary.tpot_ms, self._tpot_targets))
        rates = [
            (run, point.load.size, point.summary.goodput_per_s, point.summary.requests_per_s) for run, point in points
        ]
        y_axis = Axis.linear("requests/s", [rate[3] for rate in rates])
        judged = self._ttft_targets or self._tpot_targets
        title, key = ("Goodput", "throughput dashed") if judged else ("Throughput", "")
        return [*charts, _with_pairs(Chart(title, key, x_axis, y_axis, width), rates)]

    def _distributions(self, points: Points) -> Iterator[Chart]:
        classes = _classes(points)
        y_axis = Axis("% of replies", [0, 25, 50, 75, 100])
        for length in classes:
            samples = [(run, [ttft for _, ttft in _ttfts(_records(point, length))]) for run, point in points]
            x_axis = Axis.logarithmic("TTFT, ms", [*(ms for _, each in samples for ms in each), *self._ttft_targets])
            chart = Chart(_title("TTFT distribution", length), "", x_axis, y_axis, _width(len(classes)))
            for run, sample in samples:
                if sample:
                    chart.line("line", run, list(zip(np.percentile(sample, _LEVELS), _LEVELS, strict=True)))
            for target in self._ttft_targets:
                chart.x_target(target)
            yield chart

    def _timelines(self, points: Points) -> list[Chart]:
        """They have the same axes, so that runs compare at a glance."""
        records = [record for _, point in points for record in point.requests]
        x_axis = Axis.linear("arrival, s", [record.scheduled_s for record in records])
        y_axis = Axis.logarithmic("TTFT, ms", [*(ttft for _, ttft in _ttfts(records)), *self._ttft_targets])
        charts = []
        for run, point in points:
            longest = point.classes[-1].length_class if len(point.classes) > 1 else None
            failed = [each.scheduled_s for each in point.requests if each.outcome not in ("ok", "cancelled")]
            key = [f"large dots: {longest:,} tokens"] if longest else []
            key += [f"top edge: {len(failed):,} rejected or failed"] if failed else []
            chart = Chart(f"Timeline, {self._labels[run]}", "; ".join(key), x_axis, y_axis, _width(len(points)))
            chart.dots("dots", run, _ttfts(point.requests))
            chart.dots("big-dots", run, _ttfts(_records(point, longest)) if longest else ())
            chart.failures(run, failed)
            for target in self._ttft_targets:
                chart.y_target(target)
            charts.append(chart)
        return charts


def _with_pairs(chart: Chart, pairs: list[tuple[int, float, float, float]]) -> Chart:
    """Each is a run, a load, and the values of the solid and the dashed line."""
    for run in sorted({pair[0] for pair in pairs}):
        solid = [(x, y) for each, x, y, _ in pairs if each == run]
        dashed = [(x, y) for each, x, _, y in pairs if each == run]
        chart.line("dashed", run, dashed)
        chart.dots("dots", run, dashed)
        chart.line("line", run, solid)
        chart.dots("big-dots", run, solid)
    return chart


def _split(points: Points, length: int | None) -> Split:
    bars = []
    for run, point in points:
        if (summary := _summary(point, length)) and (parts := tables.ttft_parts(summary)) and summary.mean_timings:
            bars.append(Bar(run, parts, sum(parts.values()), summary.mean_timings.modelled_link_ms))
    return Split(_title("Mean TTFT by part", length), bars)


def _classes(points: Points) -> list[int | None]:
    """The prompt lengths that get a chart each. None stands for all requests, which is also all that a file has."""
    if not any(point.classes for _, point in points):
        return [None]
    return sorted({record.length_class for _, point in points for record in point.requests}, key=lambda each: each or 0)


def _summary(point: Point, length: int | None) -> Summary | None:
    if length is None or (not point.classes and _records(point, length)):
        return point.summary
    return next((summary for summary in point.classes if summary.length_class == length), None)


def _records(point: Point, length: int | None) -> list[Record]:
    return [record for record in point.requests if length in (None, record.length_class)]


def _ttfts(records: list[Record]) -> list[tuple[float, float]]:
    return [(each.scheduled_s, each.ttft_ms) for each in records if each.outcome == "ok" and each.ttft_ms is not None]


def _title(subject: str, length: int | None) -> str:
    return subject if length is None else f"{subject}, {length:,}-token prompts"


def _width(charts: int) -> int:
    return _PAGE_WIDTH // columns(charts) - _CARD_MARGIN
