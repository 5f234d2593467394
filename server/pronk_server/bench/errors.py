"""What stops a command, and how other people's text is shown."""

_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # invisible, and part of emoji and Persian


class BenchError(Exception):
    """A fault in the flags, a file or the server, with a message for the user."""


def printable(text: str) -> str:
    """One line, with no character that a terminal would obey."""
    line = " ".join(text.split())
    return "".join(each if each.isprintable() or each in _JOINERS else "\N{REPLACEMENT CHARACTER}" for each in line)
