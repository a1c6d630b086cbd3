"""The planner: a pure, cached function from a graph's structure and a cluster's shape to tasks.

`plan_for` runs the passes in order: `rewrite` simplifies the graph, `partition` splits it into stages, `codegen` makes
a program of each stage, and `schedule` makes tasks and the transfers between locales. `key` is its input, `data` its
output.
"""

from collections.abc import Sequence
from functools import lru_cache

from locograd._base.garbage import with_fewer_collections
from locograd._base.modes import in_context_copy
from locograd._graph import Node
from locograd._plan.cost import lasting_bytes, peak_bytes
from locograd._plan.data import Plan
from locograd._plan.key import PlanKey
from locograd._plan.partition.build_stages import partition
from locograd._plan.rewrite.simplify import simplify_graph
from locograd._plan.schedule.place import place
from locograd._plan.schedule.tasks import schedule


@lru_cache(maxsize=64)
@in_context_copy
def plan_for(key: PlanKey) -> Plan:
    """The plan for a graph's structure on a cluster. If it exceeds the memory budget, a frugal one is tried too."""
    outputs = simplify_graph(key)
    plan = _make_plan(outputs, key, frugal=False)
    if peak_bytes(plan) - lasting_bytes(plan) > key.machine.budget:
        # Readers that are far apart, as in x + flip(x), would make all the chunks between them wait.
        other = _make_plan(outputs, key, frugal=True)
        return other if 2 * peak_bytes(other) < peak_bytes(plan) else plan
    return plan


def _make_plan(outputs: Sequence[Node], key: PlanKey, frugal: bool) -> Plan:
    stages = partition(outputs, key, frugal)
    # A large plan is many small objects that all live on. The garbage collector would go over them again and again.
    return with_fewer_collections(lambda: schedule(stages, place(stages, outputs, key.machine), outputs, key))
