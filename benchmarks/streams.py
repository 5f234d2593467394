"""Whether the HTTP process, on one core, keeps up with a fast engine, and what it adds to the time to first token.

Usage: python benchmarks/streams.py [--reply text|tool] [more flags for pronk serve]

The engine's processes are scripted; all that runs in the HTTP process is real. This client takes another core.
"""

import argparse
import json
import os
import re
import selectors
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from client import serving
from tokenizers import Tokenizer

from pronk_engine.hub import fetch_metadata

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
MARK = "@"  # a token that the client can count without parsing, to know how far a reply has come
PROSE = f"A springbok leaps {MARK} high into the air, and {MARK} nobody is sure why it does.\n"
CODE = f'def leap(height):  # {MARK}\n    if height < 2: {MARK}\n        print("Too low") {MARK}\n'
GLM_TAGS = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
GLM_CALL = "</think><tool_call>write<arg_key>path</arg_key><arg_value>leap.py</arg_value><arg_key>text</arg_key>"
GLM_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}<|assistant|><think>"
)
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("write", "append")]
END = b"\r\n0\r\n\r\n"  # of a chunked body


@dataclass
class Reply:
    received: bytearray = field(default_factory=bytearray)
    marks: list[float] = field(default_factory=list)  # when each arrived

    def chunks(self) -> list[dict[str, Any]]:
        return [json.loads(event) for event in re.findall(rb"data: (\{.*)", self.received)]


