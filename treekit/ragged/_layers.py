"""Calls a layer on all the elements at once, once a copy has shown that it doesn't mix them.

A layer with state must be called once, and outside any trace of ours. So it is a copy that is
traced, and the copy has its own Flax modules.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treekit._core import libraries
from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError, tree_error
from treekit._core.objects import global_names
from treekit.ragged._dataflow import PROBE_SIZE, fingerprints, first_mixing, reads_places, trace
from treekit.ragged._elementwise import parameter, with_harmless_spare
from treekit.ragged._host import Padding, bucket, on_host
from treekit.ragged._offsets import Packed, below
from treekit.ragged._values import where

_Layer = Callable[..., PyTree]


def apply(
    layer: _Layer,
    packed: Packed,
    columns: Sequence[PyTree],
    options: Mapping[str, object],
    as_ragged: Callable[[jax.Array], object],
) -> PyTree:
    """What `layer` gives for `columns`, with each array of elements passed to `as_ragged`."""
    count = len(packed.values)
    elements = Padding(count, bucket(count) if on_host(*jax.tree.leaves(columns)) else count)
    columns = jax.tree.map(elements.extend, columns)
    mask = None if "mask" in options else parameter(layer, "mask")
    is_masked = mask is not None and mask.default is mask.empty
    mixing, shapes = _probe(layer, columns, options, is_masked)
    if mixing and mask and not is_masked:  # LayerNorm takes a mask too, but has no need of one.
        is_masked = True
        mixing, shapes = _probe(layer, columns, options, is_masked)
    if mixing:
        raise tree_error(
            None,
            f"the layer mixes elements, by {mixing}, so the spare capacity would reach its result.",
            "Pass the mask on to what needs it: r.apply(lambda x, mask: norm(x, mask=mask)). Use "
            "attention or scan along a row, and map for a function of one element.",
        )
    in_use = below(packed.used(), elements.size)
    columns = jax.tree.map(lambda values: with_harmless_spare(values, in_use, 0), columns)
    if is_masked:
        options = {**options, "mask": jnp.expand_dims(in_use, range(1, packed.values.ndim))}
    leaves, structure = jax.tree.flatten(layer(*columns, **options))
    results = [
        as_ragged(elements.cut(where(in_use, leaf))) if _has_elements(shape) else leaf
        for leaf, shape in zip(leaves, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, results)


def _has_elements(shape: tuple[int, ...]) -> bool:
    if any(size and size % PROBE_SIZE == 0 for size in shape[shape[:1] == (PROBE_SIZE,) :]):
        cause = "the layer returns an array whose first axis is not the elements'."
        raise tree_error(None, cause, "Return one entry for each element, as [capacity, ...].")
    return shape[:1] == (PROBE_SIZE,)


def _probe(
    layer: _Layer, columns: Sequence[PyTree], options: Mapping[str, object], is_masked: bool
) -> tuple[str | None, list[tuple[int, ...]]]:
    """How a copy of `layer` mixes elements, if it does, and the shapes of what it returns."""
    shapes: dict[int, list[tuple[int, ...]]] = {}

    def call(columns: Sequence[PyTree], *mask: jax.Array) -> list[jax.Array]:
        def run() -> None:
            copy, given = _copied((layer, dict(options)), {})
            leaves.extend(jax.tree.leaves(copy(*columns, **given, **dict(zip(["mask"], mask)))))

        leaves: list[object] = []
        libraries.call_outside_linen(run)
        shapes[len(columns[0])] = [getattr(leaf, "shape", ()) for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def trace_at(size: int) -> Any:
        probes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), columns
        )
        mask = jax.ShapeDtypeStruct((size, *[1] * (columns[0].ndim - 1)), bool)
        try:
            return trace(call, [probes, *[mask] * is_masked])[0]
        except TreeError:
            raise
        except Exception as error:
            raise tree_error(
                None,
                f"a copy of the layer, traced on {size} elements to see whether it mixes them, "
                f"raised {type(error).__name__}: {error}",
                "Pass the layer itself, and any array that has an entry for each element as a "
                "further Ragged: r.apply(layer, other). For a layer of one element, as Equinox's "
                "are, use map.",
            ) from error

    def differs_at(size: int) -> bool:
        """Python may do anything with len(x). What differs at one size too, each call draws."""
        lost = fingerprints(traced, size) - fingerprints(trace_at(size), size)
        return bool(lost and lost & fingerprints(trace_at(PROBE_SIZE), size))

    traced = trace_at(PROBE_SIZE)
    if mixing := first_mixing(traced, is_masked):
        return mixing, []
    if reads_places(traced) or any(map(differs_at, {2, max(len(columns[0]), 2)})):
        raise tree_error(
            None,
            "the layer depends on len(x) or arange(len(x)), which count through all the rows "
            "and the spare capacity.",
            "Pass each element's place in its row: r.apply(layer, r.positions). For the number of "
            "elements, take a mask argument and use mask.sum().",
        )
    return None, shapes[PROBE_SIZE]


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A callable with all the state that it can be seen to reach. Arrays are shared."""

    def copy(item: object) -> Any:
        return _copied(item, copies)

    def keep(new: Any) -> Any:  # before it is filled, as it may hold itself
        return copies.setdefault(id(value), new)

    cls: Any = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if (layer := libraries.flax_copy(value)) is not None:
        return keep(layer)
    if cls is tuple:
        return tuple(map(copy, value))
    if cls is functools.partial:
        return cls(copy(value.func), *copy(value.args), **copy(value.keywords))
    if cls is types.MethodType:
        return cls(copy(value.__func__), copy(value.__self__))
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__
    if cls is list:
        keep([]).extend(map(copy, value))
    elif cls is dict:
        keep({}).update({key: copy(item) for key, item in value.items()})
    elif is_plain and callable(value) and not _is_a_librarys(cls):
        vars(keep(object.__new__(cls))).update({key: copy(x) for key, x in vars(value).items()})
    elif cls is types.FunctionType and not _is_a_librarys(value):
        cells, scope = value.__closure__ or (), dict(value.__globals__)
        new = keep(cls(value.__code__, scope, closure=tuple(types.CellType() for _ in cells)))
        new.__defaults__, new.__kwdefaults__ = copy(value.__defaults__), copy(value.__kwdefaults__)
        for cell, old in zip(new.__closure__ or (), cells):
            if old != types.CellType():  # A variable may not have its value yet.
                cell.cell_contents = copy(old.cell_contents)
        scope.update({n: copy(scope[n]) for n in global_names(value.__code__) if n in scope})
    return copies.get(id(value), value)


def _is_a_librarys(value: Any) -> bool:
    """Whether a function or class is from a package that keeps no layer's state."""
    package = (value.__module__ or "").partition(".")[0]
    return package in ("jax", "numpy", "flax", "equinox", "optax", "treekit")
