"""Compiled code is loaded only by the user, and on the kind of processor, that it was compiled by and for."""

import os
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

from locograd._kernels.cpu.compiler import compiled_source, jit

SCRIPT = """
import numpy as np
from locograd._kernels.cpu.compiler import compiled_source
from locograd._kernels.philox import scramble

scramble(np.zeros(1, "uint64"), np.uint64(1), np.uint64(2))
generated = compiled_source("def kernel(x):\\n    x[0] = 1\\n", (("int64", 1, True),))
print(scramble.stats.cache_path, generated.stats.cache_path, sep="\\n")
"""


def by_hand(x):
    x[0] = 1


def compiled(kind, cache):
    """The kernel, once it has been seen to work."""
    with dask.config.set({"locograd.kernel-cache": str(cache)}):
        if kind == "generated":
            kernel = compiled_source.__wrapped__("def kernel(x):\n    x[0] = 1\n", (("int64", 1, True),))
        else:
            kernel = jit(by_hand, "void(int64[::1])")
    kernel(x := np.zeros(1, "int64"))
    assert x[0] == 1
    return kernel


def test_two_kinds_of_processor_share_no_file(tmp_path):
    """numba's index tells them apart, but two that miss it at once both call their code number 1."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    runs = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment | more, stdout=subprocess.PIPE, text=True)
        for more in ({}, {"NUMBA_CPU_NAME": "generic"})
    ]
    own, generic = ({Path(line) for line in run.communicate()[0].splitlines()} for run in runs)
    assert own and generic and not own & generic
    assert all(folder.is_relative_to(tmp_path) and any(folder.glob("*.nbc")) for folder in own | generic)


@pytest.mark.parametrize("kind", ["generated", "by hand"])
def test_code_of_another_user_is_not_loaded(kind, tmp_path, monkeypatch):
    compiled(kind, tmp_path)
    assert compiled(kind, tmp_path).stats.cache_hits
    if os.geteuid() == 0:
        for path in [tmp_path, *tmp_path.rglob("*")]:
            os.chown(path, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    files = set(tmp_path.rglob("*"))
    assert not compiled(kind, tmp_path).stats.cache_hits
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("kind", ["generated", "by hand"])
def test_code_that_others_could_have_changed_is_not_loaded(kind, tmp_path):
    compiled(kind, tmp_path)
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o777)
    assert not compiled(kind, tmp_path).stats.cache_hits


def test_each_signature_has_files_of_its_own(tmp_path):
    """Two workers may compile two of them at once."""
    with dask.config.set({"locograd.kernel-cache": str(tmp_path)}):
        for signature in ("void(int64[::1])", "void(float32[::1])"):
            jit(by_hand, signature)
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
