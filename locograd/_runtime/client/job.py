"""A plan with the values to run it on, and the handle on a run of it."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.errors import CheckpointError, LocaleLostError
from locograd._graph import Spec
from locograd._graph.node import Origin, next_serial
from locograd._plan.data import Plan
from locograd._plan.key import PlanKey
from locograd._runtime.client.distributed_array import DistributedArray, check_alive, join_chunks
from locograd._runtime.client.files import check_workers_see
from locograd._runtime.common.execute import OpFailure

if TYPE_CHECKING:
    from locograd._runtime.client.session import Session


@dataclass
class Job:
    """The first `fetched` results go to the client; the others are kept where they are made."""

    plan: Plan
    payloads: list[Any]
    origins: list[Origin]
    specs: list[Spec]
    fetched: int
    key: PlanKey
    planned: int = field(default_factory=next_serial)

    @property
    def budget(self) -> int:
        """The bytes that it was planned for, on each locale."""
        return self.key.machine.budget

    def arguments(self) -> dict[int, Any]:
        return {slot: self.payloads[slot] for slot in self.plan.argument_slots}

    def packed_arguments(self, slots: Iterable[int]) -> bytes:
        """Arrays go as their bytes: pickling a step's many small ones would cost more than recording it."""
        arrays, objects = {}, {}
        for slot in slots:
            value = self.payloads[slot]
            if isinstance(value, np.ndarray):
                arrays[slot] = (value.shape, value.dtype, value.tobytes())
            else:
                objects[slot] = value
        return pickle.dumps((arrays, objects))

    def inputs(self) -> list[DistributedArray]:
        return [self.payloads[slot] for slot in self.plan.given_slots]

    def check_inputs(self) -> None:
        inputs = self.inputs()
        check_alive(inputs)
        if any(dist_array.moved > self.planned for dist_array in inputs):
            raise LocaleLostError("an input was computed again, on other workers, after this was planned")

    def fetched_pieces(self) -> list[int]:
        return [piece for result in self.plan.results[: self.fetched] for piece in result.pieces]

    def values(self, pieces: Mapping[int, Array]) -> list[Array]:
        return [
            join_chunks(spec.dtype, result.edges, [pieces[piece] for piece in result.pieces])
            for spec, result in zip(self.specs[: self.fetched], self.plan.results, strict=False)
        ]

    def describe_op(self, name: str, position: int) -> str:
        origin = self.origins[position]
        return f"{name}, recorded at {origin[0]}:{origin[1]}" if isinstance(origin, tuple) else name

    def fail(self, failure: BaseException, session: "Session | None" = None) -> NoReturn:
        """Raise an op's own error, with the line that recorded the op."""
        if not isinstance(failure, OpFailure):
            raise failure
        if session and isinstance(failure.error, OSError | CheckpointError):
            check_workers_see(self.payloads, session)
        error, where = failure.error, f"in {self.describe_op(failure.op, failure.origin)}"
        if len(error.args) == 1 and str(error) == error.args[0]:
            error.args = (f"{error} ({where})",)
        else:
            error.add_note(where)
        raise error from None


def unpacked_arguments(packed: bytes) -> dict[int, Any]:
    arrays, objects = pickle.loads(packed)
    return {slot: np.ndarray(*description) for slot, description in arrays.items()} | dict(objects)


@dataclass
class Execution:
    """A finished run; the resident runner's are handed out while still under way."""

    kept: list[DistributedArray]
    _values: list[Array]

    def result(self) -> list[Array]:
        """The fetched values. When this returns, the kept ones exist too."""
        return self._values

    def seconds_on_workers(self) -> float | None:
        """Once it has its result. None if the client waited for it all along, and so can time it itself."""
        return None

    def abandon(self) -> None:
        """Stop it if it is still running. What it kept must not be used."""
