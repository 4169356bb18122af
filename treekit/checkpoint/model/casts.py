"""Casts of arrays that are not read yet. The core says what a cast loses."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from treekit._core import casts
from treekit._core.dtypes import DType, HostArray, bit_width, dtype_kind, is_inexact, value_range
from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import name_path
from treekit.checkpoint.model.lazy import Lazy

_SHORT_NAMES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}
_FULL_NAME = re.compile(r"bool$|(u?int|b?float|b?complex)[0-9]")
_NUMBERS = ("bool", "integer", "float", "complex")
_KEEP = "Choose a dtype that holds it, or leave it as it is."
_NAME_A_WIDER = 'Name a dtype that holds it, as in dtype="float32".'
ACCEPT_ROUNDING = "Accept the rounding with cast=True, or give `like` the file's dtype."
_notices: contextvars.ContextVar[dict[Fault, None]] = contextvars.ContextVar("notices")


def parse_dtype(value: object) -> DType:
    # Not any name that NumPy takes: its "f16" is 128 bits wide, and its "float" 64.
    names = [name for name in map(str, np.sctypeDict) if _FULL_NAME.match(name)]
    if isinstance(value, str):
        name = _SHORT_NAMES.get(value.lower(), value.lower())
    else:
        name = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    name = name.removesuffix("_")
    if name not in names or dtype_kind(np.dtype(name)) not in _NUMBERS:
        cause = f"{show_value(value)} is not a dtype of numbers.{nearest(name, names)}"
        raise tree_error(None, cause, 'Name one such as "bfloat16" or "float32".')
    return np.dtype(name)


def is_castable(source: DType, target: DType) -> bool:
    have, want = dtype_kind(source), dtype_kind(target)
    return have in _NUMBERS and want in _NUMBERS and (have != "complex" or want == "complex")


def may_round(source: DType, target: DType) -> bool:
    return is_inexact(source) and is_inexact(target) and not casts.is_exact_cast(source, target)


@contextlib.contextmanager
def gathering_notices() -> Iterator[None]:
    """Two warnings, not one for each tensor. The first is at once, in case it is made an error."""
    notices: dict[Fault, None] = {}
    token = _notices.set(notices)
    try:
        yield
    finally:
        _notices.reset(token)
    raise_faults(list(notices)[1:])


def _tell(notice: Fault) -> None:
    notices = _notices.get({})
    if not notices:
        raise_faults([notice])
    notices[notice] = None


class Cast(NamedTuple):
    """A cast of the tensor `name`. Rounding, if allowed, is at worst a warning."""

    dtype: DType
    name: str
    rounding: bool = True
    context: str = ""  # What a message says before the cause: the rule and its key.
    remedy: str = _KEEP
    # A whole number that was computed is no counter, so it may round like any other.
    counts_units: bool = True
    # A Python float may round to JAX's float32 unasked, as it does in any computation.
    is_python_float: bool = False

    def of(self, data: Lazy) -> Lazy:
        """Reading the result raises at a value that would not survive."""
        if data.dtype == self.dtype:
            return data
        is_allowed = self.rounding or casts.is_exact_cast(data.dtype, self.dtype)
        if isinstance(data, Computed) and is_inexact(self.dtype) and is_allowed:
            return data.remake(self.dtype)
        return lazy.Mapped(data, self.dtype, self.blocks)

    def blocks(self, blocks: Iterator[HostArray]) -> Iterator[HostArray]:
        told = set() if self.counts_units else {"units"}
        exact = not (self.rounding or (self.is_python_float and self.dtype == np.float32))
        for block in blocks:
            loss = casts.find_loss(block, self.dtype, exact=exact)
            if loss and not (loss.is_rounding and self.rounding):
                remedy = ACCEPT_ROUNDING if loss.is_rounding else self.remedy
                raise tree_error(name_path(self.name), self.context + loss.cause, remedy)
            if loss and loss.kind not in told:
                told.add(loss.kind)
                notice = loss.fault(name_path(self.name), _KEEP, asked=True)
                _tell(notice._replace(cause=self.context + notice.cause))
            yield casts.cast(block, self.dtype)


class Computed(lazy.Reshaped):
    """A result of arithmetic. A cast has it made again in the new dtype, so it is rounded once."""

    def __init__(self, data: Lazy, remake: Callable[[DType], Lazy]) -> None:
        super().__init__(data.shape, data.dtype, data)
        self.remake = remake


def unrounded(data: Lazy, work: DType) -> Lazy:
    """`data` for more arithmetic, which will be done in `work`."""
    if isinstance(data, Computed) and is_inexact(data.dtype) and data.dtype != work:
        return data.remake(work)
    return data


def rounded(
    results: Iterator[HostArray], dtype: DType, name: str, context: str, is_named: bool
) -> Iterator[HostArray]:
    """Blocks of computed values as the float `dtype`, which the caller may have named.

    In a large sum a few values cancel, and round to zero. That is a loss only if all are so small.
    """
    checked, limits = Cast(dtype, name, context=context, counts_units=False), jnp.finfo(dtype)
    largest, underflow = 0.0, None
    for block in results:
        if block.dtype == dtype:
            yield block
            continue
        if is_named or block.dtype.kind != "f":
            yield from checked.blocks(iter([block]))
            continue
        size = max(float(block.max()), -float(block.min()))
        largest = max(largest, size)
        if not float(limits.tiny) <= size <= float(limits.max):
            loss = casts.find_loss(block, dtype)
            if loss and not loss.is_rounding:
                raise tree_error(name_path(name), context + loss.cause, _NAME_A_WIDER)
            underflow = underflow or (loss if size < float(limits.tiny) else None)
        yield casts.cast(block, dtype)
    if underflow and largest < float(limits.tiny):
        raise tree_error(name_path(name), context + underflow.cause, _NAME_A_WIDER)


def from_raw(data: Lazy, dtype: DType, name: str) -> Lazy:
    """Untyped bytes as `dtype`. Reading raises at a byte that is no value of it."""
    if bit_width(dtype) >= 8:
        return lazy.reinterpreted(data, data.shape, dtype)
    # The spare bits are zero, or repeat an integer's sign.
    lowest = value_range(dtype)[0] if dtype_kind(dtype) == "integer" else 0

    def checked(blocks: Iterator[HostArray]) -> Iterator[HostArray]:
        for block in blocks:
            codes = block.view(np.int8)
            is_wrong = (codes < lowest) | (codes >= 1 << bit_width(dtype))
            if is_wrong.any():
                byte = int(codes[is_wrong.argmax()]) & 0xFF
                cause = f"the file has untyped bytes, and {byte:#04x} is no {dtype}."
                raise tree_error(name_path(name), cause, "Give `like` the dtype that was saved.")
            yield block.view(dtype)

    return lazy.Mapped(data, dtype, checked)
