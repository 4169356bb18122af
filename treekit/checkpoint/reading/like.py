"""Gives a checkpoint the names and the containers of the tree that it is meant for."""

from __future__ import annotations

import dataclasses

import numpy as np

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import LeafType, classify, show_leaf
from treekit._core.nodes.structure import flatten
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model import steps
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.reading.equinox_state import follow_layers, state_layers
from treekit.checkpoint.reading.fit import reshaping_rule
from treekit.checkpoint.reading.from_tree import key_impl, nesting_of
from treekit.checkpoint.reading.match import has_rules, pair_names
from treekit.checkpoint.rules.apply import Applied, apply_rules
from treekit.checkpoint.rules.rules import Rules, passes_of

_KEEP = ", or take it from `like` with keep="  # A remedy that only `load` has.


def for_like(source: Checkpoint, like: object, rules: Rules, registry: str = "auto") -> Checkpoint:
    """`like` may have the name of a step's only item, or not.

    Rules see what `open` shows, unless they work only on the names as `like` has them.
    """
    if like is None or len(source.step_items) != 1:
        return source
    renamed = steps.for_names(source, flatten(like, registry)[1].names())
    if renamed is source or not any(each.rules for each in passes_of(rules)):
        return renamed
    is_needed = apply_rules(source, rules).faults and not apply_rules(renamed, rules).faults
    return renamed if is_needed else source


def nested_like(applied: Applied, like: object, at: str) -> Checkpoint:
    """The same values under `like`'s names, and in its containers."""
    leaves, structure = flatten(like, "auto")
    faults: list[Fault] = []
    layers = state_layers(like, structure)
    applied = applied._replace(result=follow_layers(applied.result, layers, faults))
    paired = pair_names(applied, leaves, structure, faults, at=at, like=like)
    names, types, entries = structure.names(), classify(leaves), {}
    for name, index in paired.items():
        source = applied.result.entries[name]
        entry = entries[names[index]] = _as_kind(source, types[index])
        if entry.shape != types[index].shape:
            cause = f"the source has {source}, but `like` has {show_leaf(leaves[index])}."
            rule = reshaping_rule(name, entry, types[index].shape, has_rules(applied))
            remedy = f"Change it with a rule, {rule}." if rule else "Change it with a rule."
            faults.append(Fault(structure.paths[index], cause, remedy))
    raise_faults([fault._replace(remedy=fault.remedy.replace(_KEEP, "")) for fault in faults])
    stored = set(paired.values())
    ends = [_nesting.LEAF if index in stored else None for index in range(len(leaves))]
    nesting = _nesting.as_written(nesting_of(structure, ends))
    return dataclasses.replace(applied.result, entries=entries, nesting=nesting, nameless=False)


def _as_kind(entry: Entry, like: LeafType) -> Entry:
    """Most formats hold only a PRNG key's data, and Orbax restores only the kind that it stored."""
    if not like.is_shaped or entry.data.dtype != np.uint32:
        return entry
    if dtype_kind(like.dtype) != "key":
        return Entry(entry.data) if entry.form == "key" else entry
    impl = key_impl(like.dtype)
    return Entry(entry.data, "key", impl) if entry.form == "array" and impl else entry