def prepare(folder: Path, reply: str, length: int) -> list[int]:
    """Writes a tokenizer and a script of `length` tokens. Returns the position of each mark that a reply holds."""
    source = fetch_metadata(MODEL)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    config = json.loads((source / "tokenizer_config.json").read_text())

    def tokens(text: str, count: int | None = None) -> list[int]:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return ids if count is None else list(islice(cycle(ids), count))

    if reply == "tool":
        tokenizer.add_tokens(GLM_TAGS)  # as in GLM's own vocabulary, each is one token that is not special
        config["chat_template"] = GLM_TEMPLATE
        (folder / "config.json").write_text(json.dumps({"model_type": "glm5_next"}))
        opening, ending = tokens(PROSE, length // 4) + tokens(f"{GLM_CALL}<arg_value>"), "</arg_value></tool_call>"
        script = opening + tokens(CODE, length - len(opening) - 3) + tokens(ending)
    else:
        script = tokens(PROSE, length - 1)
    script += tokens(config["eos_token"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "TokenizersBackend"}))
    (folder / "script.json").write_text(json.dumps({"script": script, "vocab_size": tokenizer.get_vocab_size()}))
    marks = [position for position, token in enumerate(script) if MARK in tokenizer.decode([token])]
    in_reasoning = [position for position in marks if reply == "tool" and position < length // 4]
    return sorted(marks + in_reasoning)  # reasoning is sent twice, under both of its names


def request(**fields: Any) -> bytes:
    chat = {"messages": [{"role": "user", "content": "Tell me about springboks."}], "stream": True}
    body = json.dumps(chat | fields | {"stream_options": {"include_usage": True}}).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def read(connection: socket.socket, reply: Reply) -> bool:
    """Takes what has arrived, and says whether the reply is complete."""
    data = connection.recv(2**16)
    reply.marks += [time.monotonic()] * data.count(MARK.encode())
    reply.received += data
    if not data or b'{"error":' in data:
        raise SystemExit(f"The request failed: {reply.received[-500:].decode()}")
    return reply.received.endswith(END)


def probe(connection: socket.socket, payload: bytes) -> tuple[float, float, float]:
    """In milliseconds: the TTFT that the client sees, the server's own figure, and the round trip of /health.

    The engine answers at once, so the first is the HTTP process's time, with the loopback's and the client's.
    """
    time.sleep(0.01)  # so that each request finds the server asleep
    sent = time.monotonic()
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: bench\r\n\r\n")
    connection.recv(2**16)
    health = time.monotonic() - sent

    time.sleep(0.01)
    reply, done, sent = Reply(), False, time.monotonic()
    connection.sendall(payload)
    while b"data: " not in reply.received:
        done = read(connection, reply)
    ttft = time.monotonic() - sent
    while not done:
        done = read(connection, reply)
    return ttft * 1e3, reply.chunks()[-2]["timings"]["ttft_ms"], health * 1e3


def read_all(connections: list[socket.socket]) -> list[Reply]:
    replies = [Reply() for _ in connections]
    with selectors.DefaultSelector() as selector:
        for connection, reply in zip(connections, replies, strict=True):
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select():
                if read(key.fileobj, key.data):
                    selector.unregister(key.fileobj)
    return replies


def spread(values: Sequence[float]) -> str:
    p99 = quantiles(values, n=100, method="inclusive")[-1]
    return f"median {median(values):.2f} ms, best {min(values):.2f}, p99 {p99:.2f}, worst {max(values):.2f}"


def measure(connections: list[socket.socket], fields: dict[str, Any], step: float, marks: list[int]) -> None:
    (server,) = psutil.Process().children()
    probes = [probe(connections[0], request(**fields, max_tokens=1)) for _ in range(220)][20:]
    ttfts, own, health = zip(*probes, strict=True)
    print(f"TTFT at the client: {spread(ttfts)}")
    print(f"TTFT by the server's timings: {spread(own)}")
    print(f"/health, which shows what waking a process costs here: {spread(health)}")

    first_step = int((time.monotonic() + 1 + len(connections) / 100) / step)  # by when all have been submitted
    for connection in connections:
        connection.sendall(request(**fields, seed=first_step))
    time.sleep(first_step * step - time.monotonic())
    server_before, client_before = sum(server.cpu_times()[:2]), time.process_time()
    replies = read_all(connections)
    seconds = time.monotonic() - (first_step - 1) * step
    cpu, client_cpu = sum(server.cpu_times()[:2]) - server_before, time.process_time() - client_before

    streams = [reply.chunks() for reply in replies]
    tokens = sum(chunks[-1]["usage"]["completion_tokens"] for chunks in streams)
    lags = [
        (arrived - (first_step + position) * step) * 1e3
        for reply in replies
        for position, arrived in zip(marks, reply.marks, strict=True)
    ]
    print(f"{len(replies)} streams: {tokens / seconds:,.0f} tokens/s, of {len(replies) / step:,.0f} offered")
    print(f"HTTP process: {cpu / seconds:.0%} of its core, {cpu / tokens * 1e6:.1f} µs of CPU a token")
    print(f"Lag from a token's step to the client: {spread(lags)}")
    kinds = sorted({kind for chunk in streams[0][1:-1] for kind in chunk["choices"][0]["delta"]})
    print(f"Deltas held {', '.join(kinds)}. The client used {client_cpu / seconds:.0%} of its core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--reply", choices=("text", "tool"), default="text", help="tool: reasoning, then a GLM call")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rate", type=float, default=20_000, help="tokens a second, over all streams")
    parser.add_argument("--tokens", type=int, default=1000, help="in each reply")
    args, flags = parser.parse_known_args()
    if args.streams < 1 or args.rate <= 0 or args.tokens < 100:
        parser.error("--streams and --rate must be above 0, and --tokens at least 100")
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("the server and the client need a core each")
    os.sched_setaffinity(0, {cores[0]})
    step = args.streams / args.rate
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        marks = prepare(Path(folder), args.reply, args.tokens)
        command = [sys.executable, str(Path(__file__).with_name("paced_server.py")), folder, str(cores[-1]), str(step)]
        stack.enter_context(serving([*command, folder, "--port", str(port), *flags], f"http://{host}:{port}"))
        connections = [stack.enter_context(socket.create_connection((host, port))) for _ in range(args.streams)]
        measure(connections, {"tools": TOOLS} if args.reply == "tool" else {}, step, marks)


if __name__ == "__main__":
    main()
