"""A rule's `compute`: one array from several, in float32 or wider, rounded once."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from treekit._core import compat, jaxprs
from treekit._core.casts import cast
from treekit._core.dtypes import DType, dtype_kind, is_inexact
from treekit._core.errors import TreeError, tree_error
from treekit.checkpoint.model import casts, lazy
from treekit.checkpoint.model.entry import Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Shape, Window
from treekit.checkpoint.rules import expressions
from treekit.checkpoint.rules.steps import CHANGE_THE_RULE, check_size, refusal

_OWN_RULE = (
    "Counters, keys and strings need rules before this one: one to keep a copy, and one to drop "
    "the others."
)
_OPEN_PATH = "If this is a checkpoint's path, put tk.checkpoint.open(path) in its place."
_NAME_A_DTYPE = f"{_OWN_RULE} For arithmetic on integers, give this rule a dtype."
_LARGEST_EXACT_INTEGER = 2**53
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_WRAPPING = (np.add, np.subtract, np.multiply, np.negative, np.abs, np.square, np.power, np.matmul)
_ON_BITS = (np.left_shift, np.invert)
_JAX_WRAPPING = re.compile("add|sub|mul|neg|abs|square|pow|dot|sum|prod|conv_")
_JAX_ON_BITS = re.compile("shift_left|shift_right_logical|not|population_count")
_WRAPS = (
    "its function's integers wrap around after np.asarray or in jnp. Start with .astype(np.int32) "
    "for arithmetic, or with .astype of the stored dtype if that is meant"
)
Function = Callable[..., ArrayLike]


class _Arithmetic(NamedTuple):
    """What a rule does with sources of some shapes and dtypes."""

    how: expressions.Expression | Function
    shape: Shape
    dtype: DType
    is_named: bool  # The caller has asked for that dtype.
    work: DType
    keeps_integers: bool  # A function may work on their bits.
    are_counters: bool  # The sources are integers that may only be combined if they are equal.
    is_mean: bool
    context: str  # What a message says before the cause.


class Computation:
    """One rule's expression or function, for each group of tensors that the rule matches."""

    def __init__(self, how: str | Function, has_dtype: bool, label: str) -> None:
        self._how = expressions.parse(how) if isinstance(how, str) else how
        self._has_dtype, self._context = has_dtype, f"{label}: compute: "
        self._plans: dict[object, _Arithmetic] = {}

    def entry(
        self, sources: Mapping[str, Entry], names: Mapping[str, str], dtype: DType | None
    ) -> Entry:
        """Both mappings have the keys of the rule's `source`. `names` are the checkpoint's."""
        for key, entry in sources.items():
            if (kind := dtype_kind(entry.dtype)) in ("key", "other"):
                cause = f"compute needs numbers, and {names[key]} is {entry}"
                raise refusal(cause, _OWN_RULE if kind == "key" else f"{_OWN_RULE} {_OPEN_PATH}")
        inputs = {key: entry.data for key, entry in sources.items()}
        types = (dtype, *((data.shape, data.dtype) for data in inputs.values()))
        try:
            plan = self._plans[types] = self._plans.get(types) or self._plan(inputs, dtype)
        except TreeError as error:
            shown = "; ".join(f"{key} is {names[key]}, {entry}" for key, entry in sources.items())
            _, cause, remedy = error.faults[0]
            raise refusal(f"compute: {cause} ({shown})", remedy) from error
        for key, entry in sources.items():
            if not casts.is_castable(entry.dtype, plan.dtype):
                cause = f"compute gives {plan.dtype}, which can't hold {names[key]}, {entry}"
                raise refusal(cause, f'Add dtype = "{entry.dtype}".')
        first, name = next(iter(sources)), next(iter(names.values()))
        inputs = {key: casts.unrounded(data, plan.work) for key, data in inputs.items()}
        if plan.are_counters:
            inputs[first] = lazy.Compared([*inputs.values()], partial(self._check_equal, name))
        data = inputs[first] if plan.are_counters and plan.is_mean else _Result(plan, name, inputs)
        is_number = sources[first].form == "number" and not plan.shape and not self._has_dtype
        return Entry(data, "number" if is_number else "array")

    def _check_equal(self, name: str, first: Array, *others: Array) -> None:
        for other in others:
            if (differs := first != other).any():
                pair = " and ".join(str(each[differs.argmax()]) for each in (first, other))
                cause = f"{self._context}its sources are integers, and differ: {pair}."
                raise tree_error(name_path(name), cause, _NAME_A_DTYPE)

    def _plan(self, inputs: Mapping[str, Lazy], named: DType | None) -> _Arithmetic:
        how, shapes = self._how, {key: data.shape for key, data in inputs.items()}
        dtypes = [data.dtype for data in inputs.values()]
        floats = [dtype for dtype in dtypes if is_inexact(dtype)]
        has_integers = not floats if callable(how) else len(floats) < len(dtypes)
        are_alike = has_integers and len(dtypes) > 1 and len(set(shapes.values())) == 1
        is_mean = are_alike and _is_mean(how, shapes)
        keeps_integers = callable(how) and not is_mean
        narrowest = floats if keeps_integers else dtypes
        work = np.result_type(_FLOAT32, *map(working_dtype, [*narrowest, named or _FLOAT32]))

        dtype = dtypes[0]
        is_quantised = dtype.itemsize < (2 if is_inexact(dtype) else 4)
        if callable(how):
            given = [d if keeps_integers and d not in floats else work for d in dtypes]
            shape, made = _trial(how, shapes, given)
            if keeps_integers and floats and not is_inexact(dtype):  # GPTQ packs codes in int32.
                is_quantised |= is_inexact(made)
            elif is_quantised and keeps_integers and not floats:
                dtype = _FLOAT32 if is_inexact(made) and made.itemsize not in (2, 4) else made
        else:
            *earlier, shape = how.shapes(shapes)
            for each in earlier:
                check_size(each, work, "compute")
        check_size(shape, work, "compute")
        if is_quantised and floats:
            dtype = np.result_type(*map(working_dtype, floats))
        # Integers beside floats are codes and their scales, unless they are averaged with them.
        may_differ = keeps_integers or self._has_dtype
        are_counters = (is_mean if floats else are_alike) and not may_differ
        steps = (work, keeps_integers, are_counters, is_mean, self._context)
        return _Arithmetic(how, shape, named or dtype, named is not None, *steps)


