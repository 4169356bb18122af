"""`Layout`, `ravel` and `ravel_bytes`."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from typing_extensions import TypeVar

from treekit import _pickles
from treekit._core.compat import is_tracer
from treekit._core.dtypes import DType, PyTree
from treekit._core.errors import Fault, TreeError, nearest, raise_faults, tree_error
from treekit._core.leaves import LeafType, TypeKey, is_array, key_type, show_leaf, type_keys
from treekit._core.libraries import arrays_remedy
from treekit._core.nodes import stored
from treekit._core.nodes.matching import ABSENT, match, missing_leaves
from treekit._core.nodes.recent import recall
from treekit._core.nodes.statics import same_static, snapshot
from treekit._core.nodes.structure import Structure, flatten, picker
from treekit._core.paths import Path, show_path, show_value
from treekit._core.selection import Selector, pick
from treekit._ravel import device, filling, matrices, placement
from treekit._ravel.segments import (
    JAX_KINDS,
    Cache,
    Options,
    Rest,
    SegmentTable,
    read_options,
    segments_for,
)
from treekit._ravel.transfer import REFERENCE, to_leaves, to_vector, vector_uploader

T = TypeVar("T", default=Any)
Vector = Any
"""A NumPy or a JAX array, as the tree decides. A union would make every caller narrow it."""


@jax.tree_util.register_static
class Layout(Generic[T]):
    """Where each of a tree's numbers lies in one vector, and the way there and back.

    >>> layout = tk.Layout({"b": jax.ShapeDtypeStruct((2,), "float32"), "w": jnp.zeros((2, 2))})
    >>> layout.size, layout.slices
    (6, {'b': slice(0, 2, None), 'w': slice(2, 6, None)})
    >>> layout(jnp.arange(6.0) < 3)["w"]
    Array([[ True, False], [False, False]], dtype=bool)

    It needs only the shapes and dtypes of `like`, and takes the options of `ravel`. It compares
    and hashes by value, passes into and out of `jit`, and may be shared between threads.
    """

    __module__ = "treekit"  # the one name that a pickle holds
    _structure: Structure

    def __init__(
        self,
        like: T,
        dtype: DTypeLike | None = None,
        where: Selector | None = None,
        batch_dims: int = 0,
        pad_to: int = 1,
        *,
        registry: str = "auto",
        real: bool = False,
    ) -> None:
        options = read_options(dtype, batch_dims, pad_to, "real" if real else "numbers")
        self._lay_out(like, where, options, registry)

    def _lay_out(
        self, like: PyTree, where: Selector | None, options: Options, registry: str
    ) -> Sequence[object]:
        """Returns the leaves that go into the vector."""
        leaves, structure = recall(like, registry)
        wanted, repeats = None, structure.repeats
        found = None if where is None else pick(like, where, registry)
        if found is not None or repeats:  # a tied variable is in the vector once
            indices = range(len(leaves)) if found is None else found.indices
            wanted = tuple(sorted({repeats.get(index, index) for index in indices}))
        key = (keys := tuple(type_keys(leaves)), wanted, tuple(repeats), options)
        plan = _plans.get(key) or _plans.add(key, _Plan(leaves, keys, structure, wanted, options))
        self._structure, self._picked = structure, plan.picked
        self._segments, self._leading = plan.segments, plan.leading
        if found is not None and not self._picked:
            raise_faults(found.unmatched_faults("where"))
            cause = f"where={show_value(where)} picks no number."
            raise tree_error(None, cause, "List the leaves' names with to_flat(tree).")
        self._rest = Rest(plan.rest_shapes, {i: snapshot(leaves[i]) for i in plan.constants})
        self._is_whole = where is None
        self._is_promoted = options.dtype is None and options.encoding != "bytes"
        return self._pick(leaves)

    @property
    def size(self) -> int:
        """The vector's length, padding included."""
        return self._segments.size

    @property
    def dtype(self) -> DType:
        """The vector's dtype."""
        return self._segments.dtype

    @functools.cached_property
    def slices(self) -> dict[Any, slice]:
        """Each leaf's place in the vector, by name. A subtree's name or a `Path` works too.

        >>> layout = tk.Layout({"head": np.zeros(3), "body": {"b": np.zeros(2), "w": np.zeros(4)}})
        >>> layout.slices["body.w"], layout.slices["body"]
        (slice(2, 6, None), slice(0, 6, None))
        """
        names, paths = self._pick(self._structure.names()), self._pick(self._structure.paths)
        return _SlicesByName(names, paths, self._segments.cuts)

    def locate(self, index: Any) -> Any:
        """The leaf that `vector[index]` belongs to, and its index inside that leaf.

        >>> tk.Layout({"b": np.zeros(2), "w": np.zeros((2, 2))}).locate(4)
        (Path(('w',)), (1, 0))

        An array of indices gives a list of such pairs.
        """
        segments = self._segments
        if is_array(index) and not is_tracer(index) and index.dtype != bool:
            index = index.tolist()
        if isinstance(index, (list, tuple, range)):
            return [self.locate(item) for item in index]
        try:
            index = operator.index(index)
        except TypeError:
            cause = f"the index is {show_leaf(index) if is_array(index) else show_value(index)}."
            remedy = "Pass concrete integers. For a mask, those are np.flatnonzero(mask)."
            raise tree_error(None, cause, remedy) from None
        position, used = index + segments.size if index < 0 else index, segments.offsets[-1]
        if not 0 <= position < used:
            where = "in the padding" if 0 <= position < segments.size else "outside the vector"
            raise tree_error(None, f"index {index} is {where}.", f"Pass one below {used}.")
        leaf = bisect.bisect_right(segments.offsets, position) - 1
        shape = segments.shapes[leaf]
        inside = (position - segments.offsets[leaf]) // (segments.counts[leaf] // math.prod(shape))
        return self._path_of(leaf), tuple(map(int, np.unravel_index(inside, shape)))

    def ravel(self, tree: PyTree) -> Vector:
        """The vector of another tree like the first, with any leading axes that its leaves share.

        Only the picked leaves are needed, so a filtered gradient serves.
        """
        leaves = self._structure.split(tree)
        faults: list[Fault] = []
        if leaves is None or type(None) in set(map(type, self._pick(leaves))):
            leaves, faults = match(self._structure, tree, "statics", REFERENCE)
            paths = self._pick(self._structure.paths)
            faults = missing_leaves(paths, self._pick(leaves), REFERENCE) + faults
        if self._is_whole:
            faults += self._rest.changes(self._structure, leaves)
        raise_faults(faults)
        return self._join(self._pick(leaves))

    def unravel(self, flat: Vector, cast: bool | None = None, rest: PyTree = None) -> T:
        """The tree that `flat`, of shape `[..., size]`, stands for. `layout(flat)` is the same.

        A vector of the layout's kind (bool, integer, float or complex) gives the original dtypes,
        and one of another kind gives leaves of its own dtype. `cast=True` or `False` forces the
        one or the other. `rest`, a tree like the original, supplies the arrays left out.
        """
        leaves = to_leaves(self._segments, flat, cast, self._path_of)
        others = self._rest.leaves(self._structure, rest) if self._rest.indices else []
        tree: T = self._structure.unflatten(self._leaves(leaves, others))
        return tree

    __call__ = unravel

    def full(
        self,
        values: Mapping[Selector, ArrayLike],
        default: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Vector:
        """A vector with a value for each pattern, such as bounds, a mask or learning rates.

        >>> layout = tk.Layout({"dense": {"bias": jnp.zeros(2), "kernel": jnp.zeros((1, 2))}})
        >>> layout.full({"**.bias": 0.0}, default=1.0)
        Array([0., 0., 1., 1.], dtype=float32)

        A leaf gets the value of the first key that picks it, or else `default`. A value is a
        number, or an array that broadcasts to the leaf. Bools alone give a bool vector; other
        values give the layout's dtype if it is of their kind or a wider one. Padding is zero.

        With `real=True`, a complex leaf's two places get a complex value's two parts. A real
        value, such as a bound, goes in both.
        """
        repeats = self._structure.repeats
        chosen = filling.choose(self._opened, self._picked, values, default, repeats)
        return filling.vector(self._segments, chosen, dtype, self._path_of)

    def blocks(self, matrix: Vector) -> PyTree:
        """A `[size, size]` matrix as a tree of trees, like the result of `jax.hessian`.

        >>> layout = tk.Layout({"b": jnp.zeros(2), "w": jnp.zeros((3, 4))})
        >>> layout.blocks(jnp.eye(14))["w"]["b"].shape
        (3, 4, 2)

        Blocks keep the matrix's dtype and leading axes. Leaves outside the vector are `None`.
        """
        nones = [None] * len(self._rest.indices)
        rows = matrices.to_blocks(self._segments, matrix)
        return self._outline([self._outline(row, nones) for row in rows], nones)

    def matrix(self, trees: PyTree) -> Vector:
        """The `[size, size]` matrix of a tree of trees. It is the inverse of `blocks`.

        >>> params = {"a": jnp.ones(()), "b": jnp.ones(1)}
        >>> tk.Layout(params).matrix(jax.hessian(lambda p: p["a"] * p["b"].sum())(params))
        Array([[0., 1.], [1., 0.]], dtype=float32)
        """
        rows = matrices.find_blocks(self._structure, self._picked, trees)
        return matrices.from_blocks(self._segments, rows, self._path_of)

    def compile(self) -> Self:
        """Compile now what a long loop would compile by itself later. Returns the layout."""
        segments, leading = self._segments, self._leading
        if segments.jax_indices:
            vector_sharding = placement.concrete(segments.vector_sharding(leading))
            zeros = device.put(np.zeros((*leading, self.size), self.dtype), vector_sharding)
            if not is_tracer(zeros):  # inside a trace, the caller's jit does the compiling
                device.hot_cut(segments, leading, self.dtype, True, vector_sharding).calls_left = 0
                vector_uploader(segments, leading, vector_sharding).calls_left = 0
                self._join(to_leaves(segments, zeros, None, self._path_of))
                segments.pin()
        return self

    def _join(self, leaves: Sequence[object]) -> Vector:
        asked = not self._is_promoted and self._segments.encoding != "bytes"
        return to_vector(self._segments, leaves, self._path_of, asked)

    def _leaves(self, picked: Sequence[object], others: Sequence[object]) -> Sequence[object]:
        if self._structure.ties is not None:
            others = [*others, *[ABSENT] * len(self._structure.repeats)]
        return self._in_tree_order([*picked, *others]) if others else picked

    def _outline(self, picked: Sequence[object], others: Sequence[object]) -> PyTree:
        leaves = self._structure.join_ties(self._leaves(picked, others))
        return self._structure.fold_without_paths(leaves, lambda node, below: node.outline(below))

    @functools.cached_property
    def _opened(self) -> Structure:
        """The tree with a `ShapeDtypeStruct` for each array, for selectors to pick from."""
        struct = functools.cache(jax.ShapeDtypeStruct)
        picked = [struct(leaf.shape, leaf.dtype) for leaf in self._segments.types]
        others = [struct(shape, self.dtype) for shape in self._rest.shapes.values()]
        like = self._outline(picked, [*others, *self._rest.constants.values()])
        return flatten(like, self._structure.registry)[1]

    def _path_of(self, position: int) -> Path:
        return self._structure.paths[self._picked[position]]

    def _pick(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return leaves if len(leaves) == len(self._picked) else [leaves[i] for i in self._picked]

    @functools.cached_property
    def _in_tree_order(self) -> Callable[[Sequence[object]], Sequence[object]]:
        indices = [*self._picked, *self._rest.indices, *self._structure.repeats]
        return picker(sorted(range(len(indices)), key=indices.__getitem__))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self._segments.types, self.size, self._structure.digest()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self._segments is other._segments
            and self._picked == other._picked
            and self._is_promoted == other._is_promoted
            and self._structure.equals(other._structure)
            and self._rest.shapes == other._rest.shapes
            and same_static(self._rest.constants, other._rest.constants)
        )

    def __repr__(self) -> str:
        return f"Layout({len(self._picked)} leaves as {self.dtype}[{self.size}])"

    def __getstate__(self) -> dict[str, object]:
        """Builtins and dtypes. Shardings are left out, since they belong to one process."""
        segments = self._segments
        return {
            "version": stored.VERSION,
            "structure": stored.store(self._structure, self._rest.constants),
            "picked": self._picked,
            "leaves": [stored.store_dtypes(leaf[:4]) for leaf in segments.types],
            "vector": (segments.dtype, segments.size, segments.encoding, segments.is_numpy),
            "rest_shapes": self._rest.shapes,
            "options": (self._is_whole, self._is_promoted, self._leading),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if stored.pickled_version(state, stored.VERSION, "Layout") == 1:
            state = _pickles.layout_state(state)
        self._structure, constants = stored.restore(state["structure"])
        self._rest = Rest(state["rest_shapes"], constants)
        dtype, size, encoding, is_numpy = stored.restore_dtypes(state["vector"])
        types = tuple(LeafType(*stored.restore_dtypes(leaf)) for leaf in state["leaves"])
        self._segments = SegmentTable.of(types, dtype, size or 1, encoding, is_numpy)
        self._picked = state["picked"]
        self._is_whole, self._is_promoted, self._leading = state["options"]

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__


_plans = Cache()  # for a loop that drops each layout that it makes


class _Plan:
    """All of a layout that follows from its leaves' types. The lists are of leaves' indices."""

    def __init__(
        self,
        leaves: Sequence[object],
        keys: Sequence[TypeKey],
        structure: Structure,
        wanted: Sequence[int] | None,
        options: Options,
    ) -> None:
        types = list(map(key_type, keys))
        numeric = {t for t in set(types) if t.is_numeric and t.kind != "torch"}
        indices = range(len(types)) if wanted is None else wanted
        others = (i for i in indices if types[i] not in numeric)
        faults = [_unreadable(structure.paths[i], leaves[i], types[i]) for i in others]
        raise_faults(list(filter(None, faults)))
        self.picked = picked = [index for index in indices if types[index] in numeric]
        kinds = {leaf.kind for leaf in numeric} - {"number"}
        is_numpy, axes = bool(kinds) and not kinds & JAX_KINDS, options.batch_dims
        held = [types[index] for index in picked]
        self.segments = segments_for(held, options, is_numpy, lambda i: structure.paths[picked[i]])
        self.leading = held[0].shape[:axes] if held else ()
        rest = sorted(set(range(len(types))).difference(picked, structure.repeats))
        arrays = (i for i in rest if types[i] in numeric and types[i].is_shaped)
        self.rest_shapes = {index: types[index].shape[axes:] for index in arrays}
        self.constants = [index for index in rest if index not in self.rest_shapes]


class NoSuchSliceError(TreeError, KeyError):
    __str__ = TreeError.__str__


class _SlicesByName(dict[Any, slice]):
    """A dict of the leaves' slices, which also answers to the names of subtrees, and to paths."""

    def __init__(self, names: Sequence[str], paths: Sequence[Path], cuts: Sequence[slice]) -> None:
        super().__init__(zip(names, cuts))
        self._names, self._paths, self._cuts = names, paths, cuts

    @functools.cached_property
    def _leaves_under(self) -> dict[object, list[int]]:
        under: dict[object, list[int]] = {}
        for index, (name, path) in enumerate(zip(self._names, self._paths)):
            names = itertools.accumulate(name.split("."), "{}.{}".format)
            for prefix in {"", *names, *(path[:length] for length in range(len(path) + 1))}:
                under.setdefault(prefix, []).append(index)
        return under

    def __missing__(self, key: object) -> slice:
        path = Path(key if isinstance(key, tuple) else (key,))
        indices = self._leaves_under.get(key) or self._leaves_under.get(str(path))
        if indices and indices[-1] - indices[0] < len(indices):
            return slice(self._cuts[indices[0]].start, self._cuts[indices[-1]].stop)
        if indices:
            cause = "other leaves lie between the leaves of this name.\n  Pass a Path instead."
        else:
            cause = f"the vector has no such leaf or subtree.{nearest(str(path), self)}"
            cause += "\n  Use a key of layout.slices, or the start of one."
        raise NoSuchSliceError(f"{show_path(path)}: {cause}", path)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return dict, (dict(self),)


def _unreadable(path: Path, leaf: object, found: LeafType) -> Fault | None:
    """What is wrong with leaving a leaf in the layout, as functions and strings are."""
    is_text = getattr(found.dtype, "kind", None) in ("U", "S")
    if found.kind != "opaque_with_arrays" and (is_text or not found.is_shaped):
        return None
    what = f"a PyTorch tensor, {show_leaf(leaf)}" if found.kind == "torch" else show_leaf(leaf)
    remedy = "Convert it to a NumPy or JAX array of numbers."
    remedy = arrays_remedy(leaf) if found.kind == "opaque_with_arrays" else remedy
    cause = f"this is {what}, whose values can't go in a vector."
    return Fault(path, cause, f"{remedy} Or leave it out with where=.")


def ravel(
    tree: T,
    dtype: DTypeLike | None = None,
    where: Selector | None = None,
    batch_dims: int = 0,
    pad_to: int = 1,
    *,
    registry: str = "auto",
    real: bool = False,
) -> tuple[Vector, Layout[T]]:
    """All of a tree's numbers in one vector, and the `Layout` that leads back.

    >>> flat, layout = tk.ravel({"w": jnp.ones(2), "step": jnp.int32(7)})
    >>> flat
    Array([7., 1., 1.], dtype=float32)
    >>> layout.unravel(flat * 2)
    {'w': Array([2., 2.], dtype=float32), 'step': Array(14, dtype=int32)}

    A value that promotion would change is an error, unless `dtype` asks for the cast. `where`
    picks leaves as `select` does. `batch_dims` leading axes stay apart, and `pad_to` pads the
    vector with zeros to a multiple. With `real`, the vector is real: a complex number takes two
    places, its real part and then its imaginary part.
    """
    options = read_options(dtype, batch_dims, pad_to, "real" if real else "numbers")
    return _ravel(tree, where, options, registry)


def ravel_bytes(
    tree: T,
    where: Selector | None = None,
    batch_dims: int = 0,
    pad_to: int = 1,
    *,
    registry: str = "auto",
) -> tuple[Vector, Layout[T]]:
    """Every bit of a tree in one uint8 vector, whatever its dtypes, and the `Layout` back.

    >>> buffer, layout = tk.ravel_bytes([jnp.int32(2**24 + 1), jax.random.key(0)])
    >>> buffer.shape, layout.unravel(buffer)[0]
    ((12,), Array(16777217, dtype=int32))
    """
    return _ravel(tree, where, read_options(None, batch_dims, pad_to, "bytes"), registry)


def _ravel(
    tree: T, where: Selector | None, options: Options, registry: str
) -> tuple[Vector, Layout[T]]:
    layout: Layout[T] = object.__new__(Layout)
    leaves = layout._lay_out(tree, where, options, registry)
    if leaves and type(leaves[0]) is jax.ShapeDtypeStruct and len(set(map(type, leaves))) == 1:
        return jax.ShapeDtypeStruct((*layout._leading, layout.size), layout.dtype), layout
    return layout._join(leaves), layout
