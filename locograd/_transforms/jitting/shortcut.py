"""Calls a recording whose inputs are all on the client without making its graph, so with no plan to look up."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from locograd._backends.namespace import Array
from locograd._base.settings import setting
from locograd._graph import Node
from locograd._ops.layout import skip_aliases
from locograd._ops.sources import input_node
from locograd._plan.key import describe
from locograd._runtime.client.loops import pending_loops
from locograd._runtime.client.runners.direct import DirectPlan
from locograd._runtime.client.session import current_session
from locograd._runtime.client.stopwatch import PROFILING
from locograd._runtime.client.tiny import client_can_stand_in, is_on_client, is_tiny, tiny_limit
from locograd._runtime.dispatch import prepare
from locograd._tensor.evaluation import evaluate


class _Route(NamedTuple):
    plan: DirectPlan
    taken: list[int]  # the inputs that it reads


class Shortcut:
    """One recording's direct plans. `build` makes its graph: the outputs, from nodes for the inputs."""

    def __init__(self, build: Callable[[list[Node]], list[Node]]) -> None:
        self._build = build
        self._routes: dict[Hashable, _Route | None] = {}

    def run(self, inputs: Sequence[Node]) -> list[Array] | None:
        """The values of the outputs; or None, if the call must go the ordinary way."""
        if PROFILING.stopwatch or (payloads := _payloads(inputs)) is None:
            return None
        session = current_session()
        kinds = [getattr(payload, "arrangement", None) for payload in payloads]
        key = (*kinds, setting("device"), session and tiny_limit())
        if session and not client_can_stand_in(session):
            return None
        try:
            route = self._routes[key]
        except KeyError:
            route = self._routes[key] = self._route(inputs, payloads)
        return route and route.plan.run([payloads[number] for number in route.taken])

    def _route(self, inputs: Sequence[Node], payloads: Sequence[Any]) -> _Route | None:
        # The same array may be given twice now and not next time, so each input is told by a line of its own.
        stand_ins = [input_node(payload, node.spec) for payload, node in zip(payloads, inputs, strict=True)]
        for number, (stand_in, node) in enumerate(zip(stand_ins, inputs, strict=True)):
            stand_in.tracked, stand_in.origin = node.tracked, -2 - number
        outputs = self._build(stand_ins)
        structure, found, _ = describe(outputs)
        if any(form.spec.is_chunked or form.spec.locales for form, *_ in structure.entries):
            return None
        if not all(each is None or is_on_client(each) for each in found):
            return None
        if current_session() and not is_tiny(structure, found):  # before it is planned for the cluster in vain
            return None
        job, session, _ = prepare(outputs, repeated=True, may_stay=True)
        if session or not DirectPlan.suits(job):
            return None
        taken = {slot: -2 - at for slot, at in enumerate(job.origins) if isinstance(at, int) and at <= -2}
        return _Route(DirectPlan(job, list(taken)), list(taken.values()))


def _payloads(inputs: Sequence[Node]) -> list[Any] | None:
    """The values of `inputs`, if the client has them all, or can compute the others in no time."""
    payloads, lazy = [], []
    for node in inputs:
        if node.tracked and node.owner is None:  # a gradient inside the call may flow on through its graph
            return None
        if (payload := node.payload) is None:
            node = skip_aliases(node)
            payload = node.cached or node.payload
        if payload is None:
            lazy.append(node)
        elif not is_on_client(payload):
            return None
        payloads.append(payload)
    if not lazy:
        return payloads
    if pending_loops(lazy) or not is_tiny(*describe(lazy)[:2]):
        return None
    for node, dist_array in zip(lazy, evaluate((), lazy)[1], strict=True):
        node.cached = dist_array
    return _payloads(inputs)
