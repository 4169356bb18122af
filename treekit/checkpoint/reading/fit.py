"""Makes each stored value the kind of leaf that `like` has, and reads it onto its devices."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from treekit._core import libraries
from treekit._core.compat import as_weak, current_mesh
from treekit._core.dtypes import (
    HostArray,
    Shape,
    canonical,
    dtype_kind,
    from_plain,
    is_extension,
    number_dtype,
    plain_shape,
)
from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.leaves import LeafType, is_array, leaf_type, reading_fault, show_array, to_numpy
from treekit._core.paths import show_value
from treekit._core.progress import progress
from treekit.checkpoint.formats import FORMATS
from treekit.checkpoint.model import casts, nesting
from treekit.checkpoint.model.entry import (
    IN_MEMORY,
    Checkpoint,
    Entry,
    Like,
    name_path,
    unreadable_faults,
)
from treekit.checkpoint.model.lazy import Lazy, reading_ahead
from treekit.checkpoint.reading.match import Pairs, has_shape
from treekit.checkpoint.reading.scales import unscaled_faults
from treekit.checkpoint.storage import processes

K = TypeVar("K")
Box = tuple[range, ...]  # The indices of a window, along each axis.
_BATCH_BYTES = 4 << 20  # JAX takes a list of arrays in little more than half the time.
_PLAIN = (np.ndarray, bool, int, float, complex)


class Pending(NamedTuple):
    """A leaf that is not read yet. As with an `Entry`, `read` reads `data` and nothing else."""

    read: Callable[[], object]
    data: Lazy = Lazy((), np.dtype(object))
    # Given this, `read` gives a NumPy array. Several then go to their devices in one call.
    placed_as: LeafType | None = None


Planned = Entry | Pending


def fit(pairs: Pairs, rounding: bool, faults: list[Fault]) -> dict[int, Planned]:
    """How to read each leaf, by its index. It reads no data."""
    source, like, indices = pairs.applied.result, pairs.like, pairs.indices
    unchanged, dtypes = _unchanged_leaves(source), {}
    plan: dict[int, Planned] = {}
    for name, index in indices.items():
        entry, leaf = source.entries[name], like.leaves[index]
        is_plain = type(leaf) is np.ndarray and entry.form == "array" and name not in unchanged
        if is_plain and leaf.shape == entry.data.shape and leaf.dtype == entry.data.dtype:
            plan[index] = entry
            continue
        wanted = leaf_type(leaf)  # Not `classify`: a long list wakes the cycle collector.
        if None in wanted.shape and has_shape(entry.shape, wanted.shape):
            wanted = wanted._replace(shape=entry.shape)
        if name in unchanged and _serves_as(entry.leaf, leaf, wanted):
            plan[index] = Pending(functools.partial(unchanged.get, name))
        elif entry.form == "unreadable":
            faults += unreadable_faults({name: entry})
        elif obstacle := _obstacle(leaf, wanted):
            faults.append(Fault(like.structure.paths[index], *obstacle))
        elif pending := _pending(entry, leaf, wanted, like.names[index], rounding):
            plan[index] = pending
            if entry.data.dtype != wanted.dtype:
                dtypes[name] = wanted.dtype
        else:
            faults.append(pairs.mismatch(name))
    if dtypes:
        faults += unscaled_faults(pairs.applied, dtypes, indices)
    if faults and not rounding:  # No value will be read, so a likely refusal is named now.
        for name, dtype in dtypes.items():
            entry = source.entries[name]
            if entry.form != "number" and casts.may_round(have := entry.data.dtype, dtype):
                cause = f"the file has {have}, and `like` the narrower {dtype}."
                path = like.structure.paths[indices[name]]
                faults.append(Fault(path, cause, casts.ACCEPT_ROUNDING))
    return plan


def read(plan: Mapping[K, Planned]) -> dict[K, object]:
    """In this order. Every value that a cast refuses is named in one error."""
    leaves: dict[K, object] = {}
    faults: list[Fault] = []
    waiting: dict[K, LeafType] = {}
    waiting_bytes = 0
    with (
        progress("Loading", len(plan), of_bytes=False) as advance,
        casts.gathering_notices(),
        reading_ahead(leaf.data for leaf in plan.values()),
    ):
        for key, leaf in plan.items():
            try:
                leaves[key] = leaf.read()
            except TreeError as error:
                if not error.path:  # The file is at fault, and so it would be for every leaf.
                    raise
                faults += error.faults
            if isinstance(leaf, Pending) and leaf.placed_as and not faults:
                waiting[key], waiting_bytes = leaf.placed_as, waiting_bytes + leaf.data.nbytes
                if waiting_bytes > _BATCH_BYTES:
                    _place(leaves, waiting)
                    waiting, waiting_bytes = {}, 0
            if advance:
                advance(1)
        raise_faults(faults)
    if waiting:
        _place(leaves, waiting)
    return leaves


def _place(leaves: dict[K, object], types: Mapping[K, LeafType]) -> None:
    shardings = list(map(_sharding, types.values()))
    is_free = shardings.count(None) == len(shardings)
    arrays = jax.device_put([leaves[key] for key in types], None if is_free else shardings)
    leaves.update(zip(types, map(_weak_as, types.values(), arrays)))


def read_builtins(source: Checkpoint) -> Any:
    """Each value as it was saved, in dicts, lists and tuples."""
    given = {n: x if is_array(x) else to_numpy(x) for n, x in _unchanged_leaves(source).items()}
    values = read({n: e for n, e in source.items() if n not in given} if given else source.entries)
    values = source.entries | values | given if given else values  # In the source's order.
    containers = source.nesting
    if containers is nesting.FLAT:
        if source.format not in FORMATS or not FORMATS[source.format].nests_names:
            return values
        containers = nesting.nest(values)
    return nesting.fill(containers, values.__getitem__)


def _unchanged_leaves(checkpoint: Checkpoint) -> dict[str, object]:
    """The arrays in memory that can be given back as they are. Each is, once: twins are copies."""
    if checkpoint.format != IN_MEMORY:
        return {}
    first = {id(entry.leaf): name for name, entry in reversed(checkpoint.entries.items())}
    first.pop(id(None), None)
    return {name: checkpoint.entries[name].leaf for name in first.values()}


def _serves_as(leaf: Any, like: Any, wanted: LeafType) -> bool:
    """A JAX array never serves as another kind, nor another as one, since those can be changed."""
    if isinstance(like, jax.ShapeDtypeStruct):
        return leaf_type(leaf) == wanted._replace(kind="jax")
    if leaf_type(leaf) != wanted or type(leaf) is not type(like):
        return False
    if wanted.kind == "torch":
        return bool(leaf.device == like.device and leaf.requires_grad == like.requires_grad)
    return True


def _obstacle(like: object, wanted: LeafType) -> tuple[str, str] | None:
    """Why no stored value can take this leaf's place, and the remedy."""
    is_subclass = wanted.kind in ("numpy", "number") and type(like) not in _PLAIN
    if is_subclass and reading_fault(like, None):
        cause = f"`like` has a {type(like).__name__}, which plain values can't replace."
        return cause, "Give `like` a plain array or number, or take it from `like` with keep=."
    if wanted.sharding is not None and isinstance(sharding := _sharding(wanted), Sharding):
        try:
            sharding.shard_shape(wanted.shape)
        except (ValueError, IndexError, TypeError):
            shown = show_array(wanted.shape, wanted.dtype)
            cause = f"the sharding in `like` does not divide {shown}."
            return cause, "Give it a sharding that does."
    return None


