"""Orders a program's calls so that its exchanges overlap it: inputs are read late, and partial results finished early.

In a training step, each layer's weight gradient then leaves before the backward pass goes on to the layer below.
"""

from collections import defaultdict
from collections.abc import Sequence

from locograd._graph import topological
from locograd._plan.codegen.kernels import Kernel
from locograd._plan.partition.stage import Stage, Use


def order_for_overlap(calls: Sequence[Use | Kernel], stage: Stage) -> list[Use | Kernel]:
    """A view moves down to its first reader, and a partial result that nothing reads up to its last operand.

    But if the next stage waits for some partial results, the others come last, and so run during that exchange.
    """
    operands = stage.operands
    outputs = [call.outputs if isinstance(call, Kernel) else [call] for call in calls]
    maker: dict[object, int] = {use: i for i, uses in enumerate(outputs) for use in uses}
    needs = [
        [maker[value] for value in (call.inputs if isinstance(call, Kernel) else operands[call]) if value in maker]
        for call in calls
    ]
    read = {earlier for need in needs for earlier in need}
    partial = {use for use in stage.exports if use.node.form.is_partial}
    late = stage.deferred if partial != stage.deferred else set()

    made_at: list[int] = []  # of a view: where what it looks at is made, or -1 if that is an input
    places: dict[int, list[int]] = defaultdict(list)
    for i, call in enumerate(calls):
        ready = max((made_at[earlier] for earlier in needs[i]), default=-1)
        is_view = isinstance(call, Use) and call.node.op.cheap and call.node.spec.size > 1 and i in read
        made_at.append(ready if is_view else i)
        if not is_view:
            is_early = i not in read and ready >= 0 and partial.issuperset(outputs[i])
            is_late = i not in read and late.issuperset(outputs[i])
            places[len(calls) if is_late else ready if is_early else i].append(i)
    return [calls[i] for i in topological([i for at in sorted(places) for i in places[at]], needs.__getitem__)]
