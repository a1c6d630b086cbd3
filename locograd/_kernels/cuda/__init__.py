"""Runs a plan's instructions on a GPU, with kernels generated as CUDA source."""

from locograd._kernels.cuda.dispatch import GpuNamespace, namespace_for

__all__ = ["GpuNamespace", "namespace_for"]
