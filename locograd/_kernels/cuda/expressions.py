"""Translates the expressions of the elementwise table into CUDA C++, which needs no header."""

import ast
from collections.abc import Sequence
from math import isinf
from typing import NamedTuple

from locograd._base.dtypes import BOOL, FLOAT32, DType
from locograd._kernels.fusion.syntax import SYMBOLS, parse_expression

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"  # NVRTC has no INFINITY


class Term(NamedTuple):
    """A C++ expression and its type."""

    code: str
    dtype: DType


def c_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"
    return {"bool": "bool", "float32": "float", "float64": "double"}[dtype.name]


def constant(number: float, dtype: DType) -> Term:
    if isinf(number):
        return _as(f"{'-' * (number < 0)}{_INFINITY}", dtype)
    return _as(repr(float(number)) if dtype.kind == "f" else f"{int(number) % (1 << 64)}ULL", dtype)


def _as(code: str, dtype: DType) -> Term:
    return Term(f"(({c_type(dtype)})({code}))", dtype)


def _as_unsigned(x: Term) -> str:
    """Signed overflow is undefined in C++, and wraps around in NumPy."""
    return f"(unsigned long long){x.code}" if x.dtype.kind in "iu" else x.code


def _binary(symbol: type[ast.AST], x: Term, y: Term) -> Term:
    if issubclass(symbol, ast.cmpop):
        return Term(f"({x.code} {SYMBOLS[symbol]} {y.code})", BOOL)
    if symbol in (ast.BitAnd, ast.BitOr, ast.BitXor):
        return _as(f"{x.code} {SYMBOLS[symbol]} {y.code}", x.dtype)
    return _as(f"{_as_unsigned(x)} {SYMBOLS[symbol]} {_as_unsigned(y)}", x.dtype)


def _negative(x: Term) -> Term:
    return _as(f"-{x.code}" if x.dtype.kind == "f" else f"0 - {_as_unsigned(x)}", x.dtype)


def _call(name: str, x: Term, *others: Term) -> Term:
    if x.dtype.kind != "f":
        if name in ("isinf", "isfinite"):
            return constant(name == "isfinite", BOOL)
        if name == "signbit":
            return Term(f"({x.code} < 0)", BOOL)
        if name == "abs" and x.dtype.kind == "i":
            return _as(f"{x.code} < 0 ? {_negative(x).code} : {x.code}", x.dtype)
        if name in ("abs", "floor", "ceil", "trunc", "rint"):
            return x
        raise NotImplementedError(f"a CUDA kernel cannot hold {name} of {x.dtype}")
    if name in ("isinf", "isfinite"):
        return _binary(ast.Eq if name == "isinf" else ast.Lt, _call("abs", x), constant(float("inf"), x.dtype))
    if name == "signbit":
        return Term(f"({_call('copysign', constant(1, x.dtype), x).code} < 0)", BOOL)
    function = ("fabs" if name == "abs" else name) + "f" * (x.dtype == FLOAT32)
    return Term(f"{function}({', '.join(term.code for term in (x, *others))})", x.dtype)


def function_source(function: str, dtype: DType, operands: Sequence[Term]) -> str:
    """The table's `function` of `operands`, which are names."""

    def typed(item: Term | float, like: Term | float = 0) -> Term:
        return item if isinstance(item, Term) else constant(item, like.dtype if isinstance(like, Term) else dtype)

    def walk(node: ast.expr) -> Term | float:
        match node:
            case ast.Name(name):
                return operands[int(name[1:])]
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                value = walk(operand)
                return _negative(value) if isinstance(value, Term) else -value
            case ast.UnaryOp(ast.Invert(), operand):
                term = typed(walk(operand))
                return _as(("!" if term.dtype == BOOL else "~") + term.code, term.dtype)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                x, y = walk(left), walk(right)
                return _binary(type(symbol), typed(x, y), typed(y, x))
            case ast.IfExp(test, yes, no):
                x, y = walk(yes), walk(no)
                return _as(f"{typed(walk(test)).code} ? {typed(x, y).code} : {typed(y, x).code}", typed(x, y).dtype)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                terms = [typed(walk(argument)) for argument in arguments]
                return _as(terms[0].code, dtype) if name == "T" else _call(name, *terms)
        raise NotImplementedError(f"{function}: a CUDA kernel cannot hold {ast.unparse(node)}")

    result = typed(walk(parse_expression(function)))
    return result.code if result.dtype == dtype else _as(result.code, dtype).code
