"""Walking two trees side by side, and noting every difference."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.leaves import dtype_kind, is_array, is_python_number
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.treedefs import TreedefShell
from treekit._core.paths import Path, show_value
from treekit._debug import wording
from treekit._debug.arrays import (
    Array,
    Facts,
    Rows,
    are_plainly_equal,
    facts_of,
    is_deleted,
    is_dense,
    is_valueless,
    number_facts,
    other_state,
    read,
    rows_of,
)
from treekit._debug.diff.differences import Difference, DifferenceKind
from treekit._debug.diff.renames import find_renames, match_keys
from treekit._debug.diff.values import Tolerance, find_gap, is_cast, number_gap
from treekit._debug.tree import UNKNOWN, Cycle, Part, Word

Keys = tuple[Any, ...]
Pair = tuple[Keys, Part, Part]
UNSET = Word("unset")
_EXACT = Tolerance()
_NO_DATA = (dict, list, tuple, type(None), collections.OrderedDict)


class Comparer:
    """`diff`'s rules. `explain_recompiles` overrides those in which `jit` differs."""

    joint = " vs "
    only_left, only_right = "only on the left", "only on the right"

    def __init__(self, tolerance: Tolerance = _EXACT, ignore: Collection[str] = ()) -> None:
        self.tolerance, self.ignore = tolerance, ignore
        self.found: list[Difference] = []
        self.gives_hints = True

    def run(self, left: Part, right: Part) -> list[Difference]:
        pending: list[Pair] = [((), left, right)]
        while pending:
            path, left, right = pending.pop()
            if left.shell is None and right.shell is None:
                self.compare_leaves(path, left.value, right.value)
            elif left.shell is None or right.shell is None:
                self._note_node_and_leaf(path, left, right)
            elif not self._compare_ragged(path, left.value, right.value):
                pending += reversed(self._compare_nodes(path, left, right, left.shell, right.shell))
        return self.found

    def note(self, path: Keys, kind: DifferenceKind, left: Any, right: Any, words: str) -> None:
        if kind not in self.ignore:
            self.found.append(Difference(Path(path), kind, left, right, words))

    def same(self, left: Any, right: Any) -> bool:
        """Whether two pieces of static data are the same."""
        return same_static(left, right)

    def contrast(self, left: Any, right: Any) -> str:
        """Two pieces of static data, or two leaves that aren't arrays, in words."""
        if is_array(left) and is_array(right):
            inner = Comparer()
            inner.compare_leaves((), left, right)
            if inner.found:
                return "; ".join(difference._words for difference in inner.found)
        texts = wording.contrast(wording.full_text(left, 10**6), wording.full_text(right, 10**6))
        if texts[0] != texts[1]:
            return self.joint.join(texts)
        if type(left) is not type(right):
            return f"{texts[0]}, {self.joint.join(wording.contrast_types(type(left), type(right)))}"
        return f"{texts[0]}{self.joint}one that prints the same but is not equal"

    def show(self, part: Part) -> str:
        return wording.show_part(part)

    def _show_with_type(self, part: Part) -> str:
        is_bare = part.shell is None and part.type in (bool, int, float, complex, str, bytes)
        return f"{part.type.__name__} {self.show(part)}" if is_bare else self.show(part)

    def _note_types(self, path: Keys, left: Part, right: Part) -> None:
        texts = self._show_with_type(left), self._show_with_type(right)
        if texts[0] == texts[1] or (left.children and right.children):
            texts = wording.contrast_types(left.type, right.type)
        self.note(path, "type", left.type, right.type, f"type {self.joint.join(texts)}")

    def _note_node_and_leaf(self, path: Keys, left: Part, right: Part) -> None:
        if "type" not in self.ignore:
            self._note_types(path, left, right)
        elif right.shell is not None:  # whatever the classes, nothing on either side has a twin
            self.note(path, "only_left", left.value, None, f"{self.only_left}: {self.show(left)}")
            self._note_orphans(path, {}, dict(enumerate(zip(right.shell.keys, right.children))))
        elif left.shell is not None:
            words = f"{self.only_right}: {self.show(right)}"
            self.note(path, "only_right", None, right.value, words)
            self._note_orphans(path, dict(enumerate(zip(left.shell.keys, left.children))), {})

    def _compare_nodes(self, path: Keys, left: Part, right: Part, a: Shell, b: Shell) -> list[Pair]:
        """Note how two nodes differ, and give the pairs of children to go on with."""
        keys, right_keys = _comparable_keys(a, b)
        same_keys = same_static(keys, right_keys)
        twins: Sequence[int | None] = (
            range(len(keys)) if same_keys else match_keys(keys, right_keys)
        )
        shared = [twin for twin in twins if twin is not None]
        if a.type is not b.type:
            self._note_types(path, left, right)
            if not shared and "type" not in self.ignore:
                return []  # unrelated things: a list of their children would say no more
        elif shared != sorted(shared) and _order_matters(a):
            texts = wording.contrast(wording.full_text([*keys]), wording.full_text([*right_keys]))
            self.note(path, "static", keys, right_keys, f"key order {self.joint.join(texts)}")
        if a.type not in _NO_DATA or b.type not in _NO_DATA:
            self._compare_statics(path, left, right, a, b, same_keys)
        if len(shared) < max(len(keys), len(right_keys)):
            taken = set(shared)
            olds = {i: (keys[i], left.children[i]) for i, twin in enumerate(twins) if twin is None}
            news = {
                i: pair for i, pair in enumerate(zip(right_keys, right.children)) if i not in taken
            }
            self._note_orphans(path, olds, news)
        return [
            ((*path, key), child, right.children[twin])
            for key, child, twin in zip(keys, left.children, twins)
            if twin is not None
        ]

    def _compare_statics(
        self, path: Keys, left: Part, right: Part, a: Shell, b: Shell, same_keys: bool
    ) -> None:
        same_class = a.type is b.type
        if "static" in self.ignore or (same_class and self.same(a.data, b.data)):
            return
        ours, theirs = left.static, right.static
        one_treedef = isinstance(a, TreedefShell) != isinstance(b, TreedefShell)
        if one_treedef or not (same_class or "type" in self.ignore):
            names = [name for name in ours if name in theirs]
        else:  # a field that is a child on one side is reported as a child
            children = {key for key in a.keys + b.keys if type(key) is str}
            names = [name for name in ours | theirs if name not in children]
        before = len(self.found)
        for name in names:
            x, y = ours.get(name, UNSET), theirs.get(name, UNSET)
            if not self.same(x, y) and not (_is_serial(x) or _is_serial(y)):
                self.note((*path, name), "static", x, y, f"static {self.contrast(x, y)}")
        # With other keys the data differs anyway, since it often holds them.
        if len(self.found) > before or not (same_class and same_keys):
            return
        if any(map(_is_serial, ours.values())):
            return
        if not (one_treedef and a.kind == "namedtuple"):  # a treedef has the class as its data
            words = f"static data of {wording.show_type(a.type)}: {self.contrast(a.data, b.data)}"
            self.note(path, "static", a.data, b.data, words)

    def _note_orphans(
        self, path: Keys, olds: dict[int, tuple[Any, Part]], news: dict[int, tuple[Any, Part]]
    ) -> None:
        wants_hints = self.gives_hints and olds and news
        renames = find_renames(olds, news, self._same_content) if wants_hints else {}
        for index, (key, part) in olds.items():
            words = f"{self.only_left}: {self.show(part)}"
            if index in renames:
                names = (show_value(name, 100) for name in (key, news[renames[index]][0]))
                words += " (was {} renamed to {}?)".format(*names)
            self.note((*path, key), "only_left", part.value, None, words)
        for key, part in news.values():
            words = f"{self.only_right}: {self.show(part)}"
            self.note((*path, key), "only_right", None, part.value, words)

    def _same_content(self, left: Part, right: Part) -> bool:
        inner = type(self)(self.tolerance, self.ignore)
        inner.gives_hints = False
        return not inner.run(left, right)

    def compare_leaves(self, path: Keys, left: Any, right: Any) -> None:
        if left is right or left is UNKNOWN or right is UNKNOWN:
            return
        if "value" not in self.ignore and are_plainly_equal(left, right):
            return
        a, b = facts_of(left), facts_of(right)
        if a and b:
            if a == b or self.compare_facts(path, a, b) or "shape" in self.ignore:
                converted = a.dtype != b.dtype and "dtype" not in self.ignore
                self._compare_arrays(path, left, right, converted)
        elif a and is_python_number(right) and is_valueless(left):
            self.compare_facts(path, a, number_facts(right))
        elif b and is_python_number(left) and is_valueless(right):
            self.compare_facts(path, number_facts(left), b)
        else:
            self._compare_objects(path, left, right, a or b)

    def compare_facts(self, path: Keys, a: Facts, b: Facts) -> bool:
        """Note how two arrays' types differ. True if their shapes are the same."""
        if a.shape != b.shape:
            words = self.joint.join(map(wording.show_shape, (a.shape, b.shape)))
            self.note(path, "shape", a.shape, b.shape, f"shape {words}")
        if a.dtype != b.dtype:
            words = self.joint.join(map(wording.show_dtype, (a.dtype, b.dtype)))
            self.note(path, "dtype", a.dtype, b.dtype, f"dtype {words}")
        if {a.weak_type, b.weak_type} == {True, False}:
            words = f"weak type {a.weak_type}{self.joint}{b.weak_type}"
            self.note(path, "weak_type", a.weak_type, b.weak_type, words)
        self.compare_shardings(path, a, b)
        return a.shape == b.shape

    def compare_shardings(self, path: Keys, a: Facts, b: Facts) -> None:
        if a.sharding is None or b.sharding is None or a.sharding == b.sharding:
            return
        if not _equivalent(a.sharding, b.sharding, max(len(a.shape), len(b.shape))):
            words = self.joint.join(wording.contrast_shardings(a.sharding, b.sharding))
            self.note(path, "sharding", a.sharding, b.sharding, f"sharding {words}")

    def _compare_arrays(self, path: Keys, left: Any, right: Any, converted: bool) -> None:
        """With `converted`, a change of type is on record, and its rounding is not news."""
        if "value" in self.ignore:
            return
        if any(not is_python_number(x) and is_valueless(x) for x in (left, right)):
            return
        if is_deleted(left) or is_deleted(right):
            side = "left" if is_deleted(left) else "right"
            self.note(path, "value", left, right, f"value unknown: the {side} array was deleted")
            return
        keys = [isinstance(x, jax.Array) and dtype_kind(x.dtype) == "key" for x in (left, right)]
        if not (is_dense(left) and is_dense(right)):
            words = self._state_words(left, right)
        else:
            a, b = read(left), read(right)
            if a.shape != b.shape and a.size == b.size:  # the shapes are ignored
                b = b.reshape(a.shape)
            if a.shape != b.shape and (not any(keys) or (all(keys) and left.dtype == right.dtype)):
                return
            words = (self._key_words if any(keys) else self._gap_words)(a, b, converted)
        if words is not None:
            self.note(path, "value", left, right, words)

    def _state_words(self, left: Any, right: Any) -> str | None:
        """For leaves with a shape and a dtype, of which NumPy can't read at least one."""
        if type(left) is not type(right):
            classes = self.joint.join(wording.contrast_types(type(left), type(right)))
            return f"value: {classes}, whose contents can't be compared"
        ours, theirs = other_state(left), other_state(right)
        if ours is None or theirs is None:
            return None if same_static(left, right) else f"value {self.contrast(left, right)}"
        for name in ours | theirs:
            x, y = ours.get(name, UNSET), theirs.get(name, UNSET)
            if not same_static(x, y):
                return f"value of {wording.show_name([name])}: {self.contrast(x, y)}"
        return None

    def _gap_words(self, a: Array, b: Array, converted: bool) -> str | None:
        gap = find_gap(a, b, self.tolerance)
        if gap is None or (converted and is_cast(a, b)):
            return None
        return f"{'values:' if gap.position else 'value'} {gap.words(self.joint)}"

    def _key_words(self, a: Array, b: Array, converted: bool) -> str | None:
        if converted or (a.shape == b.shape and np.array_equal(a, b)):
            return None
        if a.shape != b.shape or a.ndim == 1:
            return f"value: key data {show_value(a.tolist())}{self.joint}{show_value(b.tolist())}"
        wrong = np.argwhere((a != b).any(axis=-1))
        count = f"{len(wrong):,} of {a.size // a.shape[-1]:,} keys differ"
        return f"values: {count}, the first at {wording.show_shape(wrong[0].tolist())}"

    def _compare_objects(self, path: Keys, left: Any, right: Any, array: Facts | None) -> None:
        """Two leaves, of which at most one is an array."""
        numbers = is_python_number(left), is_python_number(right)
        same_class = type(left) is type(right) or all(map(_is_function, (left, right)))
        if not same_class:
            self._note_types(path, Part(left, None, ()), Part(right, None, ()))
            if "type" not in self.ignore and not (all(numbers) or (any(numbers) and array)):
                return
        if all(numbers):
            if gap := number_gap(left, right, self.tolerance):
                self.note(path, "value", left, right, f"value {gap.words(self.joint)}")
        elif any(numbers) and array and not array.shape:
            self._compare_arrays(path, left, right, "type" not in self.ignore)
        elif not same_static(left, right) and (same_class or "type" in self.ignore):
            if type(left) is type(right) is Cycle:
                words = self.joint.join(self.show(Part(x, None, ())) for x in (left, right))
            else:
                words = self.contrast(left, right)
            self.note(path, "value", left, right, f"value {words}")

    def _compare_ragged(self, path: Keys, left: Any, right: Any) -> bool:
        """Compare two `Ragged`s' rows, and not their spare capacity. False for anything else."""
        if not (a := rows_of(left)) or not (b := rows_of(right)):
            return False
        if (len(a.offsets), a.batch) != (len(b.offsets), b.batch):
            return False
        if not (a.is_concrete and b.is_concrete):
            return False
        aligned = True
        for x, y in zip(a.used_offsets(), b.used_offsets()):
            if aligned:
                self.compare_leaves((*path, "offsets"), x, y)
                aligned = np.array_equal(x, y)
            path = (*path, "values")
        same_shape = self.compare_facts(path, _element_facts(a), _element_facts(b))
        if aligned and same_shape and "value" not in self.ignore:
            converted = a.values.dtype != b.values.dtype and "dtype" not in self.ignore
            if words := self._gap_words(_used_values(a), _used_values(b), converted):
                self.note(path, "value", a.values, b.values, words)
        return True


