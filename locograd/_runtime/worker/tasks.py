"""The functions that run as Dask tasks. Each takes and returns dicts of pieces, by their numbers in the plan."""

import pickle
from functools import lru_cache, partial

from distributed import get_worker

from locograd._backends.cuda import on_host, where_it_is
from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._kernels.cuda import namespace_for
from locograd._ops.checksums import with_checksums
from locograd._plan.data import Task
from locograd._runtime.common.execute import OpFailure, run_task
from locograd._runtime.common.messages import CHECKSUM_TOPIC, unpack_arguments
from locograd._runtime.common.progress_counter import Cancelled, call_with_counter, counter_for
from locograd._runtime.dask import adapter
from locograd._runtime.worker.devices import namespace_of
from locograd._runtime.worker.memory import spill_before_task

Pieces = dict[int, Array]
_ADVICE = (
    "Dask cannot replay a tensor: call to_dask(), dask.compute or client.compute on it again, or use lg.compute, "
    "which goes on by itself"
)
_load_program = lru_cache(maxsize=128)(pickle.loads)  # each once, so that its kernels remember their loops


def run_pickled_task(blob: bytes, shared: bytes, given: bytes, *inputs: Pieces) -> Pieces:
    task: Task = pickle.loads(blob)
    programs, arguments = pickle.loads(shared)
    token, sources, (device, gpu_budget), load, folder = pickle.loads(given)
    if (is_logged := folder is not None) and folder != get_worker().local_directory:
        raise LocaleLostError(f"a chunk was lost with its worker, and Dask would compute it again unchecked. {_ADVICE}")
    if load:
        spill_before_task(*load)
    xp, places = namespace_for(device), list(zip(task.takes, *sources, strict=True))
    if xp.on_device:  # in the inputs themselves, so that what came from the host goes up only once
        xp.chunks.limit = gpu_budget
        for _, position, name in places:
            inputs[position][name] = xp.keep(inputs[position][name])
    pieces = {piece: inputs[position][name] for piece, position, name in places}
    if not xp.on_device:
        # A message may leave an array at any address, and NumPy adds up a misaligned one in another order.
        pieces = {piece: on_host(chunk) for piece, chunk in pieces.items()}
        pieces.update({piece: array.copy(order="K") for piece, array in pieces.items() if not array.flags.aligned})
    by_number = {work.program: _load_program(program) for work, program in zip(task.works, programs, strict=True)}
    run = partial(run_task, task, by_number, pieces, unpack_arguments(arguments), xp)
    try:
        made, checksums = call_with_counter(counter_for(token), with_checksums, run, is_logged)
    except (Cancelled, OpFailure):
        if not counter_for(token).is_cancelled:  # if it is, an op may have found the fragments of its shuffles gone
            raise
        return {}  # Dask would log an error, though it has been told to drop the task
    if checksums:
        get_worker().log_event(CHECKSUM_TOPIC, (token, checksums))
    with xp.computing():
        for source, _, part in task.sends:
            if made[part].nbytes < pieces[source].nbytes:  # a view would keep a chunk that Dask takes for spilled
                made[part] = made[part].copy(order="K")
        return xp.keep_all(made)


def pick(pieces: Pieces, wanted: tuple[int, ...]) -> Pieces:
    return {piece: pieces[piece] for piece in wanted}


def pick_from_all(wanted: bytes, *inputs: Pieces) -> Pieces:
    return pick({piece: array for pieces in inputs for piece, array in pieces.items()}, pickle.loads(wanted))


def from_resident(client: str, names: bytes) -> Pieces:
    service = adapter.service_of()
    try:
        arrays = {piece: service.contexts[client].held[name] for piece, name in pickle.loads(names).items()}
    except KeyError:
        raise LocaleLostError(
            f"an input was lost with its worker, or has been computed again since. {_ADVICE}"
        ) from None
    with (xp := namespace_of(service.worker)).computing():
        return xp.keep_all(arrays)


def make_resident(client: str, wanted: bytes, *inputs: Pieces) -> None:
    """`wanted` has, for each of `inputs`, the piece to hold under each name."""
    if context := adapter.service_of().contexts.get(client):  # a task that has begun outlasts its client
        for names, pieces in zip(pickle.loads(wanted), inputs, strict=True):
            context.held.update({name: where_it_is(pieces[piece]) for name, piece in names.items()})
