"""What a caller asks of the engine, and what comes back."""

from typing import Literal

from msgspec import Struct

MAX_LOGPROBS = 20
MAX_DRAFTS = 7  # for one request in one step

FinishReason = Literal["stop", "length"]


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How one request picks its tokens, and when it ends. Fields mean what they mean in vLLM."""

    max_tokens: int | None = None  # None runs to the end of the context; 0 only reads the prompt
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each new token's log-probability, and this many of the likeliest
    prompt_logprobs: int | None = None  # the same for each prompt token but the first
    grammar: str | None = None  # in llguidance's syntax. The reply is a sentence of it, or the start of one

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own distribution at one position, before temperature, penalties or bias."""

    logprob: float  # of the token that stands there
    top: list[tuple[int, float]]  # (token, log-probability), likeliest first


class Prefill(Struct, frozen=True, array_like=True):
    """How a request's prompt was read. Times are `time.monotonic()`, which a machine's processes share."""

    started_at: float  # the device began its first chunk
    finished_at: float  # the scheduler had its first token
    cached_tokens: int
    modelled_link_seconds: float  # under `simulate_tp`: what real ranks would add, by model; otherwise 0
    logprobs: list[Logprobs] | None  # for prompt tokens 1 onwards, if asked for


class Output(Struct, frozen=True, array_like=True):
    """One token of one request. A step that accepts drafts gives several in a row."""

    request_id: int
    token: int | None  # None only under `max_tokens=0`, or beside an error; a stop token is included
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None
    prefill: Prefill | None = None  # on the first output alone
    error: str | None = None  # the request has failed, and this output is its last
    param: str | None = None  # beside an error that one of the request's own fields caused
    late: float | None = (
        None  # beside an error that turns a request away: the seconds that a deadline would be missed by
    )


class Completion(Struct, frozen=True, kw_only=True):
    """A request's outputs, gathered."""

    tokens: list[int]  # a stop token is included
    logprobs: list[Logprobs] | None  # for each of `tokens`, if asked for
    prompt_logprobs: list[Logprobs] | None  # for prompt tokens 1 onwards, if asked for
    finish_reason: FinishReason
    cached_tokens: int
