"""Which leaves a `where`, a `keep` or a `skip` picks."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treekit._core import libraries
from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import PyTree, is_inexact
from treekit._core.errors import MOST_HINTS, Fault, nearest, raise_faults, tree_error
from treekit._core.leaves import is_shaped, leaf_type, show_leaf
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.walker import Node, walk_slots
from treekit._core.paths import Path, show_path, show_value
from treekit._core.patterns import Matches, Patterns

Choice: TypeAlias = str | Path | type | Callable[[Node], object]
Selector: TypeAlias = "Choice | Iterable[Selector | int]"
_Picker: TypeAlias = Callable[[list[Choice]], "Picked"]
_NO_MATCHES: Matches = frozenset()
_kept_patterns = functools.lru_cache(maxsize=64)(Patterns)
_GETS_A_NODE = (
    "A predicate gets a Node, not a leaf: write lambda node: node.is_leaf and f(node.value)."
)


def is_inexact_array(node: Any) -> bool:
    """Whether a `Node`, or a bare value, is an array of floats or complex numbers.

    >>> tk.select({"w": np.ones(1), "step": np.int32(3), "rate": 0.1}, tk.is_inexact_array)
    {Path(('w',)): array([1.])}
    """
    if isinstance(node, Node):
        if not node.is_leaf:
            return False
        node = node.value
    if type(node) is np.ndarray or type(node) in CONCRETE_ARRAY_TYPES:
        return is_inexact(node.dtype)
    return is_shaped(node) and is_inexact(leaf_type(node).dtype)


class Picked(NamedTuple):
    """Whether each of a tree's leaves is picked, and the choices that pick none."""

    marks: list[bool]
    unmatched: list[Choice]
    choices: Sequence[Choice] = ()
    structure: Structure | None = None

    @property
    def indices(self) -> list[int]:
        return list(itertools.compress(range(len(self.marks)), self.marks))

    @property
    def leaves(self) -> Sequence[Node]:
        if (structure := self.structure) is None:
            return ()
        nodes = walk_slots(structure.branches, structure.values, [False] * structure.slot_count)
        return [node for _, node in nodes if node.is_leaf]

    def unmatched_faults(self, argument: str, *, of_predicates: bool = True) -> list[Fault]:
        """A fault for each choice that picks nothing. `argument` is the name that it came under.

        Without `of_predicates`, a predicate may rightly pick nothing, unless it wants bare leaves.
        """
        if not self.unmatched:
            return []
        faults, leaves = [], self.leaves
        holders = (leaf for leaf in leaves if leaf_type(leaf.value).kind == "opaque_with_arrays")
        holder = next(holders, None)
        for number, choice in enumerate(self.unmatched):
            hint, remedy = "", "List the leaves' names with to_flat(tree)."
            if isinstance(choice, (str, Path)):
                hint = _hint(str(choice), leaves) if number < MOST_HINTS else ""
            elif isinstance(choice, type):
                remedy = "Pass a class that the tree has instances of."
            elif _wants_values(choice, leaves):
                remedy = _GETS_A_NODE
            elif not of_predicates:
                continue
            if holder and not hint and remedy != _GETS_A_NODE:
                hint = f" No registry opens {show_path(holder.path)}, {show_leaf(holder.value)}."
                remedy = libraries.arrays_remedy(holder.value)
            cause = f"{argument}={show_value(choice, 200)} picks no leaf.{hint}"
            faults.append(Fault(None, cause, remedy))
        return faults


def _hint(pattern: str, leaves: Sequence[Node]) -> str:
    names = [str(leaf.path).split(".") for leaf in leaves[:2000]]
    # Other tools write `a/b`, `a[0]` or `.*b`, and some match at any depth.
    dotted = re.sub(r"[./\[\]'\"]+", ".", pattern).strip(".")
    guesses = dotted, f"**.{dotted.lstrip('*.')}"
    patterns = Patterns(guesses)
    if fitting := {number for name in names for number in patterns.matches(".".join(name))}:
        return f" Did you mean {guesses[min(fitting)]!r}?"
    if "*" not in pattern:
        depth = pattern.count(".") + 1
        return nearest(pattern, {".".join(name[:depth]) for name in names})
    keys = {key for name in names for key in name}
    unknown = [part for part in pattern.split(".") if "*" not in part and part not in keys]
    return nearest(unknown[0], keys) if unknown else ""


def _wants_values(predicate: Callable[[Any], object], leaves: Sequence[Node]) -> bool:
    for leaf in leaves:
        with contextlib.suppress(Exception):  # as a predicate on nodes should, given a leaf
            if predicate(leaf.value):
                return True
    return False


