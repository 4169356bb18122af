"""The leaves that stay out of the vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treekit._core.compat import is_tracer
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import dtype_kind, is_array, is_python_number, is_shaped, show_leaf
from treekit._core.nodes.matching import ABSENT, changed, match
from treekit._core.nodes.statics import same_static, snapshot
from treekit._core.nodes.structure import Structure
from treekit._core.pickling import ByName


class Rest:
    """Arrays come back from the caller's `rest`. The other leaves are kept, as constants."""

    def __init__(self, leaves: dict[int, Any], batch_dims: int) -> None:
        """`leaves` are keyed by their index in the tree."""
        self.shapes = {i: tuple(x.shape[batch_dims:]) for i, x in leaves.items() if _has_numbers(x)}
        self.constants = {i: snapshot(leaf) for i, leaf in leaves.items() if i not in self.shapes}
        self.indices = [*self.shapes, *self.constants]

    def leaves(self, structure: Structure, rest: Any) -> list[Any]:
        """A leaf for each of `indices`."""
        if rest is None:
            given: Sequence[Any] = [ABSENT] * len(structure.leaf_slots)
        else:
            given = structure.split(rest) or match(structure, rest)[0]
        faults = []
        for index, shape in self.shapes.items():
            leaf = given[index]
            if not _is_numeric(leaf):
                cause = "this array is not in the vector, and rest= doesn't supply it."
            elif shape and getattr(leaf, "shape", ())[-len(shape) :] != shape:
                cause = f"rest has {show_leaf(leaf)}, but the layout has the shape {shape}."
            else:
                continue
            remedy = "Pass a tree like the original: layout.unravel(flat, rest=tree)."
            faults.append(Fault(structure.paths[index], cause, remedy))
        raise_faults(faults)
        return [given[index] for index in self.shapes] + [
            given[index] if _supersedes(given[index], constant) else snapshot(constant)
            for index, constant in self.constants.items()
        ]

    def changes(self, structure: Structure, leaves: Sequence[Any]) -> list[Fault]:
        """A fault for each constant that `leaves` has otherwise. A filtered tree has None."""
        return [
            changed(structure.paths[index], "this", leaf, constant, "the layout")
            for index, constant in self.constants.items()
            if (leaf := leaves[index]) is not None
            and leaf is not ABSENT
            and not same_static(leaf, constant)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"constants": {i: ByName.wrap(c) for i, c in self.constants.items()}}


def _has_numbers(leaf: Any) -> bool:
    return is_shaped(leaf) and dtype_kind(leaf.dtype) != "other"


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or is_python_number(leaf)


def _supersedes(leaf: Any, constant: Any) -> bool:
    """A counter that began as a Python number has moved on. A flag must stay untraced."""
    is_traced_flag = isinstance(constant, bool) and is_tracer(leaf)
    return is_python_number(constant) and _is_numeric(leaf) and not is_traced_flag


def hides_numbers(leaf: Any, depth: int = 6) -> bool:
    """Whether a leaf that can't go in the vector is an array, or an object that holds one."""
    if is_shaped(leaf):
        return getattr(leaf.dtype, "kind", None) not in ("U", "S")
    if depth == 0 or isinstance(leaf, type) or hasattr(leaf, "__name__"):
        return False
    if isinstance(leaf, (list, tuple)):
        held: Any = leaf
    else:
        held = (leaf if isinstance(leaf, dict) else getattr(leaf, "__dict__", {})).values()
    return any(hides_numbers(item, depth - 1) for item in held)
