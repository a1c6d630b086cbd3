"""The table that `Module.summary` gives."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from locograd._grad_mode import no_grad
from locograd._tensor import Tensor

if TYPE_CHECKING:
    from locograd.nn._module import Module


class _Table(str):
    """Shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarise(model: "Module", inputs: Sequence[Any]) -> str:
    outputs = _output_shapes(model, inputs) if inputs else {}
    rows = [["Layer", "Type", "Output", "Parameters"]]
    counted: set[int] = set()
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        notes = ["frozen"] * any(not p.requires_grad for p in own) + ["shared"] * any(id(p) in counted for p in own)
        counted.update(map(id, own))
        kind = type(module).__name__ + f" ({', '.join(notes)})" * bool(notes)
        size = f"{sum(parameter.size for parameter in own):,}" if own else ""
        rows.append([name or "(model)", kind, outputs.get(id(module), ""), size])
    rows = [row if inputs else row[:2] + row[3:] for row in rows]
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]).rstrip() for row in rows]
    mebibytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20
    total = f"{model.num_parameters():,} parameters, {model.num_parameters(only_trainable=True):,} trainable"
    rule = "-" * len(lines[0])
    return _Table("\n".join([lines[0], rule, *lines[1:], rule, f"{total}; {mebibytes:,.1f} MiB with the buffers"]))


def _output_shapes(model: "Module", inputs: Sequence[Any]) -> dict[int, str]:
    """By the id of each module that is called: what its first call gave."""
    shapes: dict[int, str] = {}

    def note(module: "Module", _: Any, output: Any) -> None:
        shapes.setdefault(id(module), _described(output))

    with ExitStack() as undo, no_grad():
        for module in model.modules():
            undo.enter_context(module.register_forward_hook(note))
            undo.callback(setattr, module, "training", module.training)
        model.eval()(*inputs)
    return shapes


def _described(output: Any) -> str:
    if isinstance(output, Tensor):
        return str(output.shape)
    if isinstance(output, tuple | list):
        return ", ".join(filter(None, map(_described, output)))
    return _described(list(output.values())) if isinstance(output, dict) else ""
