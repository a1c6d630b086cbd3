"""Automatic differentiation of arrays spread over Dask workers."""

from locograd import (
    _functions,
    _io,
    _transforms,
    augment,
    callbacks,
    fft,
    learn,
    linalg,
    metrics,
    netconfig,
    nn,
    onnx,
    optim,
    random,
    special,
    testing,
)
from locograd._base.dtypes import bfloat16
from locograd._base.errors import (
    CheckpointError,
    DeviceError,
    FormatError,
    LocaleLostError,
    LocogradError,
    MemoryBudgetError,
    ShapeError,
)
from locograd._base.version import ARRAY_API_VERSIONS, __version__
from locograd._data import Patches, Sequences, random_split
from locograd._data.loader import DataLoader
from locograd._display.profile import profile
from locograd._display.visualize import visualize
from locograd._functions import *  # noqa: F403
from locograd._functions.sparse import sparse_coo
from locograd._functions.standard import NamespaceInfo as __array_namespace_info__  # noqa: F401
from locograd._io import *  # noqa: F403
from locograd._tensor.cluster import local_cluster
from locograd._tensor.compute import compute, explain, persist
from locograd._tensor.grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from locograd._tensor.placement import Locale, locales, on
from locograd._tensor.tensor import Tensor
from locograd._torch import from_torch
from locograd._train.history import History
from locograd._train.loop import TrainingLoop
from locograd._train.trainer import Trainer
from locograd._transforms import *  # noqa: F403

__array_api_version__ = ARRAY_API_VERSIONS[-1]

__all__ = [
    "CheckpointError",
    "DataLoader",
    "DeviceError",
    "FormatError",
    "History",
    "Locale",
    "LocaleLostError",
    "LocogradError",
    "MemoryBudgetError",
    "Patches",
    "Sequences",
    "ShapeError",
    "Tensor",
    "Trainer",
    "TrainingLoop",
    "__version__",
    "augment",
    "bfloat16",
    "callbacks",
    "compute",
    "enable_grad",
    "explain",
    "fft",
    "from_torch",
    "is_grad_enabled",
    "learn",
    "linalg",
    "local_cluster",
    "locales",
    "metrics",
    "netconfig",
    "nn",
    "no_grad",
    "on",
    "onnx",
    "optim",
    "persist",
    "profile",
    "random",
    "random_split",
    "set_grad_enabled",
    "sparse_coo",
    "special",
    "testing",
    "visualize",
]
__all__ += _functions.__all__  # type: ignore[attr-defined]
__all__ += _io.__all__
__all__ += _transforms.__all__
