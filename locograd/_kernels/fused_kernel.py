"""The fused kernels that a plan holds. Calling one runs it on the CPU; a GPU compiles it from its fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Op, Place
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._kernels.fusion.patches import PatchedArray, apply_shift

if TYPE_CHECKING:
    from locograd._kernels.cpu.fused.launch import Launch

_MOST_LAUNCHES = 64  # a slice's offset is a run-time value, so there may be no end of them


@dataclass(frozen=True)
class FusedKernel:
    """Elementwise ops and reductions that run as one loop nest. `outputs` numbers values as `FusedOp` does."""

    ops: tuple[FusedOp, ...]
    outputs: tuple[int, ...]
    threads: int = 1  # that share a large call
    _launches: dict[object, "Launch | None"] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return FusedKernel, (self.ops, self.outputs, self.threads)

    def __call__(self, xp: Namespace, *inputs: Array | PatchedArray) -> Array | tuple[Array, ...]:
        arrays: list[Array] = []
        layout: list[Any] = []
        for value in inputs:
            if type(value) is np.ndarray:
                arrays.append(value)
                layout += value.shape, value.strides
            elif isinstance(value, PatchedArray):
                arrays += [patch for _, patch in value.patches]
                layout.append(tuple([(corner, patch.shape, patch.strides) for corner, patch in value.patches]))
            else:
                return self(xp, *(x if isinstance(x, PatchedArray) else np.asarray(x) for x in inputs))
        launch = self._launch(tuple(layout), inputs)
        if launch is None:
            return self(xp, *(value.joined(xp) if isinstance(value, PatchedArray) else value for value in inputs))

        for number, index, storage in launch.copies:
            source, arrays[number] = arrays[number][index], storage.allocate(xp)
            arrays[number][...] = source
        return launch.run(xp, arrays)

    def _launch(self, layout: object, inputs: Sequence[Array | PatchedArray]) -> "Launch | None":
        try:
            return self._launches[layout]
        except KeyError:
            from locograd._kernels.cpu.fused.launch import launch_for  # it imports LLVM

            launch = launch_for(self.ops, self.outputs, inputs, self.threads)
        if len(self._launches) >= _MOST_LAUNCHES:
            self._launches.clear()
        self._launches[layout] = launch
        return launch


@dataclass(frozen=True)
class ShiftedKernel:
    """A fused kernel that reads rolled, padded or concatenated arrays in place, as `PatchedArray`s.

    Values are numbered: the arguments, then the `shifts`, each an op and its operands. The place has a region
    for each of them as its inputs. `operands` are those of the kernel.
    """

    shifts: tuple[tuple[Op, tuple[int, ...]], ...]
    kernel: FusedKernel
    operands: tuple[int, ...]
    _bound: dict[Place, Callable[..., Any] | None] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return ShiftedKernel, (self.shifts, self.kernel, self.operands)

    def __call__(self, xp: Namespace, place: Place, *arguments: Array) -> Array | tuple[Array, ...]:
        if place in self._bound:  # it has come again, as in a step that is repeated
            return self.forward_at(place)(xp, *arguments)
        if len(self._bound) < _MOST_LAUNCHES:
            self._bound[place] = None
        return self._on_patches(xp, place, arguments)

    def forward_at(self, place: Place) -> Callable[..., Array | tuple[Array, ...]]:
        """For many calls at one place. Once it has seen the arguments' layout, it makes no patches of them."""
        if (forward := self._bound.get(place)) is None:
            forward = self._bound[place] = self._bind(place)
        return forward

    def _on_patches(self, xp: Namespace, place: Place, arguments: Sequence[Array]) -> Array | tuple[Array, ...]:
        return self.kernel(xp, *self._operands(xp, place, arguments))

    def _bind(self, place: Place) -> Callable[..., Array | tuple[Array, ...]]:
        count = len(place.inputs) - len(self.shifts)  # of the arguments
        starts = [i for op, operands in self.shifts if op.array_inputs for i in operands[op.array_inputs :]]
        launches: dict[object, tuple[Launch, list[Array]] | None] = {}

        def forward(xp: Namespace, *arguments: Array) -> Array | tuple[Array, ...]:
            arrays: list[Array] = []
            layout: list[Any] = [int(arguments[i]) for i in starts]
            for value in arguments:
                if type(value) is np.ndarray:
                    arrays.append(value)
                    layout += value.shape, value.strides
                elif type(value) is PatchedArray:
                    for corner, patch in value.patches:
                        arrays.append(patch)
                        layout += None, corner, patch.shape, patch.strides
                else:
                    return self._on_patches(xp, place, arguments)
            if (found := launches.get(key := tuple(layout))) is None and key not in launches:
                if len(launches) >= _MOST_LAUNCHES:
                    return self._on_patches(xp, place, arguments)
                from locograd._kernels.cpu.fused.sources import launch_on_sources

                shift = partial(self._operands, xp, place)
                found = launches[key] = launch_on_sources(
                    self.kernel.ops, self.kernel.outputs, arguments, shift, self.kernel.threads
                )
            return found[0].run(xp, arrays + found[1]) if found else self._on_patches(xp, place, arguments)

        return (
            forward if max(starts, default=0) < count else lambda xp, *arguments: self._on_patches(xp, place, arguments)
        )

    def _operands(self, xp: Namespace, place: Place, arguments: Sequence[Array]) -> list[Array | PatchedArray]:
        values, regions = list(arguments), place.inputs
        for op, operands in self.shifts:
            own = Place(regions[len(values)], tuple(regions[i] for i in operands))
            values.append(apply_shift(op, xp, own, *(values[i] for i in operands)))
        return [values[i] for i in self.operands]
