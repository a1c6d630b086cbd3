"""The algorithms of the collectives, for any group, sharding and layout of hosts."""

from itertools import count
from math import ceil, log2, prod

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._base.chunks import even_sizes, region_slices
from locograd._plan.data import Collective, Operand, Sharding, Task
from locograd._runtime.transport import routing
from locograd._runtime.transport.collective_schedule import schedule_of
from locograd._runtime.transport.collectives import communication_of, run_together

FLOAT = np.dtype("float64")


def shares_of(operands):
    """The tasks, and for each operand the pieces that it takes and gives, with their regions."""
    collective, tasks, numbers, pieces = Collective(tuple(operands)), {}, count(), []
    for operand in operands:
        takes, gives = {}, {}
        for sharding, regions in ((operand.before, takes), (operand.after, gives)):
            for region, rank in sharding.shards(operand.shape):
                task = tasks.setdefault(rank, Task(rank, "", collective=collective))
                regions[piece := next(numbers)] = region
                task.takes.update({piece: None}) if regions is takes else task.gives.append(piece)
        pieces.append((takes, gives))
    return list(tasks.values()), pieces


def sharded(length, locales, axis=0):
    return Sharding(locales, axis, tuple((size, 1) for size in even_sizes(length, len(locales))))


def random_operand(random, ranks):
    shape = tuple(random.integers(1, 14, random.integers(0, 4)).tolist())

    def whole_on(most):
        return Sharding(sorted(random.permutation(ranks)[: random.integers(1, most + 1)].tolist()))

    def in_shards(axis):
        """A rank may have several, or none."""
        return sharded(shape[axis], random.integers(0, ranks, random.integers(1, shape[axis] + 1)).tolist(), axis)

    axes = [*random.permutation(len(shape)).tolist(), None, None]
    combine = [None, None, "add", "add", "maximum"][random.integers(5)]
    before_axis, after_axis = (axis if random.random() < 0.6 else None for axis in axes[:2])
    if combine:
        before, after_axis = whole_on(ranks), before_axis
    else:
        before = whole_on(1) if before_axis is None else in_shards(before_axis)
    return Operand(shape, FLOAT, combine, before, whole_on(ranks) if after_axis is None else in_shards(after_axis))


@pytest.mark.parametrize("smallest_block", [16, 1 << 16])
def test_any_bucket_on_any_hosts_gives_what_numpy_does(smallest_block, monkeypatch):
    monkeypatch.setattr(routing, "_SMALLEST_BLOCK", smallest_block)
    kinds = set()
    for seed in range(60):
        random = np.random.default_rng(seed)
        ranks = int(random.integers(2, 14))
        hosts = random.integers(0, random.integers(1, ranks + 1), ranks).tolist()
        operands = [random_operand(random, ranks) for _ in range(3)]
        tasks, regions = shares_of(operands)
        pieces, expected = {}, []
        for operand, (takes, _) in zip(operands, regions, strict=True):
            terms = random.normal(size=(len(takes) if operand.combine else 1, *operand.shape))
            terms.flags.writeable = False
            expected.append(np.asarray(terms.max(0) if operand.combine == "maximum" else terms.sum(0)))
            for i, (piece, region) in enumerate(takes.items()):
                pieces[piece] = terms[i % len(terms), ...][region_slices(region)]
        given = run_together(tasks, pieces, hosts, HOST)
        with monkeypatch.context() as patch:  # as if other ranks were the quicker, and messages were copies
            patch.setattr("locograd._runtime.transport.collectives._lent", lambda array, _: array.copy())
            again = run_together(tasks[::-1], pieces, hosts, HOST)
        for operand, (_, gives), value in zip(operands, regions, expected, strict=True):
            kinds.add(operand.kind)
            for piece, region in gives.items():
                given[piece], again[piece] = given[piece][...], again[piece][...]  # joins what is still in shards
                np.testing.assert_allclose(given[piece], value[region_slices(region)], atol=1e-13, strict=True)
                assert given[piece].tobytes() == again[piece].tobytes()
            if operand.after.axis is None:
                assert len({given[piece].tobytes() for piece in gives}) == 1
    assert len(kinds) == 8


def common_operands(ranks, shape=(1024, 256)):
    everyone, rows = Sharding(range(ranks)), sharded(shape[0], range(ranks))
    return {
        "reduce-scatter": Operand(shape, FLOAT, "add", everyone, rows),
        "all-gather": Operand(shape, FLOAT, None, rows, everyone),
        "all-reduce": Operand(shape, FLOAT, "add", everyone, everyone),
        "broadcast": Operand(shape, FLOAT, None, Sharding([1]), everyone),
    }


def test_a_sum_takes_the_place_of_a_received_term_but_never_of_a_senders_own():
    tasks, [(takes, gives)] = shares_of([common_operands(2)["all-reduce"]])
    pieces = {piece: np.full((1024, 256), piece + 1.0) for piece in takes}
    given = run_together(tasks, pieces, (0, 1), HOST)
    assert [np.unique(array).tolist() for array in (*pieces.values(), *map(given.get, gives))] == [[1], [2], [3], [3]]
    rounds, received = communication_of(tasks[0], 0, {}, (0, 1))(pieces, HOST), pieces[1].copy()
    next(rounds)
    with pytest.raises(StopIteration) as end:
        rounds.send([[received]])
    assert end.value.value[min(gives)] is received and (received == 3).all()


@pytest.mark.parametrize("hosts", [(0, 0), (0, 1)])
def test_two_ranks_need_one_round_and_no_copy_to_send(hosts):
    for task in shares_of(list(common_operands(2).values()))[0]:
        [round] = schedule_of(task, hosts).rounds
        assert (len(round.builds), len(round.sends), len(round.receives)) == (0, 1, 1)


@pytest.mark.parametrize("kind", ["reduce-scatter", "all-gather", "all-reduce", "broadcast"])
@pytest.mark.parametrize("sizes", [(4, 4), (1,) * 32, (8,) * 4, (3, 1, 5), (2,) * 7], ids=str)
def test_few_rounds_are_needed_and_no_byte_crosses_to_a_host_twice(kind, sizes):
    hosts = [host for host, size in enumerate(sizes) for _ in range(size)]
    operand, passes = common_operands(len(hosts))[kind], 1 + (kind == "all-reduce")
    crossing = 0
    for task in shares_of([operand])[0]:
        rounds = schedule_of(task, hosts).rounds
        assert len(rounds) <= passes * (1 + ceil(log2(len(sizes))))
        for peer, _, specs in (receive for round in rounds for receive in round.receives):
            crossing += (hosts[peer] != hosts[task.locale]) * sum(prod(shape) for shape, _ in specs)
    assert crossing == passes * (len(sizes) - 1) * prod(operand.shape)


def test_ranks_are_on_one_host_if_each_can_map_the_other():
    assert routing.hosts_of([{2}, {3, 4}, {0}, {1}, set()]) == (0, 1, 0, 1, 4)
