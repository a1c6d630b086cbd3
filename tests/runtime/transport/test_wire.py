"""Messages between hosts arrive whole, on sockets taken over from Dask, and a broken wire leaves nobody waiting."""

import logging
import socket
import ssl
import subprocess
import threading
from concurrent.futures import Future as Promise
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, Security

import locograd as lg
from locograd import nn, optim
from locograd._runtime.dask import adapter, sockets
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.transport.rounds import MessageId, Receive, Round, arrays_in
from locograd._runtime.transport.wire import _MAY_GATHER, Wire
from tests.runtime.faults import network, table
from tests.support import count_open, eventually, plain_step

NAME = MessageId(step=3, sender=0, tag=5, label=1)
ROLES = ("client", "scheduler", "worker")
MORE_THAN_A_SOCKET_HOLDS = 32 << 20


def wire_threads():
    return sum(thread.name == "locograd-wire" for thread in threading.enumerate())


@pytest.fixture
def ends():
    """Of a connection. The test fails if it leaves them open, or anything else."""
    before = count_open("socket:"), count_open("eventpoll"), wire_threads()
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(False)
    yield pair
    assert [end.fileno() for end in pair] == [-1, -1]
    assert np.all(np.array([count_open("socket:"), count_open("eventpoll"), wire_threads()]) <= before)


def wire_to(connection, inbox=None):
    opening = Promise()
    opening.set_result(connection)
    return closing(Wire(lambda _: opening, lambda *message: inbox.append(message), lambda: None))


def test_messages_of_any_layout_and_size_arrive_whole_and_in_order(ends):
    random, inbox = np.random.default_rng(0), []
    large = random.normal(size=(700, 301))
    messages = [
        [large, np.array(2.5, "float16"), large.T, np.empty((0, 3)), large[::-3, 1::2] > 0, large[5:600]],
        [],
        [np.broadcast_to(np.uint8(7), (333, 999))],
        *([random.integers(0, 99, size, "int8")] for size in random.integers(0, 1 << 17, 30)),
    ]
    with wire_to(ends[0]) as sender, wire_to(None, inbox) as receiver:
        receiver.adopt(0, ends[1])
        for label, arrays in enumerate(messages):
            sender.send([1], NAME._replace(label=label), arrays)
        eventually(lambda: len(inbox) == len(messages))
        assert not sender.is_sending()
    for label, (arrays, (name, message)) in enumerate(zip(messages, inbox, strict=True)):
        assert name == NAME._replace(label=label)
        for sent, received in zip(arrays, arrays_in(message, tuple((x.shape, x.dtype) for x in arrays)), strict=True):
            np.testing.assert_array_equal(received, sent, strict=True)


