"""Reading loaded tensors now, so that they no longer depend on their files."""

from collections.abc import Sequence

from locograd._graph import Node
from locograd._tensor.evaluation import as_state, evaluate


def load_into_state(nodes: Sequence[Node]) -> list[Node]:
    """Equals of `nodes`, computed in one run and held as state by the locales."""
    distinct = list(dict.fromkeys(nodes))
    known = dict(zip(distinct, map(as_state, evaluate((), distinct, as_futures=True)[1]), strict=True))
    return [known[node] for node in nodes]
