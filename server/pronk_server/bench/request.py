"""A request that is ready to send, and the reply that the next turn builds on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.json import encode

from pronk_server.bench.result import Record


class Reply(NamedTuple):
    text: str
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class Request:
    chat: bool
    body: bytes
    record: Record  # filled in as the reply arrives
    follow: "Callable[[Reply], Request] | None" = None  # makes the conversation's next turn


def encode_body(fields: dict[str, Any], model: str, extra: dict[str, Any]) -> bytes:
    """A null in `extra` removes a field, for the servers that refuse one they do not know."""
    body = fields | {"model": model, "stream": True, "stream_options": {"include_usage": True}} | extra
    return encode({name: value for name, value in body.items() if value is not None})


def fixed_output(tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "ignore_eos": True}
