"""`$((...))` on whole numbers. Python's parser reads the expression, and nothing evaluates it."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: lambda a, b: a ** min(max(b, 0), 64),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: lambda a, b: a >> b % 64,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_AS_PYTHON = {"&&": " and ", "||": " or ", "!": " not ", "10#": "", "\n": " "}


def calculate(expression: str) -> int | None:
    """None for what is not plain arithmetic on numbers."""
    expression = re.sub(r"&&|\|\||!(?!=)|10#|\n", lambda match: _AS_PYTHON[match[0]], expression)
    expression = re.sub(r"([^?:()]+)\?([^?:()]+):([^?:()]+)", r"(\2) if (\1) else (\3)", expression)
    try:
        return _value(ast.parse(expression.strip() or "0", mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            result = number
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            result = _OPERATORS[type(op)](_value(left), _value(right))
        case ast.UnaryOp(sign, operand):
            result = _OPERATORS[type(sign)](_value(operand))
        case ast.BoolOp(joint, values):
            result = (all if isinstance(joint, ast.And) else any)(map(_value, values))
        case ast.IfExp(test, body, orelse):
            result = _value(body if _value(test) else orelse)
        case _:
            raise ValueError
    return (int(result) + (1 << 63)) % (1 << 64) - (1 << 63)
