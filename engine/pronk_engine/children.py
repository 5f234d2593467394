"""The scheduler and the ranks, as the caller's process sees them."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from socket import socket, socketpair

from pronk_engine.channel import Outbox
from pronk_engine.config import EngineConfig, own_ranks
from pronk_engine.errors import EngineError, StartupError
from pronk_engine.messages import PULSE_SECONDS, Event, Progress, Pulse, Ready, Report, StartScheduler
from pronk_engine.nodes.rendezvous import Host
from pronk_engine.processes import Processes

logger = logging.getLogger(__name__)


class Children:
    """The constructor returns once all of them are warm, on every node."""

    def __init__(self, config: EngineConfig, progress: Callable[[str, int, int], None] | None) -> None:
        self._config, self._progress = config, progress
        self._processes, self._resources = Processes(), ExitStack()
        self._unready = len(own_ranks(config)) + config.nnodes - 1  # another node answers once for all its ranks
        self._silence = 0.0
        try:
            self._scheduler = self._processes.spawn("The scheduler", "scheduler.process", self._start_ranks())
            self._await()
            policy, caching = config.scheduling_policy, config.enable_prefix_caching
            self._scheduler.send(
                StartScheduler(self.capacity, policy, caching, config.seed, config.speculative_backoff)
            )
            self._unready = 1
            self._await()
        except BaseException as error:
            self.kill(str(error) if isinstance(error, Exception) else None)
            self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise

    def open_outbox(self) -> Outbox:
        """The way to send the scheduler lists of commands. Call it once."""
        return Outbox(self._scheduler.channel)

    def receive(self) -> Report:
        """Waits for the scheduler's next report. Raises EngineError when a process has failed, died or is stuck."""
        timeout = self._config.step_timeout
        while self._silence < timeout + 2 * PULSE_SECONDS:
            started = time.monotonic()
            event = self._processes.receive(PULSE_SECONDS)
            # Only time spent listening counts: a slow caller or a suspended container is no fault of theirs.
            waited = min(time.monotonic() - started, PULSE_SECONDS)
            self._silence = 0.0 if isinstance(event, Pulse) else self._silence + waited
            if isinstance(event, Report):
                return event
        raise EngineError(
            f"A rank or the scheduler has been stuck for {timeout} s. If steps are that slow, raise --step-timeout."
        )

    def kill(self, failure: str | None) -> None:
        """Ends them all, which wakes `receive`."""
        self._processes.kill(failure)

    def close(self) -> None:
        """Frees what they used, once they are killed. No thread may be in `receive`."""
        self._processes.close()
        self._resources.close()

    def _start_ranks(self) -> list[socket]:
        """Returns the scheduler's link to each rank."""
        config, keep = self._config, self._resources.enter_context
        pairs = [[keep(end) for end in socketpair()] for _ in own_ranks(config)]
        near, far = map(list, zip(*pairs, strict=True))
        if config.nnodes == 1:
            folder = keep(tempfile.TemporaryDirectory(prefix="pronk-"))
            self._processes.start_ranks(config, far, os.path.join(folder, "rendezvous"))
            return near
        host = keep(closing(Host(config)))
        self._processes.start_ranks(config, far, host.address)
        while host.missing:
            host.admit(self._processes.add_node)
            while (event := self._processes.receive(0)) is not None:
                self._note(event)
        return near + host.links

    def _await(self) -> None:
        while self._unready:
            self._note(self._processes.receive())

    def _note(self, event: Event | None) -> None:
        if isinstance(event, Ready):
            self._unready -= 1
            for level, note in event.notes:
                logger.log(level, "%s", note)
            if event.capacity is not None:
                self.capacity = event.capacity
        elif isinstance(event, Progress) and self._progress is not None:
            self._progress(event.stage, event.done, event.total)
