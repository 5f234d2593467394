"""Typed messages between two processes."""

import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec import msgpack

AWAKE_SECONDS = 1.0
_LENGTH = struct.Struct("Q")  # goes in front of each message


class ChannelClosed(Exception):
    """The process at the other end has gone."""


class Channel:
    """One end of a two-way connection. Any thread may send; one thread receives.

    A large send blocks until the other end reads it, so of two ends that both send, one must
    send and receive on different threads, or send through an `Outbox`.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        self._write(_frame(message))

    def receive(self, kind: Any) -> Any:
        """Waits for the next message, and decodes it as the type `kind`."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return msgpack.decode(self._read(length), type=kind)

    def close(self) -> None:
        with self._sending:
            self._socket.close()

    def _write(self, data: memoryview, flags: int = 0) -> memoryview:
        """Returns what there was no room for, which is nothing unless the flags forbid waiting."""
        try:
            with self._sending, suppress(BlockingIOError):
                while data:
                    data = data[self._socket.send(data, flags) :]
        except OSError as error:
            raise ChannelClosed from error
        return data

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                piece = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            except OSError as error:
                raise ChannelClosed from error
            if not piece:
                raise ChannelClosed
            data += piece
        return data


class Outbox:
    """Takes over a channel's sending, and never blocks. Messages keep their order; those to a closed channel are lost.

    The caller writes what fits at once, since waking a thread takes longer than that. A thread writes the rest.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._backlog: SimpleQueue[memoryview | None] = SimpleQueue()
        self._unwritten = 0  # entries of the backlog, with the one that is being written
        threading.Thread(target=self._drain, name="pronk-writer", daemon=True).start()

    def put(self, message: object) -> None:
        data = _frame(message)
        with self._lock, suppress(ChannelClosed):
            if not self._unwritten:
                data = self._channel._write(data, socket.MSG_DONTWAIT)
            if data:
                self._unwritten += 1
                self._backlog.put(data)

    def close(self) -> None:
        self._backlog.put(None)

    def _drain(self) -> None:
        while (data := self._backlog.get()) is not None:
            with suppress(ChannelClosed):
                self._channel._write(data)
            with self._lock:
                self._unwritten -= 1


def stay_awake(
    selector: selectors.BaseSelector, busy: Callable[[], object] = lambda: False, seconds: float = AWAKE_SECONDS
) -> None:
    """Polls for `seconds`, or until a message comes. A process that sleeps wakes late, and with cold caches.

    While another thread is `busy` it naps instead, or the two would fight over the interpreter's lock.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not selector.select(0.001 if busy() else 0):
        os.sched_yield()


def _frame(message: object) -> memoryview:
    data = msgpack.encode(message)
    return memoryview(_LENGTH.pack(len(data)) + data)
