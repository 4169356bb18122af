"""Walking two trees side by side, and noting every difference."""

from __future__ import annotations

import collections
import contextlib
import difflib
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from treekit._core.dtypes import HostArray
from treekit._core.errors import TreeError
from treekit._core.leaves import LeafType
from treekit._core.nodes.attributes import sort_attributes, spare_attributes
from treekit._core.nodes.nodedefs import (
    BUILTIN_TYPES,
    Flattener,
    NodeDef,
    TreedefNodeDef,
    is_treedef,
)
from treekit._core.nodes.registries import Flatteners
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.walker import MAX_DEPTH, Node
from treekit._core.objects import attributes, holds_arrays
from treekit._core.paths import Key, Path, key_text, show_value
from treekit._debug import wording
from treekit._debug.arrays import Rows, array_type, read, rows_of
from treekit._debug.diff.differences import Difference
from treekit._debug.diff.leaves import UNSET, LeafComparer, Place, Skips, are_plainly_equal
from treekit._debug.snapshots import Snapshot, are_equal
from treekit._debug.tree import Tree

Orphans = dict[Node, Key]
"""The children that only one side has."""
_MOST_PAIRS = 400  # past this, trying every pair of names would take quadratic time
Pair = tuple[Place, Node, Node]
_PLAIN = (int, float, str, np.generic)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_NO_DATA = (dict, list, tuple, type(None), collections.OrderedDict)


class LeafFinder:
    """Finds the leaves that may differ, at little cost, if two trees differ in no other way."""

    def __init__(self, registry: str, skips: Skips | None) -> None:
        self._flatteners, self._skips = Flatteners(registry), skips
        self._path: list[Key] = []
        self.pairs: list[tuple[Place, object, object]] = []

    def run(self, left: object, right: object) -> bool:
        """False if there may be more to say."""
        if is_treedef(left) or (self._skips and self._skips.covers(())):
            return False
        flatten = self._flatteners.flattener(left)
        with contextlib.suppress(Exception):  # `Comparer` copes with it, or says where it is
            return flatten is not None and self._descend(left, right, flatten)
        return False

    def _descend(self, left: Any, right: Any, flatten: Flattener) -> bool:
        path, skips, known = self._path, self._skips, self._flatteners.known
        if type(left) is not type(right) or len(path) >= MAX_DEPTH:  # a cycle ends here too
            return False
        nodedef, ours = flatten(left)
        if nodedef.type in BUILTIN_TYPES:
            theirs = nodedef.split(right)
            if theirs is None or (type(left) is dict and left.keys() != right.keys()):
                return False
        else:
            other, theirs = flatten(right)
            if not (nodedef is other or _are_equal_nodedefs(nodedef, other)) or rows_of(left):
                return False
            if spare_attributes(nodedef, left, ours) or spare_attributes(other, right, theirs):
                return False
        for key, x, y in zip(nodedef.keys, ours, theirs):
            inner = known[type(x)] if type(x) in known else self._flatteners.learn(x)
            if skips and skips.covers((*path, key), inner is None and type(x) is type(y)):
                continue
            if inner is not None:
                path.append(key)
                if not self._descend(x, y, inner):
                    return False
                path.pop()
            elif not (x is y or are_plainly_equal(x, y)):
                if type(x) is not type(y) and self._flatteners.flattener(y):
                    return False
                self.pairs.append(((*path, key), x, y))
        return True


def _are_equal_nodedefs(a: NodeDef, b: NodeDef) -> bool:
    """Both by `diff`'s measure and by JAX's."""
    return a.equals(b) and are_equal((a.keys, a.data), (b.keys, b.data))


