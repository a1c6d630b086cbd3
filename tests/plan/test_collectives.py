"""Which exchanges become collectives, and that a locale's part of a plan does not grow with the cluster."""

from itertools import accumulate, pairwise

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._base.chunks import even_sizes
from locograd._plan.cost import bytes_moved
from locograd._runtime import dispatch
from locograd._runtime.common.plan_parts import pack_parts, unpack_part
from tests.support import assert_same

VALUES = np.random.default_rng(0).normal(size=(11, 7))


def step_plan(*tensors, **options):
    return dispatch.prepare([], [tensor._node for tensor in tensors], repeated=True, **options)[0].plan


def kinds_of(plan):
    return [operand.kind for collective in plan.collectives for operand in collective.operands]


@pytest.mark.parametrize(
    ("function", "expected", "kind"),
    [
        (lambda x: x - x.sum(0), VALUES - VALUES.sum(0), "all-reduce"),
        (lambda x: x / x.max(), VALUES / VALUES.max(), "all-reduce"),
        (lambda x: x.sum(0).rechunk(2), VALUES.sum(0), "reduce-scatter"),
        (lambda x: x.sum(0) ** 2, VALUES.sum(0) ** 2, "reduce"),
        (lambda x: x[:, :1] * (x * 2).sum(1).rechunk(-1), VALUES[:, :1] * (VALUES * 2).sum(1), "all-gather"),
        (lambda x: (x * 2).rechunk((-1, 2)), VALUES * 2, "all-to-all"),
        (lambda x: (x * 2).rechunk(-1), VALUES * 2, "gather"),
    ],
)
def test_an_exchange_among_all_locales_is_a_collective_that_moves_no_more_than_transfers(
    pretend, function, expected, kind
):
    pretend(4)
    result = function(lg.tensor(VALUES, chunks={0: 3}))
    plan = step_plan(result)
    assert kind in kinds_of(plan)
    assert [task for task in plan.tasks if task.sends] == []
    assert 0 < bytes_moved(plan) <= bytes_moved(step_plan(result, may_be_resident=False))
    assert_same(dispatch.start([result._node], repeated=True).wait()[0], expected)


def test_halos_and_values_with_more_chunks_than_locales_go_by_transfers(pretend):
    pretend(4)
    x = lg.tensor(VALUES, chunks={0: 3}) * 2
    for result in (x[1:] - x[:-1], x.rechunk((-1, 1))):
        assert step_plan(result).collectives == []


def test_buckets_follow_the_order_in_which_weights_are_read_and_gradients_made(pretend):
    pretend(3)
    widths = [600, 500, 700, 400]  # each weight fills a bucket
    weights = []
    for shape in pairwise(widths):
        weights.append(lg.zeros(shape).persist())
        held = weights[-1]._node.payload
        thirds = tuple(accumulate(even_sizes(shape[0], 3), initial=0))
        held.arrangement = held.arrangement._replace(edges=(thirds, (0, shape[1])), homes=(*"012",))
        weights[-1].requires_grad = True
    value = lg.ones((6, 600), chunks={0: 2})
    for weight in weights:
        value = lg.tanh(value @ weight)
    value.sum().backward()
    plan = step_plan(*(weight - weight.grad for weight in weights))
    shapes = [weight.shape for weight in weights]
    assert [[(item.kind, item.shape) for item in collective.operands] for collective in plan.collectives] == [
        *([("all-gather", shape)] for shape in shapes),
        *([("reduce-scatter", shape)] for shape in reversed(shapes)),
    ]
    gathered = {piece for task in plan.tasks if task.collective in plan.collectives[:3] for piece in task.gives}
    results = {piece for result in plan.results for piece in result.pieces}
    updates = [task for task in plan.tasks if results.intersection(task.gives)]
    assert updates
    assert all(gathered.isdisjoint(task.takes) for task in updates)  # they read their own shards


def test_a_locales_part_of_a_step_is_the_same_size_on_any_cluster(pretend):
    model = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 3))

    def sizes(locales):
        pretend(locales)
        model.zero_grad()
        x = lg.ones((2 * locales + 1, 128)).persist().rechunk({0: (3, *[2] * (locales - 1))})
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        plan = step_plan(*(parameter - parameter.grad for parameter in model.parameters()))
        parts = pack_parts(plan)
        calls = [item.call for program in unpack_part(parts[1]).programs.values() for item in program.body]
        assert x.chunks in [getattr(getattr(call, "__self__", None), "chunks", None) for call in calls]
        return len(plan.tasks) / locales, max(map(len, parts))

    (few_tasks, few_bytes), (tasks, nbytes) = sizes(4), sizes(128)
    assert tasks <= few_tasks and nbytes < 1.03 * few_bytes


def test_weight_gradients_share_a_bucket_and_are_computed_while_batch_norms_sums_travel(pretend):
    pretend(2)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(7, 7, False), nn.BatchNorm1d(7)))).double()
    lg.sin(model(lg.tensor(VALUES, chunks={0: 6}))).sum().backward()
    grads = [layer.weight.grad * 2 for layer in model[::2]]
    plan = step_plan(*grads)
    assert [operand.shape for operand in plan.collectives[-1].operands] == [(7, 7)] * 4
    endings = [[item.name for item in program.body if item.name in ("sum", "contract")] for program in plan.programs]
    assert endings.count(["contract", "sum", "sum", "contract"]) == 3
    for result, expected in zip(dispatch.start([g._node for g in grads], repeated=True).wait(), grads, strict=True):
        assert_same(expected, result)
