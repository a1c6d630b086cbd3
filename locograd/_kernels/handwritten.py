"""The hand-written kernels as a plan holds them. The ops that have one are listed in `cpu/dispatch.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from math import prod
from typing import Any

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import DType
from locograd._graph import Node, Op
from locograd._kernels.splits import Split, splits_of
from locograd._ops.linalg.contract import Contract
from locograd._ops.nn.attention import Attention

_MOST_BRIEF_TERMS = 1 << 18  # with more, BLAS may start threads of its own


@dataclass(frozen=True)
class HandwrittenKernel:
    """Takes and gives what the `forward` of `op` does. `threads` share a large call, by one of the `splits`."""

    op: Op
    threads: int = 1
    splits: tuple[Split, ...] = ()

    def __call__(self, xp: Namespace, *arguments: Array) -> Array:
        return self._function(xp, *arguments)

    def shared(self, node: Node, threads: int) -> "HandwrittenKernel":
        if _is_brief(node):
            return self
        return HandwrittenKernel(self.op, threads, () if self.op.reads_lines else splits_of(node))

    @cached_property
    def _function(self) -> Any:
        from locograd._kernels.cpu.dispatch import kernel_for  # it imports numba

        return kernel_for(self.op, self.threads, self.splits)


def _is_brief(node: Node) -> bool:
    """Whether it only passes over small operands, as for one token. Threads would wait longer for the GIL."""
    if isinstance(node.op, Contract):
        return prod(node.form.lengths.values()) <= _MOST_BRIEF_TERMS and node.spec.size <= _MOST_BRIEF_TERMS
    is_one_query = isinstance(node.op, Attention) and node.op.params.scores[-2] == 1
    return is_one_query and sum(source.spec.size for source in node.inputs) <= 4 * _MOST_BRIEF_TERMS


def preload_kernels() -> None:
    """Imports now what the first kernel would."""
    import_module("locograd._kernels.cpu.dispatch")
    import_module("locograd._kernels.cpu.fused.launch")


def handwritten_kernel(op: Op, dtypes: Sequence[DType]) -> HandwrittenKernel | None:
    return HandwrittenKernel(op) if op.handwritten and op.kernel_takes(dtypes) else None


def reads_shards(call: object) -> bool:
    """Whether an instruction's call takes a `Gathered` as it is."""
    return isinstance(call, HandwrittenKernel) and (isinstance(call.op, Contract) or call.op.reads_lines)
