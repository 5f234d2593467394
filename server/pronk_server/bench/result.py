"""The result file. A field that is added needs a default; any other change needs a new version."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pronk_server.bench.errors import BenchError

FORMAT = "pronk-bench"
VERSION = 1
MAX_FILE_BYTES = 2**31

Mode = Literal["chat", "text", "token-ids"]
Outcome = Literal["ok", "rejected", "http_error", "stream_error", "connection_error", "timeout", "cancelled"]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**15)]


class Length(Struct, frozen=True):
    tokens: Count
    share: Amount  # of 1


class Workload(Struct, frozen=True, kw_only=True):
    """What is sent. With a `file`, only `output_tokens` and `extra_body` apply."""

    file: str | None = None
    mode: Mode = "chat"
    prompt_tokens: tuple[Length, ...] = ()
    output_tokens: tuple[Length, ...] = ()
    shared_prefix: int = 0
    prefixes: int = 1
    turns: int = 1
    turn_tokens: int = 128
    think_time_s: float = 0.0
    vocab_size: int = 32000
    extra_body: dict[str, Any] = {}
    seed: int = 0
    prompt_seed: int = 0


class Targets(Struct, frozen=True):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None


class Load(Struct, frozen=True):
    """Has a rate or a concurrency, and a number of conversations or a duration."""

    rate: Positive | None = None
    concurrency: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    conversations: Count | None = None
    duration_s: Positive | None = None

    def __post_init__(self) -> None:
        if (self.rate is None) == (self.concurrency is None):
            raise ValueError("A load has either a rate or a concurrency")

    @property
    def size(self) -> float:
        return self.rate or self.concurrency or 0

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.rate is None else f"{self.rate:g}/s"


class Timings(Struct, frozen=True):
    """Pronk's own account of a time to first token."""

    tokenize_ms: Amount
    queue_ms: Amount
    prefill_ms: Amount
    deliver_ms: Amount
    modelled_link_ms: Amount | None = None  # not measured, so part of no sum


class Record(Struct, kw_only=True):
    """One request. Its times in milliseconds count from its scheduled arrival."""

    conversation: Count
    turn: Count = 0
    length_class: Count | None = None  # its entry in --prompt-tokens
    scheduled_s: Amount = 0.0  # from the start of its point
    send_lag_ms: Amount = 0.0
    outcome: Outcome = "cancelled"
    status: int | None = None
    retry_after: str | None = None
    error: str | None = None
    finish_reason: str | None = None
    ttft_ms: Amount | None = None
    tpot_ms: Amount | None = None
    latency_ms: Amount = 0.0  # until the reply ended or failed
    asked_prompt_tokens: Count | None = None
    asked_output_tokens: Count | None = None
    prompt_tokens: Count | None = None  # the server's count
    output_tokens: Count = 0  # the server's count, or else the number of chunks
    reusable_tokens: Count | None = None
    cached_tokens: Count | None = None
    timings: Timings | None = None
    gaps_ms: list[Amount] = []


class Spread(Struct, frozen=True):
    mean: Amount
    p50: Amount
    p90: Amount
    p99: Amount
    max: Amount


class Summary(Struct, frozen=True, kw_only=True):
    """Spreads, token rates and timings cover the requests that succeeded."""

    length_class: Count | None = None
    requests: Count
    outcomes: dict[Outcome, Count]
    requests_per_s: Amount
    prompt_tokens_per_s: Amount
    output_tokens_per_s: Amount
    goodput_per_s: Amount
    met_share: Amount | None  # of the requests that were not cancelled
    admitted_met_share: Amount | None  # of those that were not rejected either
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None
    prompt_tokens: Spread | None
    output_tokens: Spread | None
    reusable_tokens: Spread | None
    cached_tokens: Spread | None
    missed_tokens: Spread | None  # reusable and yet not cached, for the requests that had any to reuse
    mean_timings: Timings | None


class ClientLoad(Struct, frozen=True):
    cpu_share: Amount  # of one core
    send_lag_ms: Spread | None
    loop_lag_ms: Spread | None  # how late a timer fired, and so how late a chunk may have been read


class Point(Struct, frozen=True, kw_only=True):
    """One load, and what came of it."""

    load: Load
    elapsed_s: Amount
    interrupted: bool
    client: ClientLoad
    warnings: list[str]
    summary: Summary
    classes: list[Summary]  # for mixed prompt lengths
    requests: list[Record]


class Search(Struct):
    attainment: Amount
    best_rate: Positive | None = None  # the highest that passed
    failed_rate: Positive | None = None  # the lowest that did not


class Result(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    started: str
    label: str
    url: str
    model: str
    workload: Workload
    targets: Targets
    search: Search | None = None
    points: list[Point] = []


class _Heading(Struct):
    format: object = None
    version: object = None


def write_result(result: Result, path: Path) -> None:
    path.write_bytes(msgspec.json.encode(result) + b"\n")


def read_result(path: Path) -> Result:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise BenchError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB.")
        heading = msgspec.json.decode(text, type=_Heading)
        if heading.format != FORMAT:
            raise BenchError(f'{path} is not a result of `pronk bench`: it lacks "format": "{FORMAT}".')
        if heading.version != VERSION:
            raise BenchError(f"{path} has version {heading.version!r:.40}, and this Pronk reads version {VERSION}.")
        return msgspec.json.decode(text, type=Result)
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise BenchError(f"{path} is not a result of `pronk bench`: {error}.") from error
