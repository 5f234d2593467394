"""One line of a check's report."""

from typing import NamedTuple


class Finding(NamedTuple):
    text: str
    passed: bool | None = None  # None if it only informs
