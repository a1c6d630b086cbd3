"""The documentation's code runs, and it names everything public."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import locograd as lg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "cluster" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_docstring_examples_hold():
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(lg.__path__, "locograd.")]
    results = [doctest.testmod(module, extraglobs={"lg": lg, "np": np}) for module in modules]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_every_public_name_is_in_the_documentation():
    text = " ".join(page.read_text() for page in PAGES)
    modules = (lg, lg.linalg, lg.metrics, lg.nn, lg.nn.functional, lg.optim, lg.random, lg.testing)
    modules += (lg.callbacks, lg.nn.utils, lg.optim.lr_scheduler)
    names = {name for module in modules for name in module.__all__} - {"__version__"}
    assert [name for name in sorted(names) if not re.search(rf"[`.]{name}\b", text)] == []
