"""The base class of op records, and the traits by which passes treat an op without knowing its class."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, region_shape
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._base.ranges import pack_chunks, unpack_chunks
from locograd._graph.signature import Signature

Value = TypeVar("Value")

# Values for `Op.kernel_dtypes`. A dtype that is added to the package is not compiled until it is added here.
KERNEL_FLOATS = frozenset({FLOAT32, FLOAT64})
KERNEL_NUMBERS = KERNEL_FLOATS | {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}


class Fusion(NamedTuple):
    """An op's role in a fused kernel. A shift, such as a roll, is not computed: the kernel reads through it."""

    role: Literal["map", "reduce", "shift"] | None = None
    function: str = ""  # the elementwise function that a map applies, or that a reduce folds `axes` with
    axes: tuple[int, ...] = ()
    cost: int = 1  # of a map, in additions; a cheap one is recomputed by each kernel that reads it


def trait(method: Callable[[Any], Value]) -> Value:
    """Declares a trait that depends on an op's parameters. It is computed once."""
    return cast(Value, cached_property(method))


class Place(NamedTuple):
    """Where the output and input chunks of one call of `forward` lie in their whole arrays."""

    output: Region
    inputs: tuple[Region, ...]

    @property
    def shape(self) -> Shape:
        return region_shape(self.output)


class Op:
    """A primitive operation. Each subclass is a frozen dataclass of static parameters, with three methods.

    ``signature(*specs)`` checks the inputs and labels their axes. ``forward(xp, *chunks)`` computes one chunk with
    the array namespace `xp`, and never writes to its inputs. ``backward(grad, out, *inputs)`` records one gradient
    node, or None, for each input; autodiff undoes broadcasting and casting. For complex values it is the plain
    transpose, with no conjugates. A composite op may instead have ``decomposed(*inputs)``, the same value from
    plainer ops, which is then what is differentiated.

    The attributes below are its traits. A subclass sets those that hold, without an annotation, so that they are
    not fields; or with `@trait` if they depend on its parameters. An op that sets none is never fused, compiled
    or taken to be linear. It must still say if it is random, touches storage or depends on its chunks.
    """

    # What it computes
    elementwise = False  # each element of the result depends on just that element of the broadcast inputs
    linear = False  # it is a linear function of its only input, so a scalar factor can move through it
    reduces = False  # it folds away the labelled axes that its result lacks
    identity = False  # its result has the values of its first input, though maybe other chunks
    alias = False  # an identity that only affects gradients, so plans drop it
    rearranges = False  # it gives the elements of its input in another shape or order
    poles: tuple[int, ...] = ()  # the inputs in which its slope is unbounded, as that of a logarithm is
    real_only = False  # it has no meaning for complex inputs, which are refused
    random = False  # it draws random numbers by each element's position in the whole array
    reads_storage = False  # so it runs on its own chunks, before they are tiled
    writes_storage = False  # so its stage has no tiles
    is_users = False  # a user wrote it: its `backward` may close over values, so it is called for every graph

    # How it is planned
    positional = False  # `forward` takes a `Place` after `xp`
    cheap = False  # a view or a constant: better recomputed than kept
    fixed_chunks = False  # its result depends on its chunks, so it runs on those, with no tiles
    is_long_scan = False  # a bundle that no plan holds: the client runs it in blocks first
    uses_all_locales = False  # it never runs in a stage that is pinned to some of them

    # How it is compiled
    fusion = Fusion()
    handwritten = False  # `_kernels/cpu` has a kernel that replaces its `forward`
    kernel_dtypes: frozenset[DType] = frozenset()  # all that its fused or hand-written kernel is known to handle
    always_compiled = False  # it does far more work than its operands' sizes show
    reads_lines = False  # its kernel reads an all-to-all's shards in place, a few lines at a time, so needs no tiles
    calls_blas = False  # so `forward` is already compiled and threaded

    # How it runs on a GPU
    array_inputs: int | None = None  # ``inputs[array_inputs:]`` are read as Python values, so they stay on the host
    copies = False  # `forward` does no arithmetic on its values, so half types are not widened for it
    checks_indices = False  # it compares its input with Python integers, which a narrow dtype may not hold
    waits = False  # `forward` waits for the device, as for a count or in a sort, so no CUDA graph can hold it
    factorises = False  # it calls a LAPACK-style solver, whose failure must be checked for

    # Each op has its own arity, which declared methods could not express.
    signature: ClassVar[Callable[..., Signature]]
    forward: ClassVar[Callable[..., Array]]
    backward: ClassVar[Callable[..., Sequence[Any]]]
    decomposed: ClassVar[Callable[..., Any]]

    @property
    def name(self) -> str:
        """What profiles, plans and errors call it: by default its class's name in snake case."""
        letters = (f"_{letter.lower()}" if letter.isupper() else letter for letter in type(self).__name__)
        return "".join(letters).lstrip("_")

    def __getstate__(self) -> dict[str, Any]:
        """It travels with every task of its stage, so its `chunks`, if it has any, go as ranges."""
        state = vars(self)
        return state | {"chunks": pack_chunks(state["chunks"])} if "chunks" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {"chunks": unpack_chunks(state["chunks"])} if "chunks" in state else state)

    def forward_at(self, place: Place) -> Callable[..., Array]:
        """A positional `forward`, for many calls at one place. It may work out now what follows from that."""
        forward = self.forward
        return lambda xp, *chunks: forward(xp, place, *chunks)

    def kernel_takes(self, operands: Sequence[DType]) -> bool:
        """Whether its kernel handles inputs of these dtypes. The others have the first one's, or are indices."""
        return operands[0] in self.kernel_dtypes

    def resized(self, shape: Shape) -> "Op":
        """This op for inputs whose labelled axes changed length, so that its result has `shape`."""
        return self
