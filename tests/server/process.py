"""Runs `pronk serve` as users do."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.server.client import COMPLETIONS, Client, eventually

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PRONK = str(Path(sys.executable).with_name("pronk"))


class Server(Client):
    def __init__(self, url, model, process, log):
        super().__init__(url, model)
        self.process = process
        self.log = log

    def wait_until_ready(self):
        assert eventually(lambda: self.process.poll() is not None or "Ready in" in self.log.read_text(), seconds=500)
        assert self.process.poll() is None, self.log.read_text()
        return self


@contextmanager
def pronk_process(log, model, *flags, prefix=()):
    command = [*prefix, PRONK, "serve", str(model), "--device", "cpu", "--port", "0", *flags]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def pronk_serve(folder, model, *flags, prefix=()):
    """Yields as soon as the server listens."""
    log = folder / "log"
    with pronk_process(log, model, *flags, prefix=prefix) as process:
        assert eventually(lambda: "/health" in log.read_text()), log.read_text()
        url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        with Server(url, str(model), process, log) as server:
            yield server


@contextmanager
def begun_stream(server, tokens):
    """Yields the events after the first."""
    body = {"prompt": [5], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        next(events)
        yield events


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def all_ended(processes):
    return not psutil.wait_procs(processes, timeout=30)[1]
