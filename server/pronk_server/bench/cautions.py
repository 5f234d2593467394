"""Finds the reasons to doubt a point's figures."""

from collections.abc import Iterator

from pronk_server.bench.result import ClientLoad, Record, Summary

_BUSY_SHARE = 0.85
_LAG_FLOOR_MS = 5.0
_LAG_SHARE = 0.05  # of the median TTFT
_LENGTH_SHARE = 0.05


def cautions(records: list[Record], summary: Summary, client: ClientLoad) -> Iterator[str]:
    lag = max((each.p99 for each in (client.send_lag_ms, client.loop_lag_ms) if each), default=0.0)
    tolerated = max(_LAG_FLOOR_MS, _LAG_SHARE * summary.ttft_ms.p50 if summary.ttft_ms else 0)
    if client.cpu_share > _BUSY_SHARE or lag > tolerated:
        yield (
            f"The client was a bottleneck: it ran {lag:.1f} ms late at p99, and used {client.cpu_share:.0%} of a core. "
            "Give it a core of its own, or share the load between several clients."
        )
    ok = [record for record in records if record.outcome == "ok"]
    if count := sum(record.prompt_tokens is None for record in ok):
        yield f"{count} replies had no usage, so their prompts are not counted, and each chunk counts as one token."
    if count := sum(record.output_tokens < (record.asked_output_tokens or 0) for record in ok):
        yield f"{count} replies were shorter than asked. The server may not honour ignore_eos."
    if count := sum(map(_misses_its_length, ok)):
        yield f"{count} prompts were more than {_LENGTH_SHARE:.0%} off the length asked, by the server's count."


def _misses_its_length(record: Record) -> bool:
    asked, counted = record.asked_prompt_tokens, record.prompt_tokens
    return asked is not None and counted is not None and abs(counted - asked) > _LENGTH_SHARE * asked