class _Result(Lazy):
    def __init__(self, plan: _Arithmetic, name: str, sources: Mapping[str, Lazy]) -> None:
        super().__init__(plan.shape, plan.dtype, *sources.values())
        self._plan, self._name, self._sources = plan, name, sources
        self._is_elementwise = not callable(plan.how) and plan.how.is_elementwise

    @property
    def can_narrow(self) -> bool:
        return self._is_elementwise

    def narrow(self, window: Window) -> Lazy:
        if not self._is_elementwise:
            return super().narrow(window)
        parts = {key: _broadcast_window(data, window) for key, data in self._sources.items()}
        return _Result(self._plan._replace(shape=lazy.lengths(window)), self._name, parts)

    def blocks(self) -> Iterator[Array]:
        plan = self._plan
        if is_inexact(self.dtype):
            return casts.rounded(self._wide(), self.dtype, self._name, plan.context, plan.is_named)
        remedy = f'Add dtype = "float32". {_OWN_RULE}'
        whole = casts.Cast(self.dtype, self._name, context=plan.context, remedy=remedy)
        blocks = whole.blocks(self._wide())
        return blocks if plan.keeps_integers else map(self._exact, blocks)

    def _wide(self) -> Iterator[Array]:
        work, sources = self._plan.work, self._sources
        # Orbax decodes an array whole, so blocks would hold every input, and a running sum two.
        decoded = [d for d in self.inputs if d.needs and not d.has_cheap_rows and d.dtype == work]
        are_aligned = self._is_elementwise and all(d.shape == self.shape for d in self.inputs)
        if are_aligned and len(decoded) < 3:
            for together in lazy.aligned_blocks(self.inputs):
                yield self._evaluate(dict(zip(sources, map(lazy.InMemory, together))), work)
            return
        result = self._evaluate(sources, work)
        if result.shape != self.shape:
            cause = f"its function gave the shape {list(self.shape)}, and now {list(result.shape)}"
            raise self._error(cause, "The result's shape must depend on the sources' shapes alone.")
        yield from lazy.iter_blocks(result)

    def _evaluate(self, sources: Mapping[str, Lazy], work: DType) -> Array:
        def operand(key: str) -> Array:
            array = sources[key].read()
            if is_inexact(array.dtype):
                return cast(array, work)
            return array if self._plan.keeps_integers else cast(self._exact(array), work)

        how, wider = self._plan.how, np.result_type(work, _FLOAT64)
        try:
            if callable(how):
                return _call(how, {key: operand(key) for key in self._sources})
            return how.evaluate(operand, is_narrow=work != wider)
        except FloatingPointError as error:
            if wider == work:
                raise self._error(str(error), CHANGE_THE_RULE) from None
        # A sum may overflow float32 on the way to a mean that doesn't. If not, the cast will tell.
        return self._evaluate(sources, wider)

    def _exact(self, integers: Array) -> Array:
        largest = max(int(integers.max(initial=0)), int(integers.min(initial=0)), key=abs)
        if abs(largest) >= _LARGEST_EXACT_INTEGER:
            cause = f"the integer {largest} is too large to be exact in float64"
            raise self._error(cause, _OWN_RULE)
        return integers

    def _error(self, cause: str, remedy: str) -> TreeError:
        return tree_error(name_path(self._name), f"{self._plan.context}{cause}.", remedy)


