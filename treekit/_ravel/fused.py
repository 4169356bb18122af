"""`fuse` and `Fused`."""

from __future__ import annotations

import copy
import copyreg
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

import jax
from jax.typing import ArrayLike, DTypeLike
from typing_extensions import TypeVar

from treekit._core.dtypes import PyTree, canonical
from treekit._core.errors import raise_faults
from treekit._core.leaves import LeafType, classify, is_shaped, show_leaf
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import capture
from treekit._core.paths import show_value
from treekit._core.selection import Selector, pick
from treekit._ravel import buffers, filling
from treekit._ravel.fusion import Fusion
from treekit._ravel.segments import requested_dtype

T = TypeVar("T", default=Any)


class Fused(Generic[T]):
    """A tree whose small leaves share a few buffers. `fuse` makes one.

    It is a pytree of those buffers and of the leaves that stayed as they were, so `jit`, `grad`,
    `vmap`, `scan`, optax and `jax.tree.map` take it as it is. treekit's checkpoints, `describe`
    and `diff` see the original leaves, under their own names.
    """

    __module__ = "treekit"  # the one name that a pickle holds
    __slots__ = ("__weakref__", "_arrays", "_fusion")
    _arrays: dict[str, Any]
    _fusion: Fusion

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError("Make a Fused with tk.fuse(tree).")

    @property
    def _children(self) -> list[Any]:
        return [self._arrays[name] for name in self._fusion.names]

    def unfuse(self) -> T:
        """The original tree, exactly. It is cheap inside `jit`, and differentiable.

        >>> fused = tk.fuse({"b": jnp.zeros(2), "w": jnp.ones(1)})
        >>> jax.tree.map(lambda x: x + 1, fused).unfuse()
        {'b': Array([1., 1.], dtype=float32), 'w': Array([2.], dtype=float32)}

        Leaves take their buffer's dtype, and any leading axes that `vmap` or `scan` gave it.
        """
        fusion = self._fusion
        leaves = dict(fusion.constants)
        for number, (buffer, child) in enumerate(zip(fusion.buffers, self._children)):
            parts = buffers.cut(fusion, number, child) if buffer.shapes else (child,)
            leaves.update(zip(buffer.indices, parts))
        tree: T = fusion.structure.unflatten([leaves[index] for index in range(len(leaves))])
        return tree

    def full(
        self,
        values: Mapping[Selector, ArrayLike],
        default: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Fused[T]:
        """A `Fused` like this one with a value for each pattern, such as a mask or learning rates.

        >>> fused = tk.fuse({"bias": jnp.ones(2), "kernel": jnp.ones(1)})
        >>> fused.full({"bias": 0.0}, default=0.1).unfuse()
        {'bias': Array([0., 0.], dtype=float32), 'kernel': Array([0.1], dtype=float32)}

        Keys and values are as in `Layout.full`, and each buffer chooses its dtype in that way.
        """
        fusion, types = self._fusion, classify(self._children)
        numbers = [number for number, child in enumerate(types) if child.is_numeric]
        indices = sorted(index for number in numbers for index in fusion.buffers[number].indices)
        children = list(self._children)
        for number in numbers:
            children[number] = jax.ShapeDtypeStruct(types[number].shape, types[number].dtype)
        like = _assemble(fusion, children).unfuse()
        chosen = dict(
            zip(indices, filling.choose(like, fusion.structure, indices, values, default))
        )
        kind = filling.widest_kind(list(chosen.values()))
        for number in numbers:
            child, buffer = types[number], fusion.buffers[number]
            is_numpy = child.kind in ("numpy", "numpy scalar")
            usual = child.dtype if is_numpy else canonical(child.dtype)
            target = filling.dtype_for(kind, usual, is_numpy) if dtype is None else dtype
            parts = filling.broadcast(
                [chosen[index] for index in buffer.indices],
                buffer.shapes or [child.shape],
                requested_dtype(target, is_numpy),
                [fusion.structure.paths[index] for index in buffer.indices],
            )
            array = filling.join(parts) if buffer.shapes else parts[0]
            children[number] = filling.like(array, child, is_numpy)
        return _assemble(fusion, children)

    def __treekit_view__(self) -> tuple[T, Callable[[T], Fused[T]]]:
        return self.unfuse(), functools.partial(_fuse_like, self._fusion)

    def __contains__(self, key: object) -> bool:
        """Whether the tree has this key at its top. Flax's `TrainState` asks that of its params."""
        return any(path[:1] == (key,) for path in self._fusion.structure.paths)

    def __repr__(self) -> str:
        arrays = self._children if isinstance(self._arrays, dict) else [self._arrays]
        shown = ", ".join(show_leaf(x) if is_shaped(x) else show_value(x) for x in arrays[:6])
        more = f" and {len(arrays) - 6} more" if len(arrays) > 6 else ""
        return f"Fused({self._fusion.structure.leaf_count} leaves as {shown}{more})"

    def __getstate__(self) -> dict[str, object]:
        return self._fusion.store() | {"children": self._children}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fusion = Fusion.restore(state)
        self._arrays = dict(zip(self._fusion.names, state["children"]))

    def __copy__(self) -> Fused[T]:
        return _assemble(self._fusion, self._children)

    def __deepcopy__(self, memo: dict[int, object]) -> Fused[T]:
        return _assemble(self._fusion, copy.deepcopy(self._children, memo))


def _assemble(fusion: Fusion, children: Iterable[object]) -> Fused[Any]:
    return _unflatten(fusion, [dict(zip(fusion.names, children))])


def _unflatten(fusion: Fusion, children: Iterable[Any]) -> Fused[Any]:
    fused: Fused[Any] = object.__new__(Fused)
    fused._fusion, (fused._arrays,) = fusion, children
    return fused


# Always one child, or JAX would report unlike trees by their numbers of children, and name no leaf.
jax.tree_util.register_pytree_with_keys(
    Fused,
    lambda fused: ([(jax.tree_util.GetAttrKey("arrays"), fused._arrays)], fused._fusion),
    _unflatten,
    lambda fused: ((fused._arrays,), fused._fusion),
)


def _pickle_fusion(fusion: Fusion) -> tuple[Callable[..., Fusion], tuple[object]]:
    """A treedef or a `Layout` may hold one. It goes inside a `Fused`, whose name is public."""
    return operator.attrgetter("_fusion"), (_assemble(fusion, [None] * len(fusion.buffers)),)


copyreg.pickle(Fusion, _pickle_fusion)


def fuse(tree: T, where: Selector | None = None, *, registry: str = "auto") -> Fused[T]:
    """A pytree of a few arrays that stands for `tree`, so that a step has far fewer to handle.

    An optimiser that works leaf by leaf, such as LAMB, Adafactor or Muon, would see a whole
    buffer as one leaf and silently compute something else. Fuse for those that work element by
    element, such as SGD, Adam and clipping by the global norm, or leave leaves out with `where`.

    >>> fused = tk.fuse({"b": jnp.zeros(2), "w": jnp.ones((2, 2)), "step": jnp.int32(0)})
    >>> fused
    Fused(3 leaves as float32[6], int32[])
    >>> fused.unfuse()["w"].shape
    (2, 2)

    Leaves of up to 16,384 elements share one buffer for each dtype and device. Larger leaves,
    sharded ones, Python numbers and any that `where` doesn't pick stay as they are. Functions
    and strings become static data. A NumPy tree is fused on the host.
    """
    leaves, structure = capture(tree, registry)
    may_fuse = [True] * len(leaves)
    if where is not None:
        picked = pick(tree, where, structure.registry)
        raise_faults(picked.idle_faults("where", of_predicates=False))
        may_fuse = picked.marks
    if "flax.serialization" in sys.modules:
        _teach_flax()
    types = classify(leaves)
    return _join_all(Fusion.of(structure, leaves, types, may_fuse), leaves, types)


def _join_all(fusion: Fusion, leaves: Sequence[object], types: Sequence[LeafType]) -> Fused[Any]:
    return _assemble(
        fusion,
        [
            buffers.join(fusion, number, leaves, types)
            if buffer.shapes
            else leaves[buffer.indices[0]]
            for number, buffer in enumerate(fusion.buffers)
        ],
    )


def _fuse_like(fusion: Fusion, tree: PyTree) -> Fused[Any]:
    """`tree`, fused as the original was."""
    leaves = fusion.structure.split(tree)
    if leaves is None:
        leaves, faults = match(fusion.structure, tree, "names", "the Fused", subtrees=True)
        absent = [path for path, leaf in zip(fusion.structure.paths, leaves) if leaf is ABSENT]
        raise_faults([*faults, *(missing(path, "the Fused") for path in absent)])
    constants = {index: leaves[index] for index in fusion.constants}
    if not same_static(constants, fusion.constants):  # a function or a string was replaced
        return fuse(tree)
    return _join_all(fusion, leaves, classify(leaves))


@functools.cache
def _teach_flax() -> None:
    """Flax's serialization has a registry of its own, in which a `TrainState` looks for params."""
    flax = sys.modules["flax.serialization"]
    flax.register_serialization_state(
        Fused,
        lambda fused: flax.to_state_dict(fused.unfuse()),
        lambda fused, state: _fuse_like(fused._fusion, flax.from_state_dict(fused.unfuse(), state)),
        override=True,
    )
