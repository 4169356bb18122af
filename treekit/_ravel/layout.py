"""`Layout`, `ravel` and `ravel_bytes`."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self

import jax
import numpy as np
from typing_extensions import TypeVar

from treekit._core.compat import is_tracer
from treekit._core.errors import Fault, raise_faults, tree_error, warn
from treekit._core.leaves import show_leaf
from treekit._core.nodes import stored
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import picker, plan
from treekit._core.paths import Path, show_value
from treekit._core.patterns import Selector, mark_leaves
from treekit._ravel import device, placement, ravelling, unravelling
from treekit._ravel.joining import joiner
from treekit._ravel.packing import bytes_per_element
from treekit._ravel.planning import plan_packing
from treekit._ravel.rest import Rest, hides_numbers
from treekit._ravel.specs import signatures

T = TypeVar("T", default=Any)
_LAYOUT = "the layout"


@jax.tree_util.register_static
class Layout(Generic[T]):
    """Where each of a tree's numbers lies in one vector, and the way there and back.

    >>> layout = tk.Layout({"b": jax.ShapeDtypeStruct((2,), "float32"), "w": jnp.zeros((2, 2))})
    >>> layout.size, layout.slices
    (6, {'b': slice(0, 2, None), 'w': slice(2, 6, None)})
    >>> layout(jnp.arange(6.0) < 3)["w"]
    Array([[ True, False], [False, False]], dtype=bool)

    It is planned from shapes and dtypes alone, with the options of `ravel`. It compares and
    hashes by value, passes into and out of `jit`, and may be shared between threads.
    """

    def __init__(
        self,
        like: T,
        dtype: Any = None,
        where: Selector | None = None,
        batch_dims: int = 0,
        pad_to: int = 1,
        *,
        registry: str = "auto",
    ) -> None:
        self._plan(like, dtype, where, batch_dims, pad_to, registry, as_bytes=False)

    def _plan(
        self,
        like: Any,
        dtype: Any,
        where: Selector | None,
        batch_dims: int,
        pad_to: int,
        registry: str,
        as_bytes: bool,
    ) -> Sequence[Any]:
        """Returns the leaves that go into the vector."""
        leaves, self._structure = plan(like, registry)
        found: list[Any] = signatures(leaves)
        wanted: Sequence[int] = range(len(leaves))
        if where is not None:
            wanted = [i for i, (_, mark) in enumerate(mark_leaves(like, where, registry)) if mark]
        self._picked = [index for index in wanted if found[index]]
        hidden = [index for index in wanted if not found[index] and hides_numbers(leaves[index])]
        raise_faults([_unreadable(self._structure.paths[i], leaves[i]) for i in hidden])
        if where is not None and not self._picked:
            cause = f"where={show_value(where)} picks no number."
            raise tree_error(None, cause, "List the leaves' names with to_flat(tree).")
        self._is_whole = where is None
        homes = {signature[0] for signature in found if signature} - {"python"}
        picked = self._pick(found)
        self._packing = plan_packing(
            picked,
            self._path_of,
            dtype=dtype,
            batch_dims=batch_dims,
            pad_to=pad_to,
            as_bytes=as_bytes,
            is_numpy=bool(homes) and "jax" not in homes,
        )
        others = sorted(set(range(len(leaves))).difference(self._picked))
        self._rest = Rest({index: leaves[index] for index in others}, batch_dims)
        self._checks_promotion = dtype is None and not as_bytes
        self._planned_leading: tuple[int, ...] = picked[0][1][:batch_dims] if picked else ()
        self._has_warned = False
        return self._pick(leaves)

    @property
    def size(self) -> int:
        """The vector's length, padding included."""
        return self._packing.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._packing.dtype

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        """Each leaf's place in the vector, by name."""
        names = self._pick(self._structure.names())
        return {name: cut for name, (cut, _) in zip(names, self._packing.cuts)}

    def locate(self, index: Any) -> tuple[Path, tuple[int, ...]]:
        """The leaf that `vector[index]` belongs to, and its index inside that leaf.

        >>> tk.Layout({"b": np.zeros(2), "w": np.zeros((2, 2))}).locate(4)
        (Path(('w',)), (1, 0))
        """
        packing, index = self._packing, operator.index(index)
        position, used = index + self.size if index < 0 else index, packing.offsets[-1]
        if not 0 <= position < used:
            where = "in the padding" if 0 <= position < self.size else "outside the vector"
            raise tree_error(None, f"index {index} is {where}.", f"Pass one below {used}.")
        leaf = bisect.bisect_right(packing.offsets, position) - 1
        spec, inside = packing.specs[leaf], position - packing.offsets[leaf]
        inside //= bytes_per_element(spec.dtype) if packing.as_bytes else 1
        return self._path_of(leaf), tuple(map(int, np.unravel_index(inside, spec.shape)))

    def ravel(self, tree: Any) -> Any:
        """The vector of another tree like the first, with any leading axes that its leaves share.

        Only the picked leaves are needed, so a filtered gradient serves.
        """
        leaves = self._structure.split(tree)
        faults: list[Fault] = []
        if leaves is None or type(None) in set(map(type, self._pick(leaves))):
            leaves, faults = match(self._structure, tree, "statics", _LAYOUT)
            absent = [index for index in self._picked if leaves[index] is ABSENT]
            faults = [missing(self._structure.paths[i], _LAYOUT) for i in absent] + faults
        if self._is_whole:
            faults += self._rest.changes(self._structure, leaves)
        raise_faults(faults)
        return self._ravel_leaves(self._pick(leaves))

    def unravel(self, flat: Any, cast: bool | None = None, rest: Any = None) -> T:
        """The tree that `flat`, of shape `[..., size]`, stands for.

        A vector of the layout's kind (bool, integer, float or complex) gives the original dtypes,
        and one of another kind gives leaves of its own dtype. `cast=True` or `False` forces the
        one or the other. `rest`, a tree like the original, supplies the arrays left out.
        """
        leaves = unravelling.unravel(self._packing, flat, cast, self._path_of)
        if self._rest.indices:
            leaves = self._in_tree_order(leaves + self._rest.leaves(self._structure, rest))
        return self._structure.unflatten(leaves)  # type: ignore[no-any-return]

    __call__ = unravel

    def compile(self) -> Self:
        """Compile now what a long loop would compile by itself later. Returns the layout."""
        packing, leading = self._packing, self._planned_leading
        if packing.jax_indices:
            sharding = packing.vector_sharding(leading)
            sharding = None if placement.is_abstract(sharding) else sharding
            zeros = device.put(np.zeros((*leading, self.size), self.dtype), sharding)
            if not is_tracer(zeros):  # inside a trace, the caller's jit does the compiling
                unravelling.stop_counting(packing, zeros)
                joiner(packing).calls_left = 0
                self._ravel_leaves(unravelling.unravel(packing, zeros, None, self._path_of))
        return self

    def _ravel_leaves(self, leaves: Sequence[Any]) -> Any:
        return ravelling.ravel(
            self._packing, leaves, self._path_of, self._checks_promotion, self._warn_once
        )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _path_of(self, position: int) -> Path:
        return self._structure.paths[self._picked[position]]

    @functools.cached_property
    def _pick(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        takes_all = len(self._picked) == len(self._structure.leaf_slots)
        return (lambda leaves: leaves) if takes_all else picker(self._picked)

    @functools.cached_property
    def _in_tree_order(self) -> Any:
        indices = [*self._picked, *self._rest.indices]
        return picker(sorted(range(len(indices)), key=indices.__getitem__))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self._packing, self._structure.digest()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self._packing == other._packing
            and self._picked == other._picked
            and self._checks_promotion == other._checks_promotion
            and self._structure.equals(other._structure)
            and self._rest.shapes == other._rest.shapes
            and same_static(self._rest.constants, other._rest.constants)
        )

    def __repr__(self) -> str:
        return f"Layout({len(self._picked)} leaves as {self.dtype}[{self.size}])"

    def __getstate__(self) -> dict[str, Any]:
        stored.store(self._structure, self._rest.constants)
        cached = ("slices", "_pick", "_in_tree_order", "_hash")
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__