def working_dtype(dtype: DType) -> DType:
    """The narrowest that arithmetic on `dtype` is done in."""
    if not is_inexact(dtype):
        return _FLOAT64 if dtype.itemsize > 1 else _FLOAT32
    narrowest = np.dtype(np.complex64) if dtype_kind(dtype) == "complex" else _FLOAT32
    return max(narrowest, dtype, key=lambda each: each.itemsize)


class _Unwrapping(np.ndarray[Any, Any]):
    """Integers whose arithmetic goes on in int64 where it would wrap. Their bits shift as usual."""

    dot: Any = np.dot
    has_used_width = False
    """Set on the subclass of one call, by an operation on bits that needs the stored dtype."""

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function in (np.dot, np.einsum, np.inner, np.outer, np.tensordot, np.vdot):  # no ufuncs
            inputs = tuple(x.astype(np.int64) if isinstance(x, _Unwrapping) else x for x in inputs)
        return self.of(super().__array_function__(function, types, inputs, options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(np.asarray(x) if isinstance(x, _Unwrapping | list) else x for x in inputs)
        if out := options.get("out"):
            options["out"] = tuple(map(np.asarray, out))
        if ufunc in (*_WRAPPING, *_ON_BITS) and method == "__call__" and "dtype" not in options:
            dtype = out[0].dtype if out else np.result_type(*inputs)
            if dtype.kind in "iu" and dtype.itemsize < 8:
                wide = np.asarray(ufunc(*(np.asarray(x, np.int64) for x in inputs)))
                wraps = not np.array_equal(wide, wide.astype(dtype))
                if wraps and ufunc in _ON_BITS:
                    type(self).has_used_width = True
                elif wraps and out:
                    raise FloatingPointError(f"its function overflowed {dtype} in place")
                elif wraps:
                    return wide
        return self.of(getattr(ufunc, method)(*inputs, **options))

    @classmethod
    def of(cls, value: Any) -> Any:
        is_narrow = type(value) is np.ndarray and value.dtype.kind in "iu" and value.itemsize < 8
        return value.view(cls) if is_narrow else value


def _integers() -> type[_Unwrapping]:
    return type("Integers", (_Unwrapping,), {})


def _call(function: Function, inputs: Mapping[str, Array]) -> Array:
    were_finite = all(np.isfinite(array).all() for array in inputs.values())
    # `np.asarray` and `jnp` shed `_Unwrapping`. If they then wrap, int64 gives other values.
    wide = _call_widened(function, inputs, np.int64)
    integers = _integers()
    with np.errstate(all="ignore", over="raise"):
        result = np.asarray(function(**{key: integers.of(x) for key, x in inputs.items()}))
    is_comparable = wide is not None and wide.shape == result.shape and not integers.has_used_width
    if is_comparable and not _are_close(result, wide) and _has_wrapped(function, inputs, result):
        # What floats give too is plain arithmetic. Otherwise the wrap may be meant.
        result = wide
        if not _are_close(_call_widened(function, inputs, np.float64), wide):
            raise FloatingPointError(_WRAPS)
    if were_finite and not np.isfinite(result).all():  # JAX and BLAS set no flags.
        raise FloatingPointError("its function overflowed, or made a NaN from finite values")
    return result


def _has_wrapped(function: Function, inputs: Mapping[str, Array], result: Array) -> bool:
    """Given that int64 gave other values. x64 alone may do that, as it changes what a key draws."""
    if _only_moves_bits(function, inputs):
        return False
    floats = _call_widened(function, inputs, np.float64, x64=False)
    return floats is None or not np.array_equal(floats, result)


def _only_moves_bits(function: Function, inputs: Mapping[str, Array]) -> bool:
    """Whether it is `jnp` code that needs the stored width, and does no arithmetic on integers."""
    with contextlib.suppress(Exception):
        steps = jaxprs.equations(jax.make_jaxpr(lambda inputs: function(**inputs))(inputs))
        names = " ".join(x.primitive.name for x in steps if "int" in x.outvars[0].aval.dtype.name)
        is_narrowed = any(x.dtype in (np.int64, np.uint64) for x in inputs.values())
        return bool(_JAX_ON_BITS.search(names)) and not (is_narrowed or _JAX_WRAPPING.search(names))
    return False


def _call_widened(
    function: Function, inputs: Mapping[str, Array], dtype: type, x64: bool = True
) -> Any:
    """With the integers as `dtype`. None if there are none, or the function needs their own."""
    if wide := {key: dtype for key, x in inputs.items() if x.dtype.kind in "iu"}:
        copies = {key: x.astype(wide.get(key, x.dtype)) for key, x in inputs.items()}
        with contextlib.suppress(Exception), np.errstate(all="ignore"), compat.keeping_bits(x64):
            return np.asarray(function(**copies))
    return None


def _are_close(result: Array | None, wide: Array) -> bool:
    """Floats may have been computed in fewer bits, which changes them far less than a wrap does."""
    if result is None or result.shape != wide.shape:
        return False
    if not is_inexact(wide.dtype):
        return np.array_equal(result, wide)
    wide = cast(wide, working_dtype(wide.dtype))
    noise = 1e-3 * abs(wide).max(initial=0, where=np.isfinite(wide))
    return np.allclose(cast(result, wide.dtype), wide, 0.02, noise, equal_nan=True)


def _broadcast_window(data: Lazy, window: Window) -> Lazy:
    own = window[len(window) - len(data.shape) :]
    return data.window([slice(None) if size == 1 else part for size, part in zip(data.shape, own)])


def _is_mean(how: expressions.Expression | Function, shapes: Mapping[str, Shape]) -> bool:
    """Whether equal sources give themselves back, as they do in any weighted average."""

    def gives_back(value: float) -> bool:
        if callable(how):
            result = np.asarray(how(**{key: np.full(s, value) for key, s in shapes.items()}))
            return result.shape in shapes.values() and np.allclose(result, value, 1e-6)
        result = how.evaluate(lambda key: np.array(value), is_narrow=False)
        return how.is_elementwise and np.allclose(result, value, 1e-6)

    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # It may need integers.
        return gives_back(3.0) and gives_back(50.0)
    return False


def _trial(
    function: Function, shapes: Mapping[str, Shape], dtypes: list[DType]
) -> tuple[Shape, DType]:
    """The shape and dtype that a user's function gives, found without the checkpoint's data."""
    # Tracing costs nothing, but works only if the function sticks to what JAX's arrays can do.
    with contextlib.suppress(Exception):
        if all(map(is_inexact, dtypes)):  # JAX promotes integers in its own way.
            narrow = jax.dtypes.canonicalize_dtype(dtypes[0])
            structs = {key: jax.ShapeDtypeStruct(shape, narrow) for key, shape in shapes.items()}
            return jax.eval_shape(lambda inputs: function(**inputs), structs).shape, dtypes[0]
    random = np.random.default_rng(0).random
    samples = {
        key: random(shape, np.float32).astype(dtype, copy=False)
        if is_inexact(dtype)
        else np.ones(shape, dtype)
        for (key, shape), dtype in zip(shapes.items(), dtypes)
    }
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(**{key: _integers().of(x) for key, x in samples.items()}))
    except Exception as error:
        raise refusal(f"its function raised {type(error).__name__}: {error}") from error
    if dtype_kind(result.dtype) in ("key", "other"):
        raise refusal("its function gave something other than an array of numbers")
    return result.shape, result.dtype