class Comparer(LeafComparer):
    """`diff`'s rules. `explain_recompiles` overrides those in which `jit` differs."""

    sides = "only on the left", "only on the right"

    def __init__(self, left: Tree, right: Tree, *options: Any, **named: Any) -> None:
        super().__init__(*options, **named)
        self.trees = left, right
        self.refused: list[Difference] = []
        """Static data that is alike on both sides, but which JAX tells apart."""
        self._gives_hints = True
        self._met: frozenset[int] = frozenset()

    def run(self, start: Pair | None = None) -> list[Difference]:
        pending = [start or ((), self.trees[0].root, self.trees[1].root)]
        while pending:
            path, left, right = pending.pop()
            a, b = left._nodedef, right._nodedef
            if self.skips and self.skips.covers(path, a is None and b is None):
                continue
            if self._met and id(left.value) in self._met and id(right.value) in self._met:
                continue
            if a is None and b is None:
                if not are_plainly_equal(left.value, right.value):
                    self.compare_leaves(path, left.value, right.value)
            elif a is None or b is None:
                pending += self._compare_branch_and_leaf(path, left, right)
            elif not self._compare_ragged(path, left.value, right.value):
                pending += reversed(self._compare_branches(path, left, right, a, b))
        return self.found

    def same(self, left: object, right: object) -> bool:
        """Whether two pieces of static data are the same."""
        return same_static(left, right)

    def jax_agrees(self, left: object, right: object) -> bool:
        """Whether two pieces of static data that are the same are equal too."""
        return are_equal(left, right)

    def _show(self, side: int, node: Node, with_type: bool = False) -> str:
        if node.is_leaf:
            return self.show_with_type(node.value) if with_type else self.show_leaf(node.value)
        leaves = wording.show_count(len([*self.trees[side].leaves(node)]), "leaf", "leaves")
        return "None" if node.kind == "none" else f"{wording.show_type(node.type)} of {leaves}"

    def _note_node_types(self, path: Place, left: Node, right: Node) -> None:
        are_full = left.keys and right.keys
        texts = () if are_full else (self._show(0, left, True), self._show(1, right, True))
        self.note_types(path, left.type, right.type, *texts)

    def _compare_branch_and_leaf(self, path: Place, left: Node, right: Node) -> list[Pair]:
        if "type" not in self.ignore:
            self._note_node_types(path, left, right)
            return []
        side = int(right.is_leaf)
        leaf, branch = (right, left) if side else (left, right)
        children = self.trees[1 - side].children(branch)
        if branch._nodedef is not None and branch._nodedef.wraps_value:  # an NNX variable
            return [(path, children[0], leaf) if side else (path, leaf, children[0])]
        self._note_one_sided(side, path, leaf)
        for key, child in zip(branch.keys, children):
            self._note_one_sided(1 - side, (*path, key), child)
        return []

    def _note_one_sided(self, side: int, path: Place, node: Node, hint: str = "") -> None:
        if self.skips:
            start = len(node.path)
            below = [(*path, *leaf.path[start:]) for leaf in self.trees[side].leaves(node)]
            if below and all(self.is_skipped(leaf, True) for leaf in below):
                return
        words = f"{self.sides[side]}: {self._show(side, node)}{hint}"
        if side:
            self.note(path, "only_right", None, node.value, words)
        else:
            self.note(path, "only_left", node.value, None, words)

    def _compare_branches(
        self, path: Place, left: Node, right: Node, a: NodeDef, b: NodeDef
    ) -> list[Pair]:
        """Note how two nodes differ, and give the pairs of children to go on with."""
        keys, right_keys = _comparable_keys(a, b)
        same_keys = same_static(keys, right_keys)
        twins: Sequence[int | None] = (
            range(len(keys)) if same_keys else _match_keys(keys, right_keys)
        )
        shared = [twin for twin in twins if twin is not None]
        if a.type is not b.type:
            self._note_node_types(path, left, right)
            if not shared and "type" not in self.ignore:
                return []  # unrelated things: a list of their children would say no more
        if a.type is b.type and shared != sorted(shared) and _order_matters(a):
            texts = wording.contrast(wording.full_text([*keys]), wording.full_text([*right_keys]))
            self.note(path, "static", keys, right_keys, f"key order {self.joint.join(texts)}")
        elif (
            same_keys and a.type is b.type and a.type in _DICTS and not are_equal(keys, right_keys)
        ):
            self.note_refusal(path, keys, right_keys)
        if "static" not in self.ignore and (a.type not in _NO_DATA or b.type not in _NO_DATA):
            self._compare_statics(path, left, right, a, b, same_keys)
        if a.may_drop_attributes or b.may_drop_attributes:
            self._compare_unflattened(path, left, right, a, b)
        ours, theirs = self.trees[0].children(left), self.trees[1].children(right)
        if len(shared) < max(len(keys), len(right_keys)):
            taken = set(shared)
            olds = {ours[i]: keys[i] for i, twin in enumerate(twins) if twin is None}
            news = {theirs[i]: key for i, key in enumerate(right_keys) if i not in taken}
            self._note_orphans(path, olds, news)
        return [
            ((*path, key), child, theirs[twin])
            for key, child, twin in zip(keys, ours, twins)
            if twin is not None
        ]

    def _compare_statics(
        self, path: Place, left: Node, right: Node, a: NodeDef, b: NodeDef, same_keys: bool
    ) -> None:
        same_class = a.type is b.type
        # JAX flattens a namedtuple by its class and items alone.
        jax_compares = same_class and a.registry == b.registry == "jax" and a.kind != "namedtuple"
        same_data = same_class and self.same(a.data, b.data)
        if same_data and (not jax_compares or self.jax_agrees(a.data, b.data)):
            return
        ours, theirs = left.static, right.static
        one_treedef = isinstance(a, TreedefNodeDef) != isinstance(b, TreedefNodeDef)
        if one_treedef or not (same_class or "type" in self.ignore):
            names = [name for name in ours if name in theirs]
        else:  # a field that is a child on one side is reported as a child
            children = {key for key in a.keys + b.keys if type(key) is str}
            names = [name for name in ours | theirs if name not in children]
        is_explained = False
        for name in names:
            x, y = ours.get(name, UNSET), theirs.get(name, UNSET)
            if not self.same(x, y):
                self.note((*path, name), "static", x, y, f"static {self.contrast(x, y)}")
                is_explained = True
            elif jax_compares and not self.jax_agrees(x, y):
                self.note_refusal((*path, name), x, y)
                is_explained = True
        # With other keys the data differs anyway, since it often holds them.
        if is_explained or not (same_class and same_keys):
            return
        if same_data:
            self.note_refusal(path, a.data, b.data)
        elif not (one_treedef and a.kind == "namedtuple"):  # a treedef has the class as its data
            words = f"static data of {wording.show_type(a.type)}: {self.contrast(a.data, b.data)}"
            self.note(path, "static", a.data, b.data, words)

    def note_refusal(self, path: Place, left: object, right: object) -> None:
        if "static" not in self.ignore and not self.is_skipped(path):
            words = Snapshot(left).show_inequality(Snapshot(right), "the same as on the left")
            self.refused.append(Difference(Path(path), "static", left, right, f"static {words}"))

    def _compare_unflattened(
        self, path: Place, left: Node, right: Node, a: NodeDef, b: NodeDef
    ) -> None:
        """Attributes that flattening drops, such as an average that `__post_init__` sets."""
        if left.type is not right.type or left.value is None or right.value is None:
            return
        for name in _unflattened(left, a) | _unflattened(right, b):
            x, y = (attributes(node.value).get(name, UNSET) for node in (left, right))
            ours, theirs = Tree.of(x), Tree.of(y)
            inner = Comparer(ours, theirs, self.tolerance, self.ignore, self.skips)
            # An attribute may lead back to its owner, or hold the owner's children again.
            met = left.value, right.value, *left.children, *right.children
            inner._met = self._met | {id(x) for x in met if not isinstance(x, _PLAIN)}
            self.found += inner.run(((*path, name), ours.root, theirs.root))

    def _note_orphans(self, path: Place, olds: Orphans, news: Orphans) -> None:
        renames = self._find_renames(olds, news) if self._gives_hints and olds and news else {}
        for node, key in olds.items():
            hint = ""
            if node in renames:
                names = (show_value(name, 100) for name in (key, news[renames[node]]))
                hint = " (was {} renamed to {}?)".format(*names)
            self._note_one_sided(0, (*path, key), node, hint)
        for node, key in news.items():
            self._note_one_sided(1, (*path, key), node)

    def _find_renames(self, left: Orphans, right: Orphans) -> dict[Node, Node]:
        """Which children that only the left has look like which that only the right has."""
        groups: dict[Hashable, tuple[Orphans, Orphans]] = collections.defaultdict(lambda: ({}, {}))
        for side, orphans in enumerate((left, right)):
            for node, key in orphans.items():
                groups[_leaf_shapes(self.trees[side], node)][side][node] = key
        renames: dict[Node, Node] = {}
        for olds, news in groups.values():
            renames |= _take_like_names(olds, news, cutoff=0.6)
            if len(olds) == len(news) == 1 and self._same_content(*olds, *news):
                renames.update(zip(olds, news))
        taken = {*renames, *renames.values()}
        olds, news = ({n: key for n, key in x.items() if n not in taken} for x in (left, right))
        return renames | _take_like_names(olds, news, cutoff=0.8)

    def _same_content(self, left: Node, right: Node) -> bool:
        inner = type(self)(*self.trees, self.tolerance, self.ignore)
        inner._gives_hints = False
        try:
            return not inner.run(((), left, right))
        except TreeError:  # values that can't be read are no reason to fail over a hint
            return False

    def _compare_ragged(self, path: Place, left: object, right: object) -> bool:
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
        same_shape = self.compare_types(path, _element_type(a), _element_type(b))
        if aligned and same_shape and "value" not in self.ignore:
            is_converted = a.values.dtype != b.values.dtype and "dtype" not in self.ignore
            used = _used_values(a), _used_values(b)
            self.compare_elements(path, (a.values, b.values), *used, is_converted)
        return True


