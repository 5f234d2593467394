"""Limits on the shape of JSON, checked before it is decoded."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

from pronk_server.errors import ApiError

MAX_DEPTH = 128  # templates and grammars recurse over what they are given
MAX_BRACKETS = 2**20  # decoding holds the GIL, and millions of tiny lists would take it seconds

_SLICE_BYTES = 2**17  # the event loop can have the GIL between slices
_OPEN, _CLOSE = b"\x01", b"\xff"  # 1 and -1, as signed bytes
_STEPS = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))


def check_nesting(raw: bytes, param: str | None = None) -> None:
    """`raw` is a request's body, or the JSON that its field `param` holds as a string."""
    subject = f"`{param}`" if param else "The body"
    depth = brackets = 0
    for steps in _brackets(raw):
        if max(accumulate(array("b", steps), initial=depth)) > MAX_DEPTH:
            raise ApiError(f"{subject} is nested more deeply than the limit of {MAX_DEPTH} levels.", param)
        opened = steps.count(_OPEN)
        depth += 2 * opened - len(steps)
        brackets += opened
        if brackets > MAX_BRACKETS:
            raise ApiError(f"{subject} has more opening brackets than the limit of {MAX_BRACKETS}.", param)
        if depth < 0:
            return  # the decoder stops at the bracket that closes too much, if not before


def _brackets(raw: bytes) -> Iterator[bytes]:
    """The brackets outside strings, a slice at a time."""
    in_string, escape = 0, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        piece = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.replace(b'\\"', b"").translate(_STEPS, _OTHERS).split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2
