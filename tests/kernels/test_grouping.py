"""However the planner groups random programs, each kernel keeps the rules of `FusedOp` and gives the same values.

NumPy stands in for the compiler here, which is what makes so many programs affordable.
"""

import numpy as np
import pytest

import locograd as lg
from locograd._kernels import FusedKernel, PatchedArray
from locograd._kernels.fusion.fused_op import row_axes
from locograd._ops.math.elementwise import Elementwise
from tests.support import assert_same

SHAPE = (4, 3, 9)


def interpret(kernel, xp, *inputs):
    values = [value.joined(xp) if isinstance(value, PatchedArray) else value for value in inputs]
    shape, row = np.broadcast_shapes(*(value.shape for value in values)), set(row_axes(kernel.ops, len(inputs)))
    read = {operand for op in kernel.ops for operand in op.operands}
    for function, dtype, operands, axes in kernel.ops:
        arrays = [values[i] for i in operands]
        if axes:
            assert arrays[0].shape == shape
            assert row == set(axes) if len(values) in read else row <= set(axes) or row.isdisjoint(axes)
            values.append(getattr(np, function).reduce(arrays[0], axes, dtype, keepdims=True))
        else:
            values.append(np.asarray(Elementwise(function, dtype).forward(xp, *arrays)))
    results = tuple(values[i] for i in kernel.outputs)
    return results if len(results) > 1 else results[0]


def random_results(seed):
    random = np.random.default_rng(seed)
    chunks = [None, {0: 2}, {0: 3, 2: 5}][seed % 3]
    leaves = [lg.tensor(random.standard_normal(SHAPE), chunks=chunks, requires_grad=True)]
    leaves += [lg.tensor(random.standard_normal(shape), requires_grad=True) for shape in [(9,), (3, 1), ()]]
    values, matrix = list(leaves), random.standard_normal((9, 9)) / 3

    def pick(options):
        return options[random.integers(len(options))]

    def axes():
        return pick([(2,), (2,), (1, 2), (0,), (0, 1), (1,), (0, 2), (0, 1, 2)])

    makers = [
        lambda x, y: x + y,
        lambda x, y: lg.tanh(x * y),
        lambda x, y: lg.where(x > 0.1, x, y / 2),
        lambda x, y: x - x.mean(axes(), keepdims=True),
        lambda x, y: lg.sqrt(lg.square(x).sum(axes(), keepdims=True) + 1),
        lambda x, y: lg.logsumexp(x, axes(), keepdims=True),
        lambda x, y: x.max(axes(), keepdims=True),
        lambda x, y: lg.roll(x, int(random.integers(-4, 4)), int(random.integers(3))) * y,
        lambda x, y: lg.pad(x[1:, :, :-2], ((0, 1), (0, 0), (1, 1))) - y,
        lambda x, y: lg.concatenate([x[..., 4:], x[..., :4]], 2) + 1,
        lambda x, y: x @ matrix,
    ]
    for _ in range(10):
        x = pick(values[-3:])
        values.append(pick(makers)(x if x.shape == SHAPE else x * leaves[0], pick(values)))
    lg.square(values[-1] + pick(values)).sum().backward()
    return lg.compute(values[-1], *(leaf.grad for leaf in leaves if leaf.grad is not None))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("count", [9, pytest.param(48, marks=pytest.mark.large)])
def test_random_programs(count, tiled, pretend, tune, monkeypatch):
    pretend(2)
    seeds = range(count * tiled, count * tiled + count)
    expected = [random_results(seed) for seed in seeds]
    tune(compiled=True, tiled=tiled)
    monkeypatch.setattr(FusedKernel, "__call__", interpret)
    for seed, wanted in zip(seeds, expected, strict=True):
        for result, value in zip(random_results(seed), wanted, strict=True):
            assert_same(result, value, 1e-9)
