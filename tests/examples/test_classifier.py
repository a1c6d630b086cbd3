"""The classifier example, as users run it: from the checkout, and from an installed package."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "train_classifier.py"
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def accuracy(output):
    print(output)
    return float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1])


@pytest.mark.large
def test_the_demo_reaches_97_percent():
    assert accuracy(run(sys.executable, EXAMPLE)) >= 97


@pytest.mark.slow
def test_idx_files_on_a_users_scheduler(shared_cluster, tmp_path):
    labels = np.arange(200, dtype="uint8") % 4
    images = np.zeros((200, 8, 8), "uint8")
    images[np.arange(200), 2 * labels] = 255
    for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
        raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(raw))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(raw)
    options = ("--scheduler", shared_cluster.scheduler_address, "--data", tmp_path, "--batch-size", 20)
    assert accuracy(run(sys.executable, EXAMPLE, *options, "--sort-by-label")) == 100


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("order", [(), ("--sort-by-label",)])
def test_fashion_mnist_in_three_epochs(order):
    assert FASHION.is_dir(), "install Debian's dataset-fashion-mnist, or set FASHION_MNIST to its folder"
    assert accuracy(run(sys.executable, EXAMPLE, "--data", FASHION, "--lr", 1e-3, *order)) >= 87.5


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.install), pytest.param("git", marks=pytest.mark.large)]
)
def test_an_installed_package_trains_outside_the_checkout(source, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    url = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # older pips want a host in a named requirement
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        url = next(tmp_path.glob("locograd-*.whl")).as_uri()
    run(python, "-m", "pip", "install", "--no-compile", f"locograd[examples] @ {url}")
    assert run(python, "-c", "import locograd; print(locograd.__file__)", cwd=tmp_path).startswith(str(tmp_path))
    assert accuracy(run(python, shutil.copy(EXAMPLE, tmp_path), "--epochs", 4, cwd=tmp_path)) > 85
