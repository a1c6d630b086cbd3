"""What a runner is given, a `Job`, and what it returns, an `Execution`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from locograd._backends.namespace import Array
from locograd._base.errors import CheckpointError, LocaleLostError
from locograd._graph import Spec
from locograd._graph.node import Origin, next_serial
from locograd._plan.data import Plan
from locograd._plan.key import PlanKey
from locograd._runtime.client.distributed_array import DistributedArray, check_alive, join_chunks
from locograd._runtime.client.files import check_workers_see
from locograd._runtime.client.session import Session
from locograd._runtime.common.execute import OpFailure


@dataclass
class Job:
    """A plan with its inputs. The first `fetched` results go to the client; the others stay where they are made."""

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

    @property
    def shuffles(self) -> bool:
        """Whether it has any. Then it takes a handle on their fragments, after the payloads of its key."""
        return len(self.key.structure.entries) in self.plan.argument_slots

    @property
    def keeps(self) -> bool:
        """Whether any result stays on the locales, and so may have to be replayed."""
        return self.fetched < len(self.specs)

    def inputs(self) -> list[DistributedArray]:
        return [self.payloads[slot] for slot in self.plan.given_slots]

    def check_inputs(self, *, wait: bool = False) -> None:
        """Raises if one is lost or has moved. With `wait`, the steps that are still computing them end first."""
        inputs = self.inputs()
        for dist_array in inputs if wait else ():
            if dist_array.pending:
                dist_array.pending.result()
        check_alive(inputs)
        if any(dist_array.moved > self.planned for dist_array in inputs):
            raise LocaleLostError("an input was computed again, on other workers, after this was planned")

    def values(self, pieces: Mapping[int, Array]) -> list[Array]:
        return [
            join_chunks(spec.dtype, result.edges, [pieces[piece] for piece in result.pieces])
            for spec, result in zip(self.specs[: self.fetched], self.plan.results, strict=False)
        ]

    def describe_op(self, name: str, position: int) -> str:
        origin = self.origins[position]
        return f"{name}, recorded at {origin[0]}:{origin[1]}" if isinstance(origin, tuple) else name

    def fail(self, failure: BaseException, session: Session | None = None) -> NoReturn:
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


@dataclass
class Execution:
    """The outcome of a job. This base has finished; the resident runner's subclass may still be running."""

    kept: list[DistributedArray]
    _values: list[Array]
    checksums: bytearray = field(default_factory=bytearray)  # of what it read; filled in by the time it has finished

    def result(self) -> list[Array]:
        """The fetched values. When this returns, the kept ones exist too."""
        return self._values

    def wait(self) -> list[Array]:
        """Like `result`, but an error or Ctrl-C abandons the execution."""
        try:
            return self.result()
        except BaseException:
            self.abandon()
            raise

    def seconds_on_workers(self) -> float | None:
        """Once it has its result. None if the client waited for it all along, and so can time it itself."""
        return None

    def abandon(self) -> None:
        """Stop it if it is still running. What it kept must not be used."""
