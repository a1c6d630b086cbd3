"""One generated loop for a chain of elementwise ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._backend import Array, Namespace
from locograd._chunks import Shape
from locograd._dtypes import HALVES, DType
from locograd._kernels.compiler import compiled_source
from locograd._ops.elementwise import FUNCTIONS, Elementwise


class Link(NamedTuple):
    """Values are numbered: first the chain's inputs, then its links."""

    function: str
    dtype: DType
    operands: tuple[int, ...]


def can_compile(op: Elementwise, operands: Sequence[DType]) -> bool:
    return FUNCTIONS[op.function].source is not None and not HALVES & {op.dtype, *operands}


class _Loops(NamedTuple):
    """How to run a chain on arrays of given shapes and strides."""

    kernel: Callable[..., None]
    shape: Shape
    order: tuple[int, ...]  # the axes, from the slowest in memory to the fastest
    back: tuple[int, ...]
    lengths: Shape
    inputs: list[tuple[tuple[Any, ...], Shape]]  # the index that undoes broadcasting, and the shape to pass


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    outputs: tuple[int, ...]
    _loops: dict[object, _Loops] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Chain, (self.links, self.outputs)

    def __call__(self, xp: Namespace, *inputs: Array) -> Array | tuple[Array, ...]:
        layout = tuple([(array.shape, array.strides) for array in inputs])
        loops = self._loops.get(layout) or self._loops.setdefault(layout, self._prepare(inputs))
        ndim = len(loops.shape)
        arguments = [
            xp.contiguous(_padded(array, ndim)[index].transpose(loops.order)).reshape(shape) if shape else array.flat[0]
            for array, (index, shape) in zip(inputs, loops.inputs, strict=True)
        ]
        results = [xp.empty(loops.lengths, self.links[i - len(inputs)].dtype) for i in self.outputs]
        loops.kernel(*loops.lengths, *arguments, *results)
        stored = [loops.shape[axis] for axis in loops.order]
        results = [result.reshape(stored).transpose(loops.back) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare(self, inputs: Sequence[Array]) -> _Loops:
        shape = np.broadcast_shapes(*(array.shape for array in inputs))
        arrays = [np.broadcast_to(array, shape) for array in inputs]
        varies = [[n > 1 and stride != 0 for n, stride in zip(shape, a.strides, strict=True)] for a in arrays]
        # Results are laid out like the first full input, so channels-last images stay that way.
        leading = max(range(len(arrays)), key=lambda i: sum(varies[i]))
        order = list(range(len(shape)))
        moving = [axis for axis in order if varies[leading][axis]]
        for slot, axis in zip(moving, sorted(moving, key=lambda a: -abs(arrays[leading].strides[a])), strict=True):
            order[slot] = axis

        # Neighbouring axes along which the same inputs vary become one loop.
        loops: list[tuple[list[bool], list[int]]] = []
        for axis in (axis for axis in order if shape[axis] != 1):
            pattern = [flags[axis] for flags in varies]
            if not loops or loops[-1][0] != pattern:
                loops.append((pattern, []))
            loops[-1][1].append(shape[axis])
        loops = loops or [([False] * len(inputs), [])]
        lengths = tuple(prod(axes) for _, axes in loops)
        indexed = [tuple(k for k, (pattern, _) in enumerate(loops) if pattern[i]) for i in range(len(inputs))]

        parameters = (
            *[("int64", 0, False)] * len(lengths),
            *((array.dtype.name, len(axes), False) for array, axes in zip(inputs, indexed, strict=True)),
            *((self.links[i - len(inputs)].dtype.name, len(lengths), True) for i in self.outputs),
        )
        return _Loops(
            compiled_source(self.source(len(lengths), indexed), parameters),
            shape,
            tuple(order),
            tuple(map(order.index, range(len(shape)))),
            lengths,
            [
                (tuple(slice(None if flag else 1) for flag in flags), tuple(lengths[k] for k in axes))
                for flags, axes in zip(varies, indexed, strict=True)
            ],
        )

    def source(self, depth: int, indexed: Sequence[tuple[int, ...]]) -> str:
        """The kernel for `depth` nested loops, in which input ``i`` varies with the loops ``indexed[i]``."""
        names = [f"a{i}" if axes else f"v{i}" for i, axes in enumerate(indexed)]
        names = [*(f"n{k}" for k in range(depth)), *names, *(f"out{i}" for i in self.outputs)]
        lines = [f"def kernel({', '.join(names)}):"]
        for k in range(depth):
            lines.append("    " * (k + 1) + f"for i{k} in range(n{k}):")
            lines += [
                "    " * (k + 2) + f"v{i} = a{i}[{', '.join(f'i{axis}' for axis in axes)}]"
                for i, axes in enumerate(indexed)
                if axes and axes[-1] == k
            ]
        indent, everywhere = "    " * (depth + 1), ", ".join(f"i{k}" for k in range(depth))
        for i, link in enumerate(self.links, len(indexed)):
            kind = "np.bool_" if link.dtype.kind == "b" else f"np.{link.dtype.name}"
            template = FUNCTIONS[link.function].source or ""
            lines.append(f"{indent}v{i} = {kind}({template.format(*(f'v{j}' for j in link.operands), T=kind)})")
        lines += [f"{indent}out{i}[{everywhere}] = v{i}" for i in self.outputs]
        return "\n".join(lines) + "\n"


def _padded(array: Array, ndim: int) -> Array:
    return array[(None,) * (ndim - array.ndim)]
