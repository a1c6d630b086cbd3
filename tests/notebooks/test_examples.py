"""The example notebooks run from top to bottom, and are kept without outputs."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)


@each_notebook
def test_a_notebook_has_no_outputs(path):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in json.loads(path.read_text())["cells"])


@each_notebook
@pytest.mark.notebooks
@pytest.mark.timeout(600)
def test_a_notebook_runs_and_shows_its_views_without_a_warning(path, tmp_path):
    import nbformat
    from nbclient import execute

    notebook = nbformat.read(path, as_version=4)
    execute(notebook, cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)  # to look at, after a failure
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert all(
        sum("image/png" in out.get("data", {}) for out in cell.get("outputs", [])) < 2 for cell in notebook.cells
    )
    assert any("text/html" in output.get("data", {}) for output in outputs)
