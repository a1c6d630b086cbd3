"""The message for a step that repeats a plan on its own results. One serial number names all of the state."""

import pickle
from typing import Any, NamedTuple

from locograd._runtime.common.messages import ResidentId, StepRequest


class StepTemplate(NamedTuple):
    """What all the repeats of a plan have in common, on one worker."""

    plan: int
    fetched: int
    arguments: bytes
    given: dict[int, ResidentId]
    carried: dict[int, int]  # for an input piece, the piece of the step before


class RepeatRequest(NamedTuple):
    """It is unpickled as an ordinary `StepRequest`, so that the work for each array falls to the workers."""

    template: bytes
    number: int
    serial: int
    previous: int  # the serial number of the step before
    arguments: bytes

    def __reduce__(self) -> Any:
        return _step_request, tuple(self)


def _step_request(template: bytes, number: int, serial: int, previous: int, arguments: bytes) -> StepRequest:
    plan, fetched, common, given, carried = pickle.loads(template)
    given |= {piece: (previous, result) for piece, result in carried.items()}
    return StepRequest(number, plan, None, None, serial, fetched, common + arguments, given)
