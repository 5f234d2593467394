"""The figures of a point, from its requests."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from msgspec.structs import astuple

from pronk_server.bench.result import Record, Spread, Summary, Targets, Timings


def spread(values: Iterable[float | None]) -> Spread | None:
    known = np.fromiter((value for value in values if value is not None), float)
    if not known.size:
        return None
    return Spread(*(round(float(each), 3) for each in (known.mean(), *np.percentile(known, [50, 90, 99, 100]))))


def meets(record: Record, targets: Targets) -> bool:
    """A reply of one token has no time per token, and so cannot miss that target."""
    pairs = (record.ttft_ms, targets.ttft_ms), (record.tpot_ms, targets.tpot_ms)
    return record.outcome == "ok" and all(took is None or target is None or took <= target for took, target in pairs)


def summarize(records: list[Record], elapsed_s: float, targets: Targets, length_class: int | None = None) -> Summary:
    outcomes = Counter(record.outcome for record in records)
    ok = [record for record in records if record.outcome == "ok"]
    met = sum(meets(record, targets) for record in ok)
    ended = len(records) - outcomes["cancelled"]
    admitted = ended - outcomes["rejected"]
    return Summary(
        length_class=length_class,
        requests=len(records),
        outcomes=dict(outcomes),
        requests_per_s=len(ok) / elapsed_s,
        prompt_tokens_per_s=sum(record.prompt_tokens or 0 for record in ok) / elapsed_s,
        output_tokens_per_s=sum(record.output_tokens for record in ok) / elapsed_s,
        goodput_per_s=met / elapsed_s,
        met_share=met / ended if ended else None,
        admitted_met_share=met / admitted if admitted else None,
        ttft_ms=spread(record.ttft_ms for record in ok),
        tpot_ms=spread(record.tpot_ms for record in ok),
        gap_ms=spread(gap for record in ok for gap in record.gaps_ms),
        latency_ms=spread(record.latency_ms for record in ok),
        prompt_tokens=spread(record.prompt_tokens for record in ok),
        output_tokens=spread(record.output_tokens for record in ok),
        reusable_tokens=spread(record.reusable_tokens for record in ok),
        cached_tokens=spread(record.cached_tokens for record in ok),
        missed_tokens=spread(map(_missed, ok)),
        mean_timings=_mean_timings([record.timings for record in ok if record.timings]),
    )


def summarize_classes(records: list[Record], elapsed_s: float, targets: Targets) -> list[Summary]:
    classes = sorted({record.length_class for record in records if record.length_class is not None})
    return [
        summarize([record for record in records if record.length_class == each], elapsed_s, targets, each)
        for each in classes
    ]


def _missed(record: Record) -> int | None:
    if not record.reusable_tokens or record.cached_tokens is None:
        return None
    return max(record.reusable_tokens - record.cached_tokens, 0)


def _mean_timings(timings: list[Timings]) -> Timings | None:
    """Means, because they add up to the mean of the whole, as percentiles do not."""
    if not timings:
        return None
    *parts, links = zip(*map(astuple, timings), strict=True)
    tokenize, queue, prefill, deliver = (round(fmean(part), 3) for part in parts)
    return Timings(tokenize, queue, prefill, deliver, None if None in links else round(fmean(links), 3))
