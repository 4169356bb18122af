"""What can be known of an array without reading it, and how to read one."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core.bits import key_format
from treekit._core.compat import enable_x64, is_ref, is_tracer
from treekit._core.leaves import (
    dtype_kind,
    is_numpy,
    is_python_number,
    is_shaped,
    native_dtype,
    number_dtype,
)
from treekit._debug.tree import is_ragged, own_state

Array = np.ndarray[Any, Any]
_NEVER_SHAPED = frozenset({bool, int, float, str, type(None)})
_TYPE_FIELDS = frozenset({"shape", "dtype", "ndim", "size", "weak_type", "sharding", "name"})
_AT_ONCE = 2**20  # elements; larger arrays are compared a piece at a time


class Facts(NamedTuple):
    """`weak_type` and `sharding` are None for a leaf that doesn't have them."""

    shape: tuple[Any, ...]
    dtype: Any
    weak_type: bool | None = None
    sharding: Any = None

    @property
    def size(self) -> int:
        """The number of elements, or 0 if an axis has no fixed length."""
        fixed = all(isinstance(length, (int, np.integer)) for length in self.shape)
        return max(0, math.prod(map(int, self.shape))) if fixed else 0

    @property
    def nbytes(self) -> int:
        if dtype_kind(self.dtype) == "key":
            return self.size * 4 * math.prod(key_format(self.dtype).shape)
        return self.size * int(getattr(self.dtype, "itemsize", 0))


def facts_of(value: Any) -> Facts | None:
    """The facts of an array or of what stands for one. None for any other leaf."""
    cls = type(value)
    if cls in _NEVER_SHAPED:
        return None
    if cls is Facts:
        return value  # type: ignore[no-any-return]
    try:
        if isinstance(value, jax.Array):
            aval: Any = value.aval
            sharding = None if is_tracer(value) else value.sharding
            return Facts(aval.shape, aval.dtype, aval.weak_type, sharding)
        if is_numpy(value):
            dtype = value.dtype
            return Facts(value.shape, dtype if dtype.isnative else dtype.newbyteorder("="), False)
        if not is_shaped(value):
            return None
        weak_type, sharding = (getattr(value, name, None) for name in ("weak_type", "sharding"))
        return Facts(
            tuple(value.shape),
            _numpy_dtype(value.dtype),
            weak_type if isinstance(weak_type, bool) else None,
            sharding if isinstance(sharding, jax.sharding.Sharding) else None,
        )
    except Exception:  # a leaf's own attribute failed, which must not stop a report
        return None


