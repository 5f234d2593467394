"""Sends requests over HTTP, and records how each ended."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

import aiohttp
import msgspec
from msgspec import Struct

from pronk_server.bench.address import Address
from pronk_server.bench.errors import BenchError
from pronk_server.bench.request import Reply, Request
from pronk_server.bench.result import Outcome, Record
from pronk_server.bench.stream import ReplyStream, StreamError, error_message, milliseconds

_LISTING_SECONDS = 10
_ERROR_BYTES = 2**16
# Shorter than servers keep an idle connection, so that none is closed just as a request is written to it.
_KEEP_ALIVE_SECONDS = 1.5


class Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[Model]


class Client:
    def __init__(self, address: Address, session: aiohttp.ClientSession, timeout_s: float) -> None:
        self.address = address
        self._session = session
        self._timeout_s = timeout_s
        self._routes = {True: address.route("chat/completions"), False: address.route("completions")}

    async def models(self) -> list[Model]:
        """Empty if the server answers and has no list."""
        url = f"{self.address.base}/models"
        try:
            async with (
                asyncio.timeout(_LISTING_SECONDS),
                self._session.get(self.address.route("models"), allow_redirects=False) as response,
            ):
                if response.status in (401, 403, 503):
                    advice = "" if response.status == 503 else " Check --api-key."
                    raise BenchError(f"{url} answered {response.status}: {await self._complaint(response)}{advice}")
                return msgspec.json.decode(await response.read(), type=_Models).data
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return []
        except TimeoutError:
            raise BenchError(f"{url} did not answer within {_LISTING_SECONDS} s.") from None
        except aiohttp.ClientError as error:
            raise BenchError(f"Cannot reach {url}: {self.address.safe(str(error))}") from None

    async def send(self, request: Request, scheduled: float) -> Reply | None:
        """Fills in the request's record. `scheduled` is on `perf_counter`'s clock. Nothing is tried twice."""
        record, stream = request.record, ReplyStream()
        record.send_lag_ms = milliseconds(perf_counter() - scheduled)
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._exchange(request, stream)
        except StreamError as error:
            self._fail(record, "stream_error", str(error))
        except TimeoutError:
            self._fail(record, "timeout", f"The reply did not end within {self._timeout_s:g} s")
        except aiohttp.ClientError as error:
            self._fail(record, "connection_error", str(error) or type(error).__name__)
        finally:
            record.latency_ms = milliseconds(perf_counter() - scheduled)
            stream.fill(record, scheduled)
            record.finish_reason = record.finish_reason and self.address.safe(record.finish_reason)
        return None

    async def _exchange(self, request: Request, stream: ReplyStream) -> Reply | None:
        record = request.record
        async with self._session.post(self._routes[request.chat], data=request.body, allow_redirects=False) as response:
            record.status = response.status
            if response.status != 200:
                record.retry_after = self.address.safe(response.headers.get("Retry-After", "")) or None
                outcome: Outcome = "rejected" if response.status in (429, 503) else "http_error"
                self._fail(record, outcome, await self._complaint(response))
                return None
            if response.content_type != "text/event-stream":
                raise StreamError(f"The reply is {response.content_type}, not a stream of events")
            async for received in response.content.iter_any():
                stream.feed(received, perf_counter())
        reply = stream.end(perf_counter())
        record.outcome = "ok"
        return reply

    async def _complaint(self, response: aiohttp.ClientResponse) -> str:
        body = b""
        while len(body) < _ERROR_BYTES and (received := await response.content.readany()):
            body += received
        return self.address.safe(error_message(body) or response.reason or "")

    def _fail(self, record: Record, outcome: Outcome, message: str) -> None:
        record.outcome, record.error = outcome, self.address.safe(message)


@asynccontextmanager
async def connect(address: Address, timeout_s: float) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        # A compressor would hold tokens back, and a cookie could pin every request to one replica.
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **address.headers},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        yield Client(address, session, timeout_s)
