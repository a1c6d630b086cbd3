"""Mixed precision: half-precision copies of the weights for the forward pass, and dynamic loss scaling."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from locograd._autodiff.deferred import defer
from locograd._base.dtypes import BOOL, FLOAT32, HALVES, INT64, DType
from locograd._base.errors import ArgumentError
from locograd._base.modes import ModeScope
from locograd._functions.elementwise import isfinite, logical_and, minimum, where
from locograd._graph import Node, Spec
from locograd._ops.math.elementwise import cast
from locograd._ops.sources import literal
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.pytrees import tree_map
from locograd.nn import Embedding, EmbeddingBag, Module, Parameter

_FIRST_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**60
_CALM_STEPS = 2000  # without an overflow, after which the scale doubles
SMALLEST_SCALE = 2.0**-16  # below this, it is not the scale that makes the gradients overflow


def half_type(precision: Any) -> DType | None:
    if precision is None:
        return None
    for dtype in HALVES:
        if precision in (dtype.name, dtype.type) or precision is dtype:
            return dtype
    raise ArgumentError(f"precision is None, 'bfloat16' or 'float16', not {precision!r}")


def forward(model: Module, inputs: Sequence[Any], half: DType | None) -> Any:
    """The model's output in float32, from weights that are rounded to `half` for this call only.

    A layer computes in its parameters' dtype. Embeddings, and normalisations, which have no matrix, keep theirs.
    """
    if half is None:
        return model(*inputs)
    masters: dict[Tensor, Node] = {}
    for module in model.modules():
        own = [value for value in vars(module).values() if isinstance(value, Parameter)]
        if any(parameter.ndim > 1 for parameter in own) and not isinstance(module, Embedding | EmbeddingBag):
            masters |= {parameter: parameter._node for parameter in own if parameter.dtype.kind != "c"}
    with ModeScope(*((parameter, "_node", cast(node, half)) for parameter, node in masters.items())):
        return tree_map(_widen, model(*inputs))


def _widen(output: Any) -> Any:
    return output.astype(FLOAT32) if isinstance(output, Tensor) and output.dtype in HALVES else output


class LossScale:
    """The factor that keeps small float16 gradients from vanishing, as in PyTorch's ``GradScaler``.

    It lives on the locales. They halve it, and skip the step, when a gradient overflows, so the client never waits.
    """

    def __init__(self) -> None:
        self.scale, self._calm_steps = Tensor(literal(_FIRST_SCALE, FLOAT32)), Tensor(literal(0, INT64))

    def tensors(self) -> list[Tensor]:
        return [self.scale, self._calm_steps]

    def unscale(self, parameters: Iterable[Tensor]) -> Node:
        """Take the scale out of the gradients, and adapt it. Gives whether they were all finite."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        changed = [*self.tensors(), *gradients]
        nodes = [tensor._node for tensor in changed]
        finite, *results = defer(_unscale, nodes, [Spec.of((), BOOL), *(node.spec for node in nodes)])
        for tensor, node in zip(changed, results, strict=True):
            tensor._node = node
        return finite

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale.detach(), "calm_steps": self._calm_steps.detach()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale._node = node_of(state["scale"], FLOAT32)
        self._calm_steps._node = node_of(state["calm_steps"], INT64)


def _unscale(*inputs: Node) -> list[Node]:
    scale, calm_steps, *scaled = map(Tensor, inputs)
    gradients = [(gradient * (1 / scale)).astype(gradient.dtype) for gradient in scaled]
    finite = reduce(logical_and, (isfinite(gradient).all() for gradient in gradients), Tensor(literal(True, BOOL)))
    calm_steps = where(finite, calm_steps + 1, 0)
    grows = calm_steps >= _CALM_STEPS
    scale = where(finite, where(grows, minimum(scale * 2, _LARGEST_SCALE), scale), scale / 2)
    return [tensor._node for tensor in (finite, scale, where(grows, 0, calm_steps), *gradients)]
