"""A traced function's ops and side effects, and their replay on the tensors of one call."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from locograd._autodiff.deferred import LONG_SCANS, apply_bundle
from locograd._autodiff.jitted import JITTED, JittedCall, Tracer, TracerError, inlines_calls, jit_trace
from locograd._autodiff.tracing import Placeholder, is_tracing
from locograd._graph import Node, Spec, topological
from locograd._graph.form import Form
from locograd._graph.node import Origin, is_origin_fixed
from locograd._ops.indexing.sparse_rows import SparseRows
from locograd._ops.layout import detach, skip_aliases
from locograd._runtime.client.session import current_locales
from locograd._runtime.common.locales import machine_of
from locograd._runtime.dispatch import start
from locograd._tensor.evaluation import BackwardPass, as_state, evaluate, from_array, with_value
from locograd._tensor.random_stream import STREAM
from locograd._tensor.state import limit_depth
from locograd._tensor.tensor import Tensor
from locograd._transforms.jitting.closure import Closure
from locograd._transforms.jitting.shortcut import Shortcut
from locograd._transforms.jitting.templates import Template

_LARGEST_FETCHED = 256  # bytes of a result that comes back with the reply, so that reading it takes no second message
TRACING = threading.RLock()  # meanwhile tensors hold tracers, which no other thread's call may take for their values


class Step(NamedTuple):
    """One op. Values are numbered: the inputs, the constants, and then the steps' results."""

    form: Form
    sources: tuple[int, ...]
    tracked: bool
    origin: Origin


class Output(NamedTuple):
    """A value that goes to a tensor. Tensors are numbered: those of the closure, and then those that the call makes."""

    tensor: int
    value: int
    tracked: bool


