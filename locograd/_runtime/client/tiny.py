"""Decides which graphs the client computes itself although a cluster is open: sending them would take longer."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from locograd._autodiff.blocks import MapBlocks
from locograd._base.modes import in_context_copy
from locograd._base.settings import nbytes
from locograd._graph import Spec, topological
from locograd._plan.key import Machine, PlanKey, Structure
from locograd._plan.rewrite.simplify import simplify_graph
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import this_process

_ANY_MACHINE = Machine(("local",), 1, 1 << 40)


def is_on_client(payload: Any) -> bool:
    """Not so an object, such as a store's reader: the workers may see other files."""
    return type(payload) is np.ndarray or (type(payload) is DistributedArray and payload.arrays is not None)


def is_tiny(structure: Structure, payloads: Sequence[Any]) -> bool:
    """Whether all inputs are on the client, and all values small, with nothing that asks for a worker."""
    if not all(payload is None or is_on_client(payload) for payload in payloads):
        return False
    return bool(limit := tiny_limit()) and _is_tiny(structure, limit)


def tiny_limit() -> int:
    return nbytes("client-limit")


def client_can_stand_in(session: Session) -> bool:
    """A GPU rounds in its own way, and whoever opens one expects it to be used."""
    return all(locale.device == "cpu" for locale in (*session.locales(allow_cached=True), this_process()))


@lru_cache(maxsize=64)
@in_context_copy
def _is_tiny(structure: Structure, limit: int) -> bool:
    if not _fit((form.spec for form, *_ in structure.entries), limit):
        return False
    # Only now, since it takes a while: a jitted call, a loop or a gradient may hide anything.
    nodes = topological(simplify_graph(PlanKey(structure, _ANY_MACHINE, False, shuffles=False)))
    needs_worker = (x.op.is_users or x.op.reads_storage or isinstance(x.op, MapBlocks) for x in nodes)
    return not any(needs_worker) and _fit((node.spec for node in nodes if not node.op.alias), limit)


def _fit(specs: Iterable[Spec], limit: int) -> bool:
    """Chunks, like locales, are the user's word that a value belongs on the workers."""
    for spec in specs:
        limit -= spec.nbytes
        if limit < 0 or spec.is_chunked or spec.locales:
            return False
    return True