def _unreadable(path: Path, leaf: Any) -> Fault:
    return Fault(
        path,
        f"this is {show_leaf(leaf)}, whose values can't go in a vector.",
        "Convert it to a NumPy or JAX array of numbers, register its class with JAX, or leave it "
        "out with where=.",
    )


def ravel(
    tree: T,
    dtype: Any = None,
    where: Selector | None = None,
    batch_dims: int = 0,
    pad_to: int = 1,
    *,
    registry: str = "auto",
) -> tuple[Any, Layout[T]]:
    """All of a tree's numbers in one vector, and the `Layout` that leads back.

    >>> flat, layout = tk.ravel({"w": jnp.ones(2), "step": jnp.int32(7)})
    >>> flat
    Array([7., 1., 1.], dtype=float32)
    >>> layout.unravel(flat * 2)
    {'w': Array([2., 2.], dtype=float32), 'step': Array(14, dtype=int32)}

    A value that promotion would change is an error, unless `dtype` asks for the cast. `where`
    picks leaves as `select` does. `batch_dims` leading axes stay apart, and `pad_to` pads the
    vector with zeros to a multiple.
    """
    return _ravel(tree, dtype, where, batch_dims, pad_to, registry, False)


def ravel_bytes(
    tree: T,
    where: Selector | None = None,
    batch_dims: int = 0,
    pad_to: int = 1,
    *,
    registry: str = "auto",
) -> tuple[Any, Layout[T]]:
    """Every bit of a tree in one uint8 vector, whatever its dtypes, and the `Layout` back.

    >>> buffer, layout = tk.ravel_bytes([jnp.int32(2**24 + 1), jax.random.key(0)])
    >>> buffer.shape, layout.unravel(buffer)[0]
    ((12,), Array(16777217, dtype=int32))
    """
    return _ravel(tree, None, where, batch_dims, pad_to, registry, True)


def _ravel(tree: Any, *options: Any) -> tuple[Any, Layout[Any]]:
    layout: Layout[Any] = object.__new__(Layout)
    leaves = layout._plan(tree, *options)
    if leaves and all(type(leaf) is jax.ShapeDtypeStruct for leaf in leaves):
        return jax.ShapeDtypeStruct((*layout._planned_leading, layout.size), layout.dtype), layout
    return layout._ravel_leaves(leaves), layout
