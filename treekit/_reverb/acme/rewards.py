"""Rewards and discounts, held against their specs by name before Acme writes them by position."""

from __future__ import annotations

import numpy as np

from treekit._convert.builtins import to_builtins
from treekit._core.compat import is_tracer
from treekit._core.dtypes import HostArray, PyTree, Shape
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import (
    LeafType,
    classify,
    fit,
    is_array,
    is_numpy,
    leaf_type,
    reading_fault,
    to_numpy,
)
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._core.nodes.structure import flatten
from treekit._core.paths import Path, show_value
from treekit._reverb.acme.fields import under


class Numbers:
    """The names, shapes and dtypes of a reward or a discount, from a nest of specs or numbers."""

    def __init__(self, name: str, specs: PyTree) -> None:
        self.name, self._reference = name, f"the {name}_spec"
        leaves, self._structure = flatten(specs)
        # Weak, since dm_env's helpers make 64-bit numbers whatever the spec says.
        self._types = [LeafType("numpy", t.shape, t.dtype, True) for t in classify(leaves)]
        self.shapes = [wanted.shape for wanted in self._types]

    @classmethod
    def like(cls, name: str, value: PyTree) -> Numbers:
        """For where no spec is known."""
        _refuse_none(name, value)
        return cls(name, to_builtins(value))

    def cast(
        self, value: PyTree, *, spread: bool = False, against: list[Shape] | None = None
    ) -> PyTree:
        """`value` in the specs' nest and dtypes. Floats round, and other numbers must be exact.

        With `spread`, one number or array serves for every leaf. A leaf may have any shape that
        gives its spec's when broadcast `against` the one listed for it.
        """
        _refuse_none(self.name, value)
        faults: list[Fault] = []
        found = [value] * len(self._types)
        if not (spread and is_bare(value)):
            found[:], faults = match(self._structure, value, reference=self._reference)
        arrays = []
        for index, (path, leaf) in enumerate(zip(self._structure.paths, found)):
            shape = self.shapes[index]
            if (array := self._fit(leaf, self._types[index], path, faults)) is None:
                continue
            if array.shape == shape:
                arrays.append(array)
            elif against and _broadcast(array.shape, against[index]) == shape:
                arrays.append(np.broadcast_to(array, shape).copy())
            else:
                cause = f"the shape is {array.shape}, but {self._reference} has {shape}."
                faults.append(Fault(path, cause, "Give it that shape."))
        raise_faults(under(self.name, faults))
        return self._structure.unflatten(arrays)

    def cast_or_fill(self, value: PyTree) -> PyTree:
        """dm_env's helpers make a discount of one Python float, whatever the spec."""
        scalar = is_bare(value) and not np.ndim(value)
        return self.cast(value, spread=True, against=self.shapes if scalar else None)

    def _fit(
        self, leaf: object, wanted: LeafType, path: Path, faults: list[Fault]
    ) -> HostArray | None:
        if leaf is ABSENT:
            faults.append(missing(path, self._reference))
            return None
        found = leaf_type(leaf)
        if found.kind != "enum" and (not found.is_numeric or is_tracer(leaf)):
            cause = f"{wanted.dtype} can't hold {show_value(leaf)}."
            faults.append(Fault(path, cause, f"Pass numbers that {self._reference} can hold."))
            return None
        if found.is_shaped and not is_numpy(leaf) and reading_fault(leaf, path) is None:
            leaf = to_numpy(leaf)  # `fit` casts only NumPy's arrays.
        array = fit(leaf, wanted, path, faults, self._reference)
        return None if array is None else np.asarray(array)


def is_bare(value: object) -> bool:
    return isinstance(value, int | float | complex) or is_array(value)


def _refuse_none(name: str, value: object) -> None:
    if value is None:
        raise tree_error((name,), "this is None.", "Only a first timestep may lack it.")


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None
