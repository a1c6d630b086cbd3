"""Serializes each worker's part of a plan, in a size that does not depend on how many others there are."""

import pickle
from dataclasses import replace

import cloudpickle

from locograd._plan.data import Plan
from locograd._plan.local import LocalPlan, local_plans


def pack_parts(plan: Plan) -> list[bytes]:
    """One for each locale. Most run the same programs, which are pickled once."""
    programs: dict[frozenset[int], bytes] = {}
    packed = []
    for part in local_plans(plan):
        if (numbers := frozenset(part.programs)) not in programs:
            programs[numbers] = cloudpickle.dumps(part.programs)
        packed.append(pickle.dumps((programs[numbers], replace(part, programs={}))))
    return packed


def unpack_part(packed: bytes) -> LocalPlan:
    programs, rest = pickle.loads(packed)
    part: LocalPlan = rest
    part.programs = pickle.loads(programs)
    return part
