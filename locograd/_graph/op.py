"""The op record: static parameters, a signature, a forward and a backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, region_shape
from locograd._graph.signature import Signature

if TYPE_CHECKING:
    from locograd._graph.node import Node


class Place(NamedTuple):
    """Where the chunks of one call of `forward` lie in their whole arrays."""

    output: Region
    inputs: tuple[Region, ...]

    @property
    def shape(self) -> Shape:
        return region_shape(self.output)


@dataclass(frozen=True)
class Op:
    """One operation. Subclasses are frozen dataclasses of static parameters, with three methods.

    ``signature(*specs)`` checks the inputs and labels their axes. ``forward(xp, *chunks)`` computes one
    chunk with the array namespace `xp`, and never writes to its inputs. ``backward(grad, out, *inputs)``
    gives one gradient node, or None, for each input; the driver undoes broadcasting and casting.

    A fused op also has ``decomposed(*inputs)``, the same value as plainer ops. Without a `backward`, that is
    what is differentiated.
    """

    positional: ClassVar[bool] = False  # `forward` takes a `Place` after `xp`
    cheap: ClassVar[bool] = False  # a view or a constant: better repeated than kept
    loads: ClassVar[bool] = False  # reads storage, so it runs on its own chunks, before they are tiled
    stores: ClassVar[bool] = False  # writes storage, so its stage has no tiles
    is_users: ClassVar[bool] = False  # its `backward` may close over values, so it is called for every graph
    fixed_chunks: ClassVar[bool] = False  # its result depends on its chunks: it runs on those, with no tiles

    if TYPE_CHECKING:
        # Each op has its own arity, which declared methods could not express.
        signature: ClassVar[Callable[..., Signature]]
        forward: ClassVar[Callable[..., Array]]
        backward: ClassVar[Callable[..., Sequence[Node | None]]]
        decomposed: ClassVar[Callable[..., Node]]

    @property
    def name(self) -> str:
        letters = (f"_{letter.lower()}" if letter.isupper() else letter for letter in type(self).__name__)
        return "".join(letters).lstrip("_")

    def resized(self, shape: Shape) -> Op:
        """This op for inputs whose labelled axes changed length, so that its result has `shape`."""
        return self
