"""Turns a plan into the graph of a Dask array, which any of Dask's schedulers runs wherever it likes."""

import pickle
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, TaskRef
from dask.task_spec import Task as DaskTask
from distributed import Future

from locograd._backends.cuda import on_host
from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, Shape, edges_of, region_of, region_shape
from locograd._graph import Node
from locograd._graph.node import Origin
from locograd._ops.movement.rechunking import chunk_bytes
from locograd._ops.storage import Read, pinned
from locograd._plan import plan_for
from locograd._plan.data import Program, Task
from locograd._plan.key import Arrangement, Machine, PlanKey, Structure, describe
from locograd._runtime.client.distributed_array import DistributedArray, check_alive
from locograd._runtime.client.session import current_session
from locograd._runtime.common.execute import OpFailure, run_task
from locograd._runtime.dask_arrays.reader import Blocks, DaskReader
from locograd._runtime.dispatch import finish_loops, restore_inputs
from locograd._runtime.worker.tasks import from_resident

_Graph = dict[Any, Any]
_CHUNKS_IN_BUDGET = 16  # a task gives a sixteenth of the budget, so that each chunk is a task of its own
_THREADS = max(CPU_COUNT, 8)  # sequences of tasks that a reduction is shared among


@dataclass(frozen=True, eq=False)
class _TaskFunction:
    """One task of the plan, as a function of other tasks' dicts of pieces. Dask does not look inside it for keys."""

    task: Task
    programs: dict[int, Program]
    arguments: dict[int, Any]
    sources: list[tuple[int, int]]  # of each piece taken: which input has it, and its key there
    origins: list[Origin]

    def __call__(self, *inputs: dict[int, Array]) -> dict[int, Array]:
        pieces = {
            piece: on_host(inputs[i][name]) for piece, (i, name) in zip(self.task.takes, self.sources, strict=True)
        }
        try:
            return run_task(self.task, self.programs, pieces, self.arguments)
        except OpFailure as failure:
            error, op, origin = failure.error, failure.op, self.origins[failure.origin]
        # Raised out here, since Dask cannot pickle an error whose context holds that error.
        error.add_note(f"in {op}" + (f", recorded at {origin[0]}:{origin[1]}" if isinstance(origin, tuple) else ""))
        raise error


def as_dask_graph(node: Node) -> tuple[str, _Graph, list[Any]]:
    """The name of a Dask array with the value and chunks of `node`, its tasks, and the Dask arrays they use."""
    restore_inputs([node])
    finish_loops([node])
    structure, payloads, origins = describe([node])
    structure, payloads = _with_dask_arrays_as_inputs(structure, payloads)
    # Now, since Dask may empty the very array that is read before it runs the first task.
    payloads = [payload if isinstance(payload, DaskReader) else pinned(payload) for payload in payloads]
    specs = [form.spec for form, *_ in structure.entries]
    specs = [spec for spec in specs if spec.is_chunked] or specs
    largest = max(map(chunk_bytes, specs))
    machine = Machine(("dask",), _THREADS, _CHUNKS_IN_BUDGET * max(largest, 1))
    plan = plan_for(PlanKey(structure, machine, False, shuffles=False))

    if current_session():
        # A loader's Dask arrays are staged when first pickled. On Dask's own thread, that would deadlock its client.
        cloudpickle.dumps([payloads[slot] for slot in plan.argument_slots])

    token = uuid.uuid4().hex  # keys are never reused: the same plan may read a rewritten file
    graph: _Graph = {}
    sources: dict[int, tuple[Any, int]] = {}  # the task result that has each piece, and its key there
    for piece, (slot, index) in plan.given.items():
        key = (f"given-{token}", piece)
        sources[piece] = _add_input(payloads[slot], index, key, graph)
    for number, task in enumerate(plan.tasks):
        programs = {work.program: plan.programs[work.program] for work in task.works}
        arguments = {slot: payloads[slot] for program in programs.values() for slot, _ in program.arguments}
        position = {key: i for i, key in enumerate(dict.fromkeys(sources[piece][0] for piece in task.takes))}
        taken = [(position[sources[piece][0]], sources[piece][1]) for piece in task.takes]
        key = (f"{task.name}-{token}", number)
        graph[key] = DaskTask(key, _TaskFunction(task, programs, arguments, taken, origins), *map(TaskRef, position))
        sources.update({piece: (key, piece) for piece in task.gives})

    name, (result,), chunks = f"locograd-{token}", plan.results, node.spec.chunks
    pieces = iter(result.pieces)
    for index in np.ndindex(*map(len, chunks)):
        shape, block = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True)), (name, *index)
        if 0 in shape:
            graph[block] = DataNode(block, np.empty(shape, node.dtype))
        else:
            source, piece = sources[next(pieces)]
            graph[block] = DaskTask(block, _copy_piece, TaskRef(source), piece)
    inputs = dict.fromkeys(payloads[slot] for slot in plan.given_slots)
    for session in {value.session for value in inputs if isinstance(value, DistributedArray) and value.session}:
        keys = [key for key, task in graph.items() if isinstance(task, Future)]
        scheduler: Any = session.client.scheduler
        session.scheduler.call(scheduler.locograd_export, keys=keys)
    return name, graph, [value.array for value in inputs if isinstance(value, DaskReader)]


def _with_dask_arrays_as_inputs(structure: Structure, payloads: list[Any]) -> tuple[Structure, list[Any]]:
    """A Dask array that the tensor reads joins the graph, so that Dask schedules the two as one."""
    entries, payloads = list(structure.entries), list(payloads)
    for position, (form, inputs, tracked, known) in enumerate(entries):
        if isinstance(form.op, Read) and known is None and isinstance(reader := payloads[inputs[0]], DaskReader):
            arrangement = Arrangement(tuple(map(edges_of, reader.blocks.chunks)), None)
            entries[position], payloads[position] = (form, (), tracked, arrangement), reader
    return structure._replace(entries=tuple(entries)), payloads


def _add_input(value: DistributedArray | DaskReader, index: ChunkIndex, key: Any, graph: _Graph) -> tuple[Any, int]:
    """Adds a task to `graph` that has one chunk of an input. Returns its key, and the chunk's key in its result."""
    if isinstance(value, DaskReader):
        shape = region_shape(region_of([edges_of(sizes) for sizes in value.blocks.chunks], index))
        graph[key] = DaskTask(key, partial(_as_pieces, value.blocks, shape), TaskRef(value.blocks.key(index)))
        return key, 0
    if value.pending:
        value.pending.result()
    check_alive([value])
    if value.arrays is not None:
        graph[key] = DataNode(key, {0: on_host(value.arrays[index])})
        return key, 0
    assert value.session is not None
    session = value.session
    if source := value.resident_copy(index):  # the next training steps may drop it, so Dask takes hold of it now
        address, names = source[0], pickle.dumps({0: source[1]})
        future, piece = session.client.submit(from_resident, session.client.id, names, workers=[address], pure=False), 0
        session.wait_for_futures([future], [address], [])
    else:
        future, piece = value.future_of(index)
    graph[future.key] = future
    return future.key, piece


def _as_pieces(blocks: Blocks, shape: Shape, block: Any) -> dict[int, Array]:
    return {0: np.asarray(blocks.check(block, shape), blocks.dtype)}


def _copy_piece(pieces: dict[int, Array], piece: int) -> Array:
    return on_host(pieces[piece]).copy()  # it may be a tensor's own chunk, which nobody may change
