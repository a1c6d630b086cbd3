"""Runs one operation by cuDNN's graph API, on an engine that is deterministic and keeps to the precision asked for."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.cuda.libraries import logger
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT32, FLOAT64, DType

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
# Winograd's and Fourier's errors follow the largest pixel under a window, even where its weight is zero.
_UNWANTED = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "DOWN_CONVERT_INPUTS", "WINOGRAD", "FFT")
_MOST_ELEMENTS = 1 << 31
ALIGNMENT = 16  # bytes, of each array


class _Tensor(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType


class Cudnn:
    """A handle on the current GPU, for one thread, and the plans that were built with it."""

    def __init__(self, module: Any, empty: Callable[..., Array]) -> None:
        self._cudnn, self._empty, self._handle = module, empty, module.create_handle()
        weakref.finalize(self, module.destroy_handle, self._handle).atexit = False
        self._plan_for = lru_cache(maxsize=1024)(self._build)

    def run(
        self,
        stream: int,
        operation: str,
        inputs: Mapping[str, Array],
        outputs: Sequence[Array],
        tf32: bool,
        options: Mapping[str, Any],
    ) -> Any:
        """`operation` is a method of its graphs, and `inputs` go by that one's names. Gives its plan, if it has one."""
        arrays = [*inputs.values(), *outputs]
        if not all(0 < x.size < _MOST_ELEMENTS for x in arrays):
            return None
        tensors = tuple([_Tensor(x.shape, x.strides, x.dtype) for x in arrays])
        if (plan := self._plan_for(operation, tuple(inputs), tensors, tf32, tuple(options.items()))) is None:
            return None
        graph, nbytes = plan
        workspace = self._empty((max(nbytes, 1),), np.uint8)
        self._cudnn.set_stream(handle=self._handle, stream=stream)
        graph.execute({uid: x.data.ptr for uid, x in enumerate(arrays, 1)}, workspace.data.ptr, handle=self._handle)
        return plan

    def _build(
        self, operation: str, names: Sequence[str], tensors: Sequence[_Tensor], tf32: bool, options: Any
    ) -> tuple[Any, int] | None:
        """Engines are chosen by cuDNN's heuristics and never by timing, so each run gets the same."""
        cudnn, dtype = self._cudnn, tensors[0].dtype
        kinds = [getattr(cudnn.data_type, _TYPES[tensor.dtype.name]) for tensor in tensors]
        wide = cudnn.data_type.DOUBLE if dtype == FLOAT64 else cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=kinds[0], intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )
        layouts = [(list(shape), [step // kind.itemsize for step in strides]) for shape, strides, kind in tensors]
        given = {
            name: graph.tensor(dim=shape, stride=strides, data_type=kind, uid=uid)
            for uid, (name, (shape, strides), kind) in enumerate(zip(names, layouts, kinds, strict=False), 1)
        }
        listed = {name: list(value) if isinstance(value, tuple) else value for name, value in options}
        made = getattr(graph, operation)(**given, **listed)
        for at, tensor in enumerate(made if isinstance(made, list | tuple) else [made], len(names)):
            if at < len(tensors):
                shape, strides = layouts[at]
                tensor.set_output(True).set_dim(shape).set_stride(strides).set_data_type(kinds[at]).set_uid(at + 1)
        unwanted = (*_UNWANTED, "TENSOR_CORE") if dtype == FLOAT32 and not tf32 else _UNWANTED
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in unwanted])
            graph.check_support()
            graph.build_plans()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:  # it refuses in all these ways
            logger.info("cuDNN has no engine for %s of %s: %r", operation, tensors, error)
            return None
        return graph, graph.get_workspace_size()
