"""The interpreter for one task of a plan. All three runners call `run_instructions`, so they compute alike."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from locograd._backends.cuda import where_it_is
from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.chunks import Region, region_shape, region_slices
from locograd._base.modes import call_then_undo
from locograd._graph import Place
from locograd._ops.reductions.reduce import NARROW_TERMS
from locograd._plan.data import Assembly, Export, Instruction, Program, Task, Tiling, Work
from locograd._plan.grid import Spot, region_at
from locograd._runtime.common.assembly import input_for
from locograd._runtime.common.progress_counter import count_chunks
from locograd._runtime.common.segments import Segment, uncut

_Result = TypeVar("_Result")
_blas_pools = cache(lambda: ThreadpoolController().select(user_api="blas"))
_BLAS_LOCK = threading.RLock()
_BLAS_BEFORE: dict[object, Any] = {}


class OpFailure(Exception):
    """Carries an op's error to the client, which knows the user's line for `origin`."""

    def __init__(self, op: str, origin: int, error: BaseException) -> None:
        super().__init__(op, origin, error)
        self.op, self.origin, self.error = op, origin, error


def run_task(
    task: Task,
    programs: Sequence[Program] | Mapping[int, Program],
    pieces: Mapping[int, Array],
    arguments: Mapping[int, Any],
    xp: Namespace = HOST,
) -> dict[int, Array]:
    """Returns the pieces that `task` makes. On a GPU they stay there, and value checks wait for `xp.fetch`."""
    with computing_on(xp) if task.works or xp.on_device else nullcontext():
        if xp.on_device:  # what is only passed on is not uploaded
            load = xp.asarray if task.works else where_it_is
            pieces = {piece: load(pieces[piece]) for piece in task.takes}
        given = {new: pieces[piece][index] for piece, index, new in task.sends}
        for work in task.works:
            for _ in run_work(xp, work, programs[work.program], pieces, arguments, given.__setitem__):
                pass  # all of its pieces are here
    return given


@contextmanager
def computing_on(xp: Namespace) -> Iterator[None]:
    """What `run_work` must be run in."""
    with xp.computing(), np.errstate(all="ignore"):  # masked-out NaNs and infinities are routine
        yield


def with_blas_threads(count: int, function: Callable[[], _Result]) -> _Result:
    """Limits BLAS for a call. The limit may be process-wide, so calls that overlap all restore what the first found."""
    token = object()

    def run() -> _Result:
        with _BLAS_LOCK:
            _BLAS_BEFORE[token] = next(iter(_BLAS_BEFORE.values()), None) or _blas_pools().limit()  # only notes them
            _blas_pools().limit(limits=count)
        return function()

    def restore() -> None:
        with _BLAS_LOCK:
            if token in _BLAS_BEFORE:
                with _BLAS_BEFORE[token]:  # only its exit also lets other threads set limits again
                    pass
                del _BLAS_BEFORE[token]

    return call_then_undo(restore, run)


class _Total:
    """A running reduction of partial results. It writes only to arrays that it made itself.

    A long sum in float32 is a sum of shorter sums, so that its error does not grow with its length.
    """

    def __init__(self, xp: Namespace, function: str) -> None:
        self._xp, self._function = xp, function
        self._value: Array = None
        self._terms = 0
        self._earlier: _Total | None = None

    def add(self, value: Array) -> None:
        if self._terms == NARROW_TERMS and self._function == "add" and value.dtype == np.float32:
            self._earlier = self._earlier or _Total(self._xp, "add")
            self._earlier.add(self._value)
            self._terms = 0
        if self._terms:
            out = self._value if self._terms > 1 else self._xp.empty(value.shape, value.dtype)
            value = getattr(self._xp, self._function)(self._value, value, out=out)
        self._value = value
        self._terms += 1

    def result(self) -> Array:
        if self._earlier is None:
            return self._value
        self._earlier.add(self._value)
        return self._earlier.result()


class _Results:
    """Collects a program's outputs by region: it joins their tiles, and reduces their partial results."""

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.values: dict[tuple[int, Region], Array] = {}
        self._totals: dict[tuple[int, Region], _Total] = {}

    def combine(self, key: tuple[int, Region], value: Array, function: str) -> None:
        if key not in self._totals:
            self._totals[key] = _Total(self.xp, function)
        self._totals[key].add(value)

    def final(self, key: tuple[int, Region]) -> Array:
        return self._totals[key].result() if key in self._totals else self.values[key]

    def add(self, number: int, export: Export, spot: Spot, tile: Spot, value: Array) -> None:
        region = region_at(export.view, spot)
        part = region if tile is spot else region_at(export.view, tile)
        if part != region:
            # Tiles are joined under a key of their own, then count as one result.
            whole = self.values.get((~number, region))
            if whole is None:
                whole = self.values[~number, region] = self.xp.empty(region_shape(region), export.dtype)
            whole[region_slices(part, region)] = value
            if [stop for _, stop in part] != [stop for _, stop in region]:
                return
            value = self.values.pop((~number, region))
        if export.combine:
            self.combine((number, region), value, export.combine)
        else:
            self.values[number, region] = value