def _comparable_keys(a: NodeDef, b: NodeDef) -> tuple[Place, Place]:
    """A treedef may lack the names that a live node of its class has."""
    if a.type is b.type and len(a.keys) == len(b.keys):
        for nameless, named in ((a, b), (b, a)):
            if isinstance(nameless, TreedefNodeDef) and nameless.kind == "custom":
                return named.keys, named.keys
    return a.keys, b.keys


def _unflattened(node: Node, nodedef: NodeDef) -> dict[str, object]:
    """Those that hold arrays, or are plain public values. The rest are ids, locks and so on."""
    spare = spare_attributes(nodedef, node.value, node.children)
    if spare and nodedef.registry != "python":  # leave out what the class makes again
        found = sort_attributes(nodedef, node.value, node.children)
        spare = found.carried if found else {}
    return {
        name: value
        for name, value in spare.items()
        if name not in node.static
        if holds_arrays(value, in_functions=False, besides={*map(id, node.children)})
        or (isinstance(value, _PLAIN) and not name.startswith("_"))
    }


def _order_matters(nodedef: NodeDef) -> bool:
    """Whether JAX takes the same keys in another order for another structure."""
    if issubclass(nodedef.type, collections.OrderedDict):
        return True
    return nodedef.registry == "jax" and nodedef.type not in (dict, collections.defaultdict)


