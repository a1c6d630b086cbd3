"""Two workers of one host, in this process: their outboxes and doorbells under many messages."""

import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.transport.rounds import MessageId, Receive, Round, Send
from tests.support import count_open

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this kind of shared memory")


@pytest.fixture
def pair():
    first, second = (Exchange(SimpleNamespace(address=name), "group", ["a", "b"], True) for name in "ab")
    with closing(first), closing(second):
        for exchange in (first, second):
            exchange.shared.attach([first.shared.endpoint, second.shared.endpoint])
            exchange.begin(0)
        yield first, second


def test_an_outbox_that_grows_with_each_message_keeps_them_all_and_takes_few_descriptors(pair):
    (sender, receiver), held, before = pair, [], count_open("memfd:locograd")
    for tag in range(100):
        sender.post(tag, Round([Send((1,), 0, [np.full(1 << 14, tag)])], []))
        receiver.wait()
        [[array]] = receiver.collect(tag, Round([], [Receive(0, 0, (((1 << 14,), np.dtype("int64")),))]))
        held.append(array)
    np.testing.assert_array_equal(held, np.broadcast_to(np.arange(100)[:, None], (100, 1 << 14)))
    assert count_open("memfd:locograd") - before <= 3


def test_messages_from_other_hosts_leave_room_in_a_doorbell_that_nobody_reads(pair):
    idle, peer = pair
    for tag in range(3000):
        idle.deliver(MessageId(0, 2, tag, 0), np.empty(0, np.uint8))
    peer.stop()  # so that it raises where it would wait for ever
    peer.end()
    assert idle.poll()
