"""Parses the metadata of PyTorch's dynamo exporter: the model's signature, and the ATen call behind each node."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from locograd._base.dtypes import FLOATS
from locograd.onnx._program import READS_NO_VALUES, OnnxNode, Program
from locograd.onnx._types import DTYPES, Proto

_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
_CALL_KEY = "pkg.torch.onnx.fx_node"
_CALL = re.compile(r"%(\w+) : [^=]*=\d+\] = call_function\[target=torch\.ops\.aten\.(\w+)[\w.]*\]\(args = \((.*)")

# PyTorch names a value for the op that gave it. These ops only rearrange or select; `val` is a node inside an op.
_REARRANGING = re.compile(
    r"(val|t|transpose|permute|view|_unsafe_view|reshape|squeeze|unsqueeze|clone|alias|contiguous|slice|select"
    r"|split|split_with_sizes|getitem)(_\d+)?"
)


class Call(NamedTuple):
    """A call of an ATen op, which has become one or more nodes."""

    name: str
    op: str
    text: str  # of the arguments
    nodes: list[OnnxNode]

    @property
    def tensors(self) -> list[str]:
        return re.findall(r"%(\w+)", self.text)

    def argument(self, position: int, keyword: str = "") -> str:
        """An argument as Python spells it, or empty for a default. No list may come before it."""
        listed, _, named = self.text.partition("), kwargs = ")
        given = re.search(rf"\b{keyword}: ([^,}}]+)", named) if keyword else None
        return given[1] if given else "".join(listed.split(",")[position : position + 1]).strip()

    def number(self, position: int, keyword: str = "") -> float | None:
        try:
            return float(self.argument(position, keyword))
        except ValueError:
            return None

    @property
    def updates_statistics(self) -> bool:
        return self.op == "_native_batch_norm_legit_functional" and self.argument(5) == "True"

    @property
    def drops_attention(self) -> bool:
        return self.op == "scaled_dot_product_attention" and bool(self.number(4, "dropout_p"))

    def reads(self) -> Iterator[tuple[OnnxNode, int]]:
        """The positions of the inputs whose values its nodes use."""
        for node in self.nodes:
            count = 0 if node.kind in READS_NO_VALUES else 1 if node.kind == "CastLike" else len(node.inputs)
            yield from ((node, position) for position in range(count))


def calls_of(program: Program) -> list[Call]:
    nodes = defaultdict[str, list[OnnxNode]](list)
    for node in program.nodes:
        nodes[node.notes.get(_CALL_KEY, "")].append(node)
    return [Call(found[1], found[2], found[3], own) for note, own in nodes.items() if (found := _CALL.match(note))]


@dataclass
class Original:
    """What the metadata tells of the PyTorch model's parameters and buffers."""

    has_notes: bool
    signature: dict[str, tuple[str, str]]  # by a value's name in calls: its kind, and its name in the state_dict
    folded_from: dict[str, set[str]]  # by initialiser: the values that the optimizer worked it out from
    parameters_in: dict[str, set[str]]  # by initialiser: the parameters that it is, or was worked out from

    @classmethod
    def of(cls, graph: Proto) -> "Original":
        """Parses the graph's metadata. The result is empty for a file of the TorchScript exporter."""
        text = "".join(entry.value for entry in graph.metadata_props if entry.key == _SIGNATURE_KEY)
        entries = re.findall(r"^(\w+): (\w+) target='([^'\n]*)'", text, re.MULTILINE)
        signature = {name: (kind, target) for name, kind, target in entries}
        floats = [value for value in graph.initializer if DTYPES[value.data_type] in FLOATS]
        folded_from = {
            value.name: set(re.findall(r"'([^']*)'", entry.value))
            for value in (*graph.value_info, *floats)
            for entry in value.metadata_props
            if entry.key == _FOLDED_KEY
        }
        parameters = {target for kind, target in signature.values() if kind == "PARAMETER"}
        found = {value.name: parameters & {value.name, *folded_from.get(value.name, ())} for value in floats}
        return cls("# inputs" in text, signature, folded_from, {name: own for name, own in found.items() if own})

    def targets(self, kind: str) -> list[str]:
        return [target for own, target in self.signature.values() if own == kind]

    def taken_by(self, call: Call, kind: str = "PARAMETER") -> list[str]:
        entries = (self.signature.get(name, ("", "")) for name in call.tensors)
        return [target for own, target in entries if own == kind]

    def lacking(self) -> set[str]:
        """The parameters of which the file has no trace."""
        return set(self.targets("PARAMETER")).difference(*self.parameters_in.values())

    def is_rearranged(self, name: str) -> bool:
        """Whether an initialiser holds the values of its parameters, as far as the names of the ops show."""
        own = self.parameters_in[name]
        names = {name, *self.folded_from.get(name, ())}
        return all(other.removesuffix(".T") in own or _REARRANGING.fullmatch(other) for other in names)

    def foreign_reads(self, call: Call) -> list[tuple[OnnxNode, int]]:
        """Where a call reads parameters that it did not take in the original."""
        taken = set(self.taken_by(call))
        return [
            (node, position)
            for node, position in call.reads()
            if (own := self.parameters_in.get(name := node.inputs[position]))
            and own.isdisjoint(taken)
            and name not in call.tensors
            and self.folded_from.get(name, set()).isdisjoint(call.tensors)
        ]
