"""`pronk serve` on one core, with a script in place of the scheduler and the ranks. `streams.py` starts it.

Usage: python benchmarks/paced_server.py FOLDER CORE STEP_SECONDS [arguments of pronk serve]
"""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from unittest.mock import patch

import msgspec

from pronk_engine import Capacity, EngineError, Output, Prefill, Stats
from pronk_engine.messages import Abort, Command, Report, Submit
from pronk_server.cli import main


class PacedChildren:
    """Stands in for the engine's processes: one report a step, with the script's next token for every request.

    Steps keep to the clock, however late the server is in taking them. A request's `seed` is the step that it starts
    at, counted from the zero of `time.monotonic()`, so its client knows when each token is due. A request with no seed
    gets one token at once.
    """

    def __init__(self, script: list[int], vocab_size: int, step_seconds: float) -> None:
        self.capacity = Capacity(
            max_model_len=2**17,
            max_num_seqs=2**12,
            max_num_batched_tokens=2**14,
            page_size=128,
            pages=2**16,
            stateful=False,
            snapshots=0,
            steps_in_flight=2,
            vocab_size=vocab_size,
            eos_token_ids=(script[-1],),
        )
        self._script = script
        self._step_seconds = step_seconds
        self._step = 0
        self._starts: dict[int, int] = {}
        self._commands: SimpleQueue[Command | None] = SimpleQueue()

    def open_outbox(self) -> "PacedChildren":
        return self

    def put(self, commands: list[Command]) -> None:
        for command in commands:
            self._commands.put(command)

    def receive(self) -> Report:
        # The real reports are decoded in this process, so these are too.
        report = Report(self._next_outputs(), Stats(running=len(self._starts)))
        return msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report)

    def kill(self, failure: str | None = None) -> None:
        self._commands.put(None)

    close = kill

    def _next_outputs(self) -> list[Output]:
        with suppress(Empty):
            while True:
                wait = max(0, self._step * self._step_seconds - time.monotonic()) if self._starts else None
                match self._commands.get(timeout=wait):
                    case None:
                        raise EngineError("The engine was closed.")
                    case Abort(request_id):
                        self._starts.pop(request_id, None)
                    case Submit(request_id, _, sampling) if sampling.seed is None:
                        return [self._output(request_id, 0, "length")]
                    case Submit(request_id, _, sampling):
                        self._step = min(self._step, sampling.seed) if self._starts else sampling.seed
                        self._starts[request_id] = sampling.seed
        outputs, last = [], len(self._script) - 1
        for request_id, start in list(self._starts.items()):
            if (position := self._step - start) >= 0:
                outputs.append(self._output(request_id, position, "stop" if position == last else None))
            if position == last:
                del self._starts[request_id]
        self._step += 1
        return outputs

    def _output(self, request_id: int, position: int, finish_reason: str | None) -> Output:
        prefill = None if position else Prefill(now := time.monotonic(), now, 0, 0.0, None)
        return Output(request_id, self._script[position], None, finish_reason, prefill)


if __name__ == "__main__":
    folder, core, step_seconds, *arguments = sys.argv[1:]
    os.sched_setaffinity(0, {int(core)})
    logging.basicConfig(filename=Path(folder, "log"))  # the line for each request is written, but not to the terminal
    children = PacedChildren(**json.loads(Path(folder, "script.json").read_text()), step_seconds=float(step_seconds))
    with patch("pronk_engine.engine.Children", lambda config, progress: children):
        main(["serve", *arguments])
