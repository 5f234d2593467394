"""A request, checked and tokenized, in the form that both generating routes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from pronk_engine import ContextLengthExceeded, EngineError, InvalidRequest, SamplingParams
from pronk_server.choice import Choice, Delta
from pronk_server.detokenizer import Detokenizer
from pronk_server.errors import ApiError, engine_failed
from pronk_server.sampling import choice_seed, sampling_params
from pronk_server.schema import GenerationBody
from pronk_server.service import Service

Json = dict[str, Any]


class Job(ABC):
    """What to generate and how to word it. Making one can take seconds."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_param: ClassVar[str]  # the field that the prompts came from
    continues_prompt: ClassVar[bool]  # the reply carries on the prompt's text, rather than starting its own
    default_max_tokens: ClassVar[int | None]

    def __init__(
        self,
        service: Service,
        body: GenerationBody,
        prompts: list[list[int]],
        *,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
        grammar: str | None = None,
        printed: frozenset[int] | None = None,
    ) -> None:
        for field in ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"):
            if getattr(body, field) is not None:
                raise unsupported("vLLM's own way to ask for a `response_format`", field)
        if body.stop:
            service.tokenizer_for("stop")
        self.service = service
        self.body = body
        self.prompts = prompts
        self.n = body.n or 1
        sampling = sampling_params(body, service.defaults, service.further_eos)
        sampling = replace(sampling, logprobs=logprobs, prompt_logprobs=prompt_logprobs, grammar=grammar)
        self.choices: list[Choice] = []
        for prompt in prompts:
            self._add_choices(prompt, self._limit(sampling, prompt), printed)

    @abstractmethod
    def chunk_choice(self, delta: Delta) -> Json:
        """The entry in `choices` of one streamed chunk."""

    @abstractmethod
    def reply_choice(self, deltas: list[Delta]) -> Json:
        """The entry in `choices` of an unstreamed reply, from all of that choice's deltas."""

    def opening_choices(self) -> list[Json]:
        """Entries in `choices`, each a chunk of its own, that go out in front of a stream's first token."""
        return []

    def preamble(self) -> Json:
        """Further fields for the reply, or for its first chunk."""
        return {}

    @property
    def reasoning_tokens(self) -> int:
        """In the deltas that have been worded so far."""
        return 0

    def field_for(self, param: str) -> str:
        """The request's name for what the engine calls `param`."""
        return {
            "prompt": self.prompt_param,
            "max_tokens": "max_tokens" if self.body.max_completion_tokens is None else "max_completion_tokens",
            "grammar": "response_format" if self.body.json_format else "tools",
        }.get(param, param)

    def _limit(self, sampling: SamplingParams, prompt: list[int]) -> SamplingParams:
        """Applies the default `max_tokens`, which unlike the client's own gives way to the end of the context."""
        default = self.default_max_tokens or self.service.defaults.max_new_tokens
        if sampling.max_tokens is not None or default is None:
            return sampling
        default = max(default, sampling.min_tokens)
        fits = len(prompt) + default <= self.service.engine.capacity.max_model_len
        return replace(sampling, max_tokens=default if fits else None)

    def _add_choices(self, prompt: list[int], sampling: SamplingParams, printed: frozenset[int] | None) -> None:
        packed = self._check(prompt, sampling)
        stops = [self.body.stop] if isinstance(self.body.stop, str) else self.body.stop or []
        stop_tokens = frozenset(self.body.stop_token_ids or ()).difference(self.service.eos)
        tokenizer = self.service.tokenizer
        for sample in range(self.n):
            seeded = replace(sampling, seed=choice_seed(sampling.seed, sample))
            detokenizer = (
                Detokenizer(tokenizer, prompt if self.continues_prompt else (), printed) if tokenizer else None
            )
            self.choices.append(Choice(len(self.choices), packed, seeded, detokenizer, stops, stop_tokens))

    def _check(self, prompt: list[int], sampling: SamplingParams) -> Sequence[int]:
        try:
            return self.service.engine.check(prompt, sampling)
        except InvalidRequest as error:
            code = "context_length_exceeded" if isinstance(error, ContextLengthExceeded) else None
            raise ApiError(str(error), self.field_for(error.param), code=code) from None
        except EngineError as error:
            raise engine_failed(error) from None


def unsupported(feature: str, param: str) -> ApiError:
    return ApiError(f"{feature} is not supported: leave out `{param}`.", param, code="unsupported_parameter")
