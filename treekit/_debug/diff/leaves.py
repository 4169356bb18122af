"""Comparing two leaves, and noting every difference that isn't to be left out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.dtypes import HostArray, dtype_kind
from treekit._core.errors import TreeError, raise_faults
from treekit._core.leaves import (
    LeafType,
    is_deleted,
    is_python_number,
    reading_fault,
    show_dtype,
    show_shape,
    subclass_attributes,
)
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.walker import Node
from treekit._core.paths import Key, Path, key_text, printable, show_path, show_value
from treekit._core.patterns import Patterns
from treekit._core.selection import Choice, Picked, Selector, ask, choices_in, is_instance
from treekit._debug import arrays, wording
from treekit._debug.arrays import Shaped, array_type, is_readable, is_valueless, read
from treekit._debug.diff.differences import Difference, DifferenceKind
from treekit._debug.diff.values import AS_BYTES, Tolerance, find_gap, find_gaps, is_cast, number_gap
from treekit._debug.snapshots import Snapshot, is_any_array
from treekit._debug.tree import UNKNOWN, Cycle, Word

UNSET = Word("unset")
EXACT = Tolerance()
Place = tuple[Key, ...]
_SCALARS = frozenset({bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64})
_AT_ONCE = 2**22  # bytes; larger arrays are compared a block at a time
_NEVER_WEAK_OR_STRONG = ("torch", "foreign", "spec")


class Skips:
    """It goes by paths and not by leaves, since a static field or a missing node can be skipped."""

    def __init__(self, skip: Selector, nodes: Callable[[], list[Node]]) -> None:
        def picker(choices: list[Choice]) -> Picked:
            paths, patterns = {node.path for node in nodes()}, Patterns(choices)
            used = {choices[i] for path in paths for i in patterns.matches(str(path))} | paths
            return Picked([], [choice for choice in choices if choice not in used])

        choices = choices_in(skip, picker)
        self._patterns = Patterns(choices)
        self._paths = {choice for choice in choices if isinstance(choice, Path)}
        for choice in choices:
            if isinstance(choice, type):
                self._paths |= {node.path for node in nodes() if is_instance(node.value, choice)}
            elif callable(choice):
                self._paths |= {node.path for node in nodes() if ask(choice, node)}

    def covers(self, path: Place, is_leaf: bool = False) -> bool:
        if self._paths and any(path[:stop] in self._paths for stop in range(len(path) + 1)):
            return True
        state = self._patterns.start
        for key in path:
            state = state[key_text(key)]
        return bool(state.leaf_matches if is_leaf else state.matches)


@dataclasses.dataclass(eq=False)
class LeafComparer:
    tolerance: Tolerance = EXACT
    ignore: Collection[str] = ()
    skips: Skips | None = None
    found: list[Difference] = dataclasses.field(default_factory=list)
    joint = " vs "
    show_leaf = staticmethod(wording.show_stand_in)

    def is_skipped(self, path: Place, is_leaf: bool = False) -> bool:
        return self.skips is not None and self.skips.covers(path, is_leaf)

    def note(
        self,
        path: Place,
        kind: DifferenceKind,
        left: object,
        right: object,
        words: str,
        error: float | None = None,
    ) -> None:
        if kind not in self.ignore and not self.is_skipped(path):
            self.found.append(Difference(Path(path), kind, left, right, words, error))

    def contrast(self, left: object, right: object) -> str:
        """Two pieces of static data, or two leaves that aren't arrays, in words."""
        before, after = Snapshot(left), Snapshot(right)
        where, ours, theirs = before.change(after) or ("", before, after)
        x, y = (left, right) if ours is before else (ours.get(), theirs.get())
        if is_any_array(x) and is_any_array(y):
            inner = LeafComparer()
            with contextlib.suppress(TreeError):  # the texts below will do
                inner.compare_leaves((), x, y)
            if words := "; ".join(difference._words for difference in inner.found):
                return f"{printable(where, 100)}: {words}" if where else words
        return before.show_change(after, self.joint) or before.contrast(after, self.joint)

    def show_with_type(self, value: object) -> str:
        is_bare = type(value) in (bool, int, float, complex, str, bytes)
        return f"{type(value).__name__} " * is_bare + self.show_leaf(value)

    def note_types(self, path: Place, left: type, right: type, *texts: str) -> None:
        if len(set(texts)) < 2:
            texts = wording.contrast_types(left, right)
        self.note(path, "type", left, right, f"type {self.joint.join(texts)}")

    def compare_all(self, pairs: Sequence[tuple[Place, Shaped, Shaped]]) -> None:
        """`compare_leaves` for each pair, and for the small arrays together."""
        small = {
            number: (read(left), read(right))
            for number, (_, left, right) in enumerate(() if "value" in self.ignore else pairs)
            if _are_plain_and_alike(left, right) and left.size <= AS_BYTES // 4
        }
        gaps = find_gaps(small, self.tolerance)
        for number, (path, left, right) in enumerate(pairs):
            if number not in gaps:
                self.compare_leaves(path, left, right)
            elif gap := gaps[number]:
                self.note(path, "value", left, right, gap.words(self.joint), gap.error)

    def compare_leaves(self, path: Place, left: Shaped, right: Shaped) -> None:
        if left is right or left is UNKNOWN or right is UNKNOWN:
            return
        if "value" not in self.ignore and _are_plain_and_alike(left, right):
            return self.compare_elements(path, (left, right), read(left), read(right), False)
        a, b = array_type(left), array_type(right)
        if a and b:
            if self.compare_types(path, a, b) or "shape" in self.ignore:
                is_converted = a.dtype != b.dtype and "dtype" not in self.ignore
                self._compare_arrays(path, left, right, a, b, is_converted)
        elif a and is_python_number(right) and is_valueless(left, a):
            self.compare_types(path, a, arrays.number_type(right))
        elif b and is_python_number(left) and is_valueless(right, b):
            self.compare_types(path, arrays.number_type(left), b)
        else:
            self._compare_objects(path, left, right, a, b)
        ours, theirs = subclass_attributes(left), subclass_attributes(right)
        for name in ours | theirs:
            if not same_static(x := ours.get(name, UNSET), y := theirs.get(name, UNSET)):
                self.note((*path, name), "static", x, y, f"attribute {self.contrast(x, y)}")

    def compare_types(self, path: Place, a: LeafType, b: LeafType) -> bool:
        """Note how two arrays' types differ. True if their shapes are the same."""
        if a.shape != b.shape:
            words = self.joint.join(map(show_shape, (a.shape, b.shape)))
            self.note(path, "shape", a.shape, b.shape, f"shape {words}")
        if a.dtype != b.dtype:
            words = self.joint.join(map(show_dtype, (a.dtype, b.dtype)))
            self.note(path, "dtype", a.dtype, b.dtype, f"dtype {words}")
        if a.weak != b.weak and {a.kind, b.kind}.isdisjoint(_NEVER_WEAK_OR_STRONG):
            self.note(path, "weak_type", a.weak, b.weak, f"weak type {a.weak}{self.joint}{b.weak}")
        if a.sharding != b.sharding:
            self.compare_shardings(path, a, b)
        return a.shape == b.shape

    def compare_shardings(self, path: Place, a: LeafType, b: LeafType) -> None:
        if a.sharding is None or b.sharding is None or "tracer" in (a.kind, b.kind):
            return
        if not are_equivalent(a.sharding, b.sharding, max(len(a.shape), len(b.shape))):
            words = self.joint.join(wording.contrast_shardings(a.sharding, b.sharding))
            self.note(path, "sharding", a.sharding, b.sharding, f"sharding {words}")

    def _compare_arrays(
        self, path: Place, left: Shaped, right: Shaped, a: LeafType, b: LeafType, is_converted: bool
    ) -> None:
        """With `is_converted`, a change of type was reported, so its rounding is not."""
        if "value" in self.ignore or is_valueless(left, a) or is_valueless(right, b):
            return
        for leaf, found in ((left, a), (right, b)):
            if found.kind == "torch" and (fault := reading_fault(leaf, path)):
                raise_faults([fault])
        keys = dtype_kind(a.dtype) == "key", dtype_kind(b.dtype) == "key"
        words = None
        if is_deleted(left) or is_deleted(right):
            side = "left" if is_deleted(left) else "right"
            words = f"value unknown: the {side} array was deleted"
        elif not (is_readable(a) and is_readable(b)):
            words = self._state_words(left, right)
        else:
            x, y = read(left), read(right)
            if x.shape != y.shape and x.size == y.size:  # the shapes are ignored
                y = y.reshape(x.shape)
            if not any(keys) and x.shape == y.shape:
                self.compare_elements(path, (left, right), x, y, is_converted)
            elif not is_converted and (x.shape == y.shape or (all(keys) and a.dtype != b.dtype)):
                words = self._key_words(x, y)
        if words is not None:
            self.note(path, "value", left, right, words)

    def compare_elements(
        self, path: Place, leaves: Sequence[object], x: HostArray, y: HostArray, is_converted: bool
    ) -> None:
        gap = find_gap(x, y, self.tolerance)
        if gap and not (is_converted and is_cast(x, y)):
            self.note(path, "value", leaves[0], leaves[1], gap.words(self.joint), gap.error)

    def _state_words(self, left: object, right: object) -> str | None:
        """For leaves with a shape and a dtype, of which NumPy can't read at least one."""
        if type(left) is not type(right):
            classes = self.joint.join(wording.contrast_types(type(left), type(right)))
            return f"value: {classes}, whose contents can't be compared"
        ours, theirs = arrays.other_state(left), arrays.other_state(right)
        if ours is None or theirs is None:
            return None if same_static(left, right) else f"value {self.contrast(left, right)}"
        for name in ours | theirs:
            if not same_static(x := ours.get(name, UNSET), y := theirs.get(name, UNSET)):
                return f"value of {show_path([name])}: {self.contrast(x, y)}"
        return None

    def _key_words(self, x: HostArray, y: HostArray) -> str | None:
        if np.array_equal(x, y):
            return None
        if x.shape != y.shape or x.ndim == 1:
            return f"value: key data {show_value(x.tolist())}{self.joint}{show_value(y.tolist())}"
        wrong = np.argwhere((x != y).any(axis=-1))
        count = f"{len(wrong):,} of {x.size // x.shape[-1]:,} keys differ"
        return f"values: {count}, the first at {show_shape(wrong[0].tolist())}"

    def _compare_objects(
        self, path: Place, left: Shaped, right: Shaped, a: LeafType | None, b: LeafType | None
    ) -> None:
        """Two leaves, of which at most one is an array."""
        numbers, array = (is_python_number(left), is_python_number(right)), a or b
        same_class = type(left) is type(right) or all(map(_is_function, (left, right)))
        if not same_class:
            self.note_types(path, type(left), type(right), *map(self.show_with_type, (left, right)))
            if "type" not in self.ignore and not (all(numbers) or (any(numbers) and array)):
                return
        if all(numbers):
            if gap := number_gap(left, right, self.tolerance):
                self.note(path, "value", left, right, gap.words(self.joint), gap.error)
        elif any(numbers) and array and not array.shape:
            a, b = a or arrays.number_type(left), b or arrays.number_type(right)
            self._compare_arrays(path, left, right, a, b, "type" not in self.ignore)
        elif not same_static(left, right) and (same_class or "type" in self.ignore):
            if type(left) is type(right) is Cycle:
                words = self.joint.join(map(self.show_leaf, (left, right)))
            else:
                words = self.contrast(left, right)
            self.note(path, "value", left, right, f"value {words}")


