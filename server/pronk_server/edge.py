"""What happens to every HTTP request, whatever its route."""

import asyncio
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pronk_server.auth import ApiKeys
from pronk_server.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20


@dataclass(frozen=True, slots=True)
class Arrival:
    """A request as it came in. Routes find it in `request.state.arrival`."""

    request_id: str
    time: float  # `time.monotonic()` when its headers had been read
    body: bytes


async def handle(app: ASGIApp, keys: ApiKeys, scope: Scope, receive: Receive, send: Send) -> None:
    """Names the request, checks its key, reads its body, and runs `app` until that returns or the client hangs up."""
    arrived_at = time.monotonic()
    request = Request(scope, receive)
    request_id = _request_id(request.headers)

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
        await send(message)

    try:
        keys.check(scope["path"], request.headers)
        request.state.arrival = Arrival(request_id, arrived_at, await _read_body(request))
    except ClientDisconnect:
        return
    except ApiError as error:
        await error.response()(scope, receive, send_with_id)
        return

    # With the body read, the only message left to receive is the disconnect.
    tasks: list[asyncio.Future[Any]] = [
        asyncio.ensure_future(app(scope, receive, send_with_id)),
        asyncio.ensure_future(receive()),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if re.fullmatch(r"[ -~]{1,256}", given) else uuid.uuid4().hex


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))  # uvicorn has refused a length that is no number
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        size += len(piece)
        _check_size(size)
    return b"".join(pieces)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.", status=413)
