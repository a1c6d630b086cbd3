"""Writes reference.md from the first sentence of each public name's docstring."""

import importlib
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import locograd

OPENING = """# Reference

Every public name, a line each; `help(name)` has the rest. Names that are not here are private. `lg` is `locograd`.
`make reference` writes this page from the docstrings.
"""
UNDOCUMENTED = {"__version__": "The version, as a string.", "bfloat16": "The 16-bit float dtype with float32's range."}
# The headings within `lg`, by the start of the path of the module that defines a name.
TOPICS = {
    "Making tensors": ("_functions.creation", "_sparse"),
    "Elementwise functions": ("_functions.elementwise",),
    "Reductions": ("_functions.reductions", "_functions.nan_reductions", "_functions.cumulative"),
    "Shapes, indices and products": ("_functions",),
    "Gradients": ("_grad_mode", "_transforms"),
    "Data and files": ("_io",),
    "Training": ("_train",),
}
FIRST_TOPIC = "Tensors and locales"


def public_modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.walk_packages(locograd.__path__, "locograd.")]
    return [locograd, *(importlib.import_module(name) for name in names if "._" not in name)]


def topic_of(value: object) -> str:
    if isinstance(value, type) and issubclass(value, Exception):
        return "Errors"
    path = getattr(value, "__module__", "").removeprefix("locograd.")
    default = "Modules" if isinstance(value, ModuleType) else FIRST_TOPIC
    return next((topic for topic, starts in TOPICS.items() if path.startswith(starts)), default)


def summary(name: str, value: object) -> str:
    paragraph = " ".join((UNDOCUMENTED.get(name) or value.__doc__).strip().split("\n\n")[0].split())
    sentence = re.split(r"(?<=[^.]\.) (?=[A-Z`])", paragraph)[0]
    return sentence.replace(", with NumPy's broadcasting and dtypes", "").replace("``", "`").replace("|", r"\|")


def table(module: ModuleType, names: list[str]) -> str:
    prefix = module.__name__.replace("locograd", "lg")
    rows = (f"| `{prefix}.{name}` | {summary(name, getattr(module, name))} |" for name in sorted(names, key=str.lower))
    return "\n".join(["| Name | Is |", "|---|---|", *rows]) + "\n"


def page() -> str:
    topics = defaultdict(list)
    for name in locograd.__all__:
        topics[topic_of(getattr(locograd, name))].append(name)
    parts = [OPENING, "## lg\n"]
    for topic in (FIRST_TOPIC, *TOPICS, "Errors", "Modules"):
        parts += [f"### {topic}\n", table(locograd, topics[topic])]
    for module in public_modules()[1:]:
        parts += [f"## {module.__name__.replace('locograd', 'lg')}\n", table(module, module.__all__)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
