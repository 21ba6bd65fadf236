"""Symbolic sizes, such as `s0 + 1`, worked out from the user's bindings."""

import ast
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

SYMBOL = re.compile(r"\b[su]\d+\b")
_MAX_LENGTH = 200
_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # overflows at once, where integers would fill the memory
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# As SymPy prints them.
_FUNCTIONS: dict[str, Any] = {"Max": max, "Min": min, "floor": math.floor, "ceiling": math.ceil}
_FUNCTIONS |= {"Mod": operator.mod, "Eq": operator.eq, "Ne": operator.ne}


def resolve(expression: str, bindings: Mapping[str, int]) -> int | None:
    """The expression's value, or None if it has an unbound symbol or is no whole number."""
    if re.fullmatch(r"-?[0-9]{1,19}", expression):
        return int(expression)
    if len(expression) > _MAX_LENGTH or not re.fullmatch(r"[\w ()+*/%<>=!,-]+", expression, re.ASCII):
        return None
    if re.search(r"\b\d+[A-Za-z_]", expression):  # Python's parser would print a warning
        return None
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body, bindings)
        if value != int(value):
            return None
    except (SyntaxError, KeyError, TypeError, ValueError, ArithmeticError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, bool) else int(value)


def _value(node: ast.expr, bindings: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return bindings[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, bindings)
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return _OPERATORS[type(op)](_value(left, bindings), _value(right, bindings))
        case ast.Call(func=ast.Name(id=name), args=args):
            return _FUNCTIONS[name](*(_value(arg, bindings) for arg in args))
    raise ValueError
