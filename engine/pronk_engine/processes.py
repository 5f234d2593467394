"""Starts, hears and ends child processes. Another node counts as one more, which speaks for its own."""

import logging
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from socket import socket, socketpair

from pronk_engine.channel import Channel, ChannelClosed
from pronk_engine.config import EngineConfig, own_ranks
from pronk_engine.errors import EngineError
from pronk_engine.messages import Event, Failed, StartRank, Stop

logger = logging.getLogger(__name__)

_WORD_SECONDS = 0.5  # for another node to say why its ranks have gone


@dataclass(frozen=True)
class Peer:
    name: str
    channel: Channel
    process: subprocess.Popen[bytes] | None = None  # None for a node

    def send(self, message: object) -> None:
        with suppress(ChannelClosed):  # `receive` reports the death
            self.channel.send(message)

    def receive(self) -> Event:
        """Raises EngineError if the peer has died, or is a node that has failed."""
        try:
            event: Event = self.channel.receive(Event)
        except ChannelClosed:
            raise EngineError(self._cause_of_death()) from None
        if isinstance(event, Stop) and event.failure is not None:
            raise EngineError(f"{self.name} stopped: {event.failure}")
        return event

    def _cause_of_death(self) -> str:
        if self.process is None:
            return f"{self.name} has gone: it was killed, or can no longer be reached."
        code = self.process.wait()
        if code >= 0:
            return f"{self.name} exited with status {code}."
        hint = " The machine may have run out of memory." if -code == signal.SIGKILL else ""
        return f"{self.name} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"


class Processes:
    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._everyone, self._nodes = selectors.PollSelector(), selectors.PollSelector()

    def spawn(self, name: str, module: str, links: Sequence[socket]) -> Peer:
        """Runs a module of this package, and hands it the `links`, which are then closed here."""
        ours, theirs = socketpair()
        descriptors = [connection.fileno() for connection in (theirs, *links)]
        started: Future[subprocess.Popen[bytes]] = Future()
        with theirs:
            threading.Thread(target=_run, args=(module, descriptors, started), name="pronk-parent", daemon=True).start()
            process = started.result()
        self._children.append(process)
        for link in links:
            link.close()
        child = Peer(name, Channel(ours), process)
        self._everyone.register(child.channel, selectors.EVENT_READ, child)
        return child

    def start_ranks(self, config: EngineConfig, links: Sequence[socket], rendezvous: str) -> None:
        """Starts this node's ranks, each with its link to the scheduler."""
        for rank, link in zip(own_ranks(config), links, strict=True):
            self.spawn(f"Rank {rank}", "runner.rank", [link]).send(StartRank(config, rank, rendezvous))

    def add_node(self, node_rank: int, connection: socket) -> Peer:
        node = Peer(f"Node {node_rank}", Channel(connection))
        for selector in self._everyone, self._nodes:
            selector.register(node.channel, selectors.EVENT_READ, node)
        return node

    def receive(self, timeout: float | None = None) -> Event | None:
        """A message from anyone, or None after `timeout` seconds. Raises EngineError when one has failed or died."""
        if not (ready := self._everyone.select(timeout)):
            return None
        peer: Peer = ready[0][0].data
        if not isinstance(event := peer.receive(), Failed):
            return event
        if event.traceback is None:
            raise EngineError(event.message)
        # A collective fails when a rank on another node has gone. That node's word is the first cause.
        for key, _ in self._nodes.select(_WORD_SECONDS if self._nodes.get_map() else 0):
            if isinstance(word := key.data.receive(), Stop):
                return word
        logger.error("%s failed.\n%s", peer.name, event.traceback.rstrip())
        raise EngineError(f"{peer.name} failed with {event.message}")

    def kill(self, failure: str | None) -> None:
        """Tells the other nodes why, and ends every child, which wakes `receive`. They hold nothing worth saving."""
        for key in self._nodes.get_map().values():
            key.data.send(Stop(failure))
        for child in self._children:
            child.kill()

    def close(self) -> None:
        """Frees what the children used, once they are killed. No thread may be in `receive`."""
        for child in self._children:
            child.wait()
        for key in self._everyone.get_map().values():
            key.data.channel.close()


def _run(module: str, descriptors: list[int], started: Future[subprocess.Popen[bytes]]) -> None:
    """Lasts as long as the child, which the kernel kills when the thread that started it ends."""
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"pronk_engine.{module}", *map(str, (os.getpid(), *descriptors))],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # so that a terminal's Ctrl-C reaches the parent alone
        )
    except Exception as error:
        started.set_exception(error)
    else:
        started.set_result(process)
        process.wait()