def _is_function(leaf: Any) -> bool:
    """That `relu` and `tanh` are of two classes is JAX's business, and no news to a user."""
    return callable(leaf) and wording.name_of(leaf) is not None


def _is_serial(value: Any) -> bool:
    """Flax numbers each module that it makes, so no two have the same `_id`."""
    return type(value).__module__ == "flax.ids"


def _comparable_keys(a: Shell, b: Shell) -> tuple[Keys, Keys]:
    """A treedef may lack the names that a live node of its class has."""
    if a.type is b.type and len(a.keys) == len(b.keys):
        for nameless, named in ((a, b), (b, a)):
            if isinstance(nameless, TreedefShell) and nameless.kind == "custom":
                return named.keys, named.keys
    return a.keys, b.keys


def _order_matters(shell: Shell) -> bool:
    """Whether JAX takes the same keys in another order for another structure."""
    if issubclass(shell.type, collections.OrderedDict):
        return True
    return shell.registry == "jax" and shell.type not in (dict, collections.defaultdict)


def _equivalent(left: Any, right: Any, rank: int) -> bool:
    try:
        return left.device_set == right.device_set and bool(left.is_equivalent_to(right, rank))
    except (ValueError, NotImplementedError):  # an abstract mesh has no devices to compare
        return wording.show_sharding(left) == wording.show_sharding(right)


def _element_facts(rows: Rows) -> Facts:
    facts: Any = facts_of(rows.values)
    shape = (*facts.shape[: rows.batch], None, *facts.shape[rows.batch + 1 :])
    return Facts(shape, *facts[1:])


def _used_values(rows: Rows) -> Array:
    mask = rows.used_mask()
    longest = (slice(None),) * rows.batch + (slice(mask.sum(axis=-1).max(initial=0)),)
    values = read(rows.values)[longest]
    if rows.batch:
        values = values.copy()
        values[~mask[longest]] = 0
    return values
