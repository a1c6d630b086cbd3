"""A Sphinx extension that writes the API reference: a page for each topic, from `__all__` and the docstrings."""

import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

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
CONSTANTS = {
    **{name: "NumPy's dtype of this name." for name, value in vars(locograd).items() if isinstance(value, np.dtype)},
    **{name: f"As `numpy.{name}`." for name in ("e", "inf", "nan", "newaxis", "pi")},
    "__version__": "The version, as a string.",
    "bfloat16": "The 16-bit float dtype with float32's range.",
}
NOT_CALLED_BY_USERS = {locograd.Tensor, locograd.Locale, locograd.History}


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
    options = [":members:", f":inherited-members: {', '.join(documented)}"]
    if public_bases(value):
        options.append(":show-inheritance:")
    return f".. autoclass:: {name}\n" + "".join(f"   {option}\n" for option in options)


def is_documented_elsewhere(cls: type) -> bool:
    return not cls.__module__.startswith("locograd") or cls in PUBLIC_PATHS


def public_bases(cls: type) -> list[type]:
    """The nearest bases that a user can name: public classes, and built-in errors."""
    bases = [base for base in cls.__mro__[1:] if base in PUBLIC_PATHS or issubclass(base, Exception)]
    return [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]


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


def show_bases(app: Any, name: str, cls: type, options: Any, bases: list[Any]) -> None:
    bases[:] = [f":py:class:`{PUBLIC_PATHS[base]}`" if base in PUBLIC_PATHS else base for base in public_bases(cls)]


def show_signature(app: Any, what: str, name: str, value: Any, options: Any, shown: str | None, returns: Any) -> Any:
    """Autodoc's own signature would show private arguments, and the names of private constants."""
    if what == "class" and value in NOT_CALLED_BY_USERS:
        return "", None
    return (re.sub(r"=((?:FLOAT|INT)\d+)\b", lambda dtype: f"='{dtype[1].lower()}'", shown), None) if shown else None


def keep_first_words(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    if what == "property" and lines and ":" in lines[0]:
        lines[0] = f": {lines[0]}"  # napoleon takes what stands before the first colon for a type


def skip_plain_override(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool | None:
    """An override without a docstring would repeat its base's. But `forward` shows how to call a layer."""
    return True if inspect.isfunction(member) and not member.__doc__ and name != "forward" else None


def setup(app: Any) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-bases", show_bases)
    app.connect("autodoc-process-signature", show_signature)
    app.connect("autodoc-process-docstring", keep_first_words, priority=0)  # before napoleon
    app.connect("autodoc-skip-member", skip_plain_override)


PUBLIC_PATHS = {
    value: f"{module.__name__}.{name}"
    for module in (locograd, *public_modules())
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name))
}
