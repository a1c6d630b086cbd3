"""Makes `backward` raise for weights that would not train as the original model's. Prediction is unaffected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from locograd._base.errors import GradientError
from locograd._graph import Node, apply
from locograd._ops.layout import Alias
from locograd._tensor.tensor import Tensor
from locograd.onnx._roles import Roles


@dataclass
class Faults:
    """What an exporter has lost. Each string is the cause and the remedy, for an error message."""

    weights: dict[str, str] = field(default_factory=dict)  # by initialiser, if that is trained
    lost: dict[str, str] = field(default_factory=dict)  # by parameter of the original that the file lacks
    guesses: dict[str, str] = field(default_factory=dict)  # by initialiser whose role is not known
    in_train_mode: str = ""  # whatever is trained
    always: str = ""  # likewise, in either mode

    def select(self, state: Roles, trainable: list[str] | None) -> None:
        """Keeps the faults that apply. Naming what is `trainable` settles the guesses, but may name a lost weight."""
        if trainable is None:
            self.weights = self.guesses | self.weights
            left_out = (fault for name, fault in self.guesses.items() if name not in state)
        else:
            left_out = (fault for name, fault in self.lost.items() if any(fnmatchcase(name, g) for g in trainable))
        self.always = next(left_out, "")

    def guard(self, path: Path, state: Mapping[str, Tensor], training: bool) -> dict[str, Tensor]:
        """The weights whose gradients are refused, each wrapped in `Untrainable`."""
        of_all = (self.in_train_mode if training else "") or self.always
        guarded = {}
        for name in state if of_all else self.weights:
            if name in state and state[name].requires_grad:
                complaint = (
                    f"{path} would not train as its original does: {of_all or self.weights[name]}. "
                    "To train the graph as it stands all the same, load it with strict=False"
                )
                guarded[name] = Tensor(apply(Untrainable(complaint), state[name]._node))
        return guarded


@dataclass(frozen=True)
class Untrainable(Alias):
    """An identity op whose gradient raises."""

    complaint: str
    is_users = True  # so that `backward()` itself raises, before any gradient is stored

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        raise GradientError(self.complaint)