def _is_torch(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"


def _numpy_dtype(dtype: Any) -> Any:
    return np.dtype(str(dtype).removeprefix("torch.")) if _is_torch(dtype) else native_dtype(dtype)


def number_facts(number: complex) -> Facts:
    """A Python number, as JAX takes it."""
    return Facts((), number_dtype(number), not isinstance(number, bool))


def is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and not is_tracer(value) and value.is_deleted()


def is_abstract(shaped: Any) -> bool:
    """Whether it offers no elements, as a tracer, a `ShapeDtypeStruct` or a spec doesn't."""
    return (
        is_tracer(shaped)
        or type(shaped) is Facts
        or not (hasattr(type(shaped), "__array__") or hasattr(type(shaped), "__getitem__"))
    )


def is_valueless(shaped: Any) -> bool:
    """Whether it has nothing but a shape and a dtype. A spec with bounds has more."""
    if not is_abstract(shaped):
        return False
    known = (jax.core.Tracer, jax.ShapeDtypeStruct, jax.core.ShapedArray, Facts)
    return isinstance(shaped, known) or other_state(shaped) == {}


def other_state(shaped: Any) -> dict[str, Any] | None:
    """What it holds besides its type and its name. None if Python can't see all of it."""
    cls: Any = type(shaped)
    if cls.__new__ not in (object.__new__, types.SimpleNamespace.__new__):
        return None
    state = own_state(shaped)
    return {name: item for name, item in state.items() if name.lstrip("_") not in _TYPE_FIELDS}


def is_dense(shaped: Any) -> bool:
    """Whether `read` can give its values. A sparse matrix has some, but not for NumPy."""
    is_jax = isinstance(shaped, jax.Array) or is_ref(shaped)
    return is_jax or hasattr(type(shaped), "__array__") or is_python_number(shaped)


def call_apart(function: Callable[..., Any], array: Any, *more: Any) -> Any:
    """Call JAX on a concrete array, outside whatever trace or mesh the caller is in.

    Both belong to a thread, and a new thread is the one way out of them that JAX allows.
    """

    def call() -> Any:
        with enable_x64(array.dtype in (np.int64, np.uint64, np.float64, np.complex128)):
            return function(array, *more)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def read(shaped: Any) -> Array:
    """The elements, on the host. A PRNG key gives its data, which has one more axis."""
    if is_ref(shaped):
        shaped = call_apart(operator.getitem, shaped, ...)
    if isinstance(shaped, jax.Array):
        if dtype_kind(shaped.dtype) == "key":
            shaped = call_apart(jax.random.key_data, shaped)
    elif _is_torch(getattr(shaped, "dtype", None)):
        shaped = shaped.detach().cpu()
        if shaped.is_floating_point() and shaped.element_size() < 4:  # NumPy lacks most of these
            shaped = shaped.float()
    return shaped if isinstance(shaped, np.ma.MaskedArray) else np.asarray(shaped)


def are_plainly_equal(left: Any, right: Any) -> bool:
    """A quick test that passes most pairs of equal arrays. If it fails, look closer."""
    cls = type(left)
    if cls is not type(right):
        return False
    if cls is np.ndarray:
        if left.shape != right.shape or left.dtype != right.dtype:
            return False
    elif cls.__name__ == "ArrayImpl":  # `isinstance` alone would cost as much as all the rest
        if left.aval != right.aval or left.sharding != right.sharding:
            return False
        if left.is_deleted() or right.is_deleted():
            return False
        left, right = np.asarray(left), np.asarray(right)
    else:
        return False
    is_simple = left.dtype.kind in "fiub" and left.size <= _AT_ONCE
    return is_simple and not np.count_nonzero(left != right)


class Rows(NamedTuple):
    """A `Ragged`'s arrays. Stacked ones have `batch` leading axes before their own."""

    offsets: list[Any]
    values: Any
    batch: int

    @property
    def is_concrete(self) -> bool:
        return not any(is_abstract(x) or is_deleted(x) for x in (*self.offsets, self.values))

    def used_offsets(self) -> list[Array]:
        """Each level's offsets, less those of the rows that lie in spare capacity."""
        levels = [read(self.offsets[0])]
        for offsets in map(read, self.offsets[1:]):
            rows = levels[-1][..., -1:]
            index = np.minimum(np.arange(rows.max(initial=0) + 1), rows)
            levels.append(np.take_along_axis(offsets, index.clip(0, offsets.shape[-1] - 1), -1))
        return levels

    def used_mask(self) -> Array:
        """Which of the values belong to a row. It has the values' axes, up to the packed one."""
        capacity = self.values.shape[self.batch]
        return np.asarray(np.arange(capacity) < self.used_offsets()[-1][..., -1:])


def rows_of(value: Any) -> Rows | None:
    """None unless `value` is a `Ragged` of arrays: `jax.tree.map` can put anything in one."""
    offsets = []
    while is_ragged(value):
        offsets.append(value.offsets)
        value = value.values
    if not offsets:
        return None
    ranks = [len(facts.shape) if (facts := facts_of(x)) else 0 for x in (*offsets, value)]
    if min(ranks) == 0 or len(set(ranks[:-1])) > 1 or ranks[-1] < ranks[0]:
        return None
    if any(dtype_kind(level.dtype) != "integer" or not level.shape[-1] for level in offsets):
        return None
    return Rows(offsets, value, ranks[0] - 1)
