"""An array that an all-gather has brought, left in its shards: a matrix product reads those where they are."""

from typing import Any

from locograd._backends.namespace import HOST, Array
from locograd._kernels.fusion.patches import PatchedArray


class Gathered:
    """Any other reader indexes it, which joins the shards, once."""

    def __init__(self, shards: PatchedArray) -> None:
        self.shape, self.dtype, self.shards = shards
        self._joined: Array = None

    def __getitem__(self, index: Any) -> Array:
        if self._joined is None:
            self._joined = PatchedArray(self.shape, self.dtype, self.shards).joined(HOST)
        return self._joined[index]
