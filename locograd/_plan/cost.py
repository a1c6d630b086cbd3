"""What a plan will move and hold."""

from collections import Counter
from functools import lru_cache

from locograd._plan.data import Plan


def bytes_moved(plan: Plan) -> int:
    return sum(plan.pieces[new].nbytes for task in plan.tasks for _, _, new in task.cuttings)


def lasting_bytes(plan: Plan) -> int:
    """The most that any locale holds of the inputs and the results."""
    held: Counter[int] = Counter()
    for piece in (*plan.given, *(piece for result in plan.results for piece in result.pieces)):
        held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
    return max(held.values())


@lru_cache(maxsize=64)
def peak_bytes(plan: Plan) -> int:
    """The most that any locale holds at once, its inputs and the results included."""
    readers = plan.readers + Counter(list(plan.given))
    held = [0] * plan.locales
    for piece in plan.given:
        held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
    peak = max(held)
    for task in plan.tasks:
        for piece in task.gives:
            held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
        working = max((plan.programs[work.program].working_bytes for work in task.works), default=0)
        peak = max(peak, held[task.locale] + working, held[task.destination or 0])
        readers.subtract(list(task.takes))
        for piece in [*task.takes, *task.gives]:
            if not readers[piece]:
                held[plan.pieces[piece].locale] -= plan.pieces[piece].nbytes
    return peak
