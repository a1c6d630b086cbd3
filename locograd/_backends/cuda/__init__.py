"""All that calls CuPy, cuBLAS, cuDNN or NCCL. `libraries` alone loads them. Start at `namespace`."""

from locograd._backends.cuda.libraries import count_gpus, resolve_device, to_host
from locograd._backends.cuda.namespace import CupyNamespace
from locograd._backends.cuda.spilling import on_host, where_it_is

__all__ = ["CupyNamespace", "count_gpus", "on_host", "resolve_device", "to_host", "where_it_is"]
