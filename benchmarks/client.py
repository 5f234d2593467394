"""Starts a server, and times streamed requests to it from the client's side."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx


@dataclass
class Stream:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks with a token
    text: str = ""
    timings: dict[str, float] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def ttft_ms(self) -> float:
        return (self.arrivals[0] - self.sent) * 1e3


@contextmanager
def serving(command: list[str], url: str) -> Iterator[float]:
    """Runs a server for the length of the block. Gives the seconds from its start until /health answered 200."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        yield time.perf_counter() - started
                        return
                time.sleep(0.25)
            raise SystemExit(f"{' '.join(command)} exited with {server.returncode}")
        finally:
            server.terminate()


def send_together(url: str, bodies: list[dict[str, Any]]) -> list[Stream]:
    async def send(client: httpx.AsyncClient, body: dict[str, Any]) -> Stream:
        stream = Stream(time.perf_counter())
        options = {"stream": True, "stream_options": {"include_usage": True}}
        async with client.stream("POST", url, json=body | options) as response:
            if response.is_error:
                raise SystemExit(f"{response.status_code}: {(await response.aread()).decode()}")
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    _record(stream, json.loads(line.removeprefix("data: ")))
        return stream

    async def send_all() -> list[Stream]:
        async with httpx.AsyncClient(timeout=600, limits=httpx.Limits(max_connections=None)) as client:
            return await asyncio.gather(*(send(client, body) for body in bodies))

    return asyncio.run(send_all())


def _record(stream: Stream, chunk: dict[str, Any]) -> None:
    if "error" in chunk:
        raise SystemExit(f"The stream failed: {chunk['error']}")
    for choice in chunk["choices"]:
        content = choice.get("delta", {}).get("content")
        if content or "text" in choice:
            stream.arrivals.append(time.perf_counter())
            stream.text += content or choice["text"]
    stream.timings = chunk.get("timings") or stream.timings
    stream.usage = chunk.get("usage") or stream.usage
