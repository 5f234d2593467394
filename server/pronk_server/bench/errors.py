"""What stops a command, and how other people's text is shown."""


class BenchError(Exception):
    """A fault in the flags, a file or the server, with a message for the user."""


def printable(text: str) -> str:
    """One line, with no character that a terminal would obey."""
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in " ".join(text.split()))
