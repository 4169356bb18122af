"""Makes a stored value the kind of leaf that `like` has: its class, its dtype and its devices."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
import string
from collections.abc import Callable, Mapping, Sequence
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
from treekit._core.errors import (
    Fault,
    LossNotice,
    TreeError,
    errors_among,
    raise_faults,
    tree_error,
)
from treekit._core.leaves import LeafType, classify, leaf_type, reading_fault, show_array, show_leaf
from treekit._core.nodes.structure import Structure
from treekit._core.paths import Path, show_value
from treekit.checkpoint.model import casts
from treekit.checkpoint.model.collector import collector_paused
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint, Entry, unreadable_faults
from treekit.checkpoint.model.lazy import Lazy, reading_ahead
from treekit.checkpoint.reading.match import suggested_rule
from treekit.checkpoint.rules.steps import resizing

K = TypeVar("K")
Box = tuple[range, ...]  # The indices of a window, along each axis.


class Pending(NamedTuple):
    """A leaf that is not read yet: `make` reads `parts`, and nothing else."""

    make: Callable[[], object]
    parts: tuple[Lazy, ...] = ()


def pending_entry(entry: Entry, then: Callable[[Any], object] = lambda value: value) -> Pending:
    """The value as it was saved, passed through `then`."""
    return Pending(lambda: then(entry.read()), (entry.data,))


def pending_array(data: Lazy, like: object) -> Pending:
    """`data`, which has the shape and dtype of `like`, as that kind of leaf."""
    wanted = _type_of(like)
    if wanted.kind == "number":
        return Pending(lambda: data.read().item(), (data,))
    if wanted.kind == "numpy scalar":
        return Pending(lambda: data.read()[()], (data,))
    # JAX would narrow 64 bits without a word, so a struct that asks for them gets NumPy.
    if wanted.kind not in ("jax", "tracer", "struct") or canonical(data.dtype) != data.dtype:
        return Pending(data.read, (data,))
    sharding = _sharding(wanted)
    if not isinstance(sharding, Sharding) or sharding.is_fully_addressable:
        return Pending(lambda: _weak_as(wanted, jax.device_put(data.read(), sharding)), (data,))
    parts = _own_parts(data, sharding)
    return Pending(
        lambda: _weak_as(wanted, _from_own_parts(parts, data.shape, sharding)),
        tuple(parts.values()),
    )


def pending_key(data: Lazy, like: object) -> Pending:
    """`data` is the words of PRNG keys like `like`."""
    wanted = _type_of(like)
    sharding = _sharding(wanted)

    def make() -> object:
        words = data.read()
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
            return jax.device_put(from_plain(words, wanted.dtype), sharding)
        placed = jax.make_array_from_callback(words.shape, sharding, words.__getitem__)
        return from_plain(placed, wanted.dtype)

    return Pending(make, (data,))


def read_leaves(pending: Mapping[K, Pending]) -> dict[K, object]:
    """Read in this order. Every value that a cast refuses is named in one error."""
    leaves, faults = {}, []
    with reading_ahead(part for leaf in pending.values() for part in leaf.parts):
        for key, leaf in pending.items():
            try:
                leaves[key] = leaf.make()
            except TreeError as error:
                if not error.path:  # The file is at fault, and so it would be for every leaf.
                    raise
                faults += error.faults
    raise_faults(faults)
    return leaves


def read_entries(entries: Mapping[str, Entry]) -> dict[str, object]:
    """Each value as it was saved."""
    with reading_ahead(entry.data for entry in entries.values()):
        return {name: entry.read() for name, entry in entries.items()}


def sharding_fault(like: object, path: Path) -> Fault | None:
    wanted = _type_of(like)
    if isinstance(sharding := _sharding(wanted), Sharding):
        try:
            sharding.shard_shape(wanted.shape)
        except (ValueError, IndexError):
            shown = show_array(wanted.shape, wanted.dtype)
            cause = f"the sharding in `like` does not divide {shown}."
            return Fault(path, cause, "Give it a sharding that does.")
    return None


def spans_processes(wanted: LeafType) -> bool:
    sharding = _sharding(wanted)
    return isinstance(sharding, Sharding) and not sharding.is_fully_addressable


def _type_of(like: object) -> LeafType:
    return like if isinstance(like, LeafType) else leaf_type(like)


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


_PLAIN = (np.ndarray, bool, int, float, complex)


class Fitter:
    """Works out how to read each entry as a leaf of `like`. It reads no data."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        leaves: Sequence[object],
        structure: Structure,
        rounding: bool,
        has_rules: bool,
    ) -> None:
        self._checkpoint, self._leaves, self._structure = checkpoint, leaves, structure
        self._rounding, self._has_rules = rounding, has_rules
        self._faults: list[Fault] = []
        # What will be wrong, unless the values happen to survive a narrower dtype.
        self._doubts: list[Fault] = []

    @collector_paused()
    def fit(self, indices: Mapping[str, int], faults: list[Fault]) -> dict[int, Pending]:
        """`indices` has the leaf for each name. Adds to `faults`."""
        entries, unchanged = self._checkpoint.entries, unchanged_leaves(self._checkpoint)
        types = classify(self._leaves[index] for index in indices.values())
        pending = {}
        for (name, index), wanted in zip(indices.items(), types):
            entry, like = entries[name], self._leaves[index]
            if name in unchanged and _serves_as(entry.leaf, like, wanted):
                pending[index] = Pending(functools.partial(unchanged.get, name))
            elif entry.form == "unreadable":
                self._faults += unreadable_faults({name: entry})
            elif found := self._pending(entry, like, wanted, index):
                pending[index] = found
            else:
                self._faults.append(self._mismatch(name, like, wanted, self._path(index)))
        faults += self._faults
        if errors_among(faults):  # No value will be read, so a likely refusal is named now.
            faults += self._doubts
        return pending

    def _path(self, index: int) -> Path:
        """Only asked for when something is amiss, as paths cost more than small arrays do."""
        return self._structure.paths[index]

    def _pending(self, entry: Entry, like: object, wanted: LeafType, index: int) -> Pending | None:
        """None if the two are too unlike."""
        if isinstance(like, enum.Enum):
            member = functools.partial(_member, type(like), path=self._path(index))
            return None if entry.shape else pending_entry(entry, member)
        if entry.form == "constant":
            is_alike = isinstance(like, type(entry.detail)) and not isinstance(like, bool)
            return pending_entry(entry) if is_alike else None
        data, dtype = entry.data, wanted.dtype
        if isinstance(like, str) and data.dtype.kind == "U":
            return None if entry.shape else pending_entry(entry, np.ndarray.item)
        if not (wanted.is_array or wanted.is_numeric):
            return None
        if wanted.sharding is not None and (fault := sharding_fault(wanted, self._path(index))):
            self._faults.append(fault)
            return pending_entry(entry)
        if dtype_kind(dtype) == "key":
            # Many tools store a key's bare data, and can't say that it was one.
            is_same = entry.dtype == dtype if entry.form == "key" else data.dtype == np.uint32
            is_whole = data.shape == plain_shape(wanted.shape, dtype)
            return pending_key(data, wanted) if is_same and is_whole else None
        if data.shape != wanted.shape or (entry.form == "key" and dtype != np.uint32):
            return None
        # A Python int has no width, so it takes any integer as it is.
        if data.dtype != dtype and not (type(like) is int and dtype_kind(data.dtype) == "integer"):
            path = self._path(index)
            if data.dtype == np.dtype(f"V{dtype.itemsize}") and is_extension(dtype):
                data = casts.from_raw(data, dtype, str(path))  # np.save forgets which float8.
            elif casts.is_castable(data.dtype, dtype):
                if not self._rounding and casts.may_round(data.dtype, dtype):
                    cause = f"the file has {data.dtype}, and `like` the narrower {dtype}."
                    self._doubts.append(Fault(path, cause, casts.ACCEPT_ROUNDING))
                data = casts.Cast(dtype, str(path), self._rounding).of(data)
            elif data.dtype.kind != dtype.kind or dtype.kind not in "SU":
                return None
        if wanted.kind == "torch":
            return pending_entry(Entry(data), functools.partial(libraries.tensor_like, like=like))
        is_subclass = wanted.kind in ("numpy", "number") and type(like) not in _PLAIN
        if is_subclass and reading_fault(like, None):
            cause = f"`like` has a {type(like).__name__}, and gets plain values in its place."
            self._faults.append(LossNotice(self._path(index), cause, "Wrap them again afterwards."))
        return pending_array(data, wanted)

    def _mismatch(self, name: str, like: object, wanted: LeafType, path: Path) -> Fault:
        entry = self._checkpoint.entries[name]
        holder = "the source" if self._checkpoint.format == IN_MEMORY else "the file"
        cause = f"{holder} has {entry}, but `like` has {show_leaf(like)}."
        remedy = "Take it from `like` with keep=, or give `like` what is stored."
        is_castable = entry.form == "array" and casts.is_castable(entry.dtype, wanted.dtype)
        if is_castable and (rule := reshaping_rule(name, entry, wanted.shape, self._has_rules)):
            remedy = f"Change it with a rule, {rule}, or take it from `like` with keep=."
        return Fault(path, cause, remedy)


