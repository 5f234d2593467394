"""A user's own requests, from a JSON Lines file."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pronk_server.bench import draws
from pronk_server.bench.errors import BenchError
from pronk_server.bench.request import Request, encode_body, fixed_output
from pronk_server.bench.result import Record, Workload

MAX_FILE_BYTES = 2**30

Body = dict[str, Any]


class _Message(Struct):
    role: str


class _Shape(Struct):
    """What must be right for a line to be one request with one reply. The server judges the rest."""

    messages: Annotated[list[_Message], Meta(min_length=1)] | None = None
    prompt: Annotated[str, Meta(min_length=1)] | Annotated[list[int], Meta(min_length=1)] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None


def read_bodies(path: Path) -> list[Body]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise BenchError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB.")
    bodies = []
    for number, line in enumerate(data.splitlines(), start=1):
        try:
            if text := line.decode("utf-8-sig").strip():
                bodies.append(_body(text))
        except UnicodeDecodeError as error:
            raise BenchError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from error
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise BenchError(f"{path}, line {number}: {error}. Each line is one request, as a JSON object.") from error
    if not bodies:
        raise BenchError(f"{path} holds no request.")
    return bodies


def _body(text: str) -> Body:
    body = msgspec.json.decode(text, type=Body)
    if "body" in body:  # a line of a file for OpenAI's Batch API
        body = msgspec.convert(body["body"], Body)
    shape = msgspec.convert(body, _Shape, strict=False)  # pandas writes 16.0 if the column has a gap
    if (shape.messages is None) == (shape.prompt is None):
        raise ValueError("Expected either `messages` or `prompt`")
    return body | {name: getattr(shape, name) for name in ("n", "max_tokens", "max_completion_tokens") if name in body}


class Replay:
    """Goes through the file in order, from one point to the next, and begins again at its end."""

    def __init__(self, workload: Workload, model: str, bodies: list[Body]) -> None:
        self._workload = workload
        self._model = model
        self.bodies = bodies
        self.sent = 0  # by the points so far, which the caller counts

    def conversations(self, count: int | None) -> Iterator[Request]:
        work = self._workload
        outputs = draws.lengths(draws.generator(work.seed, draws.Stream.OUTPUT_LENGTHS), work.output_tokens, count)
        for number in itertools.islice(itertools.count(), count):
            fields = self.bodies[(self.sent + number) % len(self.bodies)]
            record = Record(conversation=number)
            if work.output_tokens:
                record.asked_output_tokens = tokens = next(outputs)
                fields = fields | {"max_completion_tokens": None} | fixed_output(tokens)
            yield Request(fields.get("messages") is not None, encode_body(fields, self._model, work.extra_body), record)
