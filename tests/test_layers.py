"""The package's import structure: layers in order, no cycles, and who may import which library."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import locograd

# Each may import only from those before it.
LAYERS = """
    _base _backends _graph _ops _autodiff _kernels _plan _runtime _tensor _functions fft special
    _transforms linalg random _io _data nn augment optim callbacks _train metrics _display _torch
    onnx netconfig learn testing
""".split()  # noqa: SIM905
ROOT = Path(locograd.__file__).parent
PATHS = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}


def module_of(name):
    """The key in `PATHS` of the file that a dotted name comes from."""
    parts = tuple(name.split(".")[1:])
    candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
    return next(candidate for candidate in candidates if candidate in PATHS)


def imported_names(path):
    """Imports in functions and under `TYPE_CHECKING` count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [(module, name) for module, path in PATHS.items() for name in imported_names(path)]
EDGES = {(module, module_of(name)) for module, name in IMPORTS if name.split(".")[0] == "locograd"}


def importers_of(*libraries):
    return {"/".join(module) for module, name in IMPORTS if name.split(".")[0] in libraries}


def test_every_part_of_the_package_is_a_layer():
    assert {module[0] for module in PATHS} == {*LAYERS, "__init__"}


def test_no_layer_imports_from_a_later_one():
    level = [*LAYERS, "__init__"].index
    assert [(user, used) for user, used in EDGES if level(used[0]) > level(user[0])] == []


@pytest.mark.parametrize("folder", sorted({module[:-1] for module in PATHS}), ids=lambda parts: "/".join(parts) or ".")
def test_the_files_and_subfolders_of_a_folder_import_each_other_without_a_cycle(folder):
    depth, graph = len(folder), defaultdict(set)
    for user, used in EDGES:
        if user[:depth] == used[:depth] == folder and user[depth] != used[depth]:
            graph[user[depth]].add(used[depth])
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_only_the_runtime_imports_distributed():
    assert {module.split("/")[0] for module in importers_of("distributed")} == {"_runtime"}


def test_nothing_imports_a_peer_or_needs_cupy():
    assert importers_of("torch", "jax", "onnxruntime", "cupy", "cupyx") == set()


def test_every_module_says_what_it_does():
    assert [str(path) for path in PATHS.values() if not ast.get_docstring(ast.parse(path.read_text()))] == []
