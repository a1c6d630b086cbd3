"""Tells the program's own code from that of its libraries."""

import sys
from functools import cache


@cache
def is_user_module(module: str | None) -> bool:
    """Whether the module of this name is the program's own, rather than Python's or an installed package's."""
    if module == "__main__":  # an installed package's too, under python -m
        return True
    package, file = (module or "").partition(".")[0], getattr(sys.modules.get(module or ""), "__file__", None)
    return package not in {"locograd", *sys.stdlib_module_names} and "-packages" not in (file or "")
