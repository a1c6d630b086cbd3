"""The text table of `Module.summary`, and a module's HTML in a notebook. `model` is always a `Module`."""

from collections.abc import Sequence
from math import prod
from typing import Any

from dask.utils import format_bytes

from locograd._base.markup import card, count_text, element, faint, join_html, note, table
from locograd._base.modes import ModeScope
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor

_MOST_ROWS = 100
_MOST_PARAMETERS = 4  # in one row


class _Table(str):
    """A string that a prompt shows without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def summarise(model: Any, inputs: Sequence[Any]) -> str:
    outputs = _output_shapes(model, inputs) if inputs else {}
    rows = [["Layer", "Type", "Output", "Parameters"]]
    seen: set[int] = set()
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        notes = ["frozen"] * any(not p.requires_grad for p in own) + ["shared"] * any(id(p) in seen for p in own)
        seen.update(map(id, own))
        kind = type(module).__name__ + f" ({', '.join(notes)})" * bool(notes)
        size = f"{sum(parameter.size for parameter in own):,}" if own else ""
        rows.append([name or "(model)", kind, outputs.get(id(module), ""), size])
    rows = [row if inputs else row[:2] + row[3:] for row in rows]
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]).rstrip() for row in rows]
    mebibytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20
    rule = "-" * len(lines[0])
    return _Table(
        "\n".join([lines[0], rule, *lines[1:], rule, f"{_total(model)}; {mebibytes:,.1f} MiB with the buffers"])
    )


def module_html(model: Any) -> str:
    modules, rows = list(model.named_modules()), []
    for name, module in modules[:_MOST_ROWS]:
        own = dict(module.named_parameters(recurse=False))
        if not name and not own and len(modules) > 1:
            continue
        listed = [element("div", _parameter_text(*item)) for item in list(own.items())[:_MOST_PARAMETERS]]
        listed += [faint(f"and {len(own) - len(listed):,} more")] * (len(own) > len(listed))
        label = element("span", name or "(model)", style=f"padding-left:{name.count('.')}em")
        kind = join_html(type(module).__name__, " ", faint(module.extra_repr()))
        rows.append((label, kind, join_html(*listed), f"{sum(p.size for p in own.values()):,}" if own else ""))
    size = format_bytes(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
    rest = [note(f"and {len(modules) - _MOST_ROWS:,} more layers; see summary()")] * (len(modules) > _MOST_ROWS)
    layers = table(rows, ("layer", "type", "parameters", "count"), numbers=(3,))
    mode = "training" if model.training else "eval"
    return card(type(model).__name__, layers, *rest, note(f"{_total(model)}; {size} with the buffers; in {mode} mode"))


def _total(model: Any) -> str:
    return f"{count_text(model.num_parameters(), 'parameter')}, {model.num_parameters(only_trainable=True):,} trainable"


def _parameter_text(name: str, parameter: Tensor) -> str:
    chunks, pinned = prod(map(len, parameter.chunks)), parameter._node.spec.locales
    remarks = [f"{chunks:,} chunks"] * (chunks > 1) + ["frozen"] * (not parameter.requires_grad)
    return ", ".join([f"{name} {parameter.shape}", *remarks, *([f"on {', '.join(pinned)}"] if pinned else [])])


def _output_shapes(model: Any, inputs: Sequence[Any]) -> dict[int, str]:
    """The shapes that each module's first call gave, by the module's id."""
    shapes: dict[int, str] = {}

    def note(module: Any, _: Any, output: Any) -> None:
        shapes.setdefault(id(module), _shapes_text(output))

    def start() -> None:
        for module in model.modules():
            module.register_forward_hook(note)
        model.eval()

    kept = [
        (module, name, getattr(module, name)) for module in model.modules() for name in ("training", "_hooks_after")
    ]
    with no_grad(), ModeScope(*kept, then=start):
        model(*inputs)
    return shapes


def _shapes_text(output: Any) -> str:
    if isinstance(output, Tensor):
        return str(output.shape)
    if isinstance(output, tuple | list):
        return ", ".join(filter(None, map(_shapes_text, output)))
    return _shapes_text(list(output.values())) if isinstance(output, dict) else ""
