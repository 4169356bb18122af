"""A `Ragged`'s offsets are sealed on the way in, since version 0.2 stored them plain."""

from __future__ import annotations

import sys

from treekit._core.nodes.structure import Structure


def with_sealed_offsets(structure: Structure, leaves: dict[int, object]) -> dict[int, object]:
    """Rebuilding the tree can't do it: there, empty rows look like the result of `zeros_like`."""
    ragged = sys.modules.get("treekit.ragged")
    if ragged is None or ragged.Ragged not in structure.classes:
        return leaves
    from treekit.ragged._seal import seal_stored

    paths = {path for path, nodedef in structure.nodes() if nodedef.type is ragged.Ragged}
    for index in leaves:
        if (path := structure.paths[index])[-1:] == ("offsets",) and path[:-1] in paths:
            leaves[index] = seal_stored(leaves[index])
    return leaves
