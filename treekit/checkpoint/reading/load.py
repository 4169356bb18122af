"""`load`: a checkpoint as builtins, or in the shape of a tree that the caller has."""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar, overload

from treekit._core import libraries
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import classify, is_array, leaf_type, to_numpy
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.selection import Selector, pick
from treekit.checkpoint.model import casts
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint, unreadable_faults
from treekit.checkpoint.model.subtrees import At, at_name
from treekit.checkpoint.reading.equinox_state import follow_layers, state_layers
from treekit.checkpoint.reading.fit import (
    Fitter,
    read_entries,
    read_leaves,
    spans_processes,
    unchanged_leaves,
)
from treekit.checkpoint.reading.like import for_like
from treekit.checkpoint.reading.match import has_rules, pair_names
from treekit.checkpoint.reading.sources import (
    apply_skipping,
    idle_faults,
    is_nothing,
    is_path,
    open_source,
)
from treekit.checkpoint.rules.rules import RulesLike, as_rules
from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.url import StorageOptions

T = TypeVar("T")


@overload
def load(
    path: object,
    like: None = None,
    rules: RulesLike = None,
    *,
    skip: Selector = (),
    registry: str = "auto",
    at: At = None,
    storage_options: StorageOptions = None,
) -> Any: ...
@overload
def load(
    path: object,
    like: T,
    rules: RulesLike = None,
    keep: Selector = (),
    skip: Selector = (),
    cast: bool = False,
    *,
    registry: str = "auto",
    at: At = None,
    storage_options: StorageOptions = None,
) -> T: ...
def load(
    path: object,
    like: object = None,
    rules: RulesLike = None,
    keep: Selector = (),
    skip: Selector = (),
    cast: bool = False,
    *,
    registry: str = "auto",
    at: At = None,
    storage_options: StorageOptions = None,
) -> object:
    """Read a checkpoint into a tree like `like`, matching by name; or, without it, as builtins.

    >>> tk.checkpoint.save("loaded.npz", {"body": np.ones(2, np.float32), "old_head": np.ones(9)})
    >>> like = {"body": jnp.zeros(2), "head": jnp.zeros(1)}
    >>> tk.checkpoint.load("loaded.npz", like, keep="head", skip="old_head")
    {'body': Array([1., 1.], dtype=float32), 'head': Array([0.], dtype=float32)}

    Each leaf gets the kind, dtype and sharding that `like` has. A name that only one side has is
    an error, unless `keep` or `skip` picks it.

    Args:
        path: A path or URL; or a tree in memory, such as a PyTorch `state_dict`, which may hold
            opened checkpoints. Its arrays that need no change are used as they are, not copied.
        like: The tree to fill, or its `jax.eval_shape`.
        rules: `Rules`, a list of `Rule`, or the path of a rule file.
        keep: Patterns of leaves to take from `like`.
        skip: Patterns of names to leave unread.
        cast: Allow floats to be rounded to a narrower dtype.
        registry: Which library's pytree registry opens `like`.
        at: Read only the part under this name, such as `"state.params"`. It applies before
            `skip` and `rules`.
        storage_options: Options for a URL's fsspec file system, such as credentials.
    """
    if like is None and not is_nothing(keep):
        raise tree_error(None, "keep takes leaves from `like`, and there is none.", "Pass like=.")
    if is_path(like) and not is_path(path):
        cause = f"expected a path, got {type(path).__name__}."
        raise tree_error(None, cause, "The path comes first, as in load(path, like).")
    leaves, structure = flatten(like, registry, "rebuild")
    with _together_if_shared(leaves), casts.gathering_notices():
        rules = as_rules(rules)
        source = open_source(path, at, storage_options, registry)
        applied = apply_skipping(for_like(source, like, rules, registry), rules, skip)
        checkpoint, faults = applied.result, applied.faults
        if like is None:
            raise_faults(faults + unreadable_faults(checkpoint))
            return _as_builtins(checkpoint)
        checkpoint = follow_layers(checkpoint, state_layers(like, structure), faults)
        applied = applied._replace(result=checkpoint)
        kept = _kept(like, leaves, structure, keep, faults)
        indices = pair_names(applied, leaves, structure, faults, kept, at_name(at), like)
        pending = Fitter(checkpoint, leaves, structure, cast, has_rules(applied)).fit(
            indices, faults
        )
        raise_faults(faults)
        for index, leaf in read_leaves(pending).items():
            leaves[index] = leaf
    return structure.unflatten(leaves)


def _together_if_shared(leaves: list[object]) -> contextlib.AbstractContextManager[None]:
    """A leaf that spans processes is loaded by them all, so if one fails, the others must stop."""
    is_shared = any(map(spans_processes, classify(leaves)))
    return processes.fail_on_all_hosts() if is_shared else contextlib.nullcontext()


def _as_builtins(checkpoint: Checkpoint) -> object:
    if unchanged := unchanged_leaves(checkpoint):
        read = read_entries({n: e for n, e in checkpoint.entries.items() if n not in unchanged})
        read.update((name, x if is_array(x) else to_numpy(x)) for name, x in unchanged.items())
        values = {name: read[name] for name in checkpoint}
    else:
        values = read_entries(checkpoint.entries)
    nesting = checkpoint.nesting
    if nesting is _nesting.FLAT:
        if checkpoint.format not in ("msgpack", "orbax"):
            return values
        nesting = _nesting.nest(values)
    return _nesting.fill(nesting, lambda name, _: values[name])


def _kept(
    like: object, leaves: list[object], structure: Structure, keep: Selector, faults: list[Fault]
) -> set[int]:
    if is_nothing(keep):
        return set()
    picked = pick(like, keep, structure.registry, prefer_patterns=True)
    faults += idle_faults(picked, "keep", structure.names())
    for index in picked.indices:
        if leaf_type(leaves[index]).kind in ("struct", "spec") or _is_meta(leaves[index]):
            cause = "keep picks it, but `like` has only its shape."
            faults.append(Fault(structure.paths[index], cause, "Give `like` a real array there."))
    return set(picked.indices)


def _is_meta(leaf: object) -> bool:
    return libraries.is_tensor(leaf) and getattr(leaf, "is_meta", False)
