"""Runs a function once with tracers in its tensors, notes all that it changes, and undoes that."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from locograd._autodiff.guards import call_user_function
from locograd._autodiff.jitted import JittedBody, JittedCall, JitTrace, Tracer, TracerError, jit_trace, refuse_unseen
from locograd._autodiff.tracing import is_tracing
from locograd._base.modes import ModeScope, call_then_undo
from locograd._graph import Node, apply, in_recorded_order, topological
from locograd._graph.bundle import Bundle
from locograd._ops.indexing.sparse_rows import Lookup
from locograd._ops.layout import alias
from locograd._ops.nn.pooling import PoolTake
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._transforms.jitting.closure import Closure
from locograd._transforms.jitting.numbers import Number
from locograd._transforms.jitting.observer import Dependencies, Observer
from locograd._transforms.jitting.recording import Output, Recording, Step
from locograd._transforms.jitting.tables import MISSING, Table
from locograd._transforms.jitting.templates import Template, holds_tensors, template_of

_Change = tuple[int, Any, Any]  # a table's number, a name in it (or ``...`` for the end of a list), and the new value


def trace(call: Callable[[], Any], closure: Closure, copies: Sequence[Any]) -> tuple[Recording, bool, Dependencies]:
    """Returns the recording, whether it depends on the tensors' `grad`, and on what else it does.

    `copies` stand for the caller's objects.
    """
    tracing = _Tracing(closure, copies)
    with ModeScope(*tracing.stand_ins, (jit_trace, tracing.notes), (is_tracing, False)), STREAM.tracing():
        recording = call_then_undo(tracing.undo, lambda: tracing.record(call))
    if not closure.is_like(after := closure.again()):
        new = [tensor._node for tensor in after.tensors if id(tensor) not in closure.numbers]
        if any(isinstance(node.op, Tracer) and node.serial >= tracing.notes.begun for node in topological(new)):
            raise TracerError(
                "a jitted function cannot keep a tensor in a set, in one of xarray's objects, or in a new attribute of "
                "a class, a function or a library's object; return it, or keep it in a list, a dict or your own object"
            )
        tracing.observer.note_volatile("changes an array, a set or a library's object")
    if tracing.shared:
        tracing.observer.note_volatile(f"returns or keeps a new {type(tracing.shared[0]).__name__}")
    dependencies = tracing.observer.dependencies()
    if dependencies.volatile:
        recording.call = None  # a new op at each call would need a new plan
    return recording, tracing.notes.uses_grads, dependencies


class _Tracing:
    def __init__(self, closure: Closure, copies: Sequence[Any]) -> None:
        self.closure, self.observer = closure, Observer(closure)
        self.notes, self._copies = JitTrace(), set(map(id, copies))
        self.shared: list[Any] = []  # new objects that every replay would give
        self._tables = [table.contents() for table in closure.tables]
        self._nodes = [_tracer_for(tensor) for tensor in closure.tensors]
        self._grads = [None if t._grad is None else Tensor(apply(Tracer(t._grad._node.spec))) for t in closure.tensors]
        self._grad_nodes = [None if grad is None else grad._node for grad in self._grads]
        self.stand_ins: list[Any] = []
        for tensor, node, grad in zip(closure.tensors, self._nodes, self._grads, strict=True):
            self.stand_ins += [(tensor, "_node", node), (tensor, "_grad", grad)]
            self.stand_ins += [(tensor, "_view", None), (tensor, "_after_part", None)]

    def _changes(self) -> Iterator[_Change]:
        """Counters are left out: like a `print`, they see only the call that is traced."""
        for number, (table, before) in enumerate(zip(self.closure.tables, self._tables, strict=True)):
            after, is_list = table.contents(), isinstance(table.holder, list | deque)
            for name in {**after, **before}:
                old, new = before.get(name, MISSING), after.get(name, MISSING)
                is_counted = table.counter or (number, name) in self.closure.ignored
                if new is not old and (not is_counted or holds_tensors(new)) and not table.is_derived(name):
                    yield number, ... if is_list and old is MISSING else name, new

    def undo(self) -> None:
        for number, name, _ in list(self._changes()):
            table, before = self.closure.tables[number], self._tables[number]
            table.put(name, before.get(name, MISSING))

    def record(self, call: Callable[[], Any]) -> Recording:
        closure, result = self.closure, self.observer.run(partial(call_user_function, call))
        made: dict[Tensor, int] = {}
        template, assignments = template_of(result, closure, made, self.shared), self._assignments(made)
        written = self._written()
        new_grads: dict[Tensor, Tensor | None] = {}
        for tensor, grad, node in zip(closure.tensors, self._grads, self._grad_nodes, strict=True):
            if tensor._grad is not grad or (grad is not None and grad._node is not node):
                new_grads[tensor] = tensor._grad
        new_grads |= {tensor: tensor._grad for tensor in made if tensor._grad is not None}
        for grad in new_grads.values():
            template_of(grad, closure, made)
        number = {tensor: i for i, tensor in enumerate([*closure.tensors, *made])}
        recording = self._graph([*written, *made], number, template)
        recording.made = [(Tensor if type(tensor) is Number else type(tensor), tensor._is_state) for tensor in made]
        recording.new_grads = [(number[t], None if grad is None else number[grad]) for t, grad in new_grads.items()]
        recording.assignments = assignments
        return recording

    def _assignments(self, made: dict[Tensor, int]) -> list[tuple[int, Any, Template]]:
        changes = list(self._changes())
        for number, _, _ in changes:
            self._refuse_copy(self.closure.tables[number])
        return [(number, name, template_of(value, self.closure, made, self.shared)) for number, name, value in changes]

    def _written(self) -> list[Tensor]:
        written = []
        for tensor, node in zip(self.closure.tensors, self._nodes, strict=True):
            if tensor._node is not node:
                self._refuse_copy(Table(tensor))
                if (node.owner is None) != (tensor._node.owner is None):
                    raise TracerError("a jitted function cannot change requires_grad of a tensor that it was given")
                written.append(tensor)
        return written

    def _refuse_copy(self, changed: Table) -> None:
        if id(changed.holder) in self._copies:
            raise TracerError(
                "a jitted function gets a copy of an argument that is or holds a NumPy array or a number, so the "
                "caller would not see this change to it; return the new value, or pass tensors"
            )

    def _graph(self, results: Sequence[Tensor], number: dict[Tensor, int], result: Template) -> Recording:
        """The ops behind the tensors `results`."""
        given = {*self._nodes, *self._grad_nodes, *self.notes.keys.values()}

        def is_constant(node: Node) -> bool:
            return node.payload is not None or node.cached is not None

        def inputs_of(node: Node) -> Sequence[Node]:
            refuse_unseen(node)
            return () if node in given or is_constant(node) else node.inputs

        order = in_recorded_order([tensor._node for tensor in results], inputs_of)
        used = set(order)
        # What lies behind a leaf is its detached value.
        behind = {node.inputs[0]: node for node in self._nodes if node.inputs and node.inputs[0] in used}
        used.update(behind.values())
        tensors = [i for i, node in enumerate(self._nodes) if node in used]
        grads = [i for i, node in enumerate(self._grad_nodes) if node in used]
        draws = STREAM.position.order
        inputs = [*(self._nodes[i] for i in tensors), *(self._grad_nodes[i] for i in grads)]
        inputs += [self.notes.keys.get(i) for i in range(draws)]
        constants = [node for node in order if is_constant(node)]
        inner = [node for node in order if node not in given and not is_constant(node)]
        value = {node: i for i, node in enumerate([*inputs, *constants, *inner])}
        ops = (alias(behind[node], tracked=False) if node in behind else node for node in inner)
        steps = [Step(op.form, tuple(value[source] for source in op.inputs), op.tracked, op.origin) for op in ops]
        passes = dict.fromkeys(node.backward_pass for node in inner if node.backward_pass)
        owners = [(value[node], node.owner()) for node in inner if node.owner]
        recording = Recording(
            tensors=tensors,
            grads=grads,
            draws=draws,
            constants=constants,
            steps=steps,
            outputs=[Output(number[tensor], value[tensor._node], tensor._node.tracked) for tensor in results],
            made=[],
            owners=[(position, number[owner]) for position, owner in owners if owner in number],
            shared=[value[node] for node in inner if node.shared],
            passes=[
                ([value[n] for n in each.losses() if n in value], [value[n] for n in each.gradients() if n in value])
                for each in passes
            ],
            new_grads=[],
            assignments=[],
            result=result,
        )
        # The client or the planner looks for these in the graph.
        if not owners and not any(
            node.op.is_users or isinstance(node.op, Bundle | Lookup | PoolTake) for node in inner
        ):
            _add_call(recording, len(inputs) + len(constants))
        return recording


def _add_call(recording: Recording, count: int) -> None:
    """One op passes a gradient to all its inputs, so it can stand only for results that depend on the same ones."""
    reaches = [1 << number for number in range(count)]  # sets of inputs
    for step in recording.steps:
        reaches.append(0)
        for source in step.sources if step.tracked else ():
            reaches[-1] |= reaches[source]
    outputs = [output for output in recording.outputs if output.value >= count]
    if outputs and len(found := {reaches[output.value] for output in outputs if output.tracked}) <= 1:
        steps = tuple((step.form.op, step.sources, step.tracked) for step in recording.steps)
        recording.call = JittedCall(JittedBody(steps, tuple(output.value for output in outputs)))
        recording.differentiable = frozenset(number for each in found for number in range(count) if each >> number & 1)


def _tracer_for(tensor: Tensor) -> Node:
    node = apply(Tracer(tensor._node.spec))
    if tensor.requires_grad and tensor.is_leaf:
        return tensor._leaf_node(node)
    node.__class__, node.tracked = type(tensor._node), tensor.requires_grad
    return node
