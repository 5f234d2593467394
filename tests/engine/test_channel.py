"""Both ends of a channel, in one process."""

import selectors
import struct
from socket import socketpair

import pytest

from pronk_engine.channel import Channel, ChannelClosed, Outbox, stay_awake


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


def test_staying_awake_ends_in_time_or_with_a_message_that_it_leaves_unread(monkeypatch) -> None:
    near, far = map(Channel, socketpair())
    selector = selectors.PollSelector()
    selector.register(far, selectors.EVENT_READ)
    busy = iter([True, False, False])

    monkeypatch.setattr("pronk_engine.channel.AWAKE_SECONDS", 0.01)
    stay_awake(selector)
    monkeypatch.setattr("pronk_engine.channel.AWAKE_SECONDS", 1e6)
    stay_awake(selector, lambda: next(busy, None) is None and near.send(7))

    assert far.receive(int) == 7
    near.close()
    far.close()
