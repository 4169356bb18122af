"""Equinox's `State` keeps each layer's statistics under a position, not under the layer's name.

So a saved entry remembers its layer, and loading follows that if the layers have changed places.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Mapping, Sequence

from treekit._core import libraries
from treekit._core.errors import Fault, LossNotice
from treekit._core.nodes.registries import Openers
from treekit._core.nodes.structure import Structure
from treekit._core.nodes.walker import walk_values
from treekit._core.paths import Path
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path


def state_layers(tree: object, structure: Structure) -> dict[str, list[str]]:
    """For the name of each `State` in `tree`, the name of the layer at each of its positions."""
    classes = {shell.type for _, shell in structure.nodes()} if "equinox" in sys.modules else ()
    if not any(map(libraries.is_equinox, classes)):
        return {}
    states: dict[str, Sequence[object]] = {}
    models: list[dict[object, str]] = [{}]
    for node in walk_values(tree, Openers(structure.registry)):
        if (markers := libraries.state_markers(node.value)) is not None:
            states[str(node.path)] = markers
        elif (marker := libraries.index_marker(node.value)) is not None:
            models += [{}] if marker in models[-1] else []
            models[-1][marker] = str(node.path)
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


def _positions(entries: Mapping[str, Entry], state: str) -> dict[str, tuple[int, str]]:
    """For each name within `state`, its position there, and the rest of the name."""
    pattern = re.compile(re.escape(f"{state}." if state else "") + r"([0-9]{1,9})(\..*|)")
    found = {name: pattern.fullmatch(name) for name in entries}
    return {name: (int(match[1]), match[2]) for name, match in found.items() if match}


def note_layers(entries: dict[str, Entry], states: Mapping[str, list[str]]) -> None:
    for state, layers in states.items():
        for name, (position, _) in _positions(entries, state).items():
            entries[name] = dataclasses.replace(entries[name], layer=layers[position])


def follow_layers(
    checkpoint: Checkpoint, states: Mapping[str, list[str]], faults: list[Fault]
) -> Checkpoint:
    """The checkpoint with each layer's statistics at the position that `states` has for it."""
    entries, renamed = checkpoint.entries, {}
    for state, layers in states.items():
        positions = _positions(entries, state)
        saved = {position: entries[name].layer for name, (position, _) in positions.items()}
        if saved and all(saved.values()):
            moves = _moves(dict(sorted(saved.items())), layers, name_path(state), faults)
            for name, (position, rest) in positions.items():
                renamed[name] = f"{state}.{moves[position]}{rest}".removeprefix("." * (not state))
    if all(old == new for old, new in renamed.items()):
        return checkpoint
    moved = {renamed.get(name, name): entry for name, entry in entries.items()}
    return dataclasses.replace(checkpoint, entries=moved)


def _moves(
    saved: Mapping[int, str], layers: list[str], path: Path, faults: list[Fault]
) -> dict[int, int]:
    """Each saved position's new one."""
    old, new = list(saved.values()), layers
    if not set(old) & set(new):
        old, new = _relative(old), _relative(new)
    places = {layer: position for position, layer in enumerate(new)}
    moves = {position: places.pop(layer) for position, layer in zip(saved, old) if layer in places}
    # The rest were renamed, added or removed, and can only keep their order.
    unknown = [position for position in saved if position not in moves]
    moves.update(zip(unknown, [*places.values(), *range(len(new), len(new) + len(unknown))]))
    pairs = [(saved[p], layers[moves[p]]) for p in unknown if moves[p] < len(layers)]
    is_sure = len(unknown) == len(places) == 1 or all(
        was.split(".")[-2:] == now.split(".")[-2:] for was, now in pairs
    )
    if not is_sure:
        shown = "; ".join(f"{was} to {now}" for was, now in pairs[:4]) + "; …" * (len(pairs) > 4)
        cause = f"this State's layers have other names now, so statistics go by order: {shown}."
        faults.append(LossNotice(path, cause, "Check that the layers have kept their order."))
    return moves
