"""Reads from a function's bytecode which variables and attributes it uses, and how."""

import dis
import re
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}


class Names(NamedTuple):
    """The names in a function, and in those that it defines."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]  # modules
    stored: frozenset[str]  # attributes
    read: frozenset[str]  # in some other way than the two below
    incremented: frozenset[str]  # as `calls` is by ``self.calls += 1`` or by ``calls[0] += 1``
    appended: frozenset[str]  # as `log` is by ``log.append(x)``


@lru_cache(maxsize=1 << 12)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    updates = {_start(each) for each in instructions if each.opname == "BINARY_OP" and each.argrepr == "+="}
    # The target of ``+=`` is the store that starts where the statement does. A load there is a part of that target.
    targets = updates & {_start(each) for each in instructions if each.opname.startswith("STORE_")}
    found = [each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))]
    imports = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
    stored = {each.argval for each in instructions if each.opname == "STORE_ATTR"}
    read, incremented, appended = set(), set(), set()
    for each, following in pairwise(instructions):
        if each.opname not in _LOADS:
            continue
        is_owner = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_owner and following.argval == "append":
            appended.add(each.argval)
        elif not is_owner and _start(each) in targets and None not in _start(each):
            incremented.add(each.argval)
        else:
            read.add(each.argval)
    for inner in (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found += inner.globals
        imports += inner.imports
        stored |= inner.stored
        read |= inner.read
        incremented |= inner.incremented
        appended |= inner.appended
    constants = (item for each in code.co_consts for item in (each if isinstance(each, tuple) else (each,)))
    strings = {constant for constant in constants if isinstance(constant, str)}
    read |= strings - incremented  # for `getattr`
    read.update(name for each in strings for name in re.findall(r"\{\w*\.(\w+)", each))  # for `format`
    return Names(tuple(dict.fromkeys(found)), tuple(imports), *map(frozenset, (stored, read, incremented, appended)))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    at = instruction.positions or dis.Positions()
    return at.lineno, at.col_offset
