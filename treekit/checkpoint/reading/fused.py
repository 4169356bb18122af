"""A `Fused` is saved and loaded as its tree, strings and all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError
from treekit._core.nodes.registries import Registry, as_registry
from treekit._core.nodes.structure import Structure, flatten
from treekit._fuse.fused import Fused, as_buffered, fuse_like


def holds_fused(structure: Structure) -> bool:
    return any(isinstance(node, Fused) for _, _, node, _ in structure.custom_nodes())


def unfused(tree: PyTree, registry: str | Registry) -> PyTree:
    return _map_fused(Fused.unfuse, registry, tree)


def load_fused(like: PyTree, registry: str, load: Callable[[PyTree], PyTree]) -> PyTree:
    """`load(like)`, given a `load` that knows only plain trees."""
    try:
        return _map_fused(fuse_like, registry, like, load(unfused(like, registry)))
    except TreeError as error:
        try:  # Orbax and Equinox stored the buffers, as long as 0.2.0 showed JAX those.
            buffers = load(_map_fused(_as_buffers, registry, like))
        except TreeError:
            raise error from None
    return _map_fused(_from_buffers, registry, like, buffers)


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