@pytest.fixture
def over_tcp():
    """A wire, and the exchange that it sends to. Only TCP lets bytes gather."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        pair = socket.create_connection(server.getsockname()), server.accept()[0]
    for end in pair:
        end.setblocking(False)
    with wire_to(pair[0]) as sender, closing(Exchange(SimpleNamespace(address="b"), "", ["a", "b"], False)) as exchange:
        exchange.wire.adopt(0, pair[1])
        exchange.begin(NAME.step)
        eventually(lambda: not _MAY_GATHER or pair[1].getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) > 1)
        yield sender, exchange, pair[1]


def round_of(array):
    return Round([], [Receive(0, NAME.label, ((array.shape, array.dtype),))])


def test_a_short_message_stays_in_the_socket_until_the_step_looks_for_it(over_tcp):
    (sender, exchange, connection), array = over_tcp, np.arange(1000)
    sender.send([1], NAME, [array])
    if _MAY_GATHER:
        eventually(lambda: any_waiting(connection))
        assert exchange.collect(NAME.tag, round_of(array)) is None
    eventually(exchange.poll)
    np.testing.assert_array_equal(exchange.collect(NAME.tag, round_of(array)), [[array]])


def test_a_long_message_does_not_wait_for_a_busy_step(over_tcp):
    sender = over_tcp[0]
    sender.send([1], NAME, [np.zeros(2 * MORE_THAN_A_SOCKET_HOLDS, np.uint8)])
    eventually(lambda: not sender.is_sending())


@pytest.mark.parametrize("size", [0, 100, 3 << 20])
def test_a_waiting_step_is_woken_by_a_message_of_any_size_and_by_its_peers_end(size, over_tcp):
    (sender, exchange, _), array = over_tcp, np.ones(size, np.uint8)

    def receive(meanwhile, *arguments):
        (late := threading.Timer(0.02, meanwhile, arguments)).start()
        try:
            while not (arrays := exchange.collect(NAME.tag, round_of(array))):
                exchange.wait()
        finally:
            late.join()
        return arrays[0][0]

    for _ in range(2):
        assert receive(sender.send, [1], NAME, [array]).sum() == size
    with pytest.raises(lg.LocaleLostError, match="closed the connection"):
        receive(sender.close)


def test_a_message_of_another_length_than_the_plans_is_refused():
    with pytest.raises(ValueError, match="64 bytes came where the plan has one of 128"):
        arrays_in(np.zeros(64, np.uint8), (((9,), np.dtype("float64")),))


def test_a_wire_closes_in_the_middle_of_a_message_and_its_peer_gets_none_of_it(ends):
    inbox = []
    with wire_to(ends[0]) as sender:
        sender.send([1], NAME, [np.zeros(MORE_THAN_A_SOCKET_HOLDS, np.uint8)])
        eventually(lambda: any_waiting(ends[1]))
        assert sender.is_sending()
    with wire_to(None, inbox) as receiver:
        receiver.adopt(0, ends[1])
        eventually(lambda: 0 in receiver.silent)
    assert not inbox


def any_waiting(connection):
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False


def test_a_peer_that_goes_while_it_is_sent_to_is_unreachable(ends):
    with wire_to(ends[0]) as sender:
        sender.send([1], NAME, [np.zeros(MORE_THAN_A_SOCKET_HOLDS, np.uint8)])
        ends[1].close()
        eventually(lambda: 1 in sender.unreachable)


def test_a_connection_that_comes_after_the_end_is_closed(ends):
    with wire_to(None) as wire:
        pass
    for end in ends:
        wire.adopt(0, end)


def test_an_error_on_the_wires_thread_ends_the_steps_wait(ends, monkeypatch):
    def register(*_):
        raise OSError("no more sockets")

    with closing(Exchange(SimpleNamespace(address="a"), "group", ["a", "b", "c"], False)) as exchange:
        exchange.wire.adopt(1, ends[0])
        monkeypatch.setattr(exchange.wire._selector, "register", register)
        exchange.wire.adopt(2, ends[1])
        with pytest.raises(OSError, match="no more sockets"):
            exchange.wait()


@contextmanager
def apart(protocol, **options):
    """Two workers that use the wire, though they are in this process, where a test can see them."""
    options |= {"host": "127.0.0.1"} if protocol != "inproc" else {}
    options |= {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        dask.config.set({"locograd.shared-memory": False, "scheduler": None}),
        LocalCluster(n_workers=2, processes=False, protocol=f"{protocol}://", **options) as cluster,
    ):
        with Client(cluster):
            yield list(cluster.workers.values())
        eventually(lambda: not wire_threads())


def connections(worker):
    """Those on which it sends."""
    executors = adapter.service_of(worker).executors.values()
    return [end.connection for executor in executors for end in executor.exchange.wire._outbound.values()]


def losses(after_step=lambda step: None):
    (model, optimizer), (x, y), found = network(), table(), []
    for step in range(4):
        found.append(plain_step(model, optimizer, lg.tensor(x, chunks={0: 24}), y).item())
        after_step(step)
    return found


@pytest.fixture(scope="module")
def expected():
    return losses()


def test_a_tls_cluster_has_a_tls_wire_to_its_workers_own_ports(expected, tmp_path):
    subprocess.run([Path(lg.__file__).parents[1] / "cluster/make-certificates.sh", tmp_path], check=True)
    files = {f"tls_{role}_{kind}": str(tmp_path / f"{kind}.pem") for role in ROLES for kind in ("key", "cert")}
    with apart("tls", security=Security(require_encryption=True, tls_ca_file=str(tmp_path / "ca.pem"), **files)) as two:
        np.testing.assert_allclose(losses(), expected, rtol=1e-12)
        for worker, peer in (two, two[::-1]):
            [connection] = connections(worker)
            assert isinstance(connection, ssl.SSLSocket) and connection.getpeercert()
            assert connection.getpeername()[1] == peer.port


def test_a_protocol_without_sockets_sends_by_dasks_comms(expected):
    with apart("inproc") as two:
        np.testing.assert_allclose(losses(), expected, rtol=1e-12)
        assert not any(map(connections, two))


def test_a_connection_that_breaks_between_live_workers_costs_only_time(expected):
    with apart("tcp") as two:
        broken = []

        def break_it(step):
            if step == 1:
                broken.extend(connections(two[0]))
                broken[0].shutdown(socket.SHUT_RDWR)

        np.testing.assert_allclose(losses(break_it), expected, rtol=1e-12)
        assert connections(two[0]) and connections(two[0]) != broken
        with pytest.raises(ConnectionRefusedError, match="process group"):
            sockets.open_to(two[0], two[1].address, group="none of theirs", sender=0).result(10)


def test_an_ops_error_is_not_taken_for_a_lost_worker():
    opened = []

    class Failing(lg.Op):
        signature = "ij->ij"

        def forward(self, xp, x):
            if x[0, 0] < 0:
                raise ZeroDivisionError
            return x

    with apart("tcp") as two:
        model, x = nn.Linear(3, 2), np.ones((4, 3), "float32")
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        plain_step(model, optimizer, Failing()(lg.tensor(x, chunks={0: 2})), np.zeros(4, int)).item()
        for worker in two:
            opened += connections(worker)
        x[2:] = -1
        with pytest.raises(ZeroDivisionError):
            plain_step(model, optimizer, Failing()(lg.tensor(x, chunks={0: 2})), np.zeros(4, int)).item()
        eventually(lambda: [connection.fileno() for connection in opened] == [-1, -1])
