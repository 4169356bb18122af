"""What the pickle of a `Layout` holds: builtins and dtypes, with a version."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treekit._core.dtypes import DType
from treekit._core.leaves import LeafType
from treekit._core.nodes import stored
from treekit._core.pickling import pickled_version
from treekit._ravel.segments import Rest, Segments

if TYPE_CHECKING:
    from treekit._ravel.layout import Layout

State = dict[str, Any]
_VERSION = 2


def store(layout: Layout) -> State:
    """Shardings are left out, since they belong to one process."""
    segments = layout._segments
    return {
        "version": _VERSION,
        "structure": stored.store(layout._structure, layout._rest.constants),
        "picked": layout._picked,
        "leaves": [leaf[:4] for leaf in segments.types],
        "vector": (segments.dtype, segments.size, segments.encoding, segments.is_numpy),
        "rest_shapes": layout._rest.shapes,
        "options": (layout._is_whole, layout._is_promoted, layout._leading),
    }


def restore(layout: Layout, state: State) -> None:
    if pickled_version(state, _VERSION, "Layout") == 1:
        layout._structure, layout._rest = state["_structure"], state["_rest"]
        options = state["_is_whole"], state["_checks_promotion"], state["_planned_leading"]
        state = {"picked": state["_picked"], "options": options, **state["_packing"]}
    else:
        layout._structure, constants = stored.restore(state["structure"])
        layout._rest = Rest(state["rest_shapes"], constants)
    dtype, size, encoding, is_numpy = state["vector"]
    types = tuple(LeafType(*leaf) for leaf in state["leaves"])
    layout._segments = Segments.of(types, dtype, size or 1, encoding, is_numpy)
    layout._picked = state["picked"]
    layout._is_whole, layout._is_promoted, layout._leading = state["options"]


# Version 1's pickles name these two, in modules that `treekit._pickles` leads here.
LeafSpec = LeafType


def Packing(
    leaves: tuple[LeafType, ...], dtype: DType, size: int, as_bytes: bool, is_numpy: bool, _: int
) -> State:
    # An empty vector's size was stored as 1, to serve as `pad_to`, and still does.
    return {"leaves": leaves, "vector": (dtype, size, "bytes" if as_bytes else "numbers", is_numpy)}
