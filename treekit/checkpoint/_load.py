"""`load`: a checkpoint as builtins, or in the shape of a tree that the caller has."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import is_array, is_function_or_string, is_python_number, is_shaped
from treekit._core.nodes.statics import is_mutable
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.walker import walk
from treekit._core.paths import Path, show_path, show_value
from treekit._core.patterns import Selector, mark_leaves, selectors
from treekit.checkpoint import _nesting, _open
from treekit.checkpoint._entry import Checkpoint, name_path, unreadable_faults
from treekit.checkpoint._fitting import Fit, fit
from treekit.checkpoint._placing import read_entries, read_leaves
from treekit.checkpoint._suggestions import Suggester
from treekit.checkpoint.rules.plan import Plan, nameless_fault, plan
from treekit.checkpoint.rules.rules import Rules, RulesLike, as_rules
from treekit.checkpoint.storage.files import StrPath

T = TypeVar("T")


@overload
def load(
    path: StrPath, like: None = None, rules: RulesLike = None, *, skip: Selector = ()
) -> Any: ...
@overload
def load(
    path: StrPath,
    like: T,
    rules: RulesLike = None,
    keep: Selector = (),
    skip: Selector = (),
    cast: bool = False,
    *,
    registry: str = "auto",
) -> T: ...
def load(
    path: StrPath,
    like: Any = None,
    rules: RulesLike = None,
    keep: Selector = (),
    skip: Selector = (),
    cast: bool = False,
    *,
    registry: str = "auto",
) -> Any:
    """Read a checkpoint into a tree like `like`, matching by name; or, without it, as builtins.

    >>> tk.checkpoint.save("loaded.npz", {"body": np.ones(2, np.float32), "old_head": np.ones(9)})
    >>> like = {"body": jnp.zeros(2), "head": jnp.zeros(1)}
    >>> tk.checkpoint.load("loaded.npz", like, keep="head", skip="old_head")
    {'body': Array([1., 1.], dtype=float32), 'head': Array([0.], dtype=float32)}

    Each leaf gets the kind, dtype and sharding that `like` has. `keep` picks leaves to take from
    `like`, and `skip` names in the file to leave: any other gap is an error. `cast` allows
    floats to be rounded.
    """
    if like is None and selectors(keep):
        raise tree_error(None, "keep takes leaves from `like`, and there is none.", "Pass like=.")
    rules = as_rules(rules)
    source = _open.open(path)
    planned = _plan_without(source, rules, skip)
    if like is None:
        raise_faults(planned.faults + unreadable_faults(planned.result))
        return _as_builtins(planned.result)

    leaves, structure = flatten(like, registry)
    faults = planned.faults
    kept = _kept(like, leaves, structure, keep, faults)
    if source.nameless and all(move.targets in ([], move.sources) for move in planned.moves):
        names = _match_positions(planned.result, leaves, kept, faults)
    else:
        count = len(faults)
        names = _match_names(planned, leaves, structure, kept, faults)
        if source.nameless and faults[count:] and nameless_fault(source) not in faults:
            faults.insert(0, nameless_fault(source))
    fits = {
        index: fit(planned.result[name], leaves[index], structure.paths[index], cast)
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
    values = read_entries(checkpoint.entries)
    nesting = checkpoint.nesting
    if nesting is _nesting.FLAT:
        if checkpoint.format not in ("msgpack", "orbax"):
            return values
        nesting = _nesting.nest(values)
    return _nesting.fill(nesting, lambda name, _: values[name])


def _picks_nothing(argument: str, part: Any, hint: str) -> Fault:
    cause = f"{argument}={show_value(part, 200)} picks nothing.{hint}"
    return Fault(None, cause, "Correct the pattern, or remove it.")


def _node_names(names: Sequence[str]) -> list[str]:
    return list({n[:end]: 0 for n in names for end, char in enumerate(f"{n}.") if char == "."})


def _plan_without(source: Checkpoint, rules: Rules, skip: Selector) -> Plan:
    """A pattern that picks none of the file's names is tried on those that the rules make."""

    def picked(checkpoint: Checkpoint, part: Any) -> set[str]:
        pattern = str(part) if isinstance(part, Path) else part
        return {n.path[0] for n, yes in mark_leaves(checkpoint.entries, pattern, "jax") if yes}

    before = [(part, picked(source, part)) for part in selectors(skip)]
    planned = plan(source, rules, {name for _, names in before for name in names})
    after = [(part, picked(planned.result, part)) for part, names in before if not names]
    for part, names in after:
        if not names:
            hint = Suggester()(str(part), _node_names(list(source)))
            planned.faults.append(_picks_nothing("skip", part, hint))
    if late := {name for _, names in after for name in names}:
        return planned._replace(result=plan(planned.result, Rules(), late).result)
    return planned


