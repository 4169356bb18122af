"""A rule's `compute`: one array from several, in float32 or wider, rounded once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from treekit._core import casts
from treekit._core.dtypes import DType, dtype_kind, is_inexact
from treekit._core.errors import tree_error
from treekit.checkpoint.model import casts as _casts
from treekit.checkpoint.model import lazy as _lazy
from treekit.checkpoint.model.entry import Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Shape, Window
from treekit.checkpoint.rules import expressions
from treekit.checkpoint.rules.steps import StepError, check_size

_OWN_RULE = (
    "Counters, keys and strings need rules before this one: one to keep a copy, and one to drop "
    "the others."
)
_OPEN_PATH = "If this is a checkpoint's path, put tk.checkpoint.open(path) in its place."
_LARGEST_EXACT_INTEGER = 2**53


class Computation:
    """One rule's expression or function, for each group of tensors that the rule matches."""

    def __init__(
        self, how: str | Callable[..., ArrayLike], dtype: DType | None, label: str
    ) -> None:
        self._how = expressions.parse(how) if isinstance(how, str) else how
        self._dtype, self._context = dtype, f"{label}: compute: "
        self._shapes: dict[object, Shape] = {}

    def entry(self, sources: Mapping[str, Entry], names: Mapping[str, str]) -> Entry:
        """Both mappings have the keys of the rule's `source`. `names` are the checkpoint's."""
        first, name = next(iter(sources.values())), next(iter(names.values()))
        dtype = first.dtype if self._dtype is None else self._dtype
        for key, entry in sources.items():
            if dtype_kind(entry.dtype) in ("key", "other"):
                cause = f"compute needs numbers, and {names[key]} is {entry}"
                is_key = dtype_kind(entry.dtype) == "key"
                raise StepError(cause, _OWN_RULE if is_key else f"{_OWN_RULE} {_OPEN_PATH}")
            if not _casts.is_castable(entry.dtype, dtype):
                cause = f"compute gives {dtype}, which can't hold {names[key]}, {entry}"
                raise StepError(cause, f'Add dtype = "{entry.dtype}".')
        inputs = {key: entry.data for key, entry in sources.items()}
        work = np.result_type(
            *(_working_dtype(d) for d in (dtype, *(e.dtype for e in sources.values())))
        )
        try:
            shape = self._shape({key: data.shape for key, data in inputs.items()}, work)
        except ValueError as error:
            shown = "; ".join(f"{key} is {names[key]}, {entry}" for key, entry in sources.items())
            raise StepError(f"compute: {error} ({shown})") from error
        is_number = first.form == "number" and not shape and self._dtype is None
        return Entry(
            self._lazy(inputs, shape, work, dtype, name), "number" if is_number else "array"
        )

    def _shape(self, shapes: Mapping[str, Shape], work: DType) -> Shape:
        key = (*shapes.values(), work)
        if key not in self._shapes:
            how = self._how
            found = [_trial(how, shapes, work)] if callable(how) else how.shapes(shapes)
            for shape in found:
                check_size(shape, work, "compute")
            self._shapes[key] = found[-1]
        return self._shapes[key]

    def _lazy(
        self, inputs: Mapping[str, Lazy], shape: Shape, work: DType, dtype: DType, name: str
    ) -> Lazy:
        is_elementwise = not callable(self._how) and self._how.is_elementwise

        def narrow(window: Window) -> Lazy:
            parts = {key: _broadcast_window(data, window) for key, data in inputs.items()}
            return self._lazy(parts, _lazy.lengths(window), work, dtype, name)

        def in_blocks() -> Iterator[Array]:
            for together in _lazy.aligned_blocks(list(inputs.values())):
                yield self._result(
                    functools.partial(_copy_of, dict(zip(inputs, together))), work, name
                )

        def whole() -> Iterator[Array]:
            result = self._result(lambda key: inputs[key].read(), work, name, inputs)
            if result.shape != shape:
                cause = f"its function gave the shape {list(shape)}, and now {list(result.shape)}."
                remedy = "The result's shape must depend on the sources' shapes alone."
                raise tree_error(name_path(name), self._context + cause, remedy)
            return _lazy.iter_blocks(result)

        is_aligned = is_elementwise and all(data.shape == shape for data in inputs.values())
        # Orbax decodes an array whole, so blocks would hold every input, and a running sum two.
        decoded = [
            d for d in inputs.values() if d.needs and not d.has_cheap_rows and d.dtype == work
        ]
        results = in_blocks if is_aligned and len(decoded) < 3 else whole

        def blocks() -> Iterator[Array]:
            return self._rounded(results(), dtype, name)

        class Computed(Lazy):
            def blocks(self) -> Iterator[Array]:
                return blocks()

            def narrow(self, window: Window) -> Lazy:
                return narrow(window) if is_elementwise else super().narrow(window)

        return Computed(shape, dtype, *inputs.values())

    def _result(
        self,
        read: Callable[[str], Array],
        work: DType,
        name: str,
        keys: Mapping[str, object] | None = None,
    ) -> Array:
        def operand(key: str) -> Array:
            array = read(key)
            if dtype_kind(array.dtype) == "integer" and array.size:
                self._exact(array, name)
            return casts.cast(array, work)

        wider = np.result_type(work, np.float64)
        try:
            if not callable(self._how):
                return self._how.evaluate(operand, is_narrow=work != wider)
            return _call(self._how, {key: operand(key) for key in keys or ()})
        except FloatingPointError as error:
            if wider == work:
                remedy = "Change the rule, or put a more specific one before it."
                raise tree_error(name_path(name), f"{self._context}{error}.", remedy) from None
        # A sum may overflow float32 on the way to a mean that doesn't. If not, the cast will tell.
        return self._result(read, wider, name, keys)

    def _exact(self, integers: Array, name: str) -> Array:
        largest = max(int(integers.max()), int(integers.min()), key=abs)
        if abs(largest) >= _LARGEST_EXACT_INTEGER:
            cause = f"{self._context}the integer {largest} is too large to be exact in float64."
            raise tree_error(name_path(name), cause, _OWN_RULE)
        return integers

    def _rounded(self, blocks: Iterator[Array], dtype: DType, name: str) -> Iterator[Array]:
        cast = _casts.Cast(dtype, name, context=self._context, counts_units=False)
        if is_inexact(dtype):
            return cast.blocks(blocks)
        cast = cast._replace(remedy=f'Add dtype = "float32". {_OWN_RULE}')
        return (self._exact(block, name) for block in cast.blocks(blocks))


