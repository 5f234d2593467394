"""Typed messages between two processes."""

import threading
from multiprocessing.connection import Connection
from typing import Any

from msgspec import msgpack


class ChannelClosed(Exception):
    """The process at the other end has gone."""


class Channel:
    """One end of a two-way connection. Any thread may send; one thread receives.

    A large send blocks until the other end reads it, so of two ends that both send, one must
    send and receive on different threads.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object) -> None:
        data = msgpack.encode(message)
        try:
            with self._sending:
                self._connection.send_bytes(data)
        except OSError as error:
            raise ChannelClosed from error

    def receive(self, kind: Any) -> Any:
        """Waits for the next message, and decodes it as the type `kind`."""
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            raise ChannelClosed from error
        return msgpack.decode(data, type=kind)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
