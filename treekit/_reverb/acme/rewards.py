"""Rewards and discounts, held against their specs by name before Acme writes them by position."""

from __future__ import annotations

from typing import Any

import numpy as np

from treekit._convert.builtins import to_builtins
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, fit_number, is_array
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._core.nodes.structure import flatten
from treekit._core.paths import show_value

Shape = tuple[int, ...]


class Numbers:
    """The names, shapes and dtypes of a reward or a discount, from a nest of specs or arrays."""

    def __init__(self, name: str, specs: Any, leading: int = 0) -> None:
        self.name = name
        leaves, self._structure = flatten(specs)
        self.shapes = [tuple(leaf.shape)[leading:] for leaf in leaves]
        self._dtypes = [np.dtype(getattr(x.dtype, "as_numpy_dtype", x.dtype)) for x in leaves]

    @classmethod
    def like(cls, name: str, value: Any) -> Numbers:
        """For where no spec is known."""
        if value is None:
            raise tree_error((name,), "this is None.", "Only a first timestep may lack it.")
        leaves, structure = flatten(to_builtins(value))
        return cls(name, structure.unflatten([np.asarray(leaf) for leaf in leaves]))

    def cast(self, value: Any, *, spread: bool = False, against: list[Shape] | None = None) -> Any:
        """`value` in the specs' nest and dtypes. Floats round, and other numbers must be exact.

        With `spread`, one number or array serves for every leaf. A leaf may have any shape that
        gives its spec's when broadcast `against` the one listed for it.
        """
        if value is None:
            raise tree_error((self.name,), "this is None.", "Only a first timestep may lack it.")
        paths, reference = self._structure.paths, f"the {self.name}_spec"
        faults: list[Fault] = []
        if spread and is_bare(value):
            found = [value] * len(paths)
        else:
            leaves, faults = match(self._structure, value, reference=reference)
            found = list(leaves)
        arrays = []
        for index, (path, leaf) in enumerate(zip(paths, found)):
            shape, dtype = self.shapes[index], self._dtypes[index]
            if leaf is ABSENT:
                faults.append(missing(path, reference))
            elif (array := _in_dtype(leaf, dtype)) is None:
                cause = f"{dtype} can't hold {show_value(leaf)}."
                faults.append(Fault(path, cause, f"Pass numbers that {reference} can hold."))
            elif array.shape == shape:
                arrays.append(array)
            elif against and _broadcast(array.shape, against[index]) == shape:
                arrays.append(np.broadcast_to(array, shape).copy())
            else:
                cause = f"the shape is {array.shape}, but {reference} has {shape}."
                faults.append(Fault(path, cause, "Give it that shape."))
        raise_faults([fault._replace(path=(self.name, *(fault.path or ()))) for fault in faults])
        return self._structure.unflatten(arrays)

    def cast_or_fill(self, value: Any) -> Any:
        """dm_env's helpers make a discount of one Python float, whatever the spec."""
        scalar = is_bare(value) and not np.ndim(value)
        return self.cast(value, spread=True, against=self.shapes if scalar else None)


def is_bare(value: Any) -> bool:
    return isinstance(value, (int, float, complex)) or is_array(value)


def _in_dtype(leaf: Any, dtype: Any) -> Any:
    array = np.asarray(leaf)
    if dtype_kind(array.dtype) == "other":
        return None
    if array.dtype == dtype:
        return array
    items = [fit_number(item, dtype) for item in array.ravel().tolist()]
    if any(item is None for item in items):
        return None
    return np.array(items, dtype).reshape(array.shape)


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None
