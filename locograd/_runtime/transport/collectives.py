"""Each locale's part in a task that communicates, as rounds of messages."""

from collections.abc import Mapping, Sequence

from locograd._backends.namespace import Array, Namespace
from locograd._plan.data import Piece, Task
from locograd._runtime.transport.rounds import Receive, Round, Rounds, Send


def rounds_of(task: Task, rank: int, pieces: Mapping[int, Array], specs: Sequence[Piece], xp: Namespace) -> Rounds:
    assert task.destination is not None
    if rank == task.locale:
        yield Round([Send((task.destination,), 0, [pieces[piece][index] for piece, index, _ in task.sends])], [])
        return {}
    [arrays] = yield Round([], [Receive(task.locale, 0, [(specs[p].shape, specs[p].dtype) for p in task.gives])])
    return dict(zip(task.gives, arrays, strict=True))
