"""Equinox's `State` keeps each layer's statistics under a position, not under the layer's name.

So a saved entry remembers its layer, and loading follows that to wherever the layer is now.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection, Mapping, Sequence

from treekit._core import libraries
from treekit._core.errors import Fault
from treekit._core.nodes.structure import Structure
from treekit.checkpoint.model import nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, Like, name_path
from treekit.checkpoint.rules.apply import Applied


def _state_layers(structure: Structure) -> dict[str, list[str]]:
    """For the name of each `State` in a tree, the name of the layer at each of its positions."""
    if not any(map(libraries.is_equinox, structure.classes)):
        return {}
    states: dict[str, Sequence[object]] = {}
    models: list[dict[object, str]] = [{}]
    for path, _, node, _ in structure.custom_nodes():
        if (markers := libraries.state_markers(node)) is not None:
            states[str(path)] = markers
        elif (marker := libraries.index_marker(node)) is not None:
            models += [{}] if marker in models[-1] else []
            models[-1][marker] = str(path)
    found = {name: _layers(markers, models) for name, markers in states.items()}
    return {name: layers for name, layers in found.items() if layers}


def _layers(markers: Sequence[object], models: list[dict[object, str]]) -> list[str]:
    paths = [path for path in map(libraries.marker_name, markers) if path is not None]
    if len(paths) == len(markers):
        return [".".join(re.findall(r"[^.\[\]']+", path)) for path in paths]
    # Older versions only number the layers, so the model must be in the same tree, and be known.
    fitting = [[model[m] for m in markers] for model in models if model.keys() >= set(markers)]
    return fitting[0] if len({tuple(_relative(layers)) for layers in fitting}) == 1 else []


def _relative(layers: Sequence[str]) -> list[str]:
    """Less the start that they share, which may have been renamed."""
    shared = os.path.commonprefix(list(layers))  # noqa: RUF071
    return [layer[shared.rfind(".") + 1 :] for layer in layers]


def _positions(entries: Collection[str], state: str) -> dict[str, tuple[int, str]]:
    """For each name within `state`, its position there, and the rest of the name."""
    pattern = re.compile(re.escape(f"{state}." if state else "") + r"([0-9]{1,9})(\..*|)")
    found = {name: pattern.fullmatch(name) for name in entries}
    return {name: (int(match[1]), match[2]) for name, match in found.items() if match}


def note_layers(entries: dict[str, Entry], structure: Structure) -> None:
    for state, layers in _state_layers(structure).items():
        for name, (position, _) in _positions(entries, state).items():
            entries[name] = entries[name].replace(note=layers[position])


def follow_layers(applied: Applied, like: Like, faults: list[Fault]) -> Checkpoint:
    """The checkpoint with each layer's statistics at the position that `like` has for it."""
    entries, renamed = applied.result.entries, {}
    for state, layers in _state_layers(like.structure).items():
        positions = _positions(entries, state)
        saved = dict(sorted((place, entries[name].note) for name, (place, _) in positions.items()))
        if not saved or not all(saved.values()):
            continue
        moves = _by_name(saved, layers, _by_rules(saved, layers, applied, like))
        wanted = _positions([n for i, n in enumerate(like.names) if i not in like.kept], state)
        free = sorted(set(range(len(layers))) - {*moves.values()})
        lost = [position for position in saved if position not in moves]
        if lost and (unfilled := sorted({place for place, _ in wanted.values()} & {*free})):
            cause = (
                f"this State has statistics of {saved[lost[0]]}, and `like` wants those of "
                f"{layers[unfilled[0]]}."
            )
            remedy = (
                "Load the State in one call with its model, so that it follows the rules that "
                "rename the layers; or take a new layer's statistics from `like` with keep=."
            )
            faults.append(Fault(name_path(state), cause, remedy))
        moves.update(zip(lost, [*free, *range(len(layers), len(layers) + len(lost))]))
        for name, (position, rest) in positions.items():
            renamed[name] = f"{state}.{moves[position]}{rest}".removeprefix("." * (not state))
    if all(old == new for old, new in renamed.items()):
        return applied.result
    moved = {renamed.get(name, name): entry for name, entry in entries.items()}
    return dataclasses.replace(applied.result, entries=moved)


def _by_rules(
    saved: Mapping[int, str], layers: list[str], applied: Applied, like: Like
) -> dict[int, int]:
    """The new positions of the layers whose new names the rules show."""
    if not applied.passes:
        return {}
    before = [name for name, _, _ in nesting.nodes(applied.source.nesting)]
    now = _full_names(layers, {str(path) for path, _ in like.structure.nodes()})
    places = {name: position for position, names in enumerate(now) for name in names}
    moves: dict[int, int] = {}
    origins = applied.origins()
    for position, names in zip(saved, _full_names(list(saved.values()), set(before))):
        renamed = (new for name in names for new in _renamed(name, applied, origins))
        found = {places[new] for new in renamed if new in places}
        if len(found) == 1 and found.isdisjoint(moves.values()):
            [moves[position]] = found
    return moves


def _full_names(layers: list[str], nodes: Collection[str]) -> list[list[str]]:
    """Each layer's name in a tree that has these nodes, for every copy of the model in it."""
    ends = _relative(layers)
    starts = [name.removesuffix(ends[0]) for name in nodes if f".{name}".endswith(f".{ends[0]}")]
    starts = [start for start in starts if all(start + end in nodes for end in ends)]
    return [[start + end for start in starts] for end in ends]


def _renamed(index: str, applied: Applied, origins: Mapping[str, Collection[str]]) -> set[str]:
    """A `StateIndex` has no leaf, so it goes with its layer's weights, if that has any."""
    layer, _, field = index.rpartition(".")
    weights = {name for name in applied.source if name.rpartition(".")[0] == layer}
    if names := [name for name, origin in origins.items() if not weights.isdisjoint(origin)]:
        return {f"{name.rpartition('.')[0]}.{field}".removeprefix(".") for name in names}
    new: str | None = index
    for _, rename in applied.passes:
        new = new and rename(new)
    return {new} if new else set()


def _by_name(saved: Mapping[int, str], layers: list[str], moves: dict[int, int]) -> dict[int, int]:
    """`moves`, and the new positions of the other layers that have kept their names."""
    old, new = list(saved.values()), layers
    if not moves and not set(old) & set(new):
        old, new = _relative(old), _relative(new)
    places = {layer: place for place, layer in enumerate(new) if place not in moves.values()}
    kept = {position: places[layer] for position, layer in zip(saved, old) if layer in places}
    return kept | moves
