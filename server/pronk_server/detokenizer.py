"""Tokens to text, one at a time, in time linear in their number."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from pronk_server.tokenizer import Tokenizer

_CONTEXT = 4  # tokens; enough to hold any unfinished character
_MAX_HELD = 32


class Detokenizer:
    """Skips the ids that are not `printed`: by default, special tokens and those that the tokenizer lacks.

    `after` is the text being continued, which decides whether the first token starts with a space.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), printed: frozenset[int] | None = None) -> None:
        self._backend = tokenizer.backend
        # DecodeStream would skip the others too, but decodes a whole run of them again at every step.
        self._printed = printed or tokenizer.ordinary_ids
        self._stream = DecodeStream([] if self._printed.isdisjoint(after) else tokenizer.letter)
        self._held: list[int] = []  # tokens whose text the stream has yet to release
        self._released = 0  # characters of that text that were returned all the same

    def step(self, token: int) -> str:
        """The text that this token completes."""
        if token not in self._printed:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # with byte fallback, a stray byte can spoil text that the stream has already released
            self._stream = DecodeStream()
            return self.flush()
        if text is None:
            return self._shorten() if len(self._held) >= _MAX_HELD else ""
        return self._release(text)

    def flush(self) -> str:
        """The text still held back when the tokens end."""
        return self._release(self._decode(self._held))

    def _release(self, text: str) -> str:
        text = text[self._released :]
        self._held.clear()
        self._released = 0
        return text

    def _shorten(self) -> str:
        """Restarts a stream that has long seen no character end, since it decodes all that it holds at each step."""
        text = self._decode(self._held)[self._released : -1]
        self._held = self._held[-_CONTEXT:]
        self._released = len(self._decode(self._held)[:-1])
        self._stream = DecodeStream(self._held)
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))
