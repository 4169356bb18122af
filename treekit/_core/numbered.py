"""Names with numbers in them: `layer_2` comes before `layer_10`, and many fold into one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"([0-9]{1,18})")
_Choices = tuple[tuple[str, ...], ...]  # for each segment of a name, what it may be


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
    for segment in segments:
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
    paths = [name.split(".") for name in names]
    order: list[int] = []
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
        pending += [(depth + 1, branches[key]) for key in reversed(_sort_in_place(branches))]
    return order


def _sort_in_place(segments: Iterable[str]) -> list[str]:
    """Segments that differ only in their numbers change places with one another."""
    stems = {segment: tuple(_NUMBER.split(segment)[::2]) for segment in segments}
    families: dict[tuple[str, ...], list[str]] = {}
    for segment in sorted(stems, key=natural_key, reverse=True):
        families.setdefault(stems[segment], []).append(segment)
    return [families[stem].pop() for stem in stems.values()]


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
    by_length: dict[int, dict[_Choices, list[int]]] = {}
    for rank, index in enumerate(order):
        choices: _Choices = tuple((segment,) for segment in names[index].split("."))
        by_length.setdefault(len(choices), {}).setdefault(choices, []).append(rank)
    folds = []
    for length, groups in by_length.items():
        # Groups that agree on all segments but one are merged.
        for at in reversed(range(length)):
            if len(families := families_of(choices[at][0] for choices in groups)) == 1:
                continue
            merged: dict[object, list[_Choices]] = {}
            for choices in groups:
                family = families[choices[at][0]][0] if only_numbers else None
                merged.setdefault((choices[:at], family, choices[at + 1 :]), []).append(choices)
            groups = {
                (*alike[0][:at], tuple(one[at][0] for one in alike), *alike[0][at + 1 :]): [
                    rank for one in alike for rank in groups[one]
                ]
                for alike in merged.values()
            }
        folds += [(sorted(ranks), _label(choices)) for choices, ranks in groups.items()]
    return [Fold(label, [order[rank] for rank in ranks]) for ranks, label in sorted(folds)]


def _label(choices: _Choices) -> str:
    texts = [one[0] if len(one) == 1 else f"{{{_show_choices(one)}}}" for one in choices]
    if len(choices[-1]) > 1 and "," not in texts[-1]:  # a plain range at the end needs no braces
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
