"""Reads a streamed reply, and notes when each token came."""

from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pronk_server.bench.request import Reply
from pronk_server.bench.result import Count, Record, Timings

MAX_EVENT_BYTES = 2**26


class StreamError(Exception):
    pass


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: Any = None  # other servers have fields of their own under this name
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class ReplyStream:
    def __init__(self) -> None:
        self._unended = b""  # the start of a line
        self._data = b""  # of the event so far
        self._times: list[float] = []  # of the chunks with a token
        self._bare_finish: float | None = None  # when a chunk with a finish_reason and no text came
        self._finish_reason: str | None = None
        self._done = False
        self._usage = _Usage()
        self._timings: Timings | None = None
        self._text: list[str] = []
        self._token_ids: list[int] = []

    def feed(self, received: bytes, now: float) -> None:
        """Takes the next bytes of the server-sent events. Comments and fields other than data are passed over."""
        *lines, self._unended = (self._unended + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif self._data and line in (b"", b"\r"):
                data, self._data = self._data.strip(), b""
                self._event(data, now)
        if len(self._unended) + len(self._data) > MAX_EVENT_BYTES:
            raise StreamError(f"An event is over the limit of {MAX_EVENT_BYTES >> 20} MiB")

    def end(self, now: float) -> Reply:
        self.feed(b"\n\n", now)
        if not (self._done or self._finish_reason):
            raise StreamError("The stream ended with neither a finish_reason nor [DONE]")
        if not self._token_times():
            raise StreamError("The stream held no token")
        return Reply("".join(self._text), self._token_ids)

    def fill(self, record: Record, scheduled: float) -> None:
        """Writes what is known so far, so a reply that failed keeps the times that it had."""
        times, usage = self._token_times(), self._usage
        record.finish_reason = self._finish_reason
        record.timings = self._timings
        record.prompt_tokens = usage.prompt_tokens
        record.output_tokens = usage.completion_tokens or len(times)
        record.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        if times:
            record.ttft_ms = milliseconds(times[0] - scheduled)
            record.gaps_ms = [milliseconds(later - earlier) for earlier, later in pairwise(times)]
            if record.output_tokens > 1:
                record.tpot_ms = milliseconds((times[-1] - times[0]) / (record.output_tokens - 1))

    def _token_times(self) -> list[float]:
        """Some servers' bare last chunk stands for a token, and others' only closes the reply. The usage tells."""
        if self._bare_finish and (not self._times or self._usage.completion_tokens == len(self._times) + 1):
            return [*self._times, self._bare_finish]
        return self._times

    def _event(self, data: bytes, now: float) -> None:
        if data in (b"[DONE]", b""):
            self._done |= bool(data)
            return
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StreamError(f"An event cannot be read: {error}") from error
        if chunk.error:
            raise StreamError(error_message(data))
        self._usage = chunk.usage or self._usage
        if chunk.timings:
            self._timings = _pronk_timings(chunk.timings)
        if chunk.choices:
            self._choice(chunk.choices[0], now)

    def _choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta
        text = delta.content if delta else choice.text
        hidden = delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.refusal)
        self._text.append(text or "")
        self._token_ids += choice.token_ids or ()
        if text or hidden or choice.token_ids:
            self._times.append(now)
        elif choice.finish_reason:
            self._bare_finish = now
        elif not self._finish_reason and (self._times or not delta):
            # A token can have no text. But a chat may open with empty chunks, long before its first token.
            self._times.append(now)
        self._finish_reason = choice.finish_reason or self._finish_reason


def milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 3)


def error_message(body: bytes) -> str:
    """The message in OpenAI's envelope, or else the body as it came."""
    try:
        return msgspec.json.decode(body, type=_Envelope).error.message
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return body.decode(errors="replace")


class _Error(Struct):
    message: str


class _Envelope(Struct):
    error: _Error


def _pronk_timings(given: object) -> Timings | None:
    try:
        return msgspec.convert(given, Timings)
    except msgspec.ValidationError:
        return None
