"""Serializes each worker's part of a plan, in a size that does not depend on how many others there are."""

import io
import operator
import pickle
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import cloudpickle

from locograd._graph import Op, Spec
from locograd._plan.data import Plan
from locograd._plan.local import LocalPlan, local_plans

_SHORTEST_ENCODED = 16  # numbers in a tuple


def pack_parts(plan: Plan) -> list[bytes]:
    """One for each locale. Most run the same programs, which are pickled once."""
    programs: dict[frozenset[int], bytes] = {}
    packed = []
    for part in local_plans(plan):
        if (numbers := frozenset(part.programs)) not in programs:
            _ProgramPickler(file := io.BytesIO()).dump(part.programs)
            programs[numbers] = file.getvalue()
        packed.append(pickle.dumps((programs[numbers], replace(part, programs={}))))
    return packed


def unpack_part(packed: bytes) -> LocalPlan:
    programs, part = pickle.loads(packed)
    return replace(part, programs=pickle.loads(programs))


class _ProgramPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Ops and specs may list the sizes or the edges of all chunks. Where those are regular, it writes them as runs."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Op | Spec):
            return super().reducer_override(value)
        return tuple(map(_encoded, value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)))


class _Runs(NamedTuple):
    """Unpickles as the tuple whose differences, run-length encoded, are `steps`."""

    steps: list[tuple[int, int]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _decoded, (self.steps,)


def _encoded(value: Any) -> Any:
    if type(value) is dict:
        return {name: _encoded(item) for name, item in value.items()}
    if type(value) is not tuple:
        return value
    if len(value) < _SHORTEST_ENCODED or set(map(type, value)) != {int}:
        return tuple(map(_encoded, value))
    steps = [(step, len(list(run))) for step, run in groupby(map(operator.sub, value, (0, *value)))]
    return _Runs(steps) if 4 * len(steps) < len(value) else value


def _decoded(steps: list[tuple[int, int]]) -> tuple[int, ...]:
    return tuple(accumulate(step for step, count in steps for _ in range(count)))
