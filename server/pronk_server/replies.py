"""Runs a job and sends its result, as one JSON object or as server-sent events."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.json import encode
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from pronk_server.choice import Delta
from pronk_server.edge import Arrival
from pronk_server.errors import ApiError, server_failed
from pronk_server.generation import Generation
from pronk_server.job import Job, Json
from pronk_server.schema import StreamOptions

_EVENT = b"data: %b\n\n"

log = logging.getLogger(__name__)


async def reply(job: Job, arrival: Arrival, deadline: float | None) -> Response:
    generation = Generation(job, arrival, deadline)
    if job.body.stream:
        return _EventStream(_events(job, arrival, generation))
    deltas: list[list[Delta]] = [[] for _ in job.choices]
    async with generation:
        while not generation.finished:
            for delta in await generation.wait():
                deltas[delta.index].append(delta)
    choices = await asyncio.to_thread(lambda: [job.reply_choice(each) for each in deltas])
    result = {"choices": choices, "usage": generation.usage(), "timings": generation.timings}
    return Response(encode(_heading(job, job.reply_object) | job.preamble() | result), media_type="application/json")


async def _events(job: Job, arrival: Arrival, generation: Generation) -> AsyncGenerator[bytes]:
    """Yields as soon as the job is accepted, and then the events that are ready together, for one write."""
    events, accepted = _Events(job, generation), False
    try:
        async with generation:
            accepted = True
            yield b""
            while not generation.finished:
                for delta in await generation.wait():
                    scored = delta.prefill and delta.prefill.logprobs  # wording a whole prompt's scores is slow
                    events.add(await asyncio.to_thread(job.chunk_choice, delta) if scored else job.chunk_choice(delta))
                yield events.take() or b": waiting\n\n"  # the last token, too, goes before the log is written
    except ApiError as error:
        if not accepted:
            raise
        yield events.take() + _EVENT % error.envelope()
    except Exception:
        log.exception("Request %r broke off", arrival.request_id)
        yield events.take() + _EVENT % server_failed().envelope()
    else:
        events.finish()
        yield events.take()


class _Events:
    """Wraps each entry of `choices` in a chunk, and keeps the chunks until they are taken."""

    def __init__(self, job: Job, generation: Generation) -> None:
        self._generation = generation
        self._options = job.body.stream_options or StreamOptions()
        self._heading = _heading(job, job.chunk_object) | ({"usage": None} if self._options.include_usage else {})
        self._next_heading = self._heading | job.preamble()
        self._opening = job.opening_choices()
        self._ready: list[bytes] = []

    def add(self, choice: Json) -> None:
        for each in (*self._opening, choice):
            chunk = {**self._next_heading, "choices": [each]}
            self._next_heading = self._heading
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._generation.usage()
            if each["finish_reason"]:
                chunk["timings"] = self._generation.timings
            self._ready.append(_EVENT % encode(chunk))
        self._opening.clear()

    def finish(self) -> None:
        if self._options.include_usage:
            self._ready.append(_EVENT % encode(self._heading | {"choices": [], "usage": self._generation.usage()}))
        self._ready.append(_EVENT % b"[DONE]")

    def take(self) -> bytes:
        events = b"".join(self._ready)
        self._ready.clear()
        return events


def _heading(job: Job, kind: str) -> Json:
    reply_id = f"{job.id_prefix}-{uuid.uuid4().hex}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": job.service.name}


class _EventStream(StreamingResponse):
    """Closes its events when it is cancelled, which Starlette leaves to the garbage collector."""

    def __init__(self, events: AsyncGenerator[bytes]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=unbuffered, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            first = await anext(self._events)  # before the headers, so that the engine does not wait for those
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for events in self._events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            await send({"type": "http.response.body"})
