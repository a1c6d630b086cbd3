"""Runs a plan's instructions on a GPU, with CuPy and kernels generated as CUDA source. Start at `dispatch`."""

from locograd._kernels.cuda.dispatch import GpuNamespace, namespace_for

__all__ = ["GpuNamespace", "namespace_for"]
