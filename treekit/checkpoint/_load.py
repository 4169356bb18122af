"""`load`: a checkpoint as builtins, or in the shape of a tree that the caller has."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar, overload

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import is_array, is_shaped
from treekit._core.nodes.statics import is_mutable
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.walker import walk
from treekit._core.paths import Path, show_path
from treekit._core.patterns import Selector, mark_leaves, selectors
from treekit.checkpoint import _nesting
from treekit.checkpoint._entry import Checkpoint, unreadable_faults
from treekit.checkpoint._fitting import Fit, Fitter, unchanged_leaves
from treekit.checkpoint._like import for_like
from treekit.checkpoint._matching import has_rules, pair_names
from treekit.checkpoint._placing import read_entries, read_leaves
from treekit.checkpoint._sources import apply_skipping, is_path, open_source, picks_nothing
from treekit.checkpoint._subtrees import At, at_name
from treekit.checkpoint._suggestions import Suggester, node_names
from treekit.checkpoint.rules.rules import RulesLike, as_rules
from treekit.checkpoint.storage.locations import StorageOptions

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
    if like is None and selectors(keep):
        raise tree_error(None, "keep takes leaves from `like`, and there is none.", "Pass like=.")
    if is_path(like) and not is_path(path):
        cause = f"expected a path, got {type(path).__name__}."
        raise tree_error(None, cause, "The path comes first, as in load(path, like).")
    rules = as_rules(rules)
    source = open_source(path, at, storage_options, registry)
    applied = apply_skipping(for_like(source, like, rules, registry), rules, skip)
    checkpoint, faults = applied.result, applied.faults
    if like is None:
        raise_faults(faults + unreadable_faults(checkpoint))
        return _as_builtins(checkpoint)

    leaves, structure = flatten(like, registry)
    kept = _kept(like, leaves, structure, keep, faults)
    names = pair_names(applied, leaves, structure, faults, kept, at_name(at), like)
    fitter = Fitter(checkpoint, cast, has_rules(applied))
    fits = {
        index: fitter.fit(name, leaves[index], structure.paths[index])
        for name, index in names.items()
    }
    faults += [found for found in fits.values() if isinstance(found, Fault)]
    ready = {index: found for index, found in fits.items() if isinstance(found, Fit)}
    if faults:  # No value will be read, so a cast that is likely to be refused is named now.
        raise_faults(faults + [found.doubt for found in ready.values() if found.doubt])
    _warn_if_tied(like, registry)
    for index, leaf in read_leaves({i: found.pending for i, found in ready.items()}).items():
        leaves[index] = leaf
    return structure.unflatten(leaves)


def _as_builtins(checkpoint: Checkpoint) -> Any:
    shared = {n: v for n, v in unchanged_leaves(checkpoint).items() if is_array(v)}
    values = read_entries({n: e for n, e in checkpoint.entries.items() if n not in shared})
    if shared:
        values = {name: shared[name] if name in shared else values[name] for name in checkpoint}
    nesting = checkpoint.nesting
    if nesting is _nesting.FLAT:
        if checkpoint.format not in ("msgpack", "orbax"):
            return values
        nesting = _nesting.nest(values)
    return _nesting.fill(nesting, lambda name, _: values[name])


def _kept(
    like: Any, leaves: list[Any], structure: Structure, keep: Selector, faults: list[Fault]
) -> set[int]:
    kept: set[int] = set()
    for part in selectors(keep):
        marks = mark_leaves(like, part, structure.registry)
        picked = {index for index, (_, yes) in enumerate(marks) if yes}
        if not picked:
            hint = Suggester()(str(part), node_names(structure.names()))
            faults.append(picks_nothing("keep", part, hint))
        kept |= picked
    for index in sorted(kept):
        if is_shaped(leaves[index]) and not is_array(leaves[index]):
            cause = "keep picks it, but `like` has only its shape."
            faults.append(Fault(structure.paths[index], cause, "Give `like` a real array there."))
    return kept


def _warn_if_tied(like: Any, registry: str) -> None:
    first: dict[int, Any] = {}
    ties: list[tuple[Path, Path]] = []
    for node in walk(like, registry):
        if node.kind != "record" or first.setdefault(id(node.value), node) is node:
            continue
        is_inside_a_tie = bool(ties) and node.path[: len(ties[-1][1])] == ties[-1][1]
        has_leaves = any(below.is_leaf for below in walk(node.value, registry))
        if has_leaves and not is_inside_a_tie and is_mutable(node.value):
            ties.append((first[id(node.value)].path, node.path))
    if ties:
        pairs = "; ".join(f"{show_path(one)} and {show_path(other)}" for one, other in ties[:5])
        message = f"`like` holds one object at {pairs}. They come back untied: tie them again."
        warnings.warn(message, stacklevel=3)
