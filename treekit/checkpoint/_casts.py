"""Casts that refuse to change a value, other than by the rounding that was asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from treekit._core.errors import Fault, TreeError, nearest, tree_error
from treekit._core.leaves import dtype_kind, fit_number, float_info, value_range
from treekit._core.paths import show_value
from treekit.checkpoint import _lazy
from treekit.checkpoint._entry import name_path
from treekit.checkpoint._lazy import Array, Lazy, Window

_SHORT_NAMES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}
_NUMBERS = ("bool", "integer", "float", "complex")
ACCEPT_ROUNDING = "Accept the rounding with cast=True, or give `like` the file's dtype."


class CastError(TreeError):
    """Keeps its fault, so that the faults of many leaves can be reported together."""

    fault: Fault


def refusal(name: str, cause: str, remedy: str) -> CastError:
    fault = Fault(name_path(name), cause, remedy)
    error = CastError(str(tree_error(*fault)), name_path(name))
    error.fault = fault
    return error


def parse_dtype(value: Any) -> np.dtype[Any]:
    names = [n for n in np.sctypeDict if isinstance(n, str) and n[-1:].isdigit() and len(n) > 3]
    names += ["bool", *(n for n in np.sctypeDict if str(n).startswith("float8"))]
    if isinstance(value, str):
        # Not any string that NumPy takes: its "f16" is 128 bits wide, and its "float" 64.
        name = _SHORT_NAMES.get(value.lower(), value.lower())
    else:
        name = getattr(value, "__name__", None) or str(value)
    name = name.removesuffix("_")
    if name not in names or dtype_kind(np.dtype(name)) not in _NUMBERS:
        cause = f"{show_value(value)} is not a dtype of numbers.{nearest(name, names)}"
        raise tree_error(None, cause, 'Name one such as "bfloat16" or "float32".')
    return np.dtype(name)


def is_castable(source: Any, target: Any) -> bool:
    have, want = dtype_kind(source), dtype_kind(target)
    return have in _NUMBERS and want in _NUMBERS and (have != "complex" or want == "complex")


def may_round(source: Any, target: Any) -> bool:
    if not {dtype_kind(source), dtype_kind(target)} <= {"float", "complex"}:
        return False
    have, want = float_info(source), float_info(target)
    return bool(want.nmant < have.nmant or want.maxexp < have.maxexp)


def cast(data: Lazy, dtype: np.dtype[Any], name: str, *, rounding: bool, context: str = "") -> Lazy:
    """`data` as `dtype`. Reading it raises `CastError` at a value that would not survive."""
    if data.dtype == dtype:
        return data

    def blocks() -> Iterator[Array]:
        for block in data.blocks():
            yield cast_block(block, dtype, name, rounding=rounding, context=context)

    def narrow(window: Window) -> Lazy:
        return cast(data.window(window), dtype, name, rounding=rounding, context=context)

    return _lazy.from_blocks(data.shape, dtype, blocks, data.narrow and narrow, data.needs)


def from_raw(data: Lazy, dtype: np.dtype[Any], name: str) -> Lazy:
    """Untyped bytes as `dtype`. Reading raises `CastError` at a byte that is no value of it."""
    info: Any = jnp.iinfo(dtype) if dtype_kind(dtype) == "integer" else float_info(dtype)
    if info.bits >= 8:
        return _lazy.reinterpret(data, data.shape, dtype)
    # The spare bits are zero, or repeat an integer's sign.
    lowest = info.min if dtype_kind(dtype) == "integer" else 0

    def blocks() -> Iterator[Array]:
        for block in data.blocks():
            codes = block.view(np.int8)
            is_wrong = (codes < lowest) | (codes >= 1 << info.bits)
            if is_wrong.any():
                byte = int(codes[is_wrong.argmax()]) & 0xFF
                cause = f"the file has untyped bytes, and {byte:#04x} is no {dtype}."
                raise refusal(name, cause, "Give `like` the dtype that was saved.")
            yield block.view(dtype)

    return _lazy.from_blocks(data.shape, dtype, blocks)


def _widen(block: Array) -> Array:
    """In one of NumPy's fast dtypes, exactly. Not every two of the others can be cast."""
    if dtype_kind(block.dtype) == "float" and block.itemsize < 4:
        return block.astype(np.float32)
    return block.astype(np.int8) if block.dtype.isbuiltin == 2 else block


def cast_block(
    block: Array,
    dtype: np.dtype[Any],
    name: str,
    *,
    rounding: bool,
    context: str = "",
    remedy: str | None = None,
) -> Array:
    if block.dtype == dtype:
        return block
    with np.errstate(all="ignore"):
        return _cast_block(block, dtype, name, rounding, context, remedy)


def _cast_block(
    block: Array, dtype: np.dtype[Any], name: str, rounding: bool, context: str, advice: str | None
) -> Array:
    def refuse(value: Any, effect: str, remedy: str) -> CastError:
        return refusal(
            name, f"{context}the {block.dtype} value {value} {effect}.", advice or remedy
        )

    values, keep = _widen(block), "Choose a dtype that holds it, or leave it as it is."
    is_float = values.dtype.kind in "fc"
    rounds = is_float and dtype_kind(dtype) in ("float", "complex")
    for value in _extremes(values.view(values.real.dtype)):
        if fit_number(value, dtype) is None:
            low, high = value_range(dtype)
            if math.isfinite(value) and not low <= value <= high:
                raise refuse(value, f"would overflow {dtype}", keep)
            raise refuse(value, f"does not survive a cast to {dtype}", keep)
    result = values.astype(dtype)
    if rounds and rounding and (dtype.itemsize > 1 or float_info(dtype).min < 0):
        return result
    back = _widen(result)
    back = (back if values.dtype.kind == "c" else back.real).astype(values.dtype)
    changed = (back != values) & (values == values)
    if rounds and rounding:  # A dtype without a sign or a zero turns them into NaN.
        changed &= back != back
    if changed.any():
        value = values[changed.argmax()].item()
        if rounds and not rounding:
            raise refuse(value, f"would be rounded in {dtype}", ACCEPT_ROUNDING)
        raise refuse(value, f"does not survive a cast to {dtype}", keep)
    return result


def _extremes(values: Array) -> list[Any]:
    """The values to try a dtype with: the finite ends of the range, and any that aren't finite."""
    ends = [values.min().item(), values.max().item()]
    if all(map(math.isfinite, ends)):
        return ends
    is_finite = np.isfinite(values)
    special: list[Any] = np.unique(values[~is_finite]).tolist()
    return special + (_extremes(values[is_finite]) if is_finite.any() else [])
