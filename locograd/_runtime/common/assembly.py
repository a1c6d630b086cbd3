"""Builds the inputs of programs from pieces, by slicing, joining or reducing them."""

from collections.abc import Mapping, Sequence

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._kernels import Gathered, PatchedArray
from locograd._plan.data import Assembly, Program


def input_for(xp: Namespace, program: Program, register: int, assembly: Assembly, pieces: Mapping[int, Array]) -> Array:
    """Its parts are joined only if some instruction cannot read them where they are."""
    if len(assembly.parts) == 1:
        piece, source, _, _ = assembly.parts[0]
        value = pieces[piece]
        is_read_as_is = type(value) is Gathered and register in program.in_shards and value.shape == assembly.shape
        return value if is_read_as_is else value[source]
    if register in program.patched and not xp.on_device and (corners := corners_of(assembly)):
        return patched(assembly, corners, pieces)
    return assemble(xp, assembly, pieces)


def corners_of(assembly: Assembly) -> list[Shape] | None:
    """The first index of each part, if there are several and they are only joined."""
    shape, _, parts = assembly
    if len(parts) < 2 or any(part.combine for part in parts):
        return None
    return [tuple(span.start for span in part.target[: len(shape)]) for part in parts]


def patched(assembly: Assembly, corners: Sequence[Shape], pieces: Mapping[int, Array]) -> PatchedArray:
    shape, dtype, parts = assembly
    patches = [(corner, pieces[part.piece][part.source]) for corner, part in zip(corners, parts, strict=True)]
    return PatchedArray(shape, dtype, patches)


def assemble(xp: Namespace, assembly: Assembly, pieces: Mapping[int, Array], out: Array = None) -> Array:
    shape, dtype, parts = assembly
    if len(parts) == 1:
        return pieces[parts[0].piece][parts[0].source]
    result = xp.empty(shape, dtype) if out is None else out
    so_far = None
    for part, following in zip(parts, (*parts[1:], None), strict=False):
        value, target = pieces[part.piece][part.source], result[part.target]
        if part.combine:
            so_far = getattr(xp, part.combine)(so_far, value, out=target)
        elif following and following.combine:
            so_far = value  # the first two terms are combined straight into the result
        else:
            target[...] = value
    return result
