"""`capture`, for the calls that a loop makes on one tree after another, all alike.

A structure that keeps coming back is kept. Nothing about it is taken on trust: each tree is checked
against it node by node, and gets it only if `capture` would have made the same again.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Sequence
from typing import Any

from treekit._core import libraries
from treekit._core.compat import flatten_one_level
from treekit._core.dtypes import PyTree
from treekit._core.leaves import PLAIN_TYPES
from treekit._core.nodes import nodedefs
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registered import JaxDef, plain_fields
from treekit._core.nodes.registries import Flatteners, Registry, as_registry
from treekit._core.nodes.structure import Structure, capture
from treekit._core.nodes.ties import can_be_tied
from treekit._core.nodes.unregistered import RecordDef
from treekit._core.nodes.unrolled import MOST_SLOTS, Split, unrolled_split
from treekit._core.objects import holds_arrays

_MOST_KINDS, _MOST_OF_A_KIND = 64, 4
_kept: dict[object, list[tuple[Split, Structure]]] = {}
"""By the registry and the root's class, newest first. Lists are replaced, never changed."""
_captures: collections.Counter[object] = collections.Counter()


def recall(tree: PyTree, registry: str | Registry = "auto") -> tuple[Sequence[Any], Structure]:
    """`capture`. The structure may be shared, so don't change it."""
    kind = (registry if isinstance(registry, (str, Registry)) else None, type(tree))
    for recognize, structure in _kept.get(kind, ()):
        leaves = recognize(tree)
        if leaves is not None and are_leaves(leaves, registry):
            return leaves, structure
    leaves, structure = capture(tree, registry)
    for cache, most in (_kept, _MOST_KINDS), (_captures, 16 * _MOST_KINDS):
        if len(cache) > most:
            cache.clear()
    _captures[key := (kind, structure.slot_count, structure.leaf_count)] += 1
    # Keeping one costs some captures, and fewer if those have static data to see to. Trees that
    # only look alike are tried ever more rarely.
    count = _captures[key]
    is_due = count >= (4 if structure.statics else 16) and count.bit_count() == 1
    if is_due and (new := _recognizer(structure, tree)):
        _kept[kind] = [(new, structure), *_kept.get(kind, ())][:_MOST_OF_A_KIND]
    return leaves, structure


def are_leaves(values: Sequence[object], registry: str | Registry) -> bool:
    if PLAIN_TYPES.issuperset(map(type, values)):
        return True
    examples = dict(zip(map(type, values), values)).values()
    return not any(map(Flatteners(registry).flattener, examples))


def _recognizer(structure: Structure, tree: PyTree) -> Split | None:
    """None if the structure has arrays in it, or nodes whose every detail can't be checked."""
    if structure.ties is not None or structure.slot_count > MOST_SLOTS:
        return None
    values, tests, mutables = [tree], dict[int, Any](), []
    for nodedef, slot, _, _ in structure.branches:
        test = _test(nodedef, node := values[slot], structure.registry)
        if test is False or (children := nodedef.split(node)) is None:
            return None
        values += children
        tests |= {} if test is True else {slot: test}
        mutables += [slot] if can_be_tied(nodedef, node) else []
    if holds_arrays([nodedef.data for nodedef, _, _, _ in structure.branches]):
        return None
    return unrolled_split(structure.branches, structure.leaf_slots, tests, mutables)


def _test(nodedef: NodeDef, node: object, registry: str | Registry) -> Callable[[Any], bool] | bool:
    """What else shows that a node which `nodedef` splits has no more to it than this one.

    It is True if nothing need, and False if nothing can. A class may be registered at any time.
    """
    cls, kind = nodedef.type, type(nodedef)
    if kind in (nodedefs.NoneDef, nodedefs.SequenceDef, nodedefs.DictDef, nodedefs.OrderedDictDef):
        return True
    if kind is nodedefs.NamedTupleDef and nodedef.registry == "jax" and nodedef.data is None:
        return lambda node: flatten_one_level(node)[1] is cls
    if kind is RecordDef and nodedef.data is None and as_registry(registry).name == "auto":
        is_leaf = sys.modules["optree"].tree_is_leaf
        return lambda node: flatten_one_level(node) is None and is_leaf(node)
    if kind is JaxDef and libraries.has_library_state(cls):
        return cls.__module__.partition(".")[0] != "treekit"  # its data may be traced
    fields = plain_fields(cls) if kind is JaxDef else None
    if fields is None or getattr(node, "__dict__", {}).keys() != fields.names:
        return False
    return lambda node: len(node.__dict__) == len(fields.names)
