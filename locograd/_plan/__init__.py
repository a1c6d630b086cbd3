"""The planner: a pure, cached function from a graph's structure and a cluster's shape to tasks."""

from functools import lru_cache

from locograd._plan.data import Plan
from locograd._plan.key import PlanKey
from locograd._plan.partition import partition
from locograd._plan.place import place
from locograd._plan.schedule import schedule
from locograd._plan.simplify import simplified


@lru_cache(maxsize=64)
def plan_for(key: PlanKey) -> Plan:
    outputs = simplified(key)
    stages = partition(outputs, key)
    return schedule(stages, place(stages, outputs, key.machine), outputs, key)
