"""Which ops have a hand-written kernel. Each gives what the op's own `forward` gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._graph import Op
from locograd._ops.linalg.contract import Contract
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.random import RandomBits

# The module whose function, named as the op is, replaces its `forward`.
_MODULES: dict[type[Op], str] = {
    Attention: "attention",
    AttentionBack: "attention",
    Contract: "contract",
    Convolve: "convolution",
    ConvInputGrad: "convolution",
    ConvWeightGrad: "convolution",
    PoolWinners: "pooling",
    PoolTake: "pooling",
    PoolSpread: "pooling",
    Recur: "recurrent",
    RecurBack: "recurrent",
    RandomBits: "philox",
}


@dataclass(frozen=True)
class HandwrittenKernel:
    op: Op

    def __call__(self, xp: Namespace, *arguments: Array) -> Array:
        return self._function(self.op, xp, *arguments)

    @cached_property
    def _function(self) -> Any:
        return getattr(import_module(f"locograd._kernels.cpu.{_MODULES[type(self.op)]}"), self.op.name)


def handwritten_kernel(op: Op, dtypes: Sequence[DType]) -> HandwrittenKernel | None:
    if type(op) not in _MODULES:
        return None
    return HandwrittenKernel(op) if isinstance(op, RandomBits) or dtypes[0] in (FLOAT32, FLOAT64) else None
