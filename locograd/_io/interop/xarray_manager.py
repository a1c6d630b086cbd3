"""The chunk manager through which xarray makes and computes tensors. It needs one for any array with `chunks`."""

from typing import Any, NoReturn

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

from locograd import _functions
from locograd._base.chunks import as_chunks
from locograd._base.errors import UnsupportedTypeError
from locograd._tensor.compute import compute, persist
from locograd._tensor.tensor import Tensor


def _apply_to_tensors(items: tuple[Any, ...], function: Any) -> tuple[Any, ...]:
    results = iter(function(*(item for item in items if isinstance(item, Tensor))))
    return tuple(next(results) if isinstance(item, Tensor) else item for item in items)


class TensorManager(ChunkManagerEntrypoint[Any]):
    """Implements xarray's interface for chunked arrays, and refuses the parts that would lose gradients."""

    def __init__(self) -> None:
        self.array_cls = Tensor

    @property
    def array_api(self) -> Any:
        return _functions

    def chunks(self, data: Any) -> Any:
        return data.chunks

    def normalize_chunks(
        self, chunks: Any, shape: Any = None, limit: Any = None, dtype: Any = None, previous_chunks: Any = None
    ) -> Any:
        return as_chunks(chunks, shape, dtype, previous_chunks)

    def from_array(self, data: Any, chunks: Any, **options: Any) -> Any:
        # For the masks of a reindexing, xarray passes the chunks of the array before it.
        if isinstance(chunks, list):
            pairs = zip(chunks, data.shape, strict=True)
            chunks = [-1 if isinstance(sizes, tuple) and sum(sizes) != length else sizes for sizes, length in pairs]
        return _functions.tensor(data, chunks=chunks)

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _apply_to_tensors(data, compute)

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _apply_to_tensors(data, persist)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedTypeError(
            "xarray would run this on NumPy chunks, which loses gradients; if that is meant, call lg.to_xarray first"
        )

    apply_gufunc = blockwise = map_blocks = reduction = scan = shuffle = store = unify_chunks = _refuse
