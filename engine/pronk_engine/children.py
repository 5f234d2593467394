"""Starts, hears and ends the scheduler's process and the ranks'."""

import logging
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from socket import socket, socketpair

from pronk_engine.channel import Channel, ChannelClosed, Outbox
from pronk_engine.config import EngineConfig
from pronk_engine.errors import EngineError, StartupError
from pronk_engine.messages import Event, Failed, Progress, Ready, Report, StartRank, StartScheduler
from pronk_engine.step import Capacity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    channel: Channel

    def send(self, message: object) -> None:
        with suppress(ChannelClosed):  # `Children.receive` reports the death
            self.channel.send(message)

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"{self.name} exited with status {code}."
        hint = " The machine may have run out of memory." if -code == signal.SIGKILL else ""
        return f"{self.name} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"


class Children:
    """The engine's processes, as their parent sees them. The constructor returns once all of them are warm."""

    def __init__(self, config: EngineConfig, progress: Callable[[str, int, int], None] | None) -> None:
        self._children: list[_Child] = []
        self._selector = selectors.PollSelector()
        self._folder = tempfile.TemporaryDirectory(prefix="pronk-")
        try:
            with ExitStack() as links:
                pipes = [[links.enter_context(end) for end in socketpair()] for _ in range(config.tensor_parallel_size)]
                self._scheduler = self._spawn("The scheduler", "scheduler.process", [near for near, _ in pipes])
                for rank, (_, far) in enumerate(pipes):
                    start = StartRank(config, rank, os.path.join(self._folder.name, "rendezvous"))
                    self._spawn(f"Rank {rank}", "runner.rank", [far]).send(start)
            (self.capacity,) = self._await(config.tensor_parallel_size, progress)
            policy, caching = config.scheduling_policy, config.enable_prefix_caching
            self._scheduler.send(StartScheduler(self.capacity, policy, caching, config.seed))
            self._await(1, progress)
        except BaseException:
            self.close()
            raise

    def open_outbox(self) -> Outbox:
        """The way to send the scheduler lists of commands. Call it once."""
        return Outbox(self._scheduler.channel)

    def receive(self) -> Progress | Ready | Report:
        """Waits for a message from any child. Raises EngineError when one has failed or died."""
        child: _Child = self._selector.select()[0][0].data
        try:
            event: Event = child.channel.receive(Event)
        except ChannelClosed:
            raise EngineError(child.cause_of_death()) from None
        if not isinstance(event, Failed):
            return event
        if event.traceback is None:
            raise EngineError(event.message)
        logger.error("%s failed.\n%s", child.name, event.traceback.rstrip())
        raise EngineError(f"{child.name} failed with {event.message}")

    def kill(self) -> None:
        """Ends every child, which wakes `receive`. They hold nothing that needs saving."""
        for child in self._children:
            child.process.kill()

    def close(self) -> None:
        """Ends every child and frees what they used. No thread may be in `receive`."""
        self.kill()
        for child in self._children:
            child.process.wait()
            child.channel.close()
        self._folder.cleanup()

    def _spawn(self, name: str, module: str, peers: Sequence[socket]) -> _Child:
        ours, theirs = socketpair()
        with theirs:
            descriptors = [connection.fileno() for connection in (theirs, *peers)]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"pronk_engine.{module}", *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # so that a terminal's Ctrl-C reaches the parent alone
            )
        child = _Child(name, process, Channel(ours))
        self._children.append(child)
        self._selector.register(child.channel, selectors.EVENT_READ, child)
        return child

    def _await(self, children: int, progress: Callable[[str, int, int], None] | None) -> list[Capacity]:
        ready: list[Ready] = []
        while len(ready) < children:
            try:
                event = self.receive()
            except EngineError as error:
                raise StartupError(str(error)) from None
            if isinstance(event, Ready):
                ready.append(event)
            elif isinstance(event, Progress) and progress is not None:
                progress(event.stage, event.done, event.total)
        return [event.capacity for event in ready if event.capacity is not None]
