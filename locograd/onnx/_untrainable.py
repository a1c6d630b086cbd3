"""Refusing the gradients that would train a loaded model otherwise than its original. Prediction is left alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from locograd._base.errors import GradientError
from locograd._graph import Node, apply
from locograd._ops.layout import Alias
from locograd._tensor.tensor import Tensor
from locograd.onnx._roles import Role


@dataclass
class Faults:
    """Each is a cause, and the way on."""

    weights: dict[str, str] = field(default_factory=dict)  # by initialiser, if that is trained
    lost: dict[str, str] = field(default_factory=dict)  # by parameter of the original that the file lacks
    guesses: dict[str, str] = field(default_factory=dict)  # by initialiser whose role is not known
    in_train_mode: str = ""  # whatever is trained

    def refusals(self, path: Path, state: Mapping[str, Role], trainable: list[str] | None) -> "Refusals":
        """Naming what is `trainable` settles the guesses, but may ask for a parameter that is lost."""
        if trainable is None:
            weights = self.guesses | self.weights
            left_out = [fault for name, fault in self.guesses.items() if name not in state]
        else:
            weights = self.weights
            left_out = [fault for name, fault in self.lost.items() if any(fnmatchcase(name, g) for g in trainable)]
        return Refusals(path, weights, left_out[0] if left_out else "", self.in_train_mode)


@dataclass(frozen=True)
class Untrainable(Alias):
    complaint: str
    is_users = True  # so that `backward()` itself raises, before any gradient is stored

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        raise GradientError(self.complaint)


@dataclass(frozen=True)
class Refusals:
    path: Path
    weights: Mapping[str, str]
    always: str
    in_train_mode: str

    def guarding(self, state: Mapping[str, Tensor], training: bool) -> dict[str, Tensor]:
        """Equals of those weights whose gradients are refused."""
        of_all = (self.in_train_mode if training else "") or self.always
        guarded = {}
        for name in state if of_all else self.weights:
            if name in state and state[name].requires_grad:
                complaint = (
                    f"{self.path} would not train as its original does: {of_all or self.weights[name]}. "
                    "To train the graph as it stands all the same, load it with strict=False"
                )
                guarded[name] = Tensor(apply(Untrainable(complaint), state[name]._node))
        return guarded