def pick(tree: PyTree, where: Selector, registry: str | Registry) -> Picked:
    """What `where` picks in `tree`."""
    return pick_in(flatten(tree, registry)[1], where)


def pick_in(structure: Structure, where: Selector) -> Picked:
    """`pick`, in a tree that `flatten` has taken apart."""
    return _pick(structure, choices_in(where, functools.partial(_pick, structure)))


def pick_names(named: dict[str, Any], where: Selector) -> Picked:
    """`pick` among dotted names, such as a checkpoint's, where a path stands for its name.

    Its leaves are in the dict's order, each with its name as `path[0]`.
    """
    registry = Registry("jax", leaf_classes=tuple(set(map(type, named.values()))))
    structure = flatten(collections.OrderedDict(named), registry)[1]

    def picker(choices: list[Choice]) -> Picked:
        return _pick(structure, [str(c) if isinstance(c, Path) else c for c in choices])

    return picker(choices_in(where, picker))


def first_to_pick(
    structure: Structure,
    wheres: Mapping[Any, Selector],
    indices: Iterable[int],
    noun: str,
    has_default: bool,
    repeats: Mapping[int, int] | None = None,
) -> dict[int, Any]:
    """For each of the leaves at `indices`, the key of the first of `wheres` that picks it.

    A key that gets no leaf is an error, and so is a leaf without one, unless there is a default.
    `repeats` has the leaf that stands among `indices` for a tied one.
    """
    chosen: dict[int, Any] = {}
    faults, wanted = [], set(indices)
    for key, (found, picked) in zip(wheres, _pick_each(structure, [*wheres.values()])):
        if picked is not None and picked.unmatched:
            argument = "pattern" if key is wheres[key] else f"{noun}s[{show_value(key)}]"
            faults += picked.unmatched_faults(argument)
        own = wanted.intersection([*found, *map(repeats.get, found)] if repeats else found)
        if free := own.difference(chosen):
            chosen |= dict.fromkeys(free, key)
        elif own:
            cause = f"earlier {noun}s take every leaf that {show_value(key)} picks."
            faults.append(
                Fault(None, cause, f"The first {noun} wins, so put this one before them.")
            )
        elif found:
            cause = f"{show_value(key)} picks only leaves that have no place to fill."
            faults.append(Fault(None, cause, "Take it out."))
    for index in () if has_default else sorted(wanted.difference(chosen)):
        cause = f"no {noun} picks it."
        faults.append(Fault(structure.paths[index], cause, "Add one, or pass default=."))
    raise_faults(faults)
    return chosen


def _pick_each(
    structure: Structure, wheres: Sequence[Selector]
) -> Iterator[tuple[list[int], Picked | None]]:
    """The indices that each `where` picks. One pass serves all their names."""
    readings = (c for where in wheres for item in _items_in(where) for c in _readings(item))
    found: dict[Choice, list[int]] = {c: [] for c in readings if isinstance(c, (str, Path))}
    lists = list(found.values())
    for index, matches in enumerate(_matches(structure, list(found)) if found else ()):
        for number in matches:
            lists[number].append(index)

    def picker(choices: list[Choice]) -> Picked:
        return Picked([], [choice for choice in choices if not found[choice]])

    for where in wheres:
        choices = choices_in(where, picker)
        if all(isinstance(choice, (str, Path)) and found[choice] for choice in choices):
            yield [index for choice in choices for index in found[choice]], None
        else:
            picked = _pick(structure, choices)
            yield picked.indices, picked


def choices_in(where: object, picker: _Picker) -> list[Choice]:
    """A `where` as a flat list. `picker` is asked at most once, however many tuples it has."""
    if isinstance(where, str) or callable(where):
        return [where]
    items = list(_items_in(where))
    readings = {choice for item in items if type(item) is tuple for choice in _readings(item)}
    unmatched = set(picker(list(readings)).unmatched) if readings else set()
    choices: list[Choice] = []
    for item in items:
        if type(item) is not tuple:
            choices.append(item)
        else:
            choices += [Path(item)] if _is_path(item, unmatched) else item
    return choices


def _readings(item: Any) -> list[Choice]:
    return [Path(item), *item] if type(item) is tuple else [item]


def _items_in(where: object) -> Iterator[Any]:
    """Choices, and tuples of strings, which may be one path's keys or several patterns."""
    if isinstance(where, (str, Path)) or callable(where):
        yield where
    elif isinstance(where, tuple) and any(isinstance(key, int) for key in where):
        yield Path(where)
    elif isinstance(where, tuple) and len(where) > 1 and all(isinstance(k, str) for k in where):
        yield tuple(where)
    elif isinstance(where, (list, tuple, set, frozenset, KeysView)):
        for item in where:
            yield from _items_in(item)
    else:
        raise tree_error(
            None,
            f"{show_value(where)} is not a pattern, a path, a class or a predicate.",
            'Pass a pattern such as "**.kernel", a function of a Node, or a list of those.',
        )


