"""One choice of a request: the engine's outputs for it, turned into text."""

from collections.abc import Sequence

from msgspec import Struct

from pronk_engine import FinishReason, Logprobs, Output, Prefill, SamplingParams
from pronk_server.detokenizer import Detokenizer
from pronk_server.stops import StopScanner


class Delta(Struct, gc=False):
    """What one token adds to a choice."""

    index: int
    token: int | None  # None only under `max_tokens=0`
    text: str
    offset: int  # where the token's own text starts in the choice's; `text` can lag behind it
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    prefill: Prefill | None  # on the choice's first delta alone
    cut: bool  # a limit or one of the client's stops ended the choice, and not the model


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        sampling: SamplingParams,
        detokenizer: Detokenizer | None,
        stops: list[str],
        stop_tokens: frozenset[int],
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.sampling = sampling
        self._detokenizer = detokenizer
        self._stops = StopScanner(stops) if stops else None
        self._stop_tokens = stop_tokens  # the client's own, which are no EOS
        self.outputs = 0  # that the engine has given it
        self._characters = 0

    def advance(self, output: Output) -> Delta:
        """The delta can finish the choice before the engine has, at a stop string."""
        finish_reason = output.finish_reason
        text, stopped = "", False
        if self._detokenizer:
            # The token that stops a reply is counted, but is no part of its text.
            if output.token is not None and finish_reason != "stop":
                text = self._detokenizer.step(output.token)
            if finish_reason:
                text += self._detokenizer.flush()
        offset = self._characters
        self._characters += len(text)
        self.outputs += 1
        if self._stops and self.outputs > self.sampling.min_tokens:
            text, stopped = self._stops.scan(text)
            if stopped:
                finish_reason = "stop"
            elif finish_reason:
                text += self._stops.held
        cut = stopped or finish_reason == "length" or output.token in self._stop_tokens
        return Delta(self.index, output.token, text, offset, output.logprobs, finish_reason, output.prefill, cut)
