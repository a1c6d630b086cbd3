"""Turns a launch on the patches of shifted arrays into one on their sources: a patch is only an offset into one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._kernels.cpu.fused.launch import Launch, launch_for
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._kernels.fusion.patches import PatchedArray, patches_of


class _Numbered(np.ndarray[Any, Any]):
    """Its views know which source they are of. Their addresses would not tell, since sources may overlap."""

    number: int | None

    def __array_finalize__(self, parent: Any) -> None:
        self.number = getattr(parent, "number", None)


def launch_on_sources(
    ops: tuple[FusedOp, ...],
    outputs: tuple[int, ...],
    arguments: Sequence[Array | PatchedArray],
    shift: Callable[[Sequence[Array | PatchedArray]], Sequence[Array | PatchedArray]],
    threads: int,
) -> tuple[Launch, list[Array]] | None:
    """A launch for the kernel's inputs ``shift(arguments)``, and the zeros that it reads. None if it must copy.

    It takes the arguments' own patches, and then those zeros. It serves all arguments of the same layout.
    """
    sources: list[Array] = []

    def numbered(array: Array) -> Array:
        view = array.view(_Numbered)
        view.number = len(sources)
        sources.append(view)
        return view

    inputs = shift(
        [
            x._replace(patches=[(at, numbered(patch)) for at, patch in x.patches])
            if isinstance(x, PatchedArray)
            else numbered(x)
            for x in arguments
        ]
    )
    patches = [patch for value in inputs for _, patch in patches_of(value)]
    launch = launch_for(ops, outputs, inputs, threads)
    if launch is None or any(isinstance(patches[number], _Numbered) for number, _, _ in launch.copies):
        return None
    for number, index, storage in launch.copies:
        zeros, patches[number] = patches[number][index], storage.allocate(HOST)
        patches[number][...] = zeros
    padding: list[Array] = []
    numbers, offsets = [], []
    for patch in patches:
        if isinstance(patch, _Numbered) and patch.number is not None:
            numbers.append(patch.number)
            offsets.append(patch.ctypes.data - sources[patch.number].ctypes.data)
        else:
            numbers.append(len(sources) + len(padding))
            offsets.append(0)
            padding.append(patch)
    numbers += [len(sources) + len(padding) + i for i in range(len(launch.results))]
    offsets += [0] * len(launch.results)
    boxes, step = launch.boxes.copy(), launch.depth + 1
    old = launch.boxes[:, launch.depth :: step]
    boxes[:, launch.depth :: step] = np.array(numbers)[old]
    boxes[:, launch.depth + 1 :: step] += np.array(offsets)[old]
    kernel, shared = launch.bind(boxes)
    return launch._replace(kernel=kernel, shared=shared, boxes=boxes, copies=[]), padding
