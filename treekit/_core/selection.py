"""Which leaves a `where`, a `keep` or a `skip` picks."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from treekit._core import libraries
from treekit._core.dtypes import PyTree, is_inexact
from treekit._core.errors import MOST_HINTS, Fault, nearest, raise_faults, tree_error
from treekit._core.leaves import is_shaped, leaf_type, show_leaf
from treekit._core.libraries import VARIABLE_KEY
from treekit._core.nodes.registries import Flatteners, Registry
from treekit._core.nodes.walker import Node, walk_values
from treekit._core.paths import Path, show_path, show_value

Choice: TypeAlias = str | Path | type | Callable[[Node], object]
Selector: TypeAlias = "Choice | Iterable[Selector | int]"
_Picker: TypeAlias = Callable[[list[Choice]], "Picked"]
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
    return is_shaped(node) and is_inexact(leaf_type(node).dtype)


class Picked(NamedTuple):
    """Every leaf in order, whether each is picked, and the choices that pick none."""

    leaves: list[Node]
    marks: list[bool]
    unmatched: list[Choice]
    choices: Sequence[Choice] = ()

    @property
    def indices(self) -> list[int]:
        return list(itertools.compress(range(len(self.marks)), self.marks))

    def unmatched_faults(self, argument: str, *, of_predicates: bool = True) -> list[Fault]:
        """A fault for each choice that picks nothing. `argument` is the name that it came under.

        Without `of_predicates`, a predicate may rightly pick nothing, unless it wants bare leaves.
        """
        faults = []
        holders = (
            leaf for leaf in self.leaves if leaf_type(leaf.value).kind == "opaque_with_arrays"
        )
        holder = next(holders, None) if self.unmatched else None
        for number, choice in enumerate(self.unmatched):
            hint, remedy = "", "List the leaves' names with to_flat(tree)."
            if isinstance(choice, (str, Path)):
                hint = self._hint(str(choice)) if number < MOST_HINTS else ""
            elif isinstance(choice, type):
                remedy = "Pass a class that the tree has instances of."
            elif self._wants_values(choice):
                remedy = _GETS_A_NODE
            elif not of_predicates:
                continue
            if holder and not hint and remedy != _GETS_A_NODE:
                hint = f" No registry opens {show_path(holder.path)}, {show_leaf(holder.value)}."
                remedy = libraries.arrays_remedy(holder.value)
            cause = f"{argument}={show_value(choice, 200)} picks no leaf.{hint}"
            faults.append(Fault(None, cause, remedy))
        return faults

    def _hint(self, pattern: str) -> str:
        names = [str(leaf.path).split(".") for leaf in self.leaves[:2000]]
        # Other tools write `a/b`, `a[0]` or `.*b`, and some match at any depth.
        dotted = re.sub(r"[./\[\]'\"]+", ".", pattern).strip(".")
        guesses = dotted, f"**.{dotted.lstrip('*.')}"
        patterns = Patterns(dict(enumerate(guesses)))
        if fitting := {number for name in names for number in patterns.matches(".".join(name))}:
            return f" Did you mean {guesses[min(fitting)]!r}?"
        if "*" not in pattern:
            depth = pattern.count(".") + 1
            return nearest(pattern, {".".join(name[:depth]) for name in names})
        keys = {key for name in names for key in name}
        unknown = [part for part in pattern.split(".") if "*" not in part and part not in keys]
        return nearest(unknown[0], keys) if unknown else ""

    def _wants_values(self, predicate: Callable[[Any], object]) -> bool:
        for leaf in self.leaves:
            with contextlib.suppress(Exception):  # as a predicate on nodes should, given a leaf
                if predicate(leaf.value):
                    return True
        return False


def pick(tree: PyTree, where: Selector, registry: str | Registry) -> Picked:
    """What `where` picks in `tree`."""

    def picker(choices: list[Choice]) -> Picked:
        return _pick(tree, choices, registry)

    return picker(choices_in(where, picker))


def first_to_pick(
    tree: PyTree,
    registry: str | Registry,
    wheres: Mapping[Any, Selector],
    paths: Mapping[int, Path],
    noun: str,
    has_default: bool,
    repeats: Mapping[int, int] | None = None,
) -> dict[int, Any]:
    """For each leaf in `paths`, by its index, the key of the first of `wheres` that picks it.

    A key that gets no leaf is an error, and so is a leaf without one, unless there is a default.
    `repeats` has the leaf that stands in `paths` for a tied one.
    """
    chosen: dict[int, Any] = {}
    faults = []
    for key, (found, unmatched_faults) in zip(
        wheres, _pick_each(tree, [*wheres.values()], registry)
    ):
        picked = [i if i in paths or not repeats else repeats.get(i, i) for i in found]
        picked = [index for index in picked if index in paths]
        unmatched = unmatched_faults(
            "pattern" if key is wheres[key] else f"{noun}s[{show_value(key)}]"
        )
        if free := [index for index in picked if index not in chosen]:
            chosen |= dict.fromkeys(free, key)
        elif picked:
            cause = f"earlier {noun}s take every leaf that {show_value(key)} picks."
            unmatched = [Fault(None, cause, f"The first {noun} wins, so put this one before them.")]
        elif found and not unmatched:
            cause = f"{show_value(key)} picks only leaves that have no place to fill."
            unmatched = [Fault(None, cause, "Take it out.")]
        faults += unmatched
    if not has_default:
        unpicked = [path for index, path in paths.items() if index not in chosen]
        faults += [Fault(p, f"no {noun} picks it.", "Add one, or pass default=.") for p in unpicked]
    raise_faults(faults)
    return chosen


def _pick_each(
    tree: PyTree, wheres: Sequence[Selector], registry: str | Registry
) -> Iterator[tuple[list[int], Callable[[str], list[Fault]]]]:
    """Each `where`'s `indices` and `unmatched_faults`. One walk serves all their names."""
    readings = (c for where in wheres for item in _items_in(where) for c in _readings(item))
    found: dict[Choice, list[int]] = {c: [] for c in readings if isinstance(c, (str, Path))}
    names = list(found)
    for index, (_, matches) in enumerate(_matches(tree, names, registry)):
        for number in matches:
            found[names[number]].append(index)

    def picker(choices: list[Choice]) -> Picked:
        return Picked([], [], [choice for choice in choices if not found[choice]])

    for where in wheres:
        choices = choices_in(where, picker)
        if all(isinstance(choice, (str, Path)) and found[choice] for choice in choices):
            yield sorted({index for choice in choices for index in found[choice]}), lambda _: []
        else:
            picked = _pick(tree, choices, registry)
            yield picked.indices, picked.unmatched_faults


