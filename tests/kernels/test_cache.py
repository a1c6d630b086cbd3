"""The kernel cache gives back only whole code, made from the same sources, by the same user, for this processor."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
import time

import dask
import llvmlite
import numba
import numpy as np
import pytest

import locograd as lg
from locograd._kernels import cache
from locograd._kernels.cpu import compiler, native
from locograd._kernels.cpu.fused.loops import compile_loops
from locograd._kernels.cpu.gemm import microkernel
from locograd._plan import plan_for


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with dask.config.set({"locograd.kernel-cache": str(tmp_path / "kernels")}):
        yield tmp_path / "kernels"


def fill(x):
    x[0] = 1


def is_loaded(dtype="int64"):
    """Whether the kernel came from the cache. It works either way."""
    kernel = compiler.jit(fill, [numba.from_dtype(np.dtype(dtype))[::1]])
    kernel(x := np.zeros(1, dtype))
    assert x[0] == 1
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("part", ["numba", "llvmlite", "processor", "dtype", "OPT", "BOUNDSCHECK"])
def test_a_kernel_made_otherwise_has_an_entry_of_its_own(part, monkeypatch):
    assert not is_loaded()
    if part == "processor":
        monkeypatch.setattr(compiler, "_TARGET", (compiler._TARGET[0], "another", ""))
    elif part.isupper():  # a kernel that was compiled for debugging would stay slow for good
        monkeypatch.setattr(numba.config, part, type(numba.config.OPT)(1) if part == "OPT" else 1)
    elif part != "dtype":
        monkeypatch.setattr({"numba": numba, "llvmlite": llvmlite}[part], "__version__", "99.0.0")
    assert not is_loaded("float32" if part == "dtype" else "int64")
    monkeypatch.undo()
    assert is_loaded()


@pytest.mark.parametrize(("module", "name"), [(sys, "version"), (np, "__version__"), (llvmlite, "__version__")])
def test_a_native_function_of_other_versions_has_an_entry_of_its_own(module, name, folder, monkeypatch):
    """A tuple's items, for one, lie elsewhere from Python 3.14 on."""
    native.native_function(lambda x: x, 1, str(folder))
    monkeypatch.setattr(module, name, "99.0.0")
    native.native_function(lambda x: x, 1, str(folder))
    assert len(entries_of(folder)) == 2


def test_native_functions_are_for_the_processor_that_numba_compiles_for():
    triple, name, features = native._target()
    assert (triple, name, set(features.split(","))) == (*compiler._TARGET[:2], set(compiler.FEATURES))


