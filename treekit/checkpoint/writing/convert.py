"""What a conversion writes: the source through the rules, cast, in the containers of `like`."""

from __future__ import annotations

import dataclasses

import numpy as np
from jax.typing import DTypeLike

from treekit._core.dtypes import DType, dtype_kind
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import LeafType, classify
from treekit._core.selection import Selector
from treekit.checkpoint.formats import FORMATS
from treekit.checkpoint.model import casts, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, unreadable_faults
from treekit.checkpoint.reading.from_tree import key_impl, nesting_of
from treekit.checkpoint.reading.match import Pairs, as_like, has_shape, match
from treekit.checkpoint.reading.scales import unscaled_faults
from treekit.checkpoint.reading.transform import transform
from treekit.checkpoint.rules.apply import Applied
from treekit.checkpoint.rules.rules import Rules, passes_of


def converted(
    source: Checkpoint,
    format: str,
    rules: Rules,
    dtype: DTypeLike | None = None,
    skip: Selector = (),
    like: object = None,
    at: str = "",
) -> Applied:
    """Checked as far as names and shapes allow. It reads no data."""
    faults: list[Fault] = []
    wanted = None if like is None else as_like(like, "auto", None, faults)
    applied = transform(source, rules, skip, wanted, faults)
    raise_faults(faults + unreadable_faults(applied.result))
    if dtype is not None:
        applied = applied._replace(result=_with_floats_as(dtype, applied))
    result = applied.result
    if wanted is not None:
        result = _nested_like(match(applied, wanted, at, faults), faults)
        if isinstance(like, Checkpoint) and like.nesting is nesting.FLAT:
            result = dataclasses.replace(result, nesting=nesting.FLAT)
    elif FORMATS[format].keeps_names_whole and any(each.rules for each in passes_of(rules)):
        result = dataclasses.replace(result, nesting=nesting.FLAT)
    return applied._replace(result=FORMATS[format].order(result, wanted and wanted.tree))


def _with_floats_as(named: DTypeLike, applied: Applied) -> Checkpoint:
    dtype = casts.parse_dtype(named)
    if dtype_kind(dtype) != "float":
        cause = f"dtype casts floats only, and {dtype} is no float."
        raise tree_error(None, cause, "To cast particular tensors, give a rule a dtype.")
    typed = {name for name, rules in applied.made_by().items() if any(x.dtype for x in rules)}
    entries = {n: e if n in typed else _cast(n, e, dtype) for n, e in applied.result.items()}
    changed = [name for name, entry in applied.result.items() if entries[name] is not entry]
    raise_faults(unscaled_faults(applied, dict.fromkeys(changed, dtype)))
    return dataclasses.replace(applied.result, entries=entries)


def _cast(name: str, entry: Entry, dtype: DType) -> Entry:
    if entry.form != "array" or dtype_kind(entry.dtype) != "float" or entry.dtype == dtype:
        return entry
    return Entry(casts.Cast(dtype, name).of(entry.data), note=entry.note)


def _nested_like(pairs: Pairs, faults: list[Fault]) -> Checkpoint:
    """The same values under `like`'s names, and in its containers."""
    source, like, indices = pairs.applied.result, pairs.like, pairs.indices
    types, entries = classify(like.leaves), {}
    for name, index in indices.items():
        entry = entries[like.names[index]] = _as_kind(source.entries[name], types[index])
        if not has_shape(entry.shape, types[index].shape):
            faults.append(pairs.mismatch(name))
    raise_faults(faults)
    ends = [nesting.LEAF if name in entries else None for name in like.names]
    containers = nesting.as_written(nesting_of(like.structure, ends)[0])
    return dataclasses.replace(source, entries=entries, nesting=containers)


def _as_kind(entry: Entry, like: LeafType) -> Entry:
    """Most formats hold only a PRNG key's data, and Orbax restores only the kind that it stored."""
    if not like.is_shaped or entry.data.dtype != np.uint32:
        return entry
    if dtype_kind(like.dtype) != "key":
        return Entry(entry.data) if entry.form == "key" else entry
    impl = key_impl(like.dtype)
    return Entry(entry.data, "key", impl) if entry.form == "array" and impl else entry