def run_work(
    xp: Namespace,
    work: Work,
    program: Program,
    pieces: Mapping[int, Array],
    arguments: Mapping[int, Any],
    give: Callable[[int, Array], None],
    cut: Callable[[Program, int], list[Segment]] = uncut,
) -> Iterator[int | None]:
    """Calls `give` with each piece as soon as it is finished.

    Yields None after each segment of the program. It yields the number of a piece that it is about to read and that is
    not in `pieces` yet, and must then be resumed only when that is.
    """
    results, handover = _Results(xp), _Handover(work, program, pieces, give)
    inputs = _Inputs(xp, pieces, program)
    segments: list[Segment] = []
    for count, (spot, assemblies) in enumerate(count_chunks(work.points), 1):
        prologue, *body = segments = segments or cut(program, len(assemblies))
        inputs.move_to(assemblies)
        registers = registers_for(program, len(assemblies), argument_indices(program, spot), arguments)
        yield from inputs.load(prologue.reads, registers)
        run_instructions(xp, prologue.instructions, registers, spot)
        tiles = _tiles(program.tiling, registers, spot) if program.tiling else [(spot, registers, True)]
        for tile, local, is_last in tiles:
            for reads, instructions, exports in body:
                if reads:
                    yield from inputs.load(reads, local)
                run_instructions(xp, instructions, local, tile)
                for number in exports:
                    value = local[program.exports[number].register]
                    results.add(
                        number, program.exports[number], spot, tile, xp.asarray(value) if xp.on_device else value
                    )
                    if is_last and count == len(work.points):
                        handover.give(results, number)
                yield None
    for number in range(len(program.exports)):  # all of them, if it has no points and only adds up what it carries
        handover.give(results, number)


def argument_indices(program: Program, spot: Spot) -> list[tuple[int, Any]]:
    """The slot of each argument, and the part of it that is read at `spot`, unless it has no axes."""
    return [(slot, view and region_slices(region_at(view, spot))) for slot, view in program.arguments]


def registers_for(
    program: Program, fetched: int, indices: Sequence[tuple[int, Any]], arguments: Mapping[int, Any]
) -> list[Array]:
    registers: list[Array] = [None] * program.registers
    for register, (slot, index) in enumerate(indices, fetched):
        registers[register] = arguments[slot][index] if index else arguments[slot]
    return registers