def _pending(
    entry: Entry, like: object, wanted: LeafType, name: str, rounding: bool
) -> Planned | None:
    """None if the two are too unlike."""
    if isinstance(like, enum.Enum):
        member = functools.partial(_member, type(like), entry, name)
        return None if entry.shape else Pending(member, entry.data)
    if entry.form == "constant":
        is_alike = isinstance(like, type(entry.detail)) and not isinstance(like, bool)
        return entry if is_alike else None
    data, dtype = entry.data, wanted.dtype
    if isinstance(like, str) and data.dtype.kind == "U":
        return None if entry.shape else _pending_array(data, like, LeafType("number"))
    if not (wanted.is_array or wanted.is_numeric):
        return None
    if dtype_kind(dtype) == "key":
        # Many tools store a key's bare data, and can't say that it was one.
        is_same = entry.dtype == dtype if entry.form == "key" else data.dtype == np.uint32
        is_whole = data.shape == plain_shape(wanted.shape, dtype)
        return _pending_key(data, wanted) if is_same and is_whole else None
    if data.shape != wanted.shape or (entry.form == "key" and dtype != np.uint32):
        return None
    # A Python int has no width, so it takes any integer as it is.
    if data.dtype != dtype and not (type(like) is int and dtype_kind(data.dtype) == "integer"):
        if data.dtype == np.dtype(f"V{dtype.itemsize}") and is_extension(dtype):
            data = casts.from_raw(data, dtype, name)  # np.save forgets which float8.
        elif casts.is_castable(data.dtype, dtype):
            cast = casts.Cast(dtype, name, rounding, is_python_float=entry.form == "number")
            data = cast.of(data)
        elif data.dtype.kind != dtype.kind or dtype.kind not in "SU":
            return None
    return _pending_array(data, like, wanted)


