"""Limits on the shape of a JSON body, checked before it is decoded."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from pronk_server.errors import ApiError

MAX_DEPTH = 128  # templates and grammars recurse over what they are given
# Decoding holds the GIL, and millions of tiny lists, keys or strings would take it seconds.
MAX_BRACKETS = 2**20
MAX_KEYS = 2**19
MAX_COMMAS = 2**22

_LIMITS = {b"[": ("opening brackets", MAX_BRACKETS), b":": ("keys", MAX_KEYS), b",": ("commas", MAX_COMMAS)}
_SLICE_BYTES = 2**17  # the event loop can have the GIL between slices
_SQUARE = bytes.maketrans(b"{}", b"[]")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")  # 1 and -1, as signed bytes
_OTHERS = bytes(set(range(256)) - set(b'[]{}:,"'))


def check_nesting(raw: bytes) -> None:
    if len(raw) <= MAX_KEYS and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return  # the usual case, which the first token waits for
    depth = 0
    counts = Counter[bytes]()
    for marks in _punctuation(raw):
        depths = list(accumulate(array("b", marks.translate(_STEPS, b":,")), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise ApiError(f"The body is nested more deeply than the limit of {MAX_DEPTH} levels.")
        for mark, (name, limit) in _LIMITS.items():
            counts[mark] += marks.count(mark)
            if counts[mark] > limit:
                raise ApiError(f"The body has more {name} than the limit of {limit}.")
        if (depth := depths[-1]) < 0:
            return  # the decoder stops at the bracket that closes too much, if not before


def _punctuation(raw: bytes) -> Iterator[bytes]:
    """The marks outside strings, a slice at a time, with braces as square brackets."""
    in_string, escape = 0, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        piece = escape + raw[start : start + _SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.translate(_SQUARE, _OTHERS).split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2
