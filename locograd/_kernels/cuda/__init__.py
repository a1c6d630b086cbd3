"""Runs a plan's instructions on a GPU, with CuPy, cuBLAS, cuDNN and generated CUDA kernels. Start at `dispatch`."""

from locograd._kernels.cuda.dispatch import GpuNamespace, namespace_for
from locograd._kernels.cuda.graphs import Replayer, Step, drop_graphs

__all__ = ["GpuNamespace", "Replayer", "Step", "drop_graphs", "namespace_for"]
