"""Reads the values of `pronk bench`'s flags that are more than a number."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import typer

from pronk_server.bench.result import Length
from pronk_server.flag_values import token_count

MAX_TOKENS = 2**24
MAX_RATE = 100_000
MAX_CONCURRENCY = 16_384
MAX_SECONDS = 7 * 86_400
_MAX_ENTRIES = 64

T = TypeVar("T")


def positive(limit: float) -> Callable[[str], float]:
    """Unlike click's range, this refuses nan."""

    def parse(text: str) -> float:
        try:
            if 1e-6 <= (value := float(text)) <= limit:
                return value
        except ValueError:
            pass
        raise typer.BadParameter(f"{text!r} is not a number above 0 and at most {limit:,}.")

    return parse


def tokens(text: str) -> int:
    if (count := token_count(text)) > MAX_TOKENS:
        raise typer.BadParameter(f"{text} is over the limit of {MAX_TOKENS:,} tokens.")
    return count


def rates(text: str) -> list[float]:
    return _entries(text, positive(MAX_RATE))


def concurrencies(text: str) -> list[int]:
    values = _entries(text, positive(MAX_CONCURRENCY))
    if not all(value.is_integer() for value in values):
        raise typer.BadParameter(f"{text!r} is not a list of whole numbers.")
    return list(map(int, values))


def mix(text: str) -> tuple[Length, ...]:
    """One length, or several with their weights, as in 1024:90,32K:10."""

    def entry(part: str) -> tuple[int, float]:
        length, colon, weight = part.partition(":")
        if "," in text and not colon:  # which also catches 1,024
            raise typer.BadParameter(f"In a list each length needs a weight, as in 1024:90,32K:10, unlike {part!r}.")
        return tokens(length), positive(10**6)(weight.removesuffix("%")) if colon else 1.0

    entries = _entries(text, entry)
    if len(weights := dict(entries)) < len(entries):
        raise typer.BadParameter(f"{text!r} has a length twice.")
    return tuple(Length(length, weight / sum(weights.values())) for length, weight in sorted(entries))


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise typer.BadParameter(f"""Expected a JSON object, as in '{{"top_p": 0.9}}': {error}.""") from error


def _entries(text: str, parse: Callable[[str], T]) -> list[T]:
    if len(parts := text.split(",")) > _MAX_ENTRIES:
        raise typer.BadParameter(f"A list may have {_MAX_ENTRIES} entries at the most.")
    return [parse(part.strip()) for part in parts]
