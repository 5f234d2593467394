"""Stop strings, found in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopScanner:
    """Passes text through, holding back an end that may be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self.held = ""

    def scan(self, piece: str) -> tuple[str, bool]:
        """Returns the text that is now safe to send, and whether a stop string follows it."""
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held = ""
            return text[: min(found)], True
        cut = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut], False

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