class _Inputs:
    """Builds what a point fetches when it is first read. The next point reuses what it has in common."""

    def __init__(self, xp: Namespace, pieces: Mapping[int, Array], program: Program) -> None:
        self._xp, self._pieces, self._program = xp, pieces, program
        self._assemblies: Sequence[Assembly] = ()
        self._built: dict[int, Array] = {}

    def move_to(self, assemblies: Sequence[Assembly]) -> None:
        self._built = {id(item): self._built[id(item)] for item in assemblies if id(item) in self._built}
        self._assemblies = assemblies

    def load(self, reads: Sequence[int], registers: list[Array]) -> Iterator[int]:
        for register in reads:
            assembly = self._assemblies[register]
            if id(assembly) not in self._built:
                for part in assembly.parts:
                    if part.piece not in self._pieces:
                        yield part.piece
                self._built[id(assembly)] = input_for(self._xp, self._program, register, assembly, self._pieces)
            registers[register] = self._built[id(assembly)]


class _Handover:
    """Gives a work's pieces, one export at a time, and each only once."""

    def __init__(
        self, work: Work, program: Program, pieces: Mapping[int, Array], give: Callable[[int, Array], None]
    ) -> None:
        self._exports, self._pieces, self._give = program.exports, pieces, give
        self._gives: dict[int, list[tuple[Region, int]]] = defaultdict(list)
        self._carried: dict[int, list[tuple[Region, int]]] = defaultdict(list)
        for (number, region), piece in work.gives.items():
            self._gives[number].append((region, piece))
        for number, region, piece in work.carried:
            self._carried[number].append((region, piece))

    def give(self, results: _Results, number: int) -> None:
        # What is carried comes last, so that a total is rounded once by each task that it passes.
        for region, piece in self._carried.pop(number, ()):
            results.combine((number, region), self._pieces[piece], self._exports[number].combine or "")
        for region, piece in self._gives.pop(number, ()):
            self._give(piece, copy_if_view(results.xp, results.final((number, region))))


def _tiles(tiling: Tiling, registers: list[Array], spot: Spot) -> Iterator[tuple[Spot, list[Array], bool]]:
    """Each tile, its registers, and whether it is the last."""
    low, high, parts = spot[tiling.dim]
    low, high = low * tiling.units // parts, high * tiling.units // parts
    regions = [region_at(view, spot) for _, view in tiling.sliced]
    for start in range(low, high, tiling.step):
        span = (start, min(start + tiling.step, high), tiling.units)
        tile = (*spot[: tiling.dim], span, *spot[tiling.dim + 1 :])
        local = registers.copy()
        for (register, view), region in zip(tiling.sliced, regions, strict=True):
            if local[register] is not None:
                local[register] = local[register][region_slices(region_at(view, tile), region)]
        yield tile, local, span[1] == high


def run_instructions(xp: Namespace, instructions: Sequence[Instruction], registers: list[Array], spot: Spot) -> None:
    for name, call, inputs, outputs, views, origin, frees in instructions:
        operands = [registers[register] for register in inputs]
        if views is not None:
            regions = [region_at(view, spot) for view in views]
            operands.insert(0, Place(regions[0], tuple(regions[1:])))
        try:
            if xp.on_device:
                xp.thread.blame = partial(OpFailure, name, origin)
                result = xp.run(call, operands)
            else:
                result = call(xp, *operands)
        except OpFailure:
            raise  # of an earlier check, which this op has read
        except BaseException as error:  # an op's SystemExit would end a worker, or silently the thread of its steps
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            xp.fetch({})  # what an earlier check refuses may be the cause
            raise OpFailure(name, origin, error) from error
        if len(outputs) == 1:
            registers[outputs[0]] = result if xp.on_device else xp.asarray(result)
        else:
            for register, value in zip(outputs, result, strict=True):
                registers[register] = value
        for register in frees:
            registers[register] = None


def copy_if_view(xp: Namespace, array: Array) -> Array:
    """A piece must not pin a larger array, nor be a view of shared memory or a file, which are read-only."""
    if (xp.on_device or array.flags.writeable) and getattr(array.base, "nbytes", 0) <= array.nbytes:
        return array
    return xp.copy_of(array)
