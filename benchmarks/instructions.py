"""Keeps every library to AVX2, as on a laptop that lacks AVX-512."""

import os
import sys

from llvmlite import binding

_SETTINGS = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def restart_without_avx512() -> None:
    """The libraries read these settings when they are imported, so this process replaces itself, once."""
    found = sorted(binding.get_host_cpu_features().items())
    wide = ("avx512", "avx10", "amx")
    features = (("+" if is_on and not name.startswith(wide) else "-") + name for name, is_on in found)
    settings = _SETTINGS | {"NUMBA_CPU_FEATURES": ",".join(features)}
    if any(os.environ.get(name) != value for name, value in settings.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)