def _are_plain_and_alike(left: Shaped, right: Shaped) -> bool:
    """Whether two leaves are NumPy's arrays, or JAX's, that can differ only in their elements."""
    if type(left) is not type(right):
        return False
    if type(left) in compat.CONCRETE_ARRAY_TYPES:
        is_alike = left.aval == right.aval and left.sharding == right.sharding
        return is_alike and not (left.is_deleted() or right.is_deleted())
    return type(left) is np.ndarray and left.shape == right.shape and left.dtype == right.dtype


def are_plainly_equal(left: Shaped, right: Shaped) -> bool:
    """A quick test that passes most pairs of equal leaves. If it fails, look closer."""
    if not _are_plain_and_alike(left, right):
        return type(left) is type(right) and type(left) in _SCALARS and bool(left == right)
    if type(left) is not np.ndarray:
        try:
            left, right = memoryview(left), memoryview(right)
        except BufferError:  # not on one CPU device, or of a dtype such as bfloat16
            return False
    if left.nbytes <= AS_BYTES:
        return bool(left.tobytes() == right.tobytes())
    x, y = np.asarray(left), np.asarray(right)
    return x.nbytes <= _AT_ONCE and x.dtype.kind in "fiub" and not np.count_nonzero(x != y)


def _is_function(leaf: object) -> bool:
    """`relu` and `tanh` are of two classes, but should differ in value and not in type."""
    return callable(leaf) and wording.name_of(leaf) is not None


def are_equivalent(left: Sharding, right: Sharding, rank: int) -> bool:
    try:
        return left.device_set == right.device_set and bool(left.is_equivalent_to(right, rank))
    except (ValueError, NotImplementedError):  # an abstract mesh has no devices to compare
        return wording.show_sharding(left) == wording.show_sharding(right)
