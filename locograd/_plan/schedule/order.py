"""Orders tasks so that chunks are freed soon after they are made, and all locales advance together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from locograd._graph import topological
from locograd._plan.data import Piece, Task


class Rank(NamedTuple):
    """A task's sort key."""

    phase: int
    progress: float  # through its stage, on its locale
    level: int  # exchanges before it
    ends: bool  # it gives results or reduces, so that running it lets chunks go


def in_running_order(
    ranks: Mapping[Task, Rank],
    transfers: Mapping[Task | None, Sequence[Task]],
    buckets: Sequence[Sequence[Task]],
    pieces: Sequence[Piece],
    early_bytes: int,
) -> list[Task]:
    """The tasks that end something, by rank, each after what it needs. Communication starts as soon as it can.

    Each of `buckets` has the shares of a collective. They wait for each other, so they are ordered as one task.
    """
    shares = {as_one_task(bucket): bucket for bucket in buckets}
    everything = [*ranks, *shares, *(transfer for group in transfers.values() for transfer in group)]
    producers: list[Task | None] = [None] * len(pieces)
    for task in everything:
        for piece in task.gives:
            producers[piece] = task

    def needs(task: Task) -> list[Task]:
        return list(filter(None, dict.fromkeys(map(producers.__getitem__, task.takes))))

    awaited: dict[Task, set[Task]] = {bucket: set(needs(bucket)) for bucket in shares}
    waiting: dict[Task, list[Task]] = defaultdict(list)
    for bucket, tasks in awaited.items():
        for task in tasks:
            waiting[task].append(bucket)

    order: dict[Task, None] = {}
    for task in [*transfers.get(None, ()), *(bucket for bucket in shares if not awaited[bucket])]:
        # Sent late, these would keep their receiver waiting for all of the sender's earlier work.
        early_bytes -= max(sum(pieces[piece].nbytes for piece in share.gives) for share in shares.get(task, [task]))
        if early_bytes >= 0:
            order[task] = None
    ends = sorted((task for task in ranks if ranks[task].ends), key=lambda task: ranks[task])
    for task in topological(ends, needs):
        order.update(dict.fromkeys([task, *transfers.get(task, ())]))
        for bucket in waiting.get(task, ()):
            awaited[bucket].remove(task)
            if not awaited[bucket]:
                order[bucket] = None
    return [share for task in order for share in shares.get(task, [task])]


def as_one_task(shares: Sequence[Task]) -> Task:
    """Stands for all shares of a collective: it takes and gives what they do."""
    takes = dict.fromkeys(piece for share in shares for piece in share.takes)
    return Task(0, "", takes=takes, gives=[piece for share in shares for piece in share.gives])
