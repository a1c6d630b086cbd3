"""Plans for state that was laid out on more locales than there are now."""

import pytest

import locograd as lg
from locograd._ops.sources import input_node
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.dispatch import prepare


@pytest.mark.parametrize("left", [2, 3, 4, 5, 7])
def test_each_locale_that_is_left_updates_one_slice(left, pretend):
    pretend(left)
    spec = lg.zeros((256, 256))._node.spec
    held = DistributedArray(spec, (tuple(range(0, 257, 32)), (0, 256)), list("01234567"))
    updated = lg.Tensor(input_node(held, spec)) - lg.ones((left, 256, 256), chunks={0: 1}).sum(0)
    plan = prepare([], [updated._node], repeated=True)[0].plan
    assert sorted(plan.pieces[piece].locale for piece in plan.results[0].pieces) == list(range(left))
