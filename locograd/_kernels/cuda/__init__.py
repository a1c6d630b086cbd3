"""Runs a plan's instructions on a GPU, with kernels generated as CUDA source."""

from locograd._kernels.cuda.gpu import Gpu, namespace_for

__all__ = ["Gpu", "namespace_for"]
