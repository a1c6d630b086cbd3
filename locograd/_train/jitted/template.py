"""Finds out, from a step that has just started, whether it can be repeated, and where each input of it comes from."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from locograd._autodiff.jitted import Tracer
from locograd._base.chunks import Shape
from locograd._graph import Node, topological
from locograd._graph.form import form_of
from locograd._ops.layout import skip_aliases
from locograd._ops.storage import Rewritable
from locograd._plan.key import describe
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.repeat import Repetition
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.formula import LossParts
from locograd._train.aggregation.totals import client_value
from locograd._train.metrics import Metric
from locograd._train.run import Run
from locograd._train.state.attributes import walk
from locograd._train.step import RecordedLoss, Step
from locograd._transforms.jitting.closure import Closure, Usage
from locograd._transforms.jitting.observer import Dependencies
from locograd._transforms.jitting.templates import Template, template_of
from locograd.optim._repeat import RepeatedUpdate


class Outline(NamedTuple):
    """The part of a step that is recorded each time: the batch, and the metrics' updates."""

    structure: object
    payloads: list[Any]

    @staticmethod
    def of(roots: Sequence[Node], ends: Mapping[Node, int]) -> "Outline":
        """`ends` numbers the nodes that belong to the rest of the step."""
        nodes = topological(roots, lambda node: () if node in ends else node.inputs)
        place = {node: number for number, node in enumerate(nodes)}.__getitem__
        entries = [ends[n] if n in ends else (n.form, n.tracked, *map(place, n.inputs)) for n in nodes]
        values = (n.payload if n.cached is None else n.cached for n in nodes if n not in ends)
        return Outline((entries, list(map(place, roots))), [value for value in values if value is not None])


class Observation:
    """What went into an ordinary step."""

    def __init__(self, run: Run, batch: Sequence[Tensor]) -> None:
        self.batch = {tensor: tensor._node for tensor in batch}
        self.batch_nodes = [tensor._node for tensor in batch]
        self.metric_nodes = [tensor._node for tensor in metric_tensors(run.metrics)]
        moments = (value for state in run.optimizer.state.values() for value in state.values())
        state = [*run.optimizer._parameters(), *moments, *run._step_tensors()]
        self.state = {tensor: tensor._node for tensor in state if isinstance(tensor, Tensor)}
        # Of the call of the model and the loss:
        self.closure_key: Hashable = None
        self.closure_nodes: list[Node] = []
        self.dependencies = Dependencies({}, "")
        self.keys: list[Node] = []
        self.recorded: RecordedLoss | None = None


@dataclass
class StepTemplate:
    """A step that can be repeated. It has stand-ins for the step's nodes, which would keep its inputs alive."""

    repetition: Repetition
    update: RepeatedUpdate
    is_unchanged: Callable[[], bool]  # of the Python values that the model and the loss can see
    nodes: dict[Tensor, Node]  # of all the tensors that it uses, besides the metrics', as it left them
    kept: list[Tensor | int]  # for each result, its tensor, or its position among those of the metrics
    metric_nodes: list[Node]
    with_grads: list[Tensor]
    draws: int
    batch_shapes: list[Shape]
    outline: object
    fixed: dict[int, Any]  # the payloads of the outline that must stay the same, by position
    sources: list[int]  # for each argument of the repetition, its position in: outline, keys, optimizer's numbers
    ends: dict[Node, int]
    output: Template
    outputs: list[Node]
    parts: LossParts
    fetched: list[Node]
    loss: Node
    scale: Node | None


def metric_tensors(metrics: Sequence[Metric]) -> list[Tensor]:
    return [value for value in walk(metrics, set()) if isinstance(value, Tensor) and not value._node.owner]


def stand_in(node: Node) -> Node:
    return Node(form_of(Tracer(node.spec), ()), (), node.tracked, node.origin)


