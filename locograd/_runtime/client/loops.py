"""Runs long scans, and their backward passes, in blocks of a few iterations that share one plan.

The backward pass needs the states in reverse. It keeps those at the start of each block if they fit. Otherwise it keeps
some as checkpoints, and recomputes the rest: about the square root of their number, or a higher root to save memory.
A while loop is run step by step, which finds its length. Its derivatives are then those of a scan.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from math import ceil, inf, log2

from dask.utils import format_bytes

from locograd._autodiff.call import Pullback, innermost
from locograd._autodiff.deferred import LONG_SCANS, bundle_node, defer
from locograd._autodiff.loop import LONGEST_UNROLLED, Condition, GivenCondition, Loop, While
from locograd._autodiff.tracing import Body
from locograd._base.dtypes import INEXACT, INT64, accumulator
from locograd._base.errors import MemoryBudgetError
from locograd._base.progress import ProgressIndicator
from locograd._graph import Node, Spec, apply, recording, topological
from locograd._graph.bundle import Bundle, Member
from locograd._ops.layout import detach, layout_like, with_layout
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import fill_with, reshape
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.reductions.reduce import reduce
from locograd._ops.sources import input_node, literal
from locograd._plan.key import Machine
from locograd._runtime.client.loop_layout import layout_without_halos
from locograd._runtime.client.pipeline import Pipeline

_LONGEST_BLOCK = 32  # of light steps, for which the client's work on a block takes as long as the locales'
_MOST_LIGHT_OPS, _MOST_LIGHT_BYTES = 64, 8 << 20


def pending_loops(outputs: Sequence[Node]) -> dict[Node, list[Node]]:
    """The long loops that `outputs` wait for, in order, each with its results that are needed."""
    if not LONG_SCANS:
        return {}
    order, loops = topological(outputs, lambda node: () if node.is_known else node.inputs), defaultdict(list)
    for node in order:
        if isinstance(node.op, Member) and not node.is_known and node.inputs[0] in LONG_SCANS:
            loops[node.inputs[0]].append(node)
    return {node: loops[node] for node in order if node in loops}


def is_while(bundle: Node) -> bool:
    return isinstance(bundle.op, Bundle) and isinstance(innermost(bundle.op.build), While)


def loop_of(bundle: Node) -> tuple[Loop, tuple[Node, ...], Pullback | None]:
    """The loop of a long scan's bundle, the loop's inputs, and the pullback if the bundle is its gradient."""
    assert isinstance(bundle.op, Bundle)
    build = bundle.op.build
    if isinstance(build, Loop):
        return build, bundle.inputs, None
    assert isinstance(build, Pullback) and isinstance(build.build, Loop)
    return build.build, bundle.inputs[: -len(build.seeded)], build


def bytes_kept(loops: dict[Node, list[Node]]) -> int:
    """What running `loops` piles up, block by block: their results, and at most a state a block for a gradient."""
    reversed_loops = [loop for loop, _, pullback in (loop_of(x) for x in loops if not is_while(x)) if pullback]
    states = sum(spec.nbytes * (loop.length // LONGEST_UNROLLED) for loop in reversed_loops for spec in loop.carried)
    return states + sum(node.spec.nbytes for needed in loops.values() for node in needed)


def run_loops(loops: dict[Node, list[Node]], machine: Machine, pipeline: Pipeline) -> None:
    """Computes the needed results of `loops`, which then count as known."""
    reversed_too = {loop_of(bundle)[:2] for bundle in loops if not is_while(bundle) and loop_of(bundle)[2]}
    drivers: dict[tuple[Loop, tuple[Node, ...]], _Driver] = {}
    ended: dict[tuple[While, tuple[Node, ...]], tuple[int, list[Node]]] = {}

    def while_results(bundle: Node, ops: Sequence[Member]) -> list[Node]:
        assert isinstance(bundle.op, Bundle)
        build, inputs = bundle.op.build, bundle.inputs
        while isinstance(build, Pullback):
            inputs, build = inputs[: -len(build.seeded)], build.build
        assert isinstance(build, While)
        if (build, inputs) not in ended:
            driver = _Driver(replace(build.loop, length=1), inputs, machine, pipeline, at_end)
            ended[build, inputs] = driver.while_active(build.loop.length if build.is_bounded else inf)
        steps, state = ended[build, inputs]
        if build is bundle.op.build:
            return [layout_like(state[op.position], op.spec) for op in ops]
        derivative = _around(bundle.op.build, replace(build.loop, length=steps))
        if steps > LONGEST_UNROLLED and isinstance(derivative, Pullback) and isinstance(derivative.build, Pullback):
            results = derivative(*map(detach, bundle.inputs))  # more long scans, which a plan would unroll
            return [layout_like(detach(results[op.position]), op.spec) for op in ops]
        scan = bundle_node(Bundle(derivative), bundle.inputs)
        return [apply(op, scan) for op in ops]

    with ExitStack() as at_end:
        for bundle, needed in loops.items():
            ops = [node.op for node in needed if isinstance(node.op, Member)]
            if is_while(bundle):
                with recording(track=False, origin=bundle.origin):
                    for node, dist_array in zip(needed, pipeline.run(while_results(bundle, ops))[0], strict=True):
                        node.cached = dist_array
                continue
            loop, inputs, pullback = loop_of(bundle)
            with recording(track=False, origin=bundle.origin):
                driver = drivers.pop((loop, inputs), None) or _Driver(loop, inputs, machine, pipeline, at_end)
                driver.check_memory(ops, pullback)
                driver.progress = ProgressIndicator("scan's gradient" if pullback else "scan", loop.length, "step")
                with driver.progress:
                    if pullback:
                        results = driver.backward(pullback, bundle.inputs[len(inputs) :], [op.position for op in ops])
                    else:
                        results = driver.forward(ops, checkpoint=(loop, inputs) in reversed_too)
                        drivers[loop, inputs] = driver
                    dist_arrays, _ = pipeline.run([layout_like(x, op.spec) for x, op in zip(results, ops, strict=True)])
            for node, dist_array in zip(needed, dist_arrays, strict=True):
                node.cached = dist_array


def _around(build: Callable[..., Sequence[Node]], loop: Loop) -> Callable[..., Sequence[Node]]:
    """The same derivative as `build`, of `loop`."""
    return replace(build, build=_around(build.build, loop)) if isinstance(build, Pullback) else loop


def _block_length(loop: Loop, fitting: int, sharing: int) -> int:
    """Many light steps go in longer blocks, and equal ones if they can: a shorter last one needs its own plans."""
    is_light = isinstance(loop.body, Body) and len(loop.body.steps) <= _MOST_LIGHT_OPS
    is_light &= loop.step_bytes <= _MOST_LIGHT_BYTES * sharing
    if not is_light or loop.length < 8 * _LONGEST_BLOCK or fitting < _LONGEST_BLOCK:
        return min(fitting, LONGEST_UNROLLED)
    lengths = range(_LONGEST_BLOCK, _LONGEST_BLOCK * 5 // 8, -1)
    return next((steps for steps in lengths if not loop.length % steps), _LONGEST_BLOCK)


class _Driver:
    """Runs one scan, block by block, with the state on the locales."""

    progress: ProgressIndicator  # of the pass that it is making

    def __init__(
        self, loop: Loop, inputs: Sequence[Node], machine: Machine, pipeline: Pipeline, at_end: ExitStack
    ) -> None:
        self._rows_of: dict[int, Spec] = {}  # the stacked results, if it does not run in the chunks that it was given
        specs, room = tuple(node.spec for node in inputs), machine.budget // 8
        if loop.is_long_scan and (layout := layout_without_halos(loop, specs, len(machine.names), room)):
            loop, inputs = layout.loop, list(map(layout_like, inputs, layout.inputs))
            self._rows_of = dict(enumerate(layout.rows, len(loop.carried)))
        self._loop, self._machine, self._pipeline, self._at_end = loop, machine, pipeline, at_end
        self._open_chunks: dict[Node, dict[range, Node]] = {}
        self._allowance = machine.budget // 2
        sharing = len(machine.names) if any(spec.is_chunked for spec in loop.carried) else 1
        # The backward pass of a block holds all that its steps computed.
        steps = _block_length(loop, max(1, machine.budget // 8 // max(1, loop.step_bytes // sharing)), sharing)
        self._blocks = [range(i, min(i + steps, loop.length)) for i in range(0, loop.length, steps)]
        self._first = inputs[0]
        carried, scanned = len(loop.carried), loop.scanned
        ready = self._compute_if_small(inputs[1:])
        self._init, self._xs, self._captured = ready[:carried], ready[carried:][:scanned], ready[carried + scanned :]
        self._checkpoints: list[list[Node]] = []

    def check_memory(self, results: Sequence[Member], pullback: Pullback | None) -> None:
        for result in results:
            if self._bytes_per_locale(result.spec) <= self._machine.budget:
                continue
            row = (pullback.wanted[result.position] - 1 if pullback else result.position) - len(self._init)
            if row < 0:
                what, advice = "the carry", "Split it over more locales, or give them more memory"
            elif not pullback:
                what = "a result"
                advice = "Add it up in the carry instead of stacking it, or scan over fewer steps at a time"
            else:
                what = "the gradient of " + ("xs" if row < len(self._xs) else "a closed-over tensor")
                advice = (
                    "Scan over the plain data and apply the parameter inside the body: "
                    "scan(lambda c, x: f(c, x * w), init, data), not scan(f, init, data * w)"
                )
            raise MemoryBudgetError(
                f"scan: {what}, {result.spec} of {format_bytes(result.spec.nbytes)}, is held whole and does not fit "
                f"in the locales' memory. {advice}"
            )

    def forward(self, results: Sequence[Member], checkpoint: bool) -> list[Node]:
        carried = len(self._init)
        stacked = {
            result.position: self._as_run(result.position, result.spec)
            for result in results
            if result.position >= carried
        }
        columns: dict[int, list[Node]] = {position: [] for position in stacked}
        stride, state = self._strides()[0] if checkpoint else 0, self._init
        for number in range(len(self._blocks)):
            if checkpoint and number % stride == 0:
                self._checkpoints.append(state)
            values = self._advance(state, number, stacked)
            state, self.progress.done = values[:carried], self._blocks[number].stop
            for column, value in zip(columns.values(), values[carried:], strict=True):
                column.append(value)
        return [concatenate(columns[r.position], 0) if r.position in stacked else state[r.position] for r in results]

    def while_active(self, limit: float) -> tuple[int, list[Node]]:
        """The number of steps of a while loop, and its last state. One computation takes a step and tests the next."""
        spec = self._loop.body(self._first, *self._init, *self._captured)[-1].spec
        steps, state = 0, self._init
        while True:
            number = literal(steps, INT64)
            [active] = defer(Condition(self._loop.body), [number, *state, *self._captured], [spec])
            anywhere = reshape(reduce("logical_or", active, tuple(range(active.ndim))), ())
            arrays, goes_on = self._pipeline.run([active, *(state if steps else ())], anywhere)
            active, *kept = (input_node(each, each.spec) for each in arrays)
            if not goes_on or steps >= limit:
                return steps, kept or state
            inputs = [active, number, *(kept or state), *self._captured]
            state, steps = defer(GivenCondition(self._loop.body), inputs, self._loop.carried), steps + 1

    def backward(self, pullback: Pullback, seeds: Sequence[Node], positions: Sequence[int]) -> list[Node]:
        carried, scanned = len(self._init), len(self._xs)
        # Inputs are numbered from 1, after the first iteration's number; results from 0.
        floats = [i for i, spec in enumerate(self._loop.carried) if spec.dtype in INEXACT]
        others = sorted({pullback.wanted[i] for i in positions} - set(range(1 + carried)))
        wanted = (*(i + 1 for i in floats), *others)
        seeds = [layout_like(x, self._as_run(i, x.spec)) for i, x in zip(pullback.seeded, seeds, strict=True)]
        seed_of = dict(zip(pullback.seeded, self._compute_if_small(seeds), strict=True))
        stacked = [position for position in seed_of if position >= carried]

        totals = {i + 1: seed_of.get(i) or fill_with(0, self._loop.carried[i]) for i in floats}
        if len(self._blocks) > 2 and len(self._blocks[-1]) == len(self._blocks[0]):  # then one plan serves all blocks
            for i in others:
                if i > carried + scanned:
                    spec = self._captured[i - 1 - carried - scanned].spec
                    totals[i] = cast(fill_with(0, spec), accumulator(spec.dtype))
            totals = dict(zip(totals, self._compute_if_small(list(totals.values())), strict=True))
        columns: dict[int, list[Node]] = defaultdict(list)
        blocks = range(len(self._blocks))
        for number, state in self._states_in_reverse(blocks, self._init, self._strides(), self._checkpoints):
            self.progress.done = self._loop.length - self._blocks[number].stop
            block, inputs = self._block(state, number)
            flowing = [*(totals[i + 1] for i in floats), *self._rows([seed_of[i] for i in stacked], number)]
            build = Pullback(block, (*floats, *stacked), wanted)
            parts = defer(build, [*inputs, *flowing], [inputs[i].spec for i in wanted])
            for at, i in enumerate(wanted):
                if i > carried + scanned:  # a half-precision total would soon stop growing
                    part = cast(parts[at], accumulator(parts[at].dtype))
                    parts[at] = add(totals[i], part) if i in totals else part
            for i, value in zip(wanted, self._compute(parts), strict=True):
                if carried < i <= carried + scanned:
                    columns[i].append(value)
                else:
                    totals[i] = value
        totals.update({i: concatenate(column[::-1], 0) for i, column in columns.items()})
        given_inputs = [self._first, *self._init, *self._xs, *self._captured]
        return [cast(totals[i], given_inputs[i].dtype) for i in (pullback.wanted[at] for at in positions)]

    def _as_run(self, position: int, spec: Spec) -> Spec:
        """The spec of a result, or of its gradient, in the chunks in which the loop runs."""
        if position < len(self._loop.carried):
            return self._loop.carried[position]
        row = self._rows_of.get(position)
        return Spec.of(spec.shape, spec.dtype, (spec.chunks[0], *row.chunks)) if row else spec

    def _states_in_reverse(
        self, blocks: range, state: list[Node], strides: Sequence[int], checkpoints: list[list[Node]]
    ) -> Iterator[tuple[int, list[Node]]]:
        """Each block's number and starting state, last first. `checkpoints` may hold those at the first stride."""
        stride, starts = strides[0], blocks[:: strides[0]]
        if not checkpoints:
            checkpoints.append(state)
            for number in range(blocks.start, starts[-1]):
                state = self._advance(state, number, {})
                if (number + 1 - blocks.start) % stride == 0:
                    checkpoints.append(state)
        del state
        for start in reversed(starts):
            if stride == 1:
                yield start, checkpoints.pop()
            else:
                between = range(start, min(start + stride, blocks.stop))
                yield from self._states_in_reverse(between, checkpoints.pop(), strides[1:], [])

    def _strides(self) -> list[int]:
        """How many blocks lie between the states kept at each level, for as few levels as memory allows."""
        count, state = len(self._blocks), sum(map(self._bytes_per_locale, self._loop.carried))
        for levels in range(1, ceil(log2(count)) + 2):
            fan = ceil(count ** (1 / levels))
            if (levels * (fan - 1) + 1) * state <= self._allowance:
                return [fan**level for level in reversed(range(levels))]
        raise MemoryBudgetError(
            f"scan: its gradient needs {ceil(log2(count)) + 1} states of {format_bytes(state)} on a locale, which has "
            f"room for {format_bytes(self._allowance)}. Split the state over more locales, or give them more memory"
        )

    def _advance(self, state: list[Node], number: int, stacked: dict[int, Spec]) -> list[Node]:
        """The state after a block, and then its rows of the results `stacked`."""
        block, inputs = self._block(state, number)
        specs, rows = dict(enumerate(block.carried)), block.length
        for position, spec in stacked.items():
            specs[position] = Spec.of((rows, *spec.shape[1:]), spec.dtype, ((rows,), *spec.chunks[1:]), spec.locales)
        bundle = apply(Bundle(block), *inputs)
        return self._compute([apply(Member(*item), bundle) for item in specs.items()])

    def _block(self, state: list[Node], number: int) -> tuple[Loop, list[Node]]:
        steps = self._blocks[number]
        first = literal(int(self._first.payload) + steps.start, INT64)
        return replace(self._loop, length=len(steps), is_block=True), [
            first,
            *state,
            *self._rows(self._xs, number),
            *self._captured,
        ]

    def _rows(self, arrays: Sequence[Node], number: int) -> list[Node]:
        """The plan for slices of a chunked axis differs with the chunk, so it is kept apart from the block's."""
        parts = [self._slice_rows(array, self._blocks[number]) for array in arrays]
        if not any(array.spec.splits(0) for array in arrays):
            return parts
        return self._compute([with_layout(x, (x.shape[:1], *x.spec.chunks[1:]), x.spec.locales) for x in parts])

    def _slice_rows(self, array: Node, steps: range) -> Node:
        """The rows `steps`. A chunk that reaches beyond them stays held if it fits: its slices then share a plan."""
        is_computed = array.payload is not None or array.is_known
        if (is_computed and not array.spec.splits(0)) or not array.spec.size:
            return slice_axis(array, 0, steps)
        edges = array.spec.edges[0]
        touched = edges[bisect_right(edges, steps.start) - 1 : bisect_left(edges, steps.stop) + 1]
        spans = [range(start, stop) for start, stop in pairwise(touched) if start < stop]
        held = {span: node for span, node in self._open_chunks.pop(array, {}).items() if span in spans}
        free = self._allowance // 2 // max(len(self._xs), len(self._open_chunks) + 1)
        for span in spans:
            if span not in held and (span.start < steps.start or span.stop > steps.stop):
                chunk = slice_axis(array, 0, span)
                if sum(self._bytes_per_locale(node.spec) for node in (chunk, *held.values())) <= free:
                    [held[span]] = self._compute([chunk])
        self._open_chunks[array] = held
        if not held:
            return slice_axis(array, 0, steps)
        parts = []
        for span in spans:
            source, origin = (held[span], span.start) if span in held else (array, 0)
            rows = range(max(span.start, steps.start) - origin, min(span.stop, steps.stop) - origin)
            parts.append(slice_axis(source, 0, rows))
        return parts[0] if len(parts) == 1 else concatenate(parts, 0)

    def _bytes_per_locale(self, spec: Spec) -> int:
        return spec.nbytes // (len(spec.locales or self._machine.names) if spec.is_chunked else 1)

    def _compute(self, nodes: Sequence[Node]) -> list[Node]:
        nbytes = sum(self._bytes_per_locale(node.spec) for node in nodes)
        return [input_node(each, each.spec) for each in self._pipeline.submit(nodes, nbytes)] if nodes else []

    def _compute_if_small(self, nodes: Sequence[Node]) -> list[Node]:
        """What every block needs is computed once, unless it is too large to hold."""
        limit = self._allowance // 4
        lazy = [n for n in dict.fromkeys(nodes) if n.payload is None and self._bytes_per_locale(n.spec) <= limit]
        self._compute_small_ancestors([node for node in nodes if node not in lazy])
        held = dict(zip(lazy, self._compute(lazy), strict=True))
        return [held.get(node, node) for node in nodes]

    def _compute_small_ancestors(self, large: Sequence[Node]) -> None:
        """Otherwise each block's rows of ``x - x.mean(0)`` would cost a pass over all of `x`."""
        free, chosen = self._allowance // 4, []

        def behind(node: Node) -> Sequence[Node]:
            nonlocal free
            if node.is_known or not node.inputs:
                return ()
            # None takes over half of what is left, so that the parts of a concatenation leave some for the rest.
            if isinstance(node.op, Bundle) or node.op.cheap or 2 * self._bytes_per_locale(node.spec) > free:
                return node.inputs
            free -= self._bytes_per_locale(node.spec)
            chosen.append(node)
            return ()

        topological(large, behind)
        for node, dist_array in zip(chosen, self._pipeline.run(chosen)[0] if chosen else (), strict=True):
            # The node keeps its graph, which a gradient may need, and forgets the value: files may change.
            node.cached = dist_array
            self._at_end.callback(setattr, node, "cached", None)