def _call(function: Callable[..., ArrayLike], inputs: Mapping[str, Array]) -> Array:
    were_finite = all(np.isfinite(array).all() for array in inputs.values())
    with np.errstate(all="ignore", over="raise"):
        result = np.asarray(function(**inputs))
    if were_finite and not np.isfinite(result).all():  # JAX and BLAS set no flags.
        raise FloatingPointError("its function overflowed, or made a NaN from finite values")
    return result


def _copy_of(blocks: Mapping[str, Array], key: str) -> Array:
    return blocks[key].copy()


def _working_dtype(dtype: DType) -> DType:
    if not is_inexact(dtype):
        return np.dtype(np.float64 if dtype.itemsize > 1 else np.float32)
    narrowest = np.dtype(np.complex64 if dtype_kind(dtype) == "complex" else np.float32)
    return max(narrowest, dtype, key=lambda each: each.itemsize)


def _broadcast_window(data: Lazy, window: Window) -> Lazy:
    own = window[len(window) - len(data.shape) :]
    return data.window([slice(None) if size == 1 else part for size, part in zip(data.shape, own)])


def _trial(function: Callable[..., ArrayLike], shapes: Mapping[str, Shape], work: DType) -> Shape:
    """The shape that a user's function gives, found without the checkpoint's data."""
    narrow = jax.dtypes.canonicalize_dtype(work)
    # Tracing costs nothing, but works only if the function sticks to what JAX's arrays can do.
    with contextlib.suppress(Exception):
        structs = {key: jax.ShapeDtypeStruct(shape, narrow) for key, shape in shapes.items()}
        return tuple(jax.eval_shape(lambda inputs: function(**inputs), structs).shape)
    random = np.random.default_rng(0).random
    samples = {key: random(s, np.float32).astype(work, copy=False) for key, s in shapes.items()}
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(**samples))
    except Exception as error:
        raise ValueError(f"its function raised {type(error).__name__}: {error}") from error
    if dtype_kind(result.dtype) in ("key", "other"):
        raise ValueError("its function gave something other than an array of numbers")
    return result.shape
