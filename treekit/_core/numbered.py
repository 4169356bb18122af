"""Names with numbers in them: `layer_2` comes before `layer_10`, and many fold into one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

_NUMBER = re.compile(r"([0-9]{1,18})")
_Choices = tuple[Any, ...]  # each segment of a name, or a tuple of what it may be


class Fold(NamedTuple):
    """A label that spells out several names, and where those are in the list that was folded."""

    label: str
    indices: list[int]


def natural_key(name: str) -> list[str | int]:
    """A key for `sorted` that compares the numbers in a name as numbers."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(_NUMBER.split(name))]


def families_of(segments: Iterable[str]) -> dict[str, tuple[tuple[str, ...], int]]:
    """For each segment, the text around its number, which its siblings share, and that number.

    Of several numbers, as in `block7_conv1`, it takes the one that varies most, or else the last.
    """
    found: dict[str, tuple[tuple[str, ...], int]] = {}
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for segment in dict.fromkeys(segments):
        found[segment] = (segment,), 0
        if len(segment) <= 200 and len(pieces := _NUMBER.split(segment)) > 1:
            alike.setdefault(tuple(pieces[::2]), []).append(pieces)
    for members in alike.values():
        _, at = max((len(set(column)), i) for i, column in enumerate(zip(*members)) if i % 2)
        for pieces in members:
            around = "".join(pieces[:at]), "".join(pieces[at + 1 :])
            found["".join(pieces)] = around, int(pieces[at])
    return found


def reading_order(names: Sequence[str]) -> list[int]:
    """The indices of dotted names, with numbered siblings sorted and all others left in order."""
    paths = [tuple(name.split(".")) for name in names]  # the garbage collector skips tuples
    order: list[int] = []
    sort = functools.cache(_sort_in_place)  # a model's layers have the same children
    pending = [(0, list(range(len(names))))]
    while pending:
        depth, indices = pending.pop()
        if len(indices) < 2 or depth > len(paths[indices[0]]):
            order += indices
            continue
        branches: dict[str, list[int]] = {}
        for index in indices:  # no segment is a dot, so a dot can stand for a name's end
            segment = paths[index][depth] if depth < len(paths[index]) else "."
            branches.setdefault(segment, []).append(index)
        pending += [(depth + 1, branches[key]) for key in reversed(sort(tuple(branches)))]
    return order


def _sort_in_place(segments: Sequence[str]) -> list[str]:
    """Segments that differ only in their numbers change places with one another."""
    families: dict[tuple[str, ...], list[str]] = {}
    places = [families.setdefault(tuple(_NUMBER.split(x)[::2]), []) for x in segments]
    for segment, family in zip(segments, places):
        family.append(segment)
    for family in families.values():
        if len(family) > 1:
            family.sort(key=natural_key, reverse=True)
    return [family.pop() for family in places]


def fold_names(names: Sequence[str], *, only_numbers: bool = True) -> list[Fold]:
    """Dotted names as a few labels, each of which stands for exactly its own names.

    >>> from treekit._core.numbered import fold_names
    >>> names = [f"layers.{n}.{leaf}" for n in range(30) for leaf in "wb"]
    >>> [fold.label for fold in fold_names(names)]
    ['layers.{0 … 29}.w', 'layers.{0 … 29}.b']
    >>> [fold.label for fold in fold_names(names, only_numbers=False)]
    ['layers.{0 … 29}.{w, b}']
    """
    order = reading_order(names)
    folds = fold_ordered([names[index] for index in order], only_numbers=only_numbers)
    return [Fold(label, [order[rank] for rank in ranks]) for label, ranks in folds]


def fold_ordered(names: Sequence[str], *, only_numbers: bool = True) -> list[Fold]:
    """`fold_names`, for names that are in reading order."""
    by_length: dict[int, dict[_Choices, list[int]]] = {}
    for index, name in enumerate(names):
        choices = tuple(name.split("."))
        by_length.setdefault(len(choices), {}).setdefault(choices, []).append(index)
    folds, show = [], functools.cache(_show_choices)
    for length, groups in by_length.items():
        for at in reversed(range(length)):
            groups = _merge(groups, at, only_numbers) if len(groups) > 1 else groups
        folds += [Fold(_label(choices, show), sorted(group)) for choices, group in groups.items()]
    return sorted(folds, key=lambda fold: fold.indices[0])


def _merge(
    groups: dict[_Choices, list[int]], at: int, only_numbers: bool
) -> dict[_Choices, list[int]]:
    """Make one of the groups that agree on all segments but this."""
    numbered = families_of([choices[at] for choices in groups])
    families = {segment: only_numbers and family for segment, (family, _) in numbered.items()}
    if len(set(families.values())) == len(families):
        return groups
    merged: dict[tuple[_Choices, object, _Choices], tuple[list[str], list[int]]] = {}
    for choices, indices in groups.items():
        key = choices[:at], families[choices[at]], choices[at + 1 :]
        segments, members = merged.get(key) or merged.setdefault(key, ([], []))
        segments.append(choices[at])
        members += indices
    return {
        (*before, tuple(segments) if segments[1:] else segments[0], *after): members
        for (before, _, after), (segments, members) in merged.items()
    }


def _label(choices: _Choices, show: Callable[[Sequence[str]], str]) -> str:
    texts = [one if type(one) is str else f"{{{show(one)}}}" for one in choices]
    if type(choices[-1]) is tuple and "," not in texts[-1]:  # a range at the end needs no braces
        texts[-1] = texts[-1][1:-1]
    return ".".join(texts)


def _show_choices(segments: Sequence[str]) -> str:
    families: dict[tuple[str, ...], list[tuple[int, str]]] = {}
    for segment, (family, number) in families_of(segments).items():
        families.setdefault(family, []).append((number, segment))
    texts = []
    for members in families.values():
        numbers, names = zip(*sorted(members))
        start = 0
        while start < len(names):
            stop = min(start + 2, len(names))
            step = numbers[stop - 1] - numbers[start]
            while stop < len(names) and numbers[stop] - numbers[stop - 1] == step:
                stop += 1
            if not step or stop - start < (3 if step == 1 else 4):
                stop = start + 1
            texts.append(show_run(names[start:stop], step))
            start = stop
    return ", ".join(texts)


def show_run(names: Sequence[str], step: int) -> str:
    """Names whose numbers go up by `step`: `0 … 47`, or `0, 2 … 46`."""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} … {names[-1]}" if step == 1 else f"{names[0]}, {names[1]} … {names[-1]}"
