"""Orders tasks so that chunks are freed soon after they are made, and all locales advance together."""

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
    pieces: Sequence[Piece],
    early_bytes: int,
) -> list[Task]:
    """The tasks that end something, by rank, each after what it needs. A transfer starts as soon as it can."""
    everything = [*ranks, *(transfer for group in transfers.values() for transfer in group)]
    producer = {piece: task for task in everything for piece in task.gives}
    order: dict[Task, None] = {}
    for transfer in transfers.get(None, ()):
        # Sent late, these would keep their receiver waiting for all of the sender's earlier work.
        early_bytes -= sum(pieces[piece].nbytes for piece in transfer.gives)
        if early_bytes >= 0:
            order[transfer] = None
    ends = sorted((task for task in ranks if ranks[task].ends), key=lambda task: ranks[task])
    for task in topological(ends, lambda task: [producer[piece] for piece in task.takes if piece in producer]):
        order.update(dict.fromkeys([task, *transfers.get(task, ())]))
    return list(order)
