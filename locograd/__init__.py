"""Automatic differentiation of arrays spread over Dask workers."""

from locograd import (
    _functions,
    _io,
    _transforms,
    callbacks,
    learn,
    linalg,
    metrics,
    netconfig,
    nn,
    onnx,
    optim,
    random,
    testing,
)
from locograd._cluster import local_cluster
from locograd._computing import compute, explain, persist
from locograd._dtypes import bfloat16
from locograd._errors import (
    CheckpointError,
    DeviceError,
    FormatError,
    LocaleLostError,
    LocogradError,
    MemoryBudgetError,
    ShapeError,
)
from locograd._functions import *  # noqa: F403
from locograd._grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from locograd._io import *  # noqa: F403
from locograd._placement import Locale, locales, on
from locograd._profile import profile
from locograd._sparse import sparse_coo
from locograd._tensor import Tensor
from locograd._train.history import History
from locograd._train.loader import DataLoader
from locograd._train.loop import TrainingLoop
from locograd._train.trainer import Trainer
from locograd._transforms import *  # noqa: F403
from locograd._version import __version__
from locograd._visualize import visualize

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
    "ShapeError",
    "Tensor",
    "Trainer",
    "TrainingLoop",
    "__version__",
    "bfloat16",
    "callbacks",
    "compute",
    "enable_grad",
    "explain",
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
    "set_grad_enabled",
    "sparse_coo",
    "testing",
    "visualize",
]
__all__ += _functions.__all__
__all__ += _io.__all__
__all__ += _transforms.__all__
