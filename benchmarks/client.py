"""Starts a server, and times streamed requests to it from the client's side."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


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
                ready = False
                with suppress(OSError), closing(HTTPConnection(urlsplit(url).netloc, timeout=5)) as connection:
                    ready = _is_healthy(connection)
                if ready:
                    yield time.perf_counter() - started
                    return
                time.sleep(0.25)
            raise SystemExit(f"{' '.join(command)} exited with {server.returncode}")
        finally:
            server.terminate()


def send_together(url: str, bodies: list[dict[str, Any]]) -> list[Stream]:
    """Each clock starts just before the request's first byte is written, with its JSON already encoded.

    Connections are kept alive from an earlier request, as an SDK's are.
    """
    address, connected = urlsplit(url), threading.Barrier(len(bodies), timeout=60)

    def send(body: dict[str, Any]) -> Stream:
        payload = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        with closing(HTTPConnection(address.netloc, timeout=600)) as connection:
            _is_healthy(connection)
            connected.wait()
            stream = Stream(time.perf_counter())
            connection.request("POST", address.path, payload, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"{response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    _record(stream, json.loads(line.removeprefix(b"data: ")))
        return stream

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(send, bodies))


def counters(url: str) -> Counter[str]:
    """The server's metrics, each summed over its labels."""
    totals: Counter[str] = Counter()
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        for family in text_string_to_metric_families(connection.getresponse().read().decode()):
            for sample in family.samples:
                totals[sample.name] += sample.value
    return totals


def _is_healthy(connection: HTTPConnection) -> bool:
    connection.request("GET", "/health")
    response = connection.getresponse()
    response.read()
    return response.status == 200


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