def pick_names(named: dict[str, Any], where: Selector) -> Picked:
    """`pick` among dotted names, such as a checkpoint's, where a path stands for its name.

    Its leaves are in the dict's order, each with its name as `path[0]`.
    """
    ordered = collections.OrderedDict(named)
    registry = Registry("jax", leaf_classes=tuple(set(map(type, named.values()))))

    def picker(choices: list[Choice]) -> Picked:
        return _pick(ordered, [str(c) if isinstance(c, Path) else c for c in choices], registry)

    return picker(choices_in(where, picker))


def choices_in(where: object, picker: _Picker) -> list[Choice]:
    """A `where` as a flat list. `picker` is asked at most once, however many tuples it has."""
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


def _pick(tree: PyTree, choices: Sequence[Choice], registry: str | Registry) -> Picked:
    leaves, marks = [], []
    used: set[int] = set()
    for leaf, matches in _matches(tree, choices, registry):
        leaves.append(leaf)
        marks.append(bool(matches))
        used |= matches
    for number, choice in enumerate(choices if len(choices) > 1 else ()):
        if _is_predicate(choice):
            with contextlib.suppress(Exception):  # it may fail on nodes that the others pick
                if number in used or _pick(tree, [choice], registry).unmatched:
                    continue
            used.add(number)
    unmatched = [choice for number, choice in enumerate(choices) if number not in used]
    return Picked(leaves, marks, unmatched, choices)


def _is_predicate(choice: Choice) -> TypeGuard[Callable[[Node], object]]:
    return callable(choice) and not isinstance(choice, type)


