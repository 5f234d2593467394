"""The request bodies and their limits. In all of them null means absent, and unknown fields are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pronk_engine import MAX_LOGPROBS
from pronk_server.errors import ApiError
from pronk_server.nesting import check_nesting

MAX_N = 128
MAX_CHOICES = 2048  # prompts times `n`
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopK = Annotated[int, Meta(ge=-1, lt=2**31)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-5, le=1e5)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
LogitBias = Annotated[
    dict[Count, Annotated[float, Meta(ge=-100, le=100)]],
    Meta(extra_json_schema={"propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"}}),  # msgspec's schema omits the keys
]


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body, kw_only=True):
    """What chat and text completions share."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    # Refused, since to ignore them would give free text where a format was asked for.
    structured_outputs: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @property
    def json_format(self) -> ResponseFormat | None:
        """The `response_format`, unless it asks for plain text."""
        return self.response_format if self.response_format and self.response_format.type != "text" else None

    @property
    def has_schemas(self) -> bool:
        """Whether a grammar may have to be compiled."""
        return self.json_format is not None

    @property
    def is_plain(self) -> bool:
        """Whether it asks for one choice, and for nothing that is slow to set up."""
        return self.n in (None, 1) and not (self.logit_bias or self.stop_token_ids or self.has_schemas)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Count | str | list[Count]], Meta(min_length=1)]
    echo: bool | None = None
    logprobs: TopCount | None = None
    add_special_tokens: bool | None = None
    suffix: str | None = None
    best_of: Count | None = None

    @property
    def is_plain(self) -> bool:
        return super().is_plain and isinstance(self.prompt, list) and isinstance(self.prompt[0], int) and not self.echo


class TokenizeBody(Body, kw_only=True):
    prompt: str
    add_special_tokens: bool | None = None


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


B = TypeVar("B", bound=Body)


def parse(raw: bytes, kind: type[B]) -> B:
    check_nesting(raw)
    try:
        return msgspec.json.decode(raw.decode("utf-8-sig"), type=kind)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8, or has NaN or a lone surrogate: {error}.") from None


def _name_the_field(report: str) -> ApiError:
    """msgspec reports "<problem> - at `$.<path>`", and leaves out the path at the top level."""
    located = re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(.*)`", report, re.DOTALL)
    problem, path = located.groups() if located else (report, "")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return ApiError(f"`{param}` is required.", param)
    param = path.removesuffix("[...]")
    return ApiError(f"Invalid {f'`{param}`' if param else 'body'}: {problem:.200}.", param or None)
