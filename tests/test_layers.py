"""Each part of the package imports only from the parts below it."""

import ast
from pathlib import Path

import locograd

LAYERS = [
    "_version _errors _extras _modes _settings _progress _markup _dtypes _chunks _backend _device",
    "_graph",
    "_ops",
    "_autodiff _deferred _draws _control",
    "_kernel_cache _kernels",
    "_plan",
    "_runtime",
    "_evaluation _placement _views",
    "_sharing _host_arrays _methods _state _tensor _grad_mode _computing _homecoming _cluster _profile _visualize",
    "_functions random linalg _sparse _transforms",
    "_io",
    "_attributes _totals nn optim metrics callbacks",
    "_train",
    "onnx netconfig learn testing",
    "__init__",
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}
ROOT = Path(locograd.__file__).parent


def imports():
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_no_part_imports_from_above():
    assert [(part, name) for part, name in imports() if name[0] == "locograd" and LEVEL[name[1]] > LEVEL[part]] == []


def test_only_the_runtime_imports_distributed_and_nothing_imports_a_peer():
    assert {part for part, name in imports() if name[0] == "distributed"} == {"_runtime"}
    assert not {name[0] for _, name in imports()} & {"torch", "jax", "onnxruntime", "cupy", "cupyx"}
