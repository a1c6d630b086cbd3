"""SciPy's own functions, on chunked tensors on a cluster."""

import re

import pytest

from tests.docs.pages import ROOT, run_python


@pytest.mark.parametrize(
    "options", [pytest.param(["--quick"], marks=pytest.mark.slow), pytest.param([], marks=pytest.mark.large)], ids=str
)
def test_the_manual_lists_those_that_give_scipys_values_and_right_gradients(options, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    table = run_python("-m", "tests.array_api.scipy_functions", *options, folder=ROOT).strip()
    assert f"\n\n{table}\n\n" in (ROOT / "docs" / "reference" / "array-api.md").read_text(), table
    assert len(re.findall(r"`(?!scipy)\w", table)) >= 40 and table.count("`scipy.") >= 4
