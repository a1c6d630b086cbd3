"""Marks a product, a convolution or attention that a GPU may compute on its tensor cores."""

from dataclasses import dataclass, replace
from typing import Any

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT32, DType
from locograd._graph import Op, Place, Signature, Spec, trait


@dataclass(frozen=True)
class OnTensorCores(Op):
    """`op`, in float32, of operands that have a half type or may be rounded to TF32. Only the planner makes it."""

    op: Op
    dtype: DType  # of the result

    @trait
    def positional(self) -> bool:
        return self.op.positional

    @trait
    def reduces(self) -> bool:
        return self.op.reduces

    @property
    def name(self) -> str:
        return self.op.name

    def signature(self, *operands: Spec) -> Signature:
        return replace(self.op.signature(*operands), dtype=self.dtype)

    def forward(self, xp: Namespace, *operands: Any) -> Array:
        wide = [x if isinstance(x, Place) else x.astype(FLOAT32, copy=False) for x in operands]
        return xp.run(self.op.forward, wide).astype(self.dtype, copy=False)
