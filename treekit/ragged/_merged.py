"""An array whose first axis has a traced length: what `repack` gives under `jit` for `(b t)`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import DType, PyTree
from treekit._core.errors import tree_error
from treekit.ragged import _offsets, _padded
from treekit.ragged._array import Ragged, RaggedOrArray, open_array
from treekit.ragged._known import is_traced
from treekit.ragged._offsets import Packed
from treekit.ragged._values import fill_value, where

_NO_AXIS = object()


@dataclasses.dataclass(eq=False)
class Merged:
    """It computes as a `Ragged` does, and its shape starts with None.

    Inside it is the one row of a `Ragged`, so the spare capacity stays out of every result.
    """

    whole: Ragged

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.whole.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def has_rows(self) -> bool:
        """Whether a ragged axis follows the first."""
        return isinstance(self.whole.values, Ragged)

    @property
    def values(self) -> RaggedOrArray:
        return self.whole.values.values if self.has_rows else self.whole.values

    def with_values(self, values: RaggedOrArray) -> Merged:
        inner = self.whole.values.with_values(values) if self.has_rows else values
        return Merged(self.whole.with_values(inner))

    @property
    def lengths(self) -> Merged:
        return Merged(self.whole.with_values(self.whole.values.lengths))

    @property
    def positions(self) -> Merged:
        return Merged(self.whole.positions)

    def to_padded(self, length: _offsets.Sizes = None, fill: ArrayLike = 0) -> jax.Array:
        """A dense array, whose first axis is filled up to the capacity too."""
        packed = open_array(self.whole)
        if not self.has_rows:
            filling = fill_value(fill, self.dtype, (), "fill")
            return where(_offsets.below(packed.used(), len(packed.values)), packed.values, filling)
        return _padded.to_padded(Packed(tuple(packed.tight()[1:]), packed.values), length, fill)

    def __getitem__(self, index: object) -> RaggedOrArray:
        key = index if isinstance(index, tuple) else (index,)
        return through(operator.getitem, self, (slice(None), *key))

    def _exact(self) -> RaggedOrArray:
        if is_traced(*jax.tree.leaves(self)):
            raise tree_error(
                None,
                f"the shape {self.shape} starts with a merged axis, whose length is traced, so a "
                "dense array would have spare rows.",
                "Use the methods of a Ragged, such as map, apply and mean, or split the axis again "
                "with repack. to_padded() gives a dense array, spare rows and all.",
            )
        return self.whole[0]

    def __len__(self) -> int:
        return len(self._exact())

    def __iter__(self) -> Iterator[RaggedOrArray]:
        yield from self._exact()

    def to_rows(self) -> list[RaggedOrArray]:
        exact = self._exact()
        return exact.to_rows() if self.has_rows else list(exact)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Any:
        return np.array(self._exact(), dtype)

    def __jax_array__(self) -> object:
        return self.whole.__jax_array__()

    __array_priority__ = Ragged.__array_priority__


jax.tree_util.register_dataclass(Merged, ["whole"], [])


def through(function: Callable[..., PyTree], /, *arguments: PyTree, **options: PyTree) -> PyTree:
    """`function` on the wholes of the `Merged` arguments, with its results' first axis dropped."""

    def drop(leaf: object) -> object:
        if isinstance(leaf, Ragged):
            return Merged(leaf)
        # A dense result of `apply`, such as a layer's state, has no such axis.
        return leaf[0] if isinstance(leaf, jax.Array) and function is not Ragged.apply else leaf

    return jax.tree.map(drop, function(*map(_whole, arguments), **options), is_leaf=_is_array)


def _whole(argument: PyTree) -> PyTree:
    if isinstance(argument, Merged):
        return argument.whole
    if not any(isinstance(leaf, Merged) for leaf in jax.tree.leaves(argument, _is_array)):
        return argument
    return jax.tree.map(_whole, argument, is_leaf=_is_array)


def _is_array(node: object) -> bool:
    return isinstance(node, Merged | Ragged)


def shifted(axis: Any, ndim: int) -> Any:
    """An axis of a `Merged`, or several, as those of its whole."""
    if axis is None:
        return tuple(range(1, ndim + 1))
    if isinstance(axis, tuple | list):
        return tuple(shifted(each, ndim) for each in axis)
    return axis + 1 if axis >= 0 else axis if axis >= -ndim else axis - 1


def _delegate(name: str) -> Callable[..., PyTree]:
    return lambda *arguments, **options: through(getattr(Ragged, name), *arguments, **options)


def _delegate_along(name: str) -> Callable[..., PyTree]:
    def method(self: Merged, axis: Any = _NO_AXIS, *more: PyTree, **options: PyTree) -> PyTree:
        if axis is _NO_AXIS:  # As for the Ragged, or the dense array, that it is outside jit.
            axis = 1 if self.has_rows else None if self.ndim > 1 else 0
        if axis is None and name.startswith("arg"):
            return getattr(self.whole, name)(None, *more, **options)
        return through(getattr(Ragged, name), self, shifted(axis, self.ndim), *more, **options)

    return method


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_OPERATORS = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "bool"]
for _name in [
    *["map", "apply", "scan", "astype", "filter", "first", "last", "reverse"],
    *(f"__{side}{name}__" for name in [*_ARITHMETIC, "matmul"] for side in ("", "r")),
    *(f"__{name}__" for name in _OPERATORS),
]:
    setattr(Merged, _name, _delegate(_name))
for _name in [
    *["sum", "mean", "max", "min", "argmax", "argmin", "var", "std"],
    *["logsumexp", "softmax", "cumsum"],
]:
    setattr(Merged, _name, _delegate_along(_name))
