"""A Sphinx extension that writes the API reference: a page for each topic, from `__all__` and the docstrings."""

import importlib
import inspect
import pkgutil
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import locograd

# The pages for the names in `lg` itself, by the folder that defines them.
TOPICS = {
    "_tensor": "Tensors and locales",
    "_functions": "Array functions",
    "_transforms": "Transforms",
    "_io": "Files and other libraries",
    "_data": "Training",
    "_train": "Training",
    "_display": "Inspecting",
    "_base": "Errors",
}
CONSTANTS = {"__version__": "The version, as a string.", "bfloat16": "The 16-bit float dtype with float32's range."}


def public_modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.walk_packages(locograd.__path__, "locograd.")]
    return [importlib.import_module(name) for name in names if "._" not in name]


def topics() -> dict[tuple[str, ModuleType], list[str]]:
    """The names on each page, by its title and the module that users take them from."""
    pages = defaultdict(list, {(title, locograd): [] for title in TOPICS.values()})
    for name in locograd.__all__:
        if not inspect.ismodule(value := getattr(locograd, name)):
            folder = "_tensor" if name in CONSTANTS else value.__module__.removeprefix("locograd.").split(".")[0]
            pages[TOPICS.get(folder, TOPICS["_tensor"]), locograd].append(name)
    for module in public_modules():
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        pages[module.__name__.replace("locograd", "lg"), module] = names
    return pages


def entry(module: ModuleType, name: str) -> str:
    if name in CONSTANTS:
        return f".. py:data:: {name}\n\n   {CONSTANTS[name]}\n"
    if not inspect.isclass(value := getattr(module, name)):
        return f".. autofunction:: {name}\n"
    # What a private base class gives has no page of its own.
    documented = [base.__name__ for base in value.__mro__[1:] if is_documented_elsewhere(base)]
    return f".. autoclass:: {name}\n   :members:\n   :inherited-members: {', '.join(documented)}\n"


def is_documented_elsewhere(cls: type) -> bool:
    return not cls.__module__.startswith("locograd") or cls in EXPORTED_CLASSES


def page(title: str, module: ModuleType, names: list[str]) -> str:
    names = sorted(names, key=str.lower)
    opening = f"currentmodule:: {module.__name__}" if module is locograd else f"automodule:: {module.__name__}"
    table = "".join(f"   {name}\n" for name in names if name not in CONSTANTS)
    parts = [f"{title}\n{'=' * len(title)}\n", f".. {opening}\n", f".. autosummary::\n   :nosignatures:\n\n{table}"]
    return "\n".join([*parts, *(entry(module, name) for name in names)])


def write_pages(app: Any) -> None:
    folder = Path(app.srcdir) / "reference" / "api"
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.rst"):
        old.unlink()
    for number, ((title, module), names) in enumerate(topics().items()):
        (folder / f"{number:02}-{title.lower().replace(' ', '-')}.rst").write_text(page(title, module, names))


def setup(app: Any) -> None:
    app.connect("builder-inited", write_pages)


EXPORTED_CLASSES = {
    value
    for module in (locograd, *public_modules())
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name))
}
