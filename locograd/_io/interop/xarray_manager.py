"""Tells xarray how to make and compute tensors. It asks this of every array that has `chunks`."""

from types import SimpleNamespace
from typing import Any, NoReturn

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint, list_chunkmanagers

from locograd._base.chunks import as_chunks
from locograd._base.errors import UnsupportedTypeError
from locograd._functions.creation import full, tensor
from locograd._tensor.compute import compute, persist
from locograd._tensor.methods import FUNCTIONS
from locograd._tensor.tensor import Tensor


def _apply_to_tensors(items: tuple[Any, ...], function: Any) -> tuple[Any, ...]:
    results = iter(function(*(item for item in items if isinstance(item, Tensor))))
    return tuple(next(results) if isinstance(item, Tensor) else item for item in items)


class TensorManager(ChunkManagerEntrypoint[Any]):
    def __init__(self) -> None:
        self.array_cls = Tensor

    @property
    def array_api(self) -> Any:
        return SimpleNamespace(**{**FUNCTIONS, "full": full})

    def chunks(self, data: Any) -> Any:
        return data.chunks

    def normalize_chunks(
        self, chunks: Any, shape: Any = None, limit: Any = None, dtype: Any = None, previous_chunks: Any = None
    ) -> Any:
        return as_chunks(chunks, shape, dtype, previous_chunks)

    def from_array(self, data: Any, chunks: Any, **options: Any) -> Any:
        # For the masks of a reindexing, xarray passes the chunks of the array before it.
        fitting = (
            [
                cut if not isinstance(cut, tuple) or sum(cut) == n else -1
                for cut, n in zip(chunks, data.shape, strict=True)
            ]
            if isinstance(chunks, list)
            else chunks
        )
        return tensor(data, chunks=fitting)

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _apply_to_tensors(data, compute)

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _apply_to_tensors(data, persist)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedTypeError(
            "xarray would run this on NumPy chunks, which loses gradients; if that is meant, call lg.to_xarray first"
        )

    apply_gufunc = blockwise = map_blocks = reduction = scan = shuffle = store = unify_chunks = _refuse


def register() -> None:
    """An entry point would make every program that uses xarray import locograd."""
    list_chunkmanagers().setdefault("locograd", TensorManager())