@dataclass
class Recording:
    """What a function does for one key. It holds the function's own constants, and no other value."""

    tensors: list[int]  # those of the closure whose values are inputs
    grads: list[int]  # those whose `grad` is one; the keys of the `draws` come last
    draws: int
    constants: list[Node]
    steps: list[Step]
    outputs: list[Output]
    made: list[tuple[type[Tensor], bool]]  # the class of each new tensor, and whether it is a buffer or a parameter
    owners: list[tuple[int, int]]  # values that are leaves, with their tensors
    shared: list[int]
    passes: list[tuple[list[int], list[int]]]  # the losses and the gradients of each `backward`
    new_grads: list[tuple[int, int | None]]  # a tensor, and its `grad`
    assignments: list[tuple[int, Any, Template]]  # a table of the closure, a name in it, and its value
    result: Template
    call: JittedCall | None = None  # all the steps as one op, if nobody needs to see them
    differentiable: frozenset[int] = frozenset()  # the inputs that a gradient reaches through that op

    def replay(self, closure: Closure, keys: Sequence[Node] | None = None) -> Any:
        """Does what the function would. Unless gradients are yet to flow, the results are computed at once."""
        tensors = closure.tensors
        written = [tensors[output.tensor] for output in self.outputs if output.tensor < len(tensors)]
        if any(map(_is_live_view, written)):
            raise TracerError("a jitted function cannot write to a view of another tensor; pass that one, or a copy()")
        with TRACING:
            inputs = [tensors[number]._node for number in self.tensors]
            inputs += [tensors[number]._grad._node for number in self.grads]  # type: ignore[union-attr]
            inputs += [STREAM.next_key() for _ in range(self.draws)] if keys is None else keys
        if outer := jit_trace.get():
            outer.constants.update(self.constants)
        is_inner = bool(inlines_calls.get() or is_tracing.get() or outer or is_origin_fixed())
        is_final = not is_inner and (
            not any(output.tracked for output in self.outputs) or any(t.requires_grad and t.is_leaf for t in written)
        )
        if is_final and _has_tracers(inputs):
            is_inner, is_final = True, False
        everything = [*tensors, *[object.__new__(kind) for kind, _ in self.made]]
        if is_final and self._shortcut and (arrays := self._shortcut.run(inputs)) is not None:
            computed, first = map(from_array, arrays, self._computed_specs), self._first_step
            nodes = [next(computed) if at >= first else [*inputs, *self.constants][at] for _, at, _ in self.outputs]
        else:
            nodes = self._record(inputs, everything, is_inner, is_final, is_state=bool(written))
        with TRACING:
            self._give(nodes, everything, len(tensors))
        given = (closure.objects, everything[len(tensors) :])
        for table, name, template in self.assignments:
            holder = closure.tables[table]
            holder.put(len(holder.holder) if name is ... else name, template(*given))
        return self.result(*given)

    def _record(
        self, inputs: list[Node], tensors: Sequence[Tensor], is_inner: bool, is_final: bool, is_state: bool
    ) -> list[Node]:
        """Nodes for the outputs, computed if the call `is_final`."""
        if is_final:
            _cache_values(node for number, node in zip(self.tensors, inputs, strict=False) if tensors[number]._is_state)
        values = [*inputs, *self.constants]
        nodes = self._as_one_op(values) if self.call and not is_inner else self._op_by_op(values, tensors)
        if not is_inner:
            JITTED.update(node for node in nodes if node.inputs and not node.owner)
        if is_final:
            lazy = self._sparse_gradients
            computed = iter(_computed([x for i, x in enumerate(nodes) if i not in lazy], is_state))
            nodes = [limit_depth(x, lazy[i]) if i in lazy else next(computed) for i, x in enumerate(nodes)]
        return nodes

    @cached_property
    def _first_step(self) -> int:
        """The number of the value that the first step gives."""
        return len(self.tensors) + len(self.grads) + self.draws + len(self.constants)

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        """Only if nothing is left for a later gradient to see."""
        computed = [output for output in self.outputs if output.value >= self._first_step]
        if not computed or any(output.tracked for output in self.outputs):
            return None
        if self.owners or self._sparse_gradients or any(step.form.op.is_long_scan for step in self.steps):
            return None
        return Shortcut(partial(_outputs_of, self.constants, self.steps, computed))

    @cached_property
    def _computed_specs(self) -> list[Spec]:
        first = self._first_step
        return [self.steps[output.value - first].form.spec for output in self.outputs if output.value >= first]

    @cached_property
    def _sparse_gradients(self) -> dict[int, int]:
        """The outputs that would be whole tables if they were computed, even if clipped since, with their depths."""
        shapes = {step.form.spec.shape for step in self.steps if isinstance(step.form.op, SparseRows)}
        first = self._first_step
        grads, depths = {grad for _, grad in self.new_grads}, [1] * first
        for step in self.steps:
            depths.append(1 + max((depths[source] for source in step.sources), default=0))
        return {
            i: depths[value]
            for i, (tensor, value, _) in enumerate(self.outputs)
            if tensor in grads and value >= first and self.steps[value - first].form.spec.shape in shapes
        }

    def _as_one_op(self, values: list[Node]) -> list[Node]:
        assert self.call is not None
        inputs = [node if number in self.differentiable else detach(node) for number, node in enumerate(values)]
        inner = [output for output in self.outputs if output.value >= len(values)]
        members = apply_bundle(self.call, inputs, [self.steps[each.value - len(values)].form.spec for each in inner])
        for member, output in zip(members, inner, strict=True):
            member.tracked &= output.tracked
        remaining = iter(members)
        return [values[output.value] if output.value < len(values) else next(remaining) for output in self.outputs]

    def _op_by_op(self, values: list[Node], tensors: Sequence[Tensor]) -> list[Node]:
        """The very graph that the function would record."""
        first, value_at = len(values), values.__getitem__
        _extend(values, self.steps)
        if self.call is None:
            LONG_SCANS.update(n for n in values[first:] if n.op.is_long_scan)
        for value, tensor in self.owners:
            values[value].owner = weakref.ref(tensors[tensor])
        for value in self.shared:
            values[value].shared = True
        for losses, gradients in self.passes:
            BackwardPass(list(map(value_at, losses)), list(map(value_at, gradients)))
        return [values[output.value] for output in self.outputs]

    def _give(self, nodes: Sequence[Node], tensors: Sequence[Tensor], first_made: int) -> None:
        for (number, _, _), node in zip(self.outputs, nodes, strict=True):
            tensor = tensors[number]
            if number < first_made:
                tensor._point_at(node)
                continue
            Tensor.__init__(tensor, node)
            tensor._node, tensor._is_state = node, self.made[number - first_made][1]
            if tensor._is_state:
                tensor._point_at(node)
        for number, grad in self.new_grads:
            tensors[number]._grad = None if grad is None else tensors[grad]


