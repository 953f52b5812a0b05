"""Checks whether an answer solves a problem. The answer is parsed, and never executed."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from .problem import Problem

_MAX_CHARS = 300  # Five steps on the largest numbers take half of that.
_SIGNS = str.maketrans("×x÷\u2212", "**/-")
_STEP = re.compile(r"([-+*/() 0-9]+)(?:= *(-?[0-9]+))?")
_OPERATIONS: dict[type, Callable[[Any, Any], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


class _WrongError(Exception):
    pass


def fault(problem: Problem, answer: str) -> str | None:
    """Returns why the answer is wrong, or None if it is correct.

    An answer is steps, as in `44-15=29,79-29=50`, or one expression, as in `79-(44-15)`. A step
    uses up the numbers that it names and leaves its result. Only the target may be left.
    """
    if len(answer) > _MAX_CHARS:
        return f"it has over {_MAX_CHARS} characters"
    left = list(problem.numbers)
    try:
        for step in filter(None, map(str.strip, re.split("[,;\n]", answer.translate(_SIGNS)))):
            left.append(_result(step, left))
    except _WrongError as error:
        return str(error)
    if left != [problem.target]:
        return f"it leaves {', '.join(map(str, left))}, and not just {problem.target}"
    return None


def _result(step: str, left: list[int]) -> int:
    try:
        if not (match := _STEP.fullmatch(step)):
            raise SyntaxError
        value = _value(ast.parse(match[1].strip(), mode="eval").body, left)
    except SyntaxError:
        raise _WrongError(f"{step!r} is not arithmetic") from None
    if match[2] and int(match[2]) != value:
        raise _WrongError(f"{match[1].strip()} is {value}, not {match[2]}")
    return value


def _value(node: ast.expr, left: list[int]) -> int:
    """Evaluates an expression, and removes the numbers that it uses from `left`."""
    match node:
        case ast.Constant(value=int(number)):
            return _take(number, left)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return _take(-number, left)  # A negative number must be an earlier step's result.
        case ast.BinOp() if type(node.op) in _OPERATIONS:
            a, b = _value(node.left, left), _value(node.right, left)
            if isinstance(node.op, ast.Div) and (not b or a % b):
                raise _WrongError(f"{a}/{b} is not a whole number")
            return _OPERATIONS[type(node.op)](a, b)
    raise SyntaxError


def _take(number: int, left: list[int]) -> int:
    if number not in left:
        raise _WrongError(f"{number} is not among the numbers that are left")
    left.remove(number)
    return number