def _kept(
    like: Any, leaves: list[Any], structure: Structure, keep: Selector, faults: list[Fault]
) -> set[int]:
    kept: set[int] = set()
    for part in selectors(keep):
        marks = mark_leaves(like, part, structure.registry)
        picked = {index for index, (_, yes) in enumerate(marks) if yes}
        if not picked:
            hint = Suggester()(str(part), _node_names(structure.names()))
            faults.append(_picks_nothing("keep", part, hint))
        kept |= picked
    for index in sorted(kept):
        if is_shaped(leaves[index]) and not is_array(leaves[index]):
            cause = "keep picks it, but `like` has only its shape."
            faults.append(Fault(structure.paths[index], cause, "Give `like` a real array there."))
    return kept


def _match_names(
    planned: Plan, leaves: list[Any], structure: Structure, kept: set[int], faults: list[Fault]
) -> dict[str, int]:
    """For each name to read, in the checkpoint's order, the index of its leaf."""
    checkpoint, names = planned.result, structure.names()
    found = {name: index for index, name in enumerate(names) if name in checkpoint.entries}
    absent = []
    for index, name in enumerate(names):
        if name in checkpoint.entries:
            continue
        # Either side may have the `value` that an NNX variable adds.
        short = str(structure.short_paths[index])
        other = short if short in checkpoint.entries else checkpoint.long_names.get(name)
        if other is not None and other not in found:
            found[other] = index
        elif index not in kept and not is_function_or_string(leaves[index]):
            absent.append((index, short))

    spare = [name for name in checkpoint if name not in found]
    suggest, file = Suggester(), checkpoint.paths[0]
    for index, short in absent:
        if all(t.match(short) is t.match(names[index]) is None for t in planned.unmade):
            cause = f"missing from {file}.{suggest(short, spare)}"
            remedy = "Rename a tensor to it with a rule, or take it from `like` with keep=."
            faults.append(Fault(structure.paths[index], cause, remedy))
    remedy = "Rename it with a rule, or leave it with skip=."
    faults += [Fault(name_path(n), "unexpected: `like` has no such leaf.", remedy) for n in spare]
    return {name: found[name] for name in checkpoint if name in found and found[name] not in kept}


def _match_positions(
    checkpoint: Checkpoint, leaves: list[Any], kept: set[int], faults: list[Fault]
) -> dict[str, int]:
    """Equinox writes one record for each array or number. Kept leaves may have theirs or not."""
    stored = [i for i, leaf in enumerate(leaves) if is_shaped(leaf) or is_python_number(leaf)]
    for indices in (stored, [index for index in stored if index not in kept]):
        if len(indices) == len(checkpoint):
            return {name: index for name, index in zip(checkpoint, indices) if index not in kept}
    cause = (
        f"{checkpoint.paths[0]} has {len(checkpoint)} records, but `like` has {len(stored)} "
        "arrays and numbers."
    )
    remedy = "It has no names, so it loads by position: pass the model that it was saved from."
    faults.append(Fault(None, cause, remedy))
    return {}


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
