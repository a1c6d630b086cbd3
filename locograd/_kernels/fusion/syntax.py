"""The expressions of the elementwise table as syntax trees, which each back end translates."""

import ast
from functools import cache

from locograd._ops.math.elementwise import FUNCTIONS

SYMBOLS: dict[type[ast.AST], str] = {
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
def parse_expression(function: str) -> ast.expr:
    """Its operands are called ``x0``, ``x1`` and ``x2``, and a call of ``T`` casts to the result's type."""
    return ast.parse((FUNCTIONS[function].expression or "").format("x0", "x1", "x2", T="T"), mode="eval").body
