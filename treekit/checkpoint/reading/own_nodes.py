"""treekit's own nodes in a file: a `Fused` is its tree, and a `Ragged`'s offsets are sealed."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError
from treekit._core.leaves import is_shaped
from treekit._core.nodes.registries import Registry, as_registry
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.objects import ragged_class
from treekit._fuse.fused import Fused, as_buffered, fuse_like
from treekit.checkpoint.formats.eqx import NAMELESS
from treekit.checkpoint.model.entry import Checkpoint, Like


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


def holds_fused(structure: Structure) -> bool:
    return any(issubclass(cls, Fused) for cls in structure.classes)


def unfused(tree: PyTree, registry: str | Registry) -> PyTree:
    return _map_fused(Fused.unfuse, registry, tree)


def load_fused(like: Like, source: Checkpoint, load: Callable[[PyTree], PyTree]) -> Any:
    """`load(like.tree)`, given a `load` that knows only plain trees."""
    tree, registry = like.tree, as_registry(like.structure.registry).name

    def load_buffers() -> PyTree:
        """Orbax and Equinox stored the buffers, as long as 0.2.0 showed JAX those."""
        buffers = load(_map_fused(_as_buffers, registry, tree))
        return _map_fused(_from_buffers, registry, tree, buffers)

    if _is_in_order_of_names(like, registry, source):
        return load_buffers()
    try:
        return _map_fused(fuse_like, registry, tree, load(unfused(tree, registry)))
    except TreeError as error:
        with contextlib.suppress(TreeError):
            return load_buffers()
        raise error from None


def _is_in_order_of_names(like: Like, registry: str, source: Checkpoint) -> bool:
    """Whether the dtypes in a file with no names show that order, which casting would hide.

    Where no leaves shared a buffer, that is all that sets a file of 0.2.0 apart.
    """
    nodes = (node for _, _, node, _ in like.structure.custom_nodes())
    if source.format_state is not NAMELESS or any(
        isinstance(node, Fused) and as_buffered(node).has_buffers for node in nodes
    ):
        return False
    plain, by_name = (
        [(x.shape, x.dtype) for x in flatten(tree, registry)[0] if is_shaped(x)]
        for tree in (like.tree, _map_fused(_as_buffers, registry, like.tree))
    )
    stored = [(entry.shape, entry.dtype) for entry in source.values()]
    return _is_among(by_name, stored) and not _is_among(plain, stored)


def _is_among(some: Iterable[object], others: Iterable[object]) -> bool:
    """In this order. The records between are of Python numbers."""
    remaining = iter(others)
    return all(each in remaining for each in some)


def _as_buffers(fused: Fused[Any]) -> PyTree:
    return dict(zip(["arrays"], as_buffered(fused).split(fused) or ()))


def _from_buffers(fused: Fused[Any], stored: PyTree) -> PyTree:
    return as_buffered(fused).unflatten([stored["arrays"]])


def _map_fused(
    function: Callable[..., PyTree], registry: str | Registry, tree: PyTree, *others: PyTree
) -> PyTree:
    """`function` of each `Fused` in `tree`, and of what the others have there.

    The other leaves are those of the last tree.
    """
    own = as_registry(registry)
    own = own._replace(leaf_classes=(*own.leaf_classes, Fused))
    leaves, structure = flatten(tree, own, "rebuild")
    rows = zip(leaves, *(structure.split(other) or () for other in others), strict=True)
    return structure.unflatten([function(*r) if isinstance(r[0], Fused) else r[-1] for r in rows])
