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

ROOT = Path(__file__).parents[2]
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


def test_the_reference_has_every_public_name_and_no_other():
    paths = [module.name for module in pkgutil.walk_packages(lg.__path__, "locograd.") if "._" not in module.name]
    public = {f"{path}.{name}" for path in ["locograd", *paths] for name in importlib.import_module(path).__all__}
    listed = re.findall(r"^\| `lg(\.[\w.]+)` \| \S", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    assert {f"locograd{name}" for name in listed} == public, "run: make reference"


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text() for path in (ROOT / "locograd").rglob("*.py")).replace("\\'", "'")
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted and [message for message in quoted if message not in source] == []


def test_links_lead_somewhere():
    def leads_somewhere(page, path, anchor):
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]

    pattern = r"\]\(([\w./-]*)(?:#([\w-]+))?\)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text()) if any(link)]
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_each_example_has_a_command_and_the_manuals_commands_use_real_options():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"python examples/(\w+\.py)([^`#\n]*)", text)
    assert {script for script, _ in commands} == {path.name for path in (ROOT / "examples").glob("*.py")}
    for script, arguments in commands:
        source = (ROOT / "examples" / script).read_text()
        assert [option for option in re.findall(r"--[\w-]+", arguments) if f'"{option}"' not in source] == []
