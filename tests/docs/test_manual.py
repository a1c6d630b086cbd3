"""The manual's code runs, its links lead somewhere, and what it quotes is real."""

import doctest
import importlib
import pkgutil
import re
import shutil

import numpy as np
import pytest

import locograd as lg
from tests.docs.pages import PAGES, ROOT, code_of, run_python

GUIDES = [page for page in PAGES if page.parent.name == "guide" and page.name != "index.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page.read_text())], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    code = code_of(page.read_text())
    if re.search(r"[cC]luster|Client|environ|config\.set", code):
        run_python("-c", code, folder=tmp_path)
    else:  # it changes nothing in its process, and a new one would take longer to start than the page to run
        monkeypatch.chdir(tmp_path)
        exec(code, {"__name__": "__main__"})


@pytest.mark.large
def test_the_pictures_are_up_to_date(tmp_path):
    script = shutil.copy(ROOT / "docs" / "pictures" / "draw.py", tmp_path)
    run_python(script, folder=tmp_path)
    folders = tmp_path, ROOT / "docs" / "pictures"
    drawn, kept = ({path.name: path.read_text() for path in folder.glob("*.svg")} for folder in folders)
    assert drawn.keys() == kept.keys()
    for name in ("graph.svg", "plan.svg"):  # they name ops, so `make pictures` must follow a change of the plan
        assert re.findall(">([^<]+)</text>", drawn[name]) == re.findall(">([^<]+)</text>", kept[name]) != []


def test_each_guide_opens_with_an_example():
    assert GUIDES and [page.name for page in GUIDES if "```python" not in page.read_text().split("\n## ")[0]] == []


@pytest.mark.slow
def test_docstring_examples_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(lg.__path__, "locograd.")]
    results = [doctest.testmod(module, extraglobs={"lg": lg, "np": np}) for module in modules]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_every_public_name_has_a_docstring():
    paths = [module.name for module in pkgutil.walk_packages(lg.__path__, "locograd.") if "._" not in module.name]
    modules = map(importlib.import_module, ["locograd", *paths])
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    assert [name for name, value in public.items() if callable(value) and not value.__doc__] == []


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text() for path in (ROOT / "locograd").rglob("*.py")).replace("\\'", "'")
    quoted = re.findall(
        r"^\| `(.+?)` \|", (ROOT / "docs" / "reference" / "troubleshooting.md").read_text(), re.MULTILINE
    )
    assert quoted and [message for message in quoted if message not in source] == []


def test_the_files_that_the_internals_name_exist():
    text = "".join(page.read_text() for page in PAGES if page.parent.name == "internals")
    named = {path for path in re.findall(r"`([\w/.]+)`", text) if path.endswith(".py") or re.match(r"_\w+/", path)}
    outside_package = {path for path in named if (ROOT / path).exists()}
    assert named and [path for path in named - outside_package if not any((ROOT / "locograd").rglob(path))] == []


def test_the_classes_and_functions_that_the_internals_place_in_a_file_are_there():
    text = (ROOT / "docs" / "internals" / "index.md").read_text()
    places = re.findall(r"\| (`.+`) in `(\S+\.py)` \|", text)
    named = [(name, path) for names, path in places for name in re.findall(r"(\w+)`", names)]
    assert named
    for name, path in named:
        assert re.search(rf"(class|def) {name}\b", (ROOT / "locograd" / path).read_text()), name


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
