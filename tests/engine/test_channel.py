"""Both ends of a channel, in one process."""

import struct
from socket import socketpair

import pytest

from pronk_engine.channel import Channel, ChannelClosed, Outbox


def test_an_outbox_keeps_the_order_of_messages_that_nobody_is_reading_yet() -> None:
    near, far = map(Channel, socketpair())
    outbox = Outbox(near)
    messages = [bytes([index]) * size for index, size in enumerate([1, 2**22, 0, 5, 2**20, *[100] * 200])]

    for _ in range(3):
        for message in messages:
            outbox.put(message)
        assert [far.receive(bytes) for _ in messages] == messages

    far.close()
    outbox.put(b"lost")
    outbox.close()
    near.close()


def test_an_end_that_closes_within_a_message_is_reported() -> None:
    near, far = socketpair()
    with near:
        near.sendall(struct.pack("Q", 100) + b"less")
    channel = Channel(far)

    with pytest.raises(ChannelClosed):
        channel.receive(bytes)
    with pytest.raises(ChannelClosed):
        channel.send(b"")
    channel.close()