def test_a_damaged_entry_heals(folder):
    assert not is_loaded()
    [path] = folder.rglob("*.kernel")
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        path.write_bytes(damaged)
        assert not is_loaded() and is_loaded()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the sources, which the cache takes for the real ones."""
    copy = shutil.copytree(cache._PACKAGE, tmp_path / "locograd", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    monkeypatch.setattr(cache, "_IMPORTED_AT", time.time())
    cache._sources.cache_clear()
    yield copy
    cache._sources.cache_clear()


def test_entries_follow_the_sources_that_kernels_can_reach(package, monkeypatch):
    def survives(name, addition="# changed\n"):
        cache.save("key", b"code")
        with (package / name).open("a") as file:
            file.write(addition)
        monkeypatch.setattr(cache, "_IMPORTED_AT", time.time())  # as in a new process
        cache._sources.cache_clear()
        return cache.load("key") == b"code"

    assert survives("random.py") and survives("optim/__init__.py")
    assert not survives("_kernels/cpu/simd/functions.py")
    assert not survives("_ops/random.py")
    assert not survives("_ops/new.py", "from locograd.optim import SGD\nfrom locograd import random\n")
    assert not survives("random.py") and not survives("optim/__init__.py")


@pytest.mark.parametrize("earlier_kernels", [0, 1])
@pytest.mark.parametrize("keeps_dates", [False, True], ids=["an edit", "an installer that keeps dates"])
def test_sources_that_changed_since_the_import_are_not_trusted(keeps_dates, earlier_kernels, package, folder):
    """The hand-written kernels are imported late, so a process may run newer code than its first kernel saw."""
    if earlier_kernels:
        cache.save("earlier", b"code")
    path = package / "_kernels/cpu/attention.py"
    while path.stat().st_ctime <= cache._IMPORTED_AT:  # a file system's clock is coarse
        path.write_text("# changed\n")
    if keeps_dates:
        os.utime(path, (0, 0))
    cache.save("key", b"code")
    assert cache.load("key") is None and len(list(folder.rglob("*.kernel"))) == earlier_kernels


def test_no_import_leads_out_of_the_sources_in_the_key():
    files = cache.source_files()
    parts = {path.relative_to(cache._PACKAGE).parts[0] for path in files}
    nodes = (node for text in files.values() for node in ast.parse(text).body if isinstance(node, ast.ImportFrom))
    imported = {node.module.split(".")[1] for node in nodes if node.module.startswith("locograd.")}
    assert {"_ops", "_kernels"} <= imported <= parts


def test_code_of_another_user_is_not_loaded(folder, monkeypatch):
    cache.save("key", b"code")
    assert cache.load("key") == b"code"
    if os.geteuid() == 0:
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    files = set(folder.rglob("*"))
    assert cache.load("key") is None and not is_loaded()
    assert set(folder.rglob("*")) == files


def test_code_that_others_could_have_changed_is_not_loaded(folder):
    cache.save("key", b"code")
    assert cache.load("key") == b"code"
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o777)
    assert cache.load("key") is None


@pytest.mark.parametrize(("name", "made"), [("~/kernels", ["home"]), ("~no-such-user/kernels", [])])
def test_a_folder_that_starts_with_a_tilde_is_in_a_home_or_nowhere(name, made, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"locograd.kernel-cache": name}):
        cache.save("key", b"code")
        assert (cache.load("key") == b"code") == bool(made)
    assert os.listdir(tmp_path) == made


SCRIPT = """
import sys
sys.modules["cupy"] = None  # as if it were not installed
import locograd as lg
(lg.ones(9999) * 2 + 1).sum().item()
assert "numba" not in sys.modules, "small work must not wait for the compiler"
assert (lg.arange(1 << 21) * 0.25 - 7).max().item() == 524280.75
from locograd._kernels.cpu import compiler
from locograd._kernels.cpu.gemm import microkernel
print(any(name.startswith("+avx") for name in compiler.FEATURES), microkernel.BLOCK_ROWS, microkernel.BLOCK_BYTES)
"""


def entries_of(folder):
    return {(path, path.stat().st_ino) for path in folder.rglob("*.kernel")}


def run_script(folder, **more):
    environment = os.environ | {"DASK_LOCOGRAD__KERNEL_CACHE": str(folder)} | more
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).split()


@pytest.mark.slow
def test_a_kernel_is_compiled_once_for_all_processes(folder):
    plan_for.cache_clear()
    compile_loops.cache_clear()
    native._ADDRESSES.clear()
    assert (lg.arange(1 << 21) * 0.25 - 7).max().item() == 524280.75
    own = entries_of(folder)
    run_script(folder)  # it adds those of the threads, if this process had them already
    shared = entries_of(folder)
    run_script(folder)
    assert own and own <= shared and entries_of(folder) == shared


@pytest.mark.parametrize(("features", "block"), [([], (6, 64)), (["+avx512f"], (8, 192))])
def test_kernels_follow_the_features_in_the_key_and_not_this_processor(features, block, monkeypatch):
    monkeypatch.setattr(compiler, "FEATURES", features)
    names = runpy.run_path(microkernel.__file__)
    assert (names["BLOCK_ROWS"], names["BLOCK_BYTES"]) == block


@pytest.mark.large
def test_portable_kernels_have_entries_of_their_own(folder):
    run_script(folder)
    own = entries_of(folder)
    assert run_script(folder, NUMBA_CPU_NAME="generic") == ["False", "6", "64"]
    assert own and entries_of(folder) > own