def _member(cls: type[enum.Enum], entry: Entry, name: str) -> enum.Enum:
    value = entry.read()
    try:
        return cls(value)
    except ValueError:
        cause = f"the file has {show_value(value)}, which is no {cls.__name__}."
        raise tree_error(name_path(name), cause, "Take it from `like` with keep=.") from None


def _pending_array(data: Lazy, like: object, wanted: LeafType) -> Planned:
    """`data`, which has the shape and dtype of `wanted`, as that kind of leaf."""
    if wanted.kind == "torch":
        return Pending(lambda: libraries.tensor_like(data.read(), like), data)
    if wanted.kind == "number":
        return Pending(lambda: data.read().item(), data)
    if wanted.kind == "numpy scalar":
        return Pending(lambda: data.read()[()], data)
    # JAX would narrow 64 bits without a word, so a struct that asks for them gets NumPy.
    if wanted.kind not in ("jax", "tracer", "struct") or canonical(data.dtype) != data.dtype:
        return Pending(data.read, data)
    sharding = _sharding(wanted)
    if not isinstance(sharding, Sharding) or sharding.is_fully_addressable:
        return Pending(data.read, data, wanted)
    parts = _own_parts(data, sharding)
    return Pending(
        lambda: _weak_as(wanted, _from_own_parts(parts, data.shape, sharding)),
        Lazy(data.shape, data.dtype, *parts.values()),
    )


def _pending_key(data: Lazy, wanted: LeafType) -> Pending:
    """`data` is the words of PRNG keys like `wanted`."""
    sharding = _sharding(wanted)

    def make() -> object:
        words = data.read()
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
            return jax.device_put(from_plain(words, wanted.dtype), sharding)
        placed = jax.make_array_from_callback(words.shape, sharding, words.__getitem__)
        return from_plain(placed, wanted.dtype)

    return Pending(make, data)


@contextlib.contextmanager
def fail_on_its_hosts(like: Like | None) -> Iterator[None]:
    """A leaf that spans processes is loaded by them all, so if one fails, the others must stop."""
    leaves = (leaf for leaf in like.leaves if type(leaf) is not np.ndarray) if like else ()
    shardings = {_sharding(leaf_type(leaf)) for leaf in leaves}
    is_shared = any(isinstance(x, Sharding) and not x.is_fully_addressable for x in shardings)
    with processes.fail_on_all_hosts() if is_shared else contextlib.nullcontext():
        yield


def _sharding(wanted: LeafType) -> Sharding | PartitionSpec | None:
    """Where a leaf must go; None if it is free, as an array that nobody has placed is."""
    sharding = None if wanted.kind == "tracer" else wanted.sharding
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    # eval_shape gives an abstract mesh, which stands for the one that is set.
    if not sharding.mesh.axis_names:
        return None
    mesh = current_mesh()
    return sharding.spec if mesh is None else NamedSharding(mesh, sharding.spec)


def _weak_as(wanted: LeafType, array: jax.Array) -> jax.Array:
    """A strongly typed counter in place of a weak one would recompile the training step."""
    if not wanted.weak or number_dtype(array.dtype.type(0).item()) != array.dtype:
        return array
    weak: jax.Array = jax.device_put(as_weak(array), _sharding(wanted))
    return weak


def _own_parts(data: Lazy, sharding: Sharding) -> dict[Box, Lazy]:
    """The windows that this process's devices hold: as one, if together they are a box."""
    indices = sharding.addressable_devices_indices_map(data.shape).values()
    boxes = list({_box(index or (), data.shape): None for index in indices})
    hull = tuple(
        range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes)
    )
    if boxes and (not data.can_narrow or _size(hull) == sum(map(_size, boxes))):
        boxes = [hull]
    return {box: data.window([slice(axis.start, axis.stop) for axis in box]) for box in boxes}


def _from_own_parts(parts: dict[Box, Lazy], shape: Shape, sharding: Sharding) -> jax.Array:
    arrays = {box: part.read() for box, part in parts.items()}

    def shard(index: tuple[slice, ...] | None) -> HostArray:
        wanted = _box(index or (), shape)
        box = wanted if wanted in arrays else next(iter(arrays))
        within = tuple(slice(w.start - b.start, w.stop - b.start) for w, b in zip(wanted, box))
        return np.asarray(arrays[box][within])

    return jax.make_array_from_callback(shape, sharding, shard)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(size)[part] for size, part in zip(shape, index))


def _size(box: Box) -> int:
    return math.prod(map(len, box))