def _extend(values: list[Node], steps: Sequence[Step]) -> None:
    value_at = values.__getitem__
    for form, sources, tracked, origin in steps:
        values.append(Node(form, tuple(map(value_at, sources)), tracked, origin))


def _outputs_of(constants: list[Node], steps: list[Step], outputs: list[Output], inputs: list[Node]) -> list[Node]:
    _extend(values := [*inputs, *constants], steps)
    return [values[output.value] for output in outputs]


def _has_tracers(inputs: Sequence[Node]) -> bool:
    lazy = [node for node in map(skip_aliases, inputs) if node.payload is None and node.cached is None]
    return bool(lazy) and any(isinstance(node.op, Placeholder | Tracer) for node in topological(lazy))


def _computed(nodes: list[Node], is_state: bool) -> list[Node]:
    """Equal nodes, computed by one message; or `nodes`, if they would fill the memory. A loop of calls stays flat."""
    wanted = list(dict.fromkeys(node for node in nodes if node.payload is None and not node.owner))
    if not _fits_in_memory(wanted):
        return nodes
    wanted += [node.inputs[0] for node in nodes if node.owner and node.inputs[0].payload is None]
    wanted = list(dict.fromkeys(wanted))
    small = list(filter(_is_small, wanted))
    large = [node for node in wanted if not _is_small(node)]
    arrays, dist_arrays = evaluate(small, large)
    known = {node: from_array(array, node.spec) for node, array in zip(small, arrays, strict=True)}
    for node, dist_array in zip(large, dist_arrays, strict=True):
        known[node] = as_state(dist_array) if is_state and not node.tracked else with_value(node, dist_array)
    for node in nodes:
        if node.owner and node.inputs[0] in known:
            node.inputs, node.depth = (known[node.inputs[0]],), 2
    return [known.get(node, node) for node in nodes]


def _cache_values(state: Iterable[Node]) -> None:
    """Computes lazy parameters and buffers, such as first weights, for all calls. Their graphs can restore them."""
    values = dict.fromkeys(map(skip_aliases, state))
    lazy = [node for node in values if node.payload is None and not node.is_known]
    lazy = [node for node in lazy if not any(each.op.reads_storage for each in topological([node]))]  # it may change
    if lazy and _fits_in_memory(lazy):
        execution = start((), lazy, repeated=True, may_stay=True)  # resident, like the calls that take them
        execution.wait()
        for node, dist_array in zip(lazy, execution.kept, strict=True):
            node.cached = dist_array


def _fits_in_memory(nodes: Sequence[Node]) -> bool:
    machine = machine_of(current_locales(allow_cached=True))
    return sum(n.spec.nbytes / (len(machine.names) if n.spec.is_chunked else 1) for n in nodes) <= machine.budget / 4


def _is_small(node: Node) -> bool:
    return node.spec.nbytes <= _LARGEST_FETCHED and not (node.spec.locales or node.tracked)


def _is_live_view(tensor: Tensor) -> bool:
    view = None if tensor._is_state else tensor._view
    while view is not None and view.source() is None:
        view = view.earlier
    return view is not None
