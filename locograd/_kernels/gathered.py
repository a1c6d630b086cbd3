"""An array that a collective has brought, left in its shards: a matrix product or an FFT reads those in place."""

from typing import Any

from locograd._backends.namespace import HOST, Array
from locograd._kernels.fusion.patches import PatchedArray


class Gathered:
    """Any other reader indexes it, which joins the shards, once."""

    def __init__(self, shards: PatchedArray) -> None:
        self.shape, self.dtype, patches = self._patched = shards
        self.shards = [shard for _, shard in patches]
        self.layouts = tuple([(corner, shard.shape, shard.strides) for corner, shard in patches])
        self._joined: Array = None

    def __getitem__(self, index: Any) -> Array:
        if self._joined is None:
            self._joined = self._patched.joined(HOST)
        return self._joined[index]
