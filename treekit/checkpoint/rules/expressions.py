"""The arithmetic of a rule's `compute`. It is parsed here, and never run as Python."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from treekit._core.errors import tree_error
from treekit.checkpoint.model.lazy import Array, Shape

_MAX_LENGTH = 2_000
_TINY = float(np.finfo(np.float32).tiny)
_SHAPES = (
    "+ and - need equal shapes, or a scalar. * and / may broadcast into the larger operand. "
    "Rearrange a source in a pass before, or in Python give compute a function."
)
T = TypeVar("T")

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>[^\W\d]\w*)"
    r"|\.T\b|\.\w+|\*\*|//|\S"
)
_NEGATE, _TRANSPOSE = "-x", ".T"
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, _NEGATE: 3, "(": 0}
_ELEMENTWISE: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
}


class Expression(NamedTuple):
    """Numbers, names and operators, with each operator after its operands."""

    postfix: tuple[str | float, ...]

    @property
    def names(self) -> list[str]:
        return [step for step in self.postfix if isinstance(step, str) and step.isidentifier()]

    @property
    def is_elementwise(self) -> bool:
        return "@" not in self.postfix and _TRANSPOSE not in self.postfix

    def _fold(self, operand: Callable[[str | float], T], apply: Callable[..., T]) -> T:
        stack: list[T] = []
        for step in self.postfix:
            if step in (_NEGATE, _TRANSPOSE):
                stack.append(apply(step, stack.pop()))
            elif step in _PRECEDENCE:
                stack[-2:] = [apply(step, *stack[-2:])]
            else:
                stack.append(operand(step))
        return stack.pop()

    def shapes(self, sources: Mapping[str, Shape]) -> list[Shape]:
        """The shape of each value on the way, the result's last. An error if they don't fit."""
        found: list[Shape] = []

        def operand(step: str | float) -> tuple[str, Shape]:
            text, shape = (step, sources[step]) if isinstance(step, str) else (f"{step:g}", ())
            found.append(shape)
            return text, shape

        def apply(operator: str, *operands: tuple[str, Shape]) -> tuple[str, Shape]:
            (left, shape), (right, other) = operands[0], operands[-1]
            if operator == _NEGATE:
                text = f"-{left}"
            elif operator == _TRANSPOSE:
                text, shape = f"{left}.T", shape[::-1]
            else:
                text, combined = f"({left} {operator} {right})", _combined(operator, shape, other)
                if combined is None:
                    cause = f"{text[1:-1]} can't combine {list(shape)} and {list(other)}"
                    raise tree_error(None, cause, _SHAPES)
                shape = combined
            found.append(shape)
            return text, shape

        self._fold(operand, apply)
        return found

    def evaluate(self, read: Callable[[str], Array], is_narrow: bool) -> Array:
        """`read` gives a new array each time, which is written over.

        It raises `FloatingPointError` where an infinity or a NaN arises from numbers; and, if
        the arrays are of float32 (`is_narrow`), where a number is too small for them.
        """

        def operand(step: str | float) -> Array | float:
            return read(step) if isinstance(step, str) else step

        def apply(operator: str, *operands: Array | float) -> Array | float:
            if is_narrow and any(isinstance(x, float) and 0 < abs(x) < _TINY for x in operands):
                raise FloatingPointError("underflow")
            return _apply(operator, *operands)

        with np.errstate(all="raise", under="raise" if is_narrow else "ignore"):
            return np.asarray(self._fold(operand, apply))


def _combined(operator: str, left: Shape, right: Shape) -> Shape | None:
    """NumPy would also make [3, 3] of [3, 1] + [3], which nobody means of two checkpoints."""
    if operator == "@":
        batch = _combined("*", left[:-2], right[:-2])
        if batch is None or not left or not right or left[-1] != right[-2:][0]:
            return None
        return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
    for small, large in ((left, right), (right, left)):
        trailing = zip(small[::-1], large[::-1])
        fits = len(small) <= len(large) and all(a in (1, b) for a, b in trailing)
        if fits and (operator in "*/" or small == large or math.prod(small) == 1):
            return large
    return None


def _apply(operator: str, *operands: Array | float) -> Array | float:
    if operator == _TRANSPOSE:
        return operands[0].T if isinstance(operands[0], np.ndarray) else operands[0]
    if operator == "@":
        with np.errstate(all="ignore"):  # BLAS's other threads don't set this one's flags.
            product = np.asarray(np.matmul(operands[0], operands[1]))
        if not np.isfinite(product).all() and all(np.isfinite(x).all() for x in operands):
            raise FloatingPointError("overflow encountered in matmul")
        return product
    function = np.negative if operator == _NEGATE else _ELEMENTWISE[operator]
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
    if not arrays:
        return float(function(*operands))
    shape = arrays[0].shape if len(arrays) == 1 else np.broadcast(*arrays).shape
    spare = next((array for array in arrays if array.shape == shape), None)
    return np.asarray(function(*operands, out=spare))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Expression:
    """`ValueError`, with the cause, unless `text` is in the language."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"is past the limit of {_MAX_LENGTH:,} characters")
    postfix: list[str | float] = []
    waiting: list[str] = []

    def release(precedence: int) -> None:
        while waiting and _PRECEDENCE[waiting[-1]] >= precedence:
            postfix.append(waiting.pop())

    wants_operand = True
    for found in _TOKEN.finditer(text):
        token = found[0]
        if wants_operand and (found["number"] or token.isidentifier()):
            if found["number"] and not math.isfinite(float(token)):
                raise ValueError(f"has the number {token}, which overflows")
            postfix.append(float(token) if found["number"] else token)
            wants_operand = False
        elif wants_operand and token in ("(", "-", "+"):
            waiting += {"(": ["("], "-": [_NEGATE], "+": []}[token]
        elif not wants_operand and token == _TRANSPOSE:
            postfix.append(token)
        elif not wants_operand and token in (*_ELEMENTWISE, "@"):
            release(_PRECEDENCE[token])
            waiting.append(token)
            wants_operand = True
        elif not wants_operand and token == ")" and "(" in waiting:
            release(1)
            waiting.pop()
        else:
            raise ValueError(f"has an unexpected {token!r} at column {found.start() + 1}")
    release(1)
    if wants_operand or waiting:
        raise ValueError("ends too soon" if wants_operand else "has a ( that is never closed")
    return Expression(tuple(postfix))
