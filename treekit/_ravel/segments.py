"""Where a layout puts each leaf: in a segment of the vector, or among the rest that stay out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from treekit._core.compat import is_tracer
from treekit._core.dtypes import (
    DType,
    PyTree,
    Shape,
    canonical,
    dtype_kind,
    float_format,
    is_extension,
    jax_can_hold,
    native_dtype,
    needs_x64,
    plain_dtype,
    plain_shape,
)
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import LeafType, is_array, is_python_number, show_array, show_leaf
from treekit._core.nodes.matching import ABSENT, changed, match
from treekit._core.nodes.statics import same_static, snapshot
from treekit._core.nodes.structure import Structure
from treekit._core.paths import Path, show_value
from treekit._ravel import placement

P = ParamSpec("P")
R = TypeVar("R")
PathOf = Callable[[int], Path]
"""The path of the nth leaf in the vector, for a message."""
Encoding = Literal["numbers", "real", "bytes"]
"""What the vector holds. With "real", a complex number takes two places: real, then imaginary."""

JAX_KINDS = frozenset({"jax", "tracer", "struct"})
_MOST_CACHED = 128
_lock = threading.Lock()
_in_use: weakref.WeakValueDictionary[Hashable, SegmentTable] = weakref.WeakValueDictionary()


class Cache(dict[object, Any]):
    """Bounded and thread-safe. Unlike with `lru_cache`, a miss may use more than its key."""

    pinned: frozenset[object] = frozenset()

    def add(self, key: object, value: R) -> R:
        with _lock:
            spare = [old for old in self if old not in self.pinned] if self.pinned else self
            if len(spare) >= _MOST_CACHED:
                del self[next(iter(spare))]
            return self.setdefault(key, value)  # type: ignore[no-any-return]


@dataclasses.dataclass(eq=False, repr=False)
class SegmentTable:
    """The leaves' types and offsets, and the programs that have been compiled for them.

    Make one with `SegmentTable.of`. Layouts with like leaves then hold the same object, so what is
    compiled for one serves all, and lasts as long as any of them.
    """

    types: tuple[LeafType, ...]
    dtype: DType
    size: int
    encoding: Encoding
    is_numpy: bool
    batch_dims: int
    """How many leading axes the types' shardings have and their shapes lack."""

    def __post_init__(self) -> None:
        types, dtype = self.types, self.dtype
        self.shardings = tuple(dict.fromkeys(t.sharding for t in types if t.sharding is not None))
        self.is_spread = any(map(placement.is_spread, self.shardings))
        self.shapes, self.leaf_dtypes = [t.shape for t in types], [t.dtype for t in types]
        held = {t: as_held(t, self.encoding) for t in set(types)}
        self.held = [held[t] for t in types]
        """Each leaf as the vector holds it, before any cast."""
        self.counts = [math.prod(t.shape) for t in self.held]
        self.offsets = [0, *itertools.accumulate(self.counts)]
        self.padding = self.size - self.offsets[-1]
        self.cuts = list(map(slice, self.offsets, self.offsets[1:]))
        self.places = [(cut, leaf.shape) for cut, leaf in zip(self.cuts, self.held)]
        self.jax_indices = [i for i, t in enumerate(types) if t.kind == "jax"]
        self.numpy_indices = [i for i, t in enumerate(types) if t.kind != "jax"]
        self.scalar_indices = [i for i, t in enumerate(types) if t.kind == "numpy scalar"]
        self.is_uniform = all(t.dtype == dtype for t in held)
        """Whether every leaf has the vector's dtype, so that nothing is cast."""
        wide = [types.index(t) for t in held if t.kind == "jax" and needs_x64(t.dtype)]
        self._needs_x64 = wide or ([0] if types and not self.is_numpy and needs_x64(dtype) else [])
        self._cache = Cache()

    @classmethod
    def of(
        cls,
        types: tuple[LeafType, ...],
        dtype: DType,
        pad_to: int = 1,
        encoding: Encoding = "numbers",
        is_numpy: bool = False,
        batch_dims: int = 0,
    ) -> SegmentTable:
        """Each type's kind is what its leaf comes back as: "jax", "numpy" or "numpy scalar"."""
        counts = {t: math.prod(as_held(t, encoding).shape) for t in set(types)}
        size = -(-sum(map(counts.__getitem__, types)) // pad_to) * pad_to
        is_spread = any(placement.is_spread(t.sharding) for t in counts)
        key = (types, dtype, size, encoding, is_numpy, batch_dims if is_spread else 0)
        with _lock:
            return _in_use.get(key) or _in_use.setdefault(key, cls(*key))

    def pin(self) -> None:
        """Never drop what has been compiled so far."""
        with _lock:
            self._cache.pinned = frozenset(self._cache)

    def require_x64_if_wide(self, path_of: PathOf) -> None:
        """A layout may be made with x64 on and used with it off, as in another process."""
        if self._needs_x64 and canonical(np.dtype(np.float64)) != np.float64:
            cause = "the layout was made for 64-bit JAX arrays, and x64 is now off."
            raise tree_error(path_of(min(self._needs_x64)), cause, "Turn on jax_enable_x64.")

    def leaf_shardings(self, leading: Shape) -> list[Sharding | None]:
        moved = self._moved_shardings(leading)
        return [t.sharding and moved[t.sharding] for t in self.types]

    def vector_sharding(self, leading: Shape) -> Sharding | None:
        shardings = self._moved_shardings(leading).values()
        return placement.vector_sharding(shardings, leading, self.size)

    def _moved_shardings(self, leading: Shape) -> dict[Sharding, Sharding]:
        return {s: placement.with_leading_axes(s, self.batch_dims, leading) for s in self.shardings}


def cached_on_segments(
    make: Callable[Concatenate[SegmentTable, P], R],
) -> Callable[Concatenate[SegmentTable, P], R]:
    """Like `lru_cache`, but results are kept on the table, where no other can evict them."""

    def get(segments: SegmentTable, /, *arguments: P.args, **_: P.kwargs) -> R:
        key = (make, arguments)
        found: R | None = segments._cache.get(key)
        return segments._cache.add(key, make(segments, *arguments, **_)) if found is None else found

    return get


def as_held(leaf: LeafType, encoding: Encoding) -> LeafType:
    """A leaf with a last axis for its bytes, or for its real and imaginary parts."""
    if encoding == "bytes" and leaf.dtype != np.uint8:
        count = math.prod(plain_shape((), leaf.dtype)) * plain_dtype(leaf.dtype).itemsize
        return leaf._replace(shape=(*leaf.shape, count), dtype=np.dtype(np.uint8))
    if is_paired(leaf.dtype, encoding):
        return leaf._replace(shape=(*leaf.shape, 2), dtype=float_format(leaf.dtype).dtype)
    return leaf


def is_paired(dtype: DType, encoding: Encoding) -> bool:
    return encoding == "real" and dtype_kind(dtype) == "complex"


class Options(NamedTuple):
    dtype: DTypeLike | None
    batch_dims: int
    pad_to: int
    encoding: Encoding
    has_x64: bool


def read_options(dtype: Any, batch_dims: int, pad_to: int, encoding: Encoding) -> Options:
    """`ravel`'s options, checked as far as they can be without a tree, and fit for a key."""
    if dtype is not None and not isinstance(dtype, type):
        dtype = requested_dtype(dtype, is_numpy=True)
    counts = _count("batch_dims", batch_dims, least=0), _count("pad_to", pad_to, least=1)
    return Options(dtype, *counts, encoding, jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def _count(name: str, value: SupportsIndex, least: int) -> int:
    try:
        if (count := operator.index(value)) >= least:
            return count
    except TypeError:
        pass
    raise tree_error(None, f"{name} is {show_value(value)}.", f"Pass an integer ≥ {least}.")


def requested_dtype(requested: DTypeLike, is_numpy: bool) -> DType:
    try:
        dtype = native_dtype(np.dtype(requested))
    except TypeError:
        dtype = np.dtype(object)
    if dtype_kind(dtype) == "other" or not (is_numpy or jax_can_hold(dtype)):
        cause = f"dtype={show_value(requested)} is not a dtype of numbers that the vector can have."
        raise tree_error(None, cause, "Pass one such as jnp.float32.")
    if is_numpy or canonical(dtype) == dtype:
        return dtype
    if any(requested is python_type for python_type in (int, float, complex)):
        return canonical(dtype)
    remedy = "Turn on jax_enable_x64, or ravel jax.device_get(tree), which gives a NumPy vector."
    raise tree_error(None, f"a JAX vector can't be {dtype}, since x64 is off.", remedy)


def segments_for(
    found: Sequence[LeafType], options: Options, is_numpy: bool, path_of: PathOf
) -> SegmentTable:
    requested, batch_dims, pad_to, encoding, _ = options
    dtype = None if requested is None else requested_dtype(requested, is_numpy)
    if dtype is not None and is_paired(dtype, encoding):
        cause = f"real=True asks for a real vector, but dtype is {dtype}."
        raise tree_error(None, cause, "Pass a float dtype, or leave one of the two out.")
    returned = {leaf: _as_returned(leaf, is_numpy) for leaf in set(found)}
    types = [returned[leaf] for leaf in found]
    dtypes = {leaf.dtype for leaf in returned.values()}
    faults = _batch_faults(types, batch_dims, path_of) if batch_dims else []
    if encoding == "bytes":
        dtype = np.dtype(np.uint8)
    elif keys := {dtype for dtype in dtypes if dtype_kind(dtype) == "key"}:
        cause = "a typed PRNG key is not a number."
        remedy = "Leave it out with where=tk.is_inexact_array, or keep it with ravel_bytes(tree)."
        faults += [Fault(path_of(i), cause, remedy) for i, t in enumerate(types) if t.dtype in keys]
    elif not any(is_paired(dtype, encoding) for dtype in dtypes):
        encoding = "numbers"
    raise_faults(faults)
    if dtype is None:
        dtype = _promote({as_held(leaf, encoding).dtype for leaf in returned.values()}, is_numpy)
    if dtype is None:
        raise _promotion_error([as_held(leaf, encoding).dtype for leaf in types], is_numpy, path_of)
    if batch_dims:
        types = [leaf._replace(shape=leaf.shape[batch_dims:]) for leaf in types]
    return SegmentTable.of(tuple(types), dtype, pad_to, encoding, is_numpy, batch_dims)


def _as_returned(leaf: LeafType, in_numpy_tree: bool) -> LeafType:
    """The type that `unravel` gives a leaf."""
    if leaf.kind in JAX_KINDS or (leaf.kind == "number" and not in_numpy_tree):
        dtype = leaf.dtype if leaf.kind == "jax" else canonical(leaf.dtype)
        return leaf._replace(kind="jax", dtype=dtype)
    return leaf if leaf.kind == "numpy scalar" else LeafType("numpy", leaf.shape, leaf.dtype)


def _promote(dtypes: Iterable[DType], in_numpy_tree: bool) -> DType | None:
    """The vector's dtype, or None if there is no common one, as for float8 and float32."""
    distinct = set(dtypes)
    if in_numpy_tree and len(distinct) == 1:
        return distinct.pop()
    if not distinct or not all(map(jax_can_hold, distinct)):
        return None if distinct else np.dtype(np.float32)
    if in_numpy_tree and not any(map(is_extension, distinct)):
        return np.result_type(*distinct)
    try:
        # Strict promotion guards against casts that lose values, and here those are checked.
        with jax.numpy_dtype_promotion("standard"):
            if in_numpy_tree:
                return np.dtype(functools.reduce(jnp.promote_types, sorted(distinct, key=str)))
            return np.dtype(jnp.result_type(*map(canonical, distinct)))
    except ValueError:
        return None


def _batch_faults(types: Sequence[LeafType], batch_dims: int, path_of: PathOf) -> list[Fault]:
    leading = next((t.shape[:batch_dims] for t in types if len(t.shape) >= batch_dims), None)
    wanted = f"{batch_dims} leading axes" if leading is None else f"the leading axes {leading}"
    remedy = "Give every leaf the batch's axes, or leave this one out with where=."
    return [
        Fault(path_of(index), f"{show_array(leaf.shape, leaf.dtype)} lacks {wanted}.", remedy)
        for index, leaf in enumerate(types)
        if leaf.shape[:batch_dims] != leading
    ]


def _promotion_error(dtypes: list[DType], is_numpy: bool, path_of: PathOf) -> Exception:
    """Names the first leaf that has no common dtype with those before it."""
    distinct = list(dict.fromkeys(dtypes))
    last = next(i for i in range(len(distinct)) if _promote(distinct[: i + 1], is_numpy) is None)
    earlier = ", ".join(map(str, distinct[:last])) or "its own arrays"
    cause = f"JAX has no common dtype for {distinct[last]} and {earlier}."
    remedy = "Choose one with dtype=, leave it out with where=, or use ravel_bytes(tree)."
    return tree_error(path_of(dtypes.index(distinct[last])), cause, remedy)


class Rest:
    """The leaves outside the vector. Arrays come back from the caller's `rest`; others are kept."""

    def __init__(self, shapes: dict[int, Shape], constants: dict[int, object]) -> None:
        """Both are keyed by the leaf's index in the tree."""
        self.shapes, self.constants = shapes, constants
        self.indices = [*shapes, *constants]

    def leaves(self, structure: Structure, rest: PyTree) -> list[object]:
        """A leaf for each of `indices`."""
        if rest is None:
            given: Sequence[object] = [ABSENT] * structure.leaf_count
        else:
            given = structure.split(rest) or match(structure, rest)[0]
        faults = []
        for index, shape in self.shapes.items():
            leaf = given[index]
            if not _is_numeric(leaf):
                cause = "this array is not in the vector, and rest= doesn't supply it."
            elif shape and getattr(leaf, "shape", ())[-len(shape) :] != shape:
                cause = f"rest has {show_leaf(leaf)}, but the layout has the shape {shape}."
            else:
                continue
            remedy = "Pass a tree like the original: layout.unravel(flat, rest=tree)."
            faults.append(Fault(structure.paths[index], cause, remedy))
        raise_faults(faults)
        return [given[index] for index in self.shapes] + [
            given[index] if _supersedes(given[index], constant) else snapshot(constant)
            for index, constant in self.constants.items()
        ]

    def changes(self, structure: Structure, leaves: Sequence[object]) -> list[Fault]:
        """A fault for each constant that `leaves` has otherwise. A filtered tree has None."""
        return [
            changed(structure.paths[index], "this", leaf, constant, "the layout")
            for index, constant in self.constants.items()
            if (leaf := leaves[index]) is not None
            and leaf is not ABSENT
            and not same_static(leaf, constant)
        ]


def _is_numeric(leaf: object) -> bool:
    return is_array(leaf) or is_python_number(leaf)


def _supersedes(leaf: object, constant: object) -> bool:
    """A counter that began as a Python number has moved on. A flag must stay untraced."""
    is_traced_flag = isinstance(constant, bool) and is_tracer(leaf)
    return is_python_number(constant) and _is_numeric(leaf) and not is_traced_flag
