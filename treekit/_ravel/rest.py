"""The leaves that stay out of the vector."""

from __future__ import annotations

from collections.abc import Sequence

from treekit._core.compat import is_tracer
from treekit._core.dtypes import PyTree, Shape
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import LeafType, is_array, is_python_number, show_leaf
from treekit._core.nodes.matching import ABSENT, changed, match
from treekit._core.nodes.statics import same_static, snapshot
from treekit._core.nodes.structure import Structure


class Rest:
    """Arrays come back from the caller's `rest`. The other leaves are kept, as constants."""

    def __init__(self, shapes: dict[int, Shape], constants: dict[int, object]) -> None:
        """Both are keyed by the leaf's index in the tree."""
        self.shapes, self.constants = shapes, constants
        self.indices = [*shapes, *constants]

    @classmethod
    def of(
        cls,
        leaves: Sequence[object],
        types: Sequence[LeafType],
        indices: Sequence[int],
        batch_dims: int,
    ) -> Rest:
        arrays = [i for i in indices if types[i].is_shaped and types[i].is_numeric]
        shapes = {i: types[i].shape[batch_dims:] for i in arrays if types[i].kind != "torch"}
        return cls(shapes, {i: snapshot(leaves[i]) for i in indices if i not in shapes})

    def leaves(self, structure: Structure, rest: PyTree) -> list[object]:
        """A leaf for each of `indices`."""
        if rest is None:
            given: Sequence[object] = [ABSENT] * structure.leaf_count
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

    def changes(self, structure: Structure, leaves: Sequence[object]) -> list[Fault]:
        """A fault for each constant that `leaves` has otherwise. A filtered tree has None."""
        return [
            changed(structure.paths[index], "this", leaf, constant, "the layout")
            for index, constant in self.constants.items()
            if (leaf := leaves[index]) is not None
            and leaf is not ABSENT
            and not same_static(leaf, constant)
        ]


def _is_numeric(leaf: object) -> bool:
    return is_array(leaf) or is_python_number(leaf)


def _supersedes(leaf: object, constant: object) -> bool:
    """A counter that began as a Python number has moved on. A flag must stay untraced."""
    is_traced_flag = isinstance(constant, bool) and is_tracer(leaf)
    return is_python_number(constant) and _is_numeric(leaf) and not is_traced_flag
