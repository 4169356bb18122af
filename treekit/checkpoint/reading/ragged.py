"""A `Ragged`'s offsets on their way into a file and out of one. Version 0.2 stored them plain."""

from __future__ import annotations

import sys

from treekit._core.nodes.structure import Structure
from treekit._core.objects import ragged_class


def with_stored_offsets(structure: Structure, leaves: list[object]) -> list[object]:
    """What `zeros_like` made must not look like the empty rows of version 0.2."""
    for index in _offsets(structure):
        leaves[index] = sys.modules["treekit.ragged._seal"].to_stored(leaves[index])
    return leaves


def with_sealed_offsets(structure: Structure, leaves: dict[int, object]) -> dict[int, object]:
    """Rebuilding the tree can't do it: there, empty rows look like the result of `zeros_like`."""
    for index in leaves.keys() & _offsets(structure):
        leaves[index] = sys.modules["treekit.ragged._seal"].from_stored(leaves[index])
    return leaves


def _offsets(structure: Structure) -> list[int]:
    cls = ragged_class()
    if cls is None or cls not in structure.classes:
        return []
    paths = {(*path, "offsets") for path, nodedef in structure.nodes() if nodedef.type is cls}
    return [index for index, path in enumerate(structure.paths) if path in paths]
