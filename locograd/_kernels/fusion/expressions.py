"""Interprets the expressions of the elementwise table on a back end's own symbolic values.

Such a value has a `dtype`, and the methods ``binary(symbol, other)``, ``select(yes, no)``, ``astype`` and ``__neg__``.
A complex one has ``where(condition, otherwise)`` in place of `select`.
"""

import ast
from collections.abc import Callable, Sequence
from functools import cache
from math import inf
from typing import Any

from locograd._base.dtypes import BOOL, DType
from locograd._ops.math.elementwise import FUNCTIONS

_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


@cache
def _parse(function: str) -> ast.expr:
    """Its operands are called ``x0``, ``x1`` and ``x2``, and a call of ``T`` casts to the result's type."""
    return ast.parse((FUNCTIONS[function].expression or "").format("x0", "x1", "x2", T="T"), mode="eval").body


def evaluate(
    function: str, dtype: DType, operands: Sequence[Any], constant: Callable[..., Any], call: Callable[..., Any]
) -> Any:
    """The table's `function`. The back end gives ``constant(number, dtype)``, and ``call(name, *floats)`` for math."""

    def typed(item: Any, like: Any = None) -> Any:
        """A number takes the type of what it meets, or else the result's."""
        return constant(item, getattr(like, "dtype", dtype)) if isinstance(item, int | float) else item

    def apply(name: str, x: Any, *others: Any) -> Any:
        if name == "T":
            return x.astype(dtype)
        if name in ("isinf", "isfinite"):
            if x.dtype.kind != "f":
                return constant(name == "isfinite", BOOL)
            return call("abs", x).binary("==" if name == "isinf" else "<", typed(inf, x))
        if x.dtype.kind == "f":
            return call(name, x, *others)
        if name == "abs" and x.dtype.kind == "i":
            return x.binary("<", typed(0, x)).select(-x, x)
        if name in ("abs", "floor", "ceil", "trunc", "rint"):
            return x
        raise NotImplementedError(f"{function}: a kernel cannot hold {name} of {x.dtype}")

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return operands[int(name[1:])]
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.UnaryOp(ast.Invert(), operand):
                x = typed(walk(operand))
                return x.binary("^", typed(-1, x))
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                x, y = walk(left), walk(right)
                return typed(x, y).binary(_SYMBOLS[type(symbol)], typed(y, x))
            case ast.IfExp(test, yes, no):
                condition, x, y = typed(walk(test)), walk(yes), walk(no)
                x, y = typed(x, y), typed(y, x)
                return x.where(condition, y) if x.dtype.kind == "c" else condition.select(x, y)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                return apply(name, *(typed(walk(argument)) for argument in arguments))
        raise NotImplementedError(f"{function}: a kernel cannot hold {ast.unparse(node)}")

    return typed(walk(_parse(function))).astype(dtype)
