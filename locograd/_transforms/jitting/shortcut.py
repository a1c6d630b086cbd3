"""Calls a recording whose inputs are all on the client without making its graph, so with no plan to look up."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._graph import Node
from locograd._ops.layout import skip_aliases
from locograd._ops.sources import input_node
from locograd._plan.key import describe
from locograd._runtime.client.loops import pending_loops
from locograd._runtime.client.runners.direct import DirectPlan
from locograd._runtime.client.session import current_session
from locograd._runtime.client.stopwatch import PROFILING
from locograd._runtime.client.tiny import client_can_stand_in, is_on_client, is_tiny, tiny_limit
from locograd._runtime.common.locales import this_process
from locograd._runtime.dispatch import prepare
from locograd._tensor.evaluation import evaluate

_FIRST_ORIGIN = -2  # and below; other inputs have -1


class _Route(NamedTuple):
    plan: DirectPlan
    taken: list[int]  # the inputs that it reads


class Shortcut:
    """One recording's direct plans. `build` makes its graph: the outputs, from nodes for the inputs."""

    def __init__(self, build: Callable[[list[Node]], list[Node]]) -> None:
        self._build = build
        self._is_local: dict[int | None, bool] = {}  # by the limit of tiny work, if there is a cluster
        self._routes: dict[Hashable, _Route | None] = {}

    def run(self, inputs: Sequence[Node]) -> list[Array] | None:
        """The values of the outputs; or None, if the call must go the ordinary way."""
        session = current_session()
        if (limit := tiny_limit() if session else None) not in self._is_local:
            self._is_local[limit] = self._could_be_local(inputs, has_cluster=session is not None)
        if not self._is_local[limit] or PROFILING.stopwatch or (session and not client_can_stand_in(session)):
            return None
        if this_process().device != "cpu" or (payloads := _payloads(inputs)) is None:
            return None
        key = tuple([getattr(payload, "arrangement", None) for payload in payloads])
        try:
            route = self._routes[key]
        except KeyError:
            route = self._routes[key] = self._route(inputs, payloads)
        return route and route.plan.run([payloads[number] for number in route.taken])

    def _outputs(self, inputs: Sequence[Node], payloads: Sequence[Any]) -> list[Node]:
        # The same array may be given twice now and not next time, so each input is told by an origin of its own.
        stand_ins = [input_node(payload, node.spec) for payload, node in zip(payloads, inputs, strict=True)]
        for number, (stand_in, node) in enumerate(zip(stand_ins, inputs, strict=True)):
            stand_in.tracked, stand_in.origin = node.tracked, _FIRST_ORIGIN - number
        return self._build(stand_ins)

    def _could_be_local(self, inputs: Sequence[Node], has_cluster: bool) -> bool:
        """Whether the client would compute it, in single chunks, if it had the inputs."""
        if any(node.spec.is_chunked for node in inputs):
            return False
        structure, payloads, _ = describe(self._outputs(inputs, [np.empty(0)] * len(inputs)))
        if any(form.spec.is_chunked or form.spec.locales for form, *_ in structure.entries):
            return False
        if has_cluster:
            return is_tiny(structure, payloads)
        return all(payload is None or is_on_client(payload) for payload in payloads)

    def _route(self, inputs: Sequence[Node], payloads: Sequence[Any]) -> _Route | None:
        job, session, _ = prepare(self._outputs(inputs, payloads), repeated=True, may_stay=True)
        if session or not DirectPlan.suits(job):
            return None
        origins = enumerate(job.origins)
        taken = {slot: _FIRST_ORIGIN - at for slot, at in origins if isinstance(at, int) and at <= _FIRST_ORIGIN}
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
