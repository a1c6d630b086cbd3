"""The steps of "Adding an op" work, on a copy of the package and its tests."""

import re
import shutil
import textwrap

import pytest

from tests.docs.pages import ROOT, run_python

STEP = re.compile(r"```py\n# (\S+), (?:in (\w+)|at the end)\n(.*?)```", re.DOTALL)
USE = """
import os, locograd as lg
assert lg.__file__.startswith(os.getcwd()) and {"softsign", "length"} <= set(lg.__all__)
x = lg.tensor([3.0, 4.0], chunks=1, requires_grad=True)
lg.length(x).backward()
assert x.grad.tolist() == [0.6, 0.8] and lg.softsign(x).tolist() == [0.75, 0.8]
"""


@pytest.mark.large
def test_an_op_takes_a_record_a_function_and_a_row(tmp_path):
    for folder in ("locograd", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    steps = STEP.findall((ROOT / "docs" / "internals" / "adding-an-op.md").read_text())
    assert len(steps) == 2 * 3
    for path, table, code in steps:
        source = (tmp_path / path).read_text()
        position = re.search(rf"^{table}\b.*\n", source, re.MULTILINE).end() if table else len(source)
        addition = textwrap.indent(code, "    ") if table else f"\n\n{code}"
        (tmp_path / path).write_text(source[:position] + addition + source[position:])

    run_python("-c", USE, folder=tmp_path)
    run_python("-m", "pytest", "tests/ops", "-k", "softsign or length or has_a_row", folder=tmp_path)