def _is_path(items: tuple[str, ...], unmatched: set[Choice]) -> bool:
    """Whether a tuple of strings is one path, and not several patterns. The tree must tell."""
    if items in unmatched or ".".join(items) in unmatched:  # among dotted names, a path is its name
        return False
    if not unmatched.isdisjoint(items):
        return True
    cause = f"{show_value(items)} fits both as one path and as {len(items)} patterns."
    remedy = "Write the path as a dotted name, or the patterns as a list."
    raise tree_error(items, cause, remedy)


def _pick(structure: Structure, choices: Sequence[Choice]) -> Picked:
    matches = _matches(structure, choices)
    used = set[int]().union(*set(matches))
    unmatched = [
        choice
        for number, choice in enumerate(choices)
        if number not in used and (len(choices) == 1 or _picks_nothing(structure, choice))
    ]
    return Picked(list(map(bool, matches)), unmatched, choices, structure)


def _picks_nothing(structure: Structure, unused: Choice) -> bool:
    """A predicate wasn't asked of the nodes that other choices pick, and may fail on those."""
    try:
        return not callable(unused) or not any(_matches(structure, [unused]))
    except Exception:
        return False


def _matches(structure: Structure, choices: Sequence[Choice]) -> list[Matches]:
    """For each leaf, the numbers of the choices that pick it."""
    values, leaf_slots = structure.values, structure.leaf_slots
    if len(choices) == 1 and choices[0] is is_inexact_array:  # it needs no `Node`s
        first = frozenset({0})
        return [first if is_inexact_array(values[slot]) else _NO_MATCHES for slot in leaf_slots]
    texts = tuple([choice if isinstance(choice, str) else None for choice in choices])
    if texts.count(None) == len(texts):
        found = [_NO_MATCHES] * len(values)
    else:
        states = [(_kept_patterns if len(texts) <= 32 else Patterns)(texts).start]
        for nodedef, slot, _, _ in structure.branches:
            state = states[slot]
            for key in nodedef.keys:  # twice as quick as `extend`
                states.append(state[str(key)])
        if None not in texts:
            return [states[slot].leaf_matches for slot in leaf_slots]
        found = [state.matches for state in states]
        for slot in leaf_slots:
            found[slot] = states[slot].leaf_matches
    _match_nodes(structure, choices, found)
    for _, slot, start, stop in structure.branches:
        if above := found[slot]:
            found[start:stop] = [own | above if own else above for own in found[start:stop]]
    return [found[slot] for slot in leaf_slots]


def _match_nodes(structure: Structure, choices: Sequence[Choice], found: list[Matches]) -> None:
    """Add to each slot's matches the paths, classes and predicates that fit that very node."""
    paths: dict[tuple[object, ...], set[int]] = {}
    predicates = []
    for number, choice in enumerate(choices):
        if isinstance(choice, Path):
            paths.setdefault(choice, set()).add(number)
        elif isinstance(choice, type):
            for slot, value in enumerate(structure.values):
                if is_instance(value, choice):
                    found[slot] |= {number}
        elif callable(choice):
            predicates.append((frozenset({number}), choice))
    for slot, path in enumerate(structure.key_tuples() if paths else ()):
        if path in paths:
            found[slot] |= paths[path]
    if predicates:  # they are asked only of what nothing else has picked
        for slot, node in walk_slots(structure.branches, structure.values, found):
            for matches, predicate in predicates:
                if ask(predicate, node):
                    found[slot] = matches
                    break


def is_instance(value: object, cls: type) -> bool:
    return isinstance(value, cls) or libraries.is_variable_state_of(value, cls)


def ask(predicate: Callable[[Node], object], node: Node) -> object:
    try:
        return predicate(node)
    except (AttributeError, TypeError) as error:
        if _needs_more_arguments(predicate):
            cause = f"{show_value(predicate, 200)} can't be called with one argument, a Node."
            remedy = "Pass a pattern, a class, or a function that reads node.path and node.value."
            raise tree_error(None, cause, remedy) from None
        if "Node" in str(error):
            error.add_note(_GETS_A_NODE)
        elif not node.is_leaf:
            error.add_note("A predicate is asked about containers too. Test node.is_leaf first.")
        raise


def _needs_more_arguments(predicate: Callable[..., object]) -> bool:
    """As NNX's filters do, and the functions that `jax.tree.map_with_path` takes."""
    try:
        inspect.signature(predicate).bind(None)
    except (TypeError, ValueError) as error:  # a ValueError, if it has no signature
        return isinstance(error, TypeError)
    return False
