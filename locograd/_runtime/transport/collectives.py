"""Each locale's part in a collective or a transfer, as rounds of messages."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from locograd._backends.cuda.nccl import Call
from locograd._backends.namespace import Array, Namespace
from locograd._kernels import Gathered
from locograd._plan.data import Piece, Task
from locograd._runtime.common.assembly import assemble, patched
from locograd._runtime.common.execute import computing_on
from locograd._runtime.transport.collective_schedule import Schedule, schedule_of
from locograd._runtime.transport.rounds import Receive, Round, Rounds, Send

Communication = Callable[[Mapping[int, Array], Namespace], Rounds]  # starts from the pieces that a locale has


def communication_of(task: Task, rank: int, specs: Mapping[int, Piece], hosts: Sequence[int]) -> Communication:
    """What `rank` does for a task that has no works, in every step. `hosts` has a label for each rank's host."""
    if task.collective:
        return partial(follow, task, schedule_of(task, hosts))
    if rank == task.locale:
        return partial(_send, task)
    sent = tuple((specs[piece].shape, specs[piece].dtype) for piece in task.gives)
    return partial(_receive, task, Receive(task.locale, 0, sent))


def _send(task: Task, pieces: Mapping[int, Array], xp: Namespace) -> Rounds:
    assert task.destination is not None
    yield Round([Send((task.destination,), 0, [pieces[piece][index] for piece, index, _ in task.sends])], [])
    return {}


def _receive(task: Task, receive: Receive, pieces: Mapping[int, Array], xp: Namespace) -> Rounds:
    [arrays] = yield Round([], [receive])
    return dict(zip(task.gives, arrays, strict=True))


def follow(
    task: Task, schedule: Schedule, pieces: Mapping[int, Array], xp: Namespace, calls: Sequence[Call] = ()
) -> Rounds:
    held = {piece: xp.asarray(pieces[piece]) if xp.on_device else pieces[piece] for piece in task.takes}
    for label, builds, sends, receives, received in schedule.rounds:
        for piece, assembly in builds:
            held[piece] = assemble(xp, assembly, held)
        messages = yield Round(
            [Send(peers, label, [held[piece][index] for piece, index in parts]) for peers, parts in sends],
            receives,
            label == schedule.rounds[-1].label,
            calls,
        )
        held.update(zip(received, chain(*messages), strict=True))
    results = {}
    for piece, assembly, corners, spare in schedule.results:
        if corners and not xp.on_device:
            results[piece] = Gathered(patched(assembly, corners, held))
        elif spare is not None and not xp.on_device and held[spare].flags.writeable:
            results[piece] = assemble(xp, assembly, held, out=held[spare])
        else:
            results[piece] = assemble(xp, assembly, held)
    return results


def run_together(
    shares: Sequence[Task], pieces: Mapping[int, Array], hosts: Sequence[int], xp: Namespace
) -> dict[int, Array]:
    """Carries out all shares of a collective in this process, and returns the pieces that they give."""
    sent: dict[tuple[int, int, int], list[Array]] = {}  # by sender, receiver and label
    given: dict[int, Array] = {}
    waiting: deque[tuple[int, Rounds, Round | None]] = deque(
        (task.locale, follow(task, schedule_of(task, hosts), pieces, xp), None) for task in shares
    )
    stalled = 0
    with computing_on(xp):
        while waiting:
            rank, rounds, round = waiting.popleft()
            names = [(peer, rank, label) for peer, label, _ in round.receives] if round else []
            stalled = 0 if all(name in sent for name in names) else stalled + 1
            assert stalled <= len(shares), "the ranks of a collective wait for each other"
            if not stalled:
                try:
                    round = rounds.send([sent.pop(name) for name in names]) if round else next(rounds)
                except StopIteration as end:
                    given.update(end.value)
                    continue
                for peers, label, arrays in round.sends:
                    sent.update({(rank, peer, label): [_lent(array, xp) for array in arrays] for peer in peers})
            waiting.append((rank, rounds, round))
    assert not sent, "a collective sent what nobody receives"
    return given


def _lent(array: Array, xp: Namespace) -> Array:
    """A read-only view, or its receiver might form a sum in it."""
    return array if xp.on_device else np.broadcast_to(array, array.shape)
