"""The tables that the terminal and the report both show, as plain text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from pronk_server.bench.errors import printable
from pronk_server.bench.result import Length, Point, Result, Spread, Summary
from pronk_server.bench.search import verdict

_NONE = "-"
_PARTS = "tokenize", "queue", "prefill", "deliver", "outside"


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]  # one for a length class has an empty first cell


def number(value: float | None) -> str:
    """Three significant digits, or all that come before the point."""
    if value is None:
        return _NONE
    return f"{value:,.{0 if value >= 99.95 or value == 0 else 1 if value >= 9.995 else 2}f}"


def tables(result: Result) -> list[Table]:
    """Leaves out those that would be empty."""
    summaries = [point.summary for point in result.points]
    levels = "p50", "p90", "p99"
    latency = [f"{name} {level}" for name in ("TTFT", "TPOT", "gap") for level in levels]
    throughput = ["sent", "ok", "rejected", "failed", "req/s", "in tok/s", "out tok/s"]
    found = [_table(result, "Latency, ms", latency, _latency), _table(result, "Throughput", throughput, _throughput)]
    if targets(result):
        found.append(_table(result, "Goodput", ["req/s", "met, of all", "met, of admitted"], _goodput))
    if any(summary.mean_timings for summary in summaries):
        parts = [*_PARTS, "TTFT"]
        if any(summary.mean_timings and summary.mean_timings.modelled_link_ms is not None for summary in summaries):
            parts.append("modelled link")
        found.append(_table(result, "Mean TTFT by part, ms", parts, _parts))
    tokens = ["prompt", "output", "reusable", "cached", "missed p50", "missed max"]
    return [*found, _table(result, "Mean tokens a request", tokens, _tokens)]


def description(result: Result) -> str:
    work = result.workload
    parts = [f"requests from {work.file}" if work.file else f"{work.mode} prompts of {_mix(work.prompt_tokens)} tokens"]
    if work.shared_prefix:
        several = f"one of {work.prefixes} shared prefixes" if work.prefixes > 1 else "a shared prefix"
        parts.append(f"after {several} of {work.shared_prefix:,}")
    if work.output_tokens:
        parts.append(f"replies of {_mix(work.output_tokens)}")
    if work.turns > 1:
        parts.append(f"{work.turns} turns that each add {work.turn_tokens:,}")
    parts.append(f"seed {work.seed}")
    if work.extra_body:
        parts.append(f"with {msgspec.json.encode(work.extra_body).decode():.200}")
    return printable(", ".join(parts))


def targets(result: Result) -> str:
    limits = ("TTFT", result.targets.ttft_ms), ("TPOT", result.targets.tpot_ms)
    return " and ".join(f"{name} within {limit:,g} ms" for name, limit in limits if limit)


def notes(result: Result) -> Iterator[str]:
    """Failures, warnings and the end of a search."""
    for point in ordered(result):
        lines = list(_failures(point))
        if point.interrupted:
            lines.append(f"Interrupted, with {point.summary.outcomes.get('cancelled', 0)} requests open.")
        yield from (printable(f"At {point.load}: {line}") for line in (*lines, *point.warnings))
    if result.search:
        yield verdict(result.search)


def ordered(result: Result) -> list[Point]:
    return sorted(result.points, key=lambda point: point.load.size)


def ttft_parts(summary: Summary) -> dict[str, float]:
    """Means. What the server did not see is outside: the network, the HTTP stacks and the client."""
    timings = summary.mean_timings
    if timings is None or summary.ttft_ms is None:
        return {}
    inside = timings.tokenize_ms, timings.queue_ms, timings.prefill_ms, timings.deliver_ms
    return dict(zip(_PARTS, (*inside, max(summary.ttft_ms.mean - sum(inside), 0)), strict=True))


def _failures(point: Point) -> Iterator[str]:
    """A line for each outcome and status. Messages often hold a figure, so only the commonest is shown."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for record in point.requests:
        if record.error is not None:
            kinds[record.outcome + ("" if record.status in (None, 200) else f" ({record.status})")][record.error] += 1
    for kind, messages in kinds.items():
        [(message, _)] = messages.most_common(1)
        yield f"{messages.total():,} \N{MULTIPLICATION SIGN} {kind}{', such as' * (len(messages) > 1)}: {message}"


def _table(result: Result, title: str, headings: list[str], cells: Callable[[Summary], list[str]]) -> Table:
    mixed = any(point.classes for point in result.points)
    rows = []
    for point in ordered(result):
        named = [([str(point.load), "all"] if mixed else [str(point.load)], point.summary)]
        named += [(["", f"{summary.length_class or 0:,}"], summary) for summary in point.classes]
        rows += [[*names, *(cells(summary) + [_NONE] * len(headings))[: len(headings)]] for names, summary in named]
    return Table(title, ["load", *(["class"] if mixed else []), *headings], rows)


def _latency(summary: Summary) -> list[str]:
    spreads = summary.ttft_ms, summary.tpot_ms, summary.gap_ms
    return [number(value) for each in spreads for value in ((each.p50, each.p90, each.p99) if each else [None] * 3)]


def _throughput(summary: Summary) -> list[str]:
    ok, rejected, cancelled = (summary.outcomes.get(name, 0) for name in ("ok", "rejected", "cancelled"))
    counts = summary.requests, ok, rejected, summary.requests - ok - rejected - cancelled
    rates = summary.requests_per_s, summary.prompt_tokens_per_s, summary.output_tokens_per_s
    return [*(f"{count:,}" for count in counts), *map(number, rates)]


def _goodput(summary: Summary) -> list[str]:
    shares = summary.met_share, summary.admitted_met_share
    return [number(summary.goodput_per_s), *(_NONE if share is None else f"{share:.1%}" for share in shares)]


def _parts(summary: Summary) -> list[str]:
    if not (timings := summary.mean_timings):
        return []
    return list(map(number, (*ttft_parts(summary).values(), _mean(summary.ttft_ms), timings.modelled_link_ms)))


def _tokens(summary: Summary) -> list[str]:
    means = map(_mean, (summary.prompt_tokens, summary.output_tokens, summary.reusable_tokens, summary.cached_tokens))
    missed = (summary.missed_tokens.p50, summary.missed_tokens.max) if summary.missed_tokens else ()
    return [_NONE if count is None else f"{count:,.0f}" for count in (*means, *missed)]


def _mean(spread: Spread | None) -> float | None:
    return spread.mean if spread else None


def _mix(mix: tuple[Length, ...]) -> str:
    return " or ".join(f"{each.tokens:,}" + (f" ({each.share * 100:.3g}%)" if len(mix) > 1 else "") for each in mix)