def unchanged_leaves(checkpoint: Checkpoint) -> dict[str, object]:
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


def reshaping_rule(name: str, entry: Entry, shape: Shape, has_rules: bool) -> str:
    """Python for a rule that would give `entry` this shape, or nothing."""
    keys = _reshaping(entry.shape, shape) if entry.form == "array" and "{" not in name else []
    return suggested_rule(name, *keys, has_rules=has_rules) if keys else ""


def _reshaping(have: Shape, want: Shape) -> list[str]:
    """The keys of a rule that would turn one shape into the other, if there is a plain one."""
    if have == want or 0 in have + want:
        return []
    old, new = ([size for size in shape if size != 1] for shape in (have, want))
    if sorted(old) != sorted(new):
        if len(have) != len(want) or math.prod(have) == math.prod(want):
            return _regrouping(have, want)
        # A length that has moved means a transpose. Cutting and padding would fit, and be wrong.
        before, after = zip(*((a, b) for a, b in zip(have, want) if a != b))
        is_mixed = len({a < b for a, b in zip(before, after)}) > 1
        return [] if is_mixed and {*before} & {*after} else resizing(have, want)
    names = string.ascii_letters[: len(old)]
    by_size: dict[int, list[str]] = {}
    for name, size in zip(names, old):
        by_size.setdefault(size, []).append(name)
    orders = iter(names), (by_size[size].pop(0) for size in new)
    left, right = (
        " ".join("1" if size == 1 else next(order) for size in shape)
        for shape, order in zip((have, want), orders)
    )
    return [f'rearrange="{left} -> {right}"']


def _regrouping(have: Shape, want: Shape) -> list[str]:
    """Axes that are split or merged, as attention's heads are."""
    ends = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (have, want)]
    cuts = sorted({*ends[0], *ends[1]})
    if ends[0][-1] != ends[1][-1] or any(b % a for a, b in itertools.pairwise(cuts)):
        return []
    names = string.ascii_letters
    sides = (
        [" ".join(names[cuts.index(a) : cuts.index(b)]) for a, b in itertools.pairwise(side)]
        for side in ends
    )
    left, right = (" ".join(a if len(a) == 1 else f"({a})" for a in side) for side in sides)
    axes = ", ".join(f'"{n}": {b // a}' for n, (a, b) in zip(names, itertools.pairwise(cuts)))
    return [f'rearrange="{left} -> {right}"', f"axes={{{axes}}}"]


def _member(cls: type[enum.Enum], value: object, path: Path) -> enum.Enum:
    try:
        return cls(value)
    except ValueError:
        cause = f"the file has {show_value(value)}, which is no {cls.__name__}."
        raise tree_error(path, cause, "Take it from `like` with keep=.") from None
