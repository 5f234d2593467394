"""Reads text that arrives in pieces as if it were all there.

A reader is a generator that yields whenever it needs more text, so where the pieces were cut cannot change its result.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")
_NEVER = "(?!)"


class Markers:
    """Strings to look for. The first to start wins, and then the longest."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        whole = "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or _NEVER
        starts = {string[:length] for string in strings for length in range(1, len(string))}
        begun = "|".join(map(re.escape, sorted(starts))) or _NEVER
        initials = re.escape("".join(sorted({string[0] for string in strings})))
        self.initial = re.compile(f"[{initials}]" if initials else _NEVER)
        self.whole = re.compile(whole)
        self.whole_or_begun = re.compile(rf"(?={self.initial.pattern})(?:(?P<begun>(?:{begun})\Z)|{whole})")


@cache
def markers(*strings: str) -> Markers:
    """Only for a syntax's own strings, which are few: the cache never forgets."""
    return Markers(strings)


def ignore(text: str) -> None:
    """The sink for text that nobody wants."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._cut = False
        # Set while a piece without any initial of these markers can go to this sink without waking the reader.
        self.passing: tuple[Markers, Sink] | None = None

    def add(self, piece: str) -> None:
        self._text, self._at, self.passing = self._text[self._at :] + piece, 0, None

    def end(self, cut: bool) -> None:
        """No more text will come, so no method waits again. `cut` says that the writer had not finished."""
        self._ended, self._cut, self.passing = True, cut, None

    def unread(self, text: str) -> None:
        """Steps back over `text`, which must be what was last read."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        """Steps over the character that `peek` gave."""
        self._at = min(self._at + 1, len(self._text))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as far as a pattern of the form `[...]*` goes."""
        parts = []
        while True:
            if found := characters.match(self._text, self._at):
                parts.append(found[0])
                self._at = found.end()
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def take(self, wanted: Markers, likely: bool = False) -> Reading[str]:
        """Reads the marker that comes next, or nothing.

        The start of one that was cut off is dropped if a marker is `likely` here, or if it is too long to be chance.
        """
        yield from self.peek()
        while (found := self._pattern(wanted).match(self._text, self._at)) and found.lastgroup:
            if self._ended:
                found = wanted.whole.match(self._text, self._at)
                if not found and (likely or len(self._text[self._at :].strip()) > 2):
                    self._at = len(self._text)
                break
            yield
        if not found:
            return ""
        self._at = found.end()
        return found[0]

    def until(self, wanted: Markers, sink: Sink) -> Reading[str]:
        """Sends text to `sink` as it comes, up to a marker. Reads the marker and returns it, or "" at the end."""
        while True:
            found = self._pattern(wanted).search(self._text, self._at)
            stop = found.start() if found else len(self._text)
            if stop > self._at:
                sink(self._text[self._at : stop])
            self._at = stop
            if found and not found.lastgroup:
                self._at = found.end()
                return found[0]
            if self._ended:
                marker = yield from self.take(wanted)
                if marker or self._at == len(self._text):
                    return marker
                sink(self._text[self._at])
                self._at += 1
                continue
            self.passing = None if found else (wanted, sink)
            yield

    def _pattern(self, wanted: Markers) -> re.Pattern[str]:
        return wanted.whole if self._ended and not self._cut else wanted.whole_or_begun