def _element_type(rows: Rows) -> LeafType:
    shape = rows.values_type.shape
    return rows.values_type._replace(shape=(*shape[: rows.batch], None, *shape[rows.batch + 1 :]))  # type: ignore[arg-type]


def _used_values(rows: Rows) -> HostArray:
    mask = rows.used_mask()
    longest = (slice(None),) * rows.batch + (slice(mask.sum(axis=-1).max(initial=0)),)
    values = read(rows.values)[longest]
    if rows.batch:
        values = values.copy()
        values[~mask[longest]] = 0
    return values


def _match_keys(left: Sequence[Key], right: Sequence[Key]) -> list[int | None]:
    """For each left key, its index on the right. `1`, `1.0` and `True` are three keys."""
    buckets: dict[int, list[int]] = {}
    for index, key in enumerate(right):
        buckets.setdefault(hash(key), []).append(index)
    return [
        next((i for i in buckets.get(hash(key), ()) if _same_key(key, right[i])), None)
        for key in left
    ]


def _same_key(left: Key, right: Key) -> bool:
    if isinstance(left, str) and isinstance(right, str):
        return str.__eq__(left, right)  # NumPy's strings and string enums are the same names
    return same_static(left, right)


def _leaf_shapes(tree: Tree, node: Node) -> tuple[object, ...]:
    """What a subtree keeps when it is renamed, even if it is trained too."""
    leaves = (leaf.value for leaf in tree.leaves(node))
    return tuple(array.shape if (array := array_type(leaf)) else type(leaf) for leaf in leaves)


def _take_like_names(olds: Orphans, news: Orphans, cutoff: float) -> dict[Node, Node]:
    """Pair those whose names are alike, the likest first, and take them out of both."""
    if len(olds) * len(news) <= _MOST_PAIRS:
        pairs = list(itertools.product(olds, news))
    else:  # many keys renamed at once, as by a new prefix, keep their order
        pairs = list(zip(olds, news)) if len(olds) == len(news) else []
    names = {node: key_text(key)[-80:].lower() for node, key in (olds | news).items()}
    scores = [_likeness(names[old], names[new]) for old, new in pairs]
    renames = {}
    for index in sorted(range(len(pairs)), key=scores.__getitem__, reverse=True):
        old, new = pairs[index]
        if scores[index] >= cutoff and old in olds and new in news:
            renames[old] = new
            del olds[old], news[new]
    return renames


@functools.lru_cache(maxsize=1024)  # a model's layers are renamed alike
def _likeness(old: str, new: str) -> float:
    short, long = sorted((old, new), key=len)
    if len(short) > 2 and short in long:
        return 0.8 + 0.2 * len(short) / len(long)
    return difflib.SequenceMatcher(None, old, new).ratio()