def _matches(
    tree: PyTree, choices: Sequence[Choice], registry: str | Registry
) -> Iterator[tuple[Node, Matches]]:
    """Each leaf, with the numbers of the choices that pick it."""
    numbered = list(enumerate(choices))
    patterns = Patterns({i: choice for i, choice in numbered if isinstance(choice, str)})
    paths: dict[Path, Matches] = {}
    for number, choice in numbered:
        if isinstance(choice, Path):
            paths[choice] = paths.get(choice, frozenset()) | {number}
    classes = [(i, choice) for i, choice in numbered if isinstance(choice, type)]
    predicates = [(i, c) for i, c in numbered if _is_predicate(c)]
    ancestors: list[tuple[Node, State, Matches]] = []
    for node in walk_values(tree, Flatteners(registry)):
        while ancestors and ancestors[-1][0] is not node._parent:
            ancestors.pop()
        state, matches = patterns.start, patterns.matches_root
        if ancestors:
            parent, state, matches = ancestors[-1]
            if state:
                state, new = patterns.advance(state, str(parent.keys[node._index]), node.is_leaf)
                matches = matches | new if new else matches
        if paths:
            matches = matches.union(paths.get(node.path, ()))
        if classes:
            matches = matches.union(i for i, cls in classes if is_instance(node.value, cls))
        if predicates and not matches:  # they are asked only of what nothing else has picked
            matches = frozenset(itertools.islice((i for i, f in predicates if ask(f, node)), 1))
        if node.is_leaf:
            yield node, matches
        else:
            ancestors.append((node, state, matches))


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


# Patterns of dotted names, many at a time.


class _Step:
    """A place that some patterns have reached. Those that begin alike share their steps."""

    __slots__ = ("after_literal", "after_wildcard", "any_depth", "ends", "is_literal", "repeats")

    def __init__(self, is_literal: bool, repeats: bool = False) -> None:
        self.after_literal: dict[str, _Step] = {}
        self.after_wildcard: dict[tuple[str, ...], _Step] = {}
        self.any_depth: _Step | None = None
        self.ends: list[int] = []
        self.is_literal, self.repeats = is_literal, repeats

    def extend(self, segment: str) -> _Step:
        if segment == "**":
            self.any_depth = self.any_depth or _Step(False, repeats=True)
            return self.any_depth
        if "*" in segment:
            return self.after_wildcard.setdefault(tuple(segment.split("*")), _Step(False))
        return self.after_literal.setdefault(segment, _Step(self.is_literal))


State: TypeAlias = frozenset[_Step]
Matches: TypeAlias = frozenset[int]


class Patterns:
    """Dot-separated segments, where `*` is a segment or part of one and `**` any number.

    It reads a name a segment at a time, and a state is the steps that it may be at. So no input
    makes it backtrack, and a thousand literal names cost no more to try than one.
    """

    def __init__(self, texts: Mapping[int, str]) -> None:
        """Matches are reported by the numbers that `texts` has the patterns under."""
        root = _Step(is_literal=True)
        for number, text in texts.items():
            step = root
            for segment in text.split(".") if text else ():
                step = step.extend(segment)
            step.ends.append(number)
        self.start = _past_empty_runs([root] if texts else [])
        self.matches_root = _ends(self.start)

    def advance(self, state: State, name: str, is_leaf: bool) -> tuple[State, Matches]:
        """Read a key's `name`. Also gives the patterns that match it, or a part from its start."""
        matches: Matches = frozenset()
        for segment in name.split("."):
            if not state:
                break
            reached = [step for step in state if step.repeats]
            for step in state:
                if segment in step.after_literal:
                    reached.append(step.after_literal[segment])
                wildcards = step.after_wildcard.items()
                reached += [after for pieces, after in wildcards if _fits(pieces, segment)]
            state = _past_empty_runs(reached)
            matches |= _ends(state)
        if is_leaf:  # an NNX variable's name finds a bare leaf too
            values = (step.after_literal.get(VARIABLE_KEY) for step in state if step.is_literal)
            matches |= _ends(filter(None, values))
        return state, matches

    def matches(self, name: str) -> Matches:
        """The patterns that match the leaf `name`, or a node above it."""
        return self.matches_root | self.advance(self.start, name, True)[1]


def _past_empty_runs(steps: list[_Step]) -> State:
    for step in steps:
        if step.any_depth is not None:
            steps.append(step.any_depth)
    return frozenset(steps)


def _ends(steps: Iterable[_Step]) -> Matches:
    return frozenset(number for step in steps for number in step.ends)


def _fits(pieces: tuple[str, ...], segment: str) -> bool:
    """Whether `segment` is `pieces` with anything between them."""
    first, *middle, last = pieces
    position, end = len(first), len(segment) - len(last)
    if position > end or not segment.startswith(first) or not segment.endswith(last):
        return False
    for piece in middle:
        position = segment.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True
