"""Emits the vector code for a function of the elementwise table, from the syntax tree of its expression."""

import ast
from collections.abc import Callable, Sequence
from math import inf

from locograd._base.dtypes import BOOL, DType
from locograd._kernels.cpu.simd import functions
from locograd._kernels.cpu.simd.values import Operand, Value
from locograd._kernels.fusion.syntax import SYMBOLS, parse_expression

_INTRINSICS = ("floor", "ceil", "trunc", "rint", "sqrt", "copysign")


def _always(x: Value, answer: bool) -> Value:
    return x.code.constant(answer, BOOL, x.lanes)


_CALLS: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "isinf": lambda x: abs(x).binary("==", inf) if x.dtype.kind == "f" else _always(x, False),
    "isfinite": lambda x: abs(x) < inf if x.dtype.kind == "f" else _always(x, True),
    "signbit": lambda x: x.bits() < 0,
    "exp": functions.exp,
    "expm1": functions.expm1,
    "log": functions.logarithm,
    "log1p": functions.log1p,
    "tanh": functions.tanh,
    "erf": functions.erf,
}


def emit_function(function: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """The table's `function` of operands with equally many lanes."""

    def typed(item: Operand) -> Value:
        return item if isinstance(item, Value) else operands[0].code.constant(item, dtype, operands[0].lanes)

    def binary(symbol: ast.AST, left: Operand, right: Operand) -> Value:
        return (right.like(left) if isinstance(right, Value) else typed(left)).binary(SYMBOLS[type(symbol)], right)

    def walk(node: ast.expr) -> Operand:
        match node:
            case ast.Name(name):
                return operands[int(name[1:])]
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.UnaryOp(ast.Invert(), operand):
                return typed(walk(operand)).binary("^", -1)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                return binary(symbol, walk(left), walk(right))
            case ast.IfExp(test, yes, no):
                return typed(walk(test)).select(typed(walk(yes)), walk(no))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                first, *others = (typed(walk(argument)) for argument in arguments)
                if name == "T":
                    return first.astype(dtype)
                if name in _INTRINSICS:
                    return first.intrinsic(name, *others) if dtype.kind == "f" else first  # integers are only rounded
                if name in _CALLS:
                    return _CALLS[name](first)
        raise NotImplementedError(f"{function}: a kernel cannot hold {ast.unparse(node)}")

    return typed(walk(parse_expression(function))).astype(dtype)