def make_template(run: Run, step: Step, seen: Observation, closure: Closure) -> StepTemplate | None:
    """`closure` is that of the model and the loss, after the step. None if the next step would be another program."""
    update, metrics = step.update, metric_tensors(run.metrics)
    if closure.key != seen.closure_key or len(metrics) != len(seen.metric_nodes) or not update.results:
        return None
    if seen.dependencies.volatile:
        return None
    before = {t: n for t, n in zip(closure.tensors, seen.closure_nodes, strict=True) if t not in seen.batch}
    before |= seen.state
    used = list(before)
    before |= zip(metrics, seen.metric_nodes, strict=True)
    carried = _carried_arrays(before, update.results)
    cleared = {*run.optimizer._parameters(), *(() if run.model is None else run.model.parameters())}
    with_grads = [tensor for tensor in used if tensor._grad is not None]
    if carried is None or len(before) < len(used) + len(metrics) or not cleared.issuperset(with_grads):
        return None

    assert seen.recorded is not None
    assert step.loss is not None
    parts, made = seen.recorded.parts, dict[Tensor, int]()
    output = template_of(seen.recorded.tensors.arguments[0], Closure((), Usage()), made) if run.metrics else _nothing
    inner = [*(tensor._node for tensor in made), *(leaf for leaf in parts.leaves if client_value(leaf) is None)]
    stand_ins = {node: stand_in(node) for node in (*inner, *step.fetched)}
    ends = {node: number for number, node in enumerate(inner if run.metrics else ())}
    roots = [*seen.batch_nodes, *(update.before[tensor] for tensor in metrics if tensor in update.results)]
    outline = Outline.of(roots, ends | {node: ~number for number, node in enumerate(seen.metric_nodes)})
    unrepeatable = {*map(id, carried), *(id(leaf.payload) for leaf in parts.leaves)}
    results = [*update.outputs, *(t._grad._node for t in with_grads if t._grad is not None)]
    description = describe(results)
    # The description takes a finished loop's results for constants, if no gradient passes through them.
    has_loop = any(node.op.is_long_scan for node in topological(results))
    if has_loop or not unrepeatable.isdisjoint(map(id, outline.payloads)):
        return None

    slots = defaultdict(list)
    for slot, payload in enumerate(description.payloads):
        slots[id(payload)].append(slot)
    fixed = {i: value for i, value in enumerate(outline.payloads) if isinstance(value, DistributedArray | Rewritable)}
    numbers = (node for call in update.calls for node in call.numbers)
    arguments = [*outline.payloads, *(node.payload for node in (*seen.keys, *numbers))]
    varying = {slot: i for i, value in enumerate(arguments) if i not in fixed for slot in slots[id(value)]}
    taking = [slots[id(dist_array)] for dist_array in carried]
    fetched, position = len(update.outputs) - len(carried), {tensor: i for i, tensor in enumerate(metrics)}
    return StepTemplate(
        repetition=Repetition(update.execution, description, fetched, taking, list(varying)),
        update=RepeatedUpdate(run.optimizer, update.calls),
        is_unchanged=partial(_is_unchanged, closure.watch(), seen.dependencies, closure),
        nodes={tensor: tensor._node for tensor in used},
        kept=[position.get(tensor, tensor) for tensor in update.results],
        metric_nodes=[tensor._node for tensor in metrics],
        with_grads=with_grads,
        draws=len(seen.keys),
        batch_shapes=[node.shape for node in seen.batch_nodes],
        outline=outline.structure,
        fixed=fixed,
        sources=list(varying.values()),
        ends={stand_ins[node]: number for node, number in ends.items()},
        output=output,
        outputs=[stand_ins[tensor._node] for tensor in made],
        parts=parts._replace(leaves=tuple(stand_ins.get(leaf, leaf) for leaf in parts.leaves)),
        fetched=[stand_ins[node] for node in step.fetched],
        loss=stand_ins[step.loss],
        scale=step.scale and stand_ins[step.scale],
    )


def _is_unchanged(watch: Callable[[], bool], dependencies: Dependencies, closure: Closure) -> bool:
    return watch() and not dependencies.change_in(closure)


def _nothing(*_: Any) -> None:
    return None


def _carried_arrays(
    before: Mapping[Tensor, Node], results: Mapping[Tensor, DistributedArray]
) -> list[DistributedArray] | None:
    """For each result, the input that it takes the place of. None unless the step changed these tensors alone."""
    carried = [skip_aliases(before[tensor]).payload if tensor in before else None for tensor in results]
    for old, new in zip(carried, results.values(), strict=True):
        if not isinstance(old, DistributedArray) or (old.spec, old.arrangement) != (new.spec, new.arrangement):
            return None
    others = {tensor: node for tensor, node in before.items() if tensor not in results}
    if any(tensor._node is not node for tensor, node in others.items()):
        return None
    # A copy of a parameter shares its array, but must stay as it is.
    distinct = set(map(id, carried))
    is_shared = len(distinct) < len(carried) or any(id(n.payload) in distinct for n in topological(others.values()))
    return None if is_shared else carried  # type: ignore[return-value]
