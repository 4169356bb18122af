"""`fuse` and `Fused`."""

from __future__ import annotations

import copy
import copyreg
import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, NoReturn

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike
from typing_extensions import TypeVar

from treekit._core import libraries
from treekit._core.compat import is_tracer
from treekit._core.dtypes import PyTree
from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import (
    is_code,
    is_deleted,
    is_shaped,
    key_type,
    reading_fault,
    show_array,
    show_leaf,
    type_keys,
)
from treekit._core.nodes import stored
from treekit._core.nodes.recent import recall
from treekit._core.nodes.structure import Structure, capture, flatten
from treekit._core.nodes.walker import walk
from treekit._core.paths import Path, show_value
from treekit._core.selection import Selector, pick
from treekit._fuse.form import Form
from treekit._fuse.packing import Buffers, Packing, is_small
from treekit._fuse.stored import Buffered, Pickled, buffers_of
from treekit._ravel import filling

T = TypeVar("T", default=Any)
MARK = "treekit.fused"
"""The name that a traced `fuse` gives its leaves, by which `tk.jit` knows them in a loop."""
_PICKLE_VERSION = 2


class _Lent(NamedTuple):
    """A tree whose nodes the user may hold and change, and what it last was."""

    tree: PyTree
    leaves: Sequence[object]
    structure: Structure


class Fused(Generic[T]):
    """A tree whose small leaves share a few buffers, on which `tk.jit` computes. `fuse` makes one.

    To JAX, optax, Orbax and treekit it has the tree's own leaves, with their paths. Indexing it,
    iterating over it, calling it and reading its attributes all reach the tree.
    """

    __module__ = "treekit"  # the one name that a pickle holds
    __slots__ = ("__weakref__", "_children", "_form", "_fusion", "_leaves", "_lent", "_packed")
    _form: Form
    _children: tuple[object, ...] | None  # None until someone looks inside the buffers
    _packed: Buffers | None
    _leaves: Sequence[object] | None  # those that `_packed` holds
    _lent: _Lent | None
    _fusion: Any  # where a pickled Layout or treedef finds its static data, by a public name

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError("Make a Fused with tk.fuse(tree).")

    def unfuse(self) -> T:
        """The tree itself, exactly. Inside `jit` this costs nothing.

        >>> fused = tk.fuse({"b": jnp.zeros(2), "w": jnp.ones(1)})
        >>> jax.tree.map(lambda x: x + 1, fused).unfuse()
        {'b': Array([1., 1.], dtype=float32), 'w': Array([2.], dtype=float32)}
        """
        leaves, treedef = _flatten(self)
        tree: T = self._form.tree(leaves, treedef)
        return tree

    def full(
        self,
        values: Mapping[Selector, ArrayLike],
        default: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Fused[T]:
        """A `Fused` like this one with a value for each pattern, such as learning rates.

        >>> fused = tk.fuse({"bias": jnp.ones(2), "kernel": jnp.ones(1)})
        >>> fused.full({"bias": 0.0}, default=0.1).unfuse()
        {'bias': Array([0., 0.], dtype=float32), 'kernel': Array([0.1], dtype=float32)}

        Keys and values are as in `Layout.full`, and each leaf chooses its dtype in that way.
        """
        filled = filling.tree(self, values, default, dtype)
        return filled  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        node = None if name.startswith("_") else self._form.node
        # Tools probe for attributes, which is no reason to cut the buffers.
        if node is None or (node.type in (dict, list, tuple) and not hasattr(node.type, name)):
            raise AttributeError(f"A Fused has no attribute {name!r}. Its tree is .unfuse().")
        return getattr(_lend(self), name)

    def __getitem__(self, key: Any) -> Any:
        return _lend(self)[key]

    def __setitem__(self, key: Any, value: object) -> None:
        _lend(self)[key] = value

    def __delitem__(self, key: Any) -> None:
        del _lend(self)[key]

    def __or__(self, other: Any) -> Any:
        return _lend(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | _lend(self)

    def __iter__(self) -> Iterator[Any]:
        tree: Iterable[Any] = _lend(self)
        return iter(tree)

    def __len__(self) -> int:
        return len(_lend(self))

    def __bool__(self) -> bool:
        return bool(self._form.keys)

    def __contains__(self, key: object) -> bool:
        """Whether the tree has this key at its top. Flax's `TrainState` asks that of its params."""
        _update(self)
        return self._form.node is not None and key in self._form.node.keys

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Flax asks `isinstance` whether its variables are a dict, or a `State`."""
        node = self._form.node
        return node.type if node is not None and issubclass(node.type, Mapping) else type(self)

    def __repr__(self) -> str:
        leaves, treedef = _flatten(self)
        shown = []
        for indices, shapes in _packing(self, leaves, treedef).buffers:
            first = leaves[indices[0]]
            if shapes:
                shown.append(show_array([sum(map(math.prod, shapes))], first.dtype))
            else:
                shown.append(show_leaf(first) if is_shaped(first) else show_value(first))
        more = f" and {len(shown) - 6} more" if len(shown) > 6 else ""
        arrays = f" as {', '.join(shown[:6])}{more}" if shown else ""
        return f"Fused({len(leaves)} leaves{arrays})"

    def __reduce__(self) -> tuple[object, ...]:
        form, leaves = _recapture(self, self.unfuse())
        return object.__new__, (Fused,), _state(form) | {"leaves": leaves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = stored.pickled_version(state, _PICKLE_VERSION, "Fused")
        structure, by_index = stored.restore(state["structure"])
        constants = {structure.paths[index]: value for index, value in by_index.items()}
        form = Form(structure, constants, frozenset(map(Path, state.get("unpicked", ()))))
        leaves, self._fusion = state.get("leaves"), form
        if version == 1:
            self._fusion = Buffered(Fused, assemble, form, state | {"children": ()})
            if any(child is not None for child in state["children"]):
                leaves = self._fusion.cut(state["children"])
        assemble(form, () if leaves is None else form.children(leaves), into=self)
        if form.is_callable:  # a pickle names only the public class
            vars(object)["__class__"].__set__(self, CallableFused)

    def __copy__(self) -> Fused[T]:
        return assemble(self._form, self._form.unflatten(*_flatten(self)))

    def __deepcopy__(self, memo: dict[int, object]) -> Fused[T]:
        leaves, treedef = _flatten(self)
        return assemble(self._form, self._form.unflatten(copy.deepcopy(leaves, memo), treedef))


class CallableFused(Fused[Any]):
    """optax calls a mask that is callable, so a `Fused` is callable only if its tree is."""

    __slots__ = ()

    def __call__(self, *arguments: object, **options: object) -> Any:
        return _lend(self)(*arguments, **options)


def fuse(tree: T, where: Selector | None = None, *, registry: str = "auto") -> Fused[T]:
    """`tree` with its small leaves in a few buffers, so that a step under `tk.jit` is faster.

    >>> fused = tk.fuse({"b": jnp.zeros(2), "w": jnp.ones((2, 2)), "step": jnp.int32(0)})
    >>> fused
    Fused(3 leaves as float32[6], int32[])
    >>> fused["w"].shape, len(jax.tree.leaves(fused))
    ((2, 2), 3)

    Leaves of up to 16,384 elements share one buffer for each dtype and device. Larger leaves,
    sharded ones, Python numbers and any that `where` doesn't pick stay as they are. Functions
    and strings beside numbers become static data. A NumPy tree is fused on the host.
    """
    if isinstance(tree, Fused):
        tree = tree.unfuse()
    leaves, structure = recall(tree, registry)
    classes = structure.classes.union(map(type, leaves))
    if any(map(libraries.is_nnx_object_class, classes)):
        _refuse_nnx_object(tree, registry)
    keys, unpicked = type_keys(leaves), set()
    types = list(map(key_type, set(keys)))
    present = {leaf.kind for leaf in types}
    if "jax" in present and any(map(is_deleted, leaves)):
        pairs = zip(leaves, structure.paths)
        raise_faults([f for x, path in pairs if is_deleted(x) and (f := reading_fault(x, path))])
    if where is not None:
        picked = pick(tree, where, structure.registry)
        raise_faults(picked.unmatched_faults("where", of_predicates=False))
        unpicked = {path for path, mark in zip(structure.paths, picked.marks) if not mark}
    if "flax.serialization" in sys.modules:
        _teach_flax()
    # Without a number it is a tree of labels, which must keep its leaves to match the parameters'.
    code = {"text", "function"} if any(leaf.is_numeric for leaf in types) else {"function"}
    constants = {}
    if present & code:
        marks = [key_type(key).kind in code for key in keys]
        constants = dict(itertools.compress(zip(structure.paths, leaves), marks))
        leaves = [leaf for leaf, is_constant in zip(leaves, marks) if not is_constant]
    if "tracer" in present:
        is_marked = [is_tracer(leaf) and is_small(leaf.shape, leaf.dtype) for leaf in leaves]
        leaves = [checkpoint_name(x, MARK) if mark else x for x, mark in zip(leaves, is_marked)]
    form = Form(structure, constants, unpicked)
    form.learn_treedef(tree, leaves)
    if form.treedef is None or unpicked:
        packed = pack(assemble(form, form.children(leaves)))
    else:
        packing = Packing(form.treedef, keys)
        packed = Buffers((form, packing), packing.join(leaves))
    # It keeps only the buffers, so that donating it leaves the caller's small arrays alone.
    has_buffers = packed.packing.has_buffers
    return from_buffers(packed) if has_buffers else assemble(form, form.children(leaves))


def _refuse_nnx_object(tree: PyTree, registry: str) -> NoReturn:
    node = next(x for x in walk(tree, registry=registry) if libraries.is_nnx_object(x.value))
    raise tree_error(
        node.path,
        f"this {type(node.value).__name__} changes itself in place, as NNX trains and draws random "
        "numbers, and a fused copy would miss those changes.",
        "Fuse its state: graphdef, params, rest = nnx.split(model, nnx.Param, ...), then "
        "tk.fuse(params). In the step, call nnx.merge(graphdef, params, rest).",
    )


def assemble(form: Form, children: Iterable[object], into: Fused[Any] | None = None) -> Fused[Any]:
    fused = object.__new__(CallableFused if form.is_callable else Fused) if into is None else into
    fused._form, fused._children = form, tuple(children)
    fused._packed = fused._leaves = fused._lent = None
    return fused


def from_buffers(packed: Buffers) -> Fused[Any]:
    """The inverse of `pack`. The buffers aren't cut until someone looks inside."""
    form, packing = packed.statics
    if not packing.has_buffers:
        return assemble(form, packing.treedef.unflatten(packed.arrays))
    fused = object.__new__(CallableFused if form.is_callable else Fused)
    fused._form, fused._packed = form, packed
    fused._children = fused._leaves = fused._lent = None
    return fused


def pack(fused: Fused[Any]) -> Buffers:
    """Its leaves in buffers, which it keeps for the next call."""
    packed = fused._packed
    if packed is not None and fused._children is None and fused._lent is None:
        return packed
    leaves, treedef = _flatten(fused)
    if packed is not None and packed.packing.treedef == treedef and _same(leaves, fused._leaves):
        return packed
    packing = _packing(fused, leaves, treedef)
    packed = Buffers((fused._form, packing), packing.join(leaves))
    # A NumPy leaf may yet be written to, which its copy in a buffer would miss.
    if packing.has_buffers and not any(isinstance(leaf, np.ndarray) for leaf in leaves):
        fused._packed, fused._leaves = packed, leaves
    return packed


def unpacked(fused: Fused[Any]) -> Buffers:
    """`pack`, with every leaf on its own."""
    leaves, treedef = _flatten(fused)
    return Buffers((fused._form, Packing(treedef, [None] * len(leaves))), leaves)


def _packing(fused: Fused[Any], leaves: Sequence[object], treedef: Any) -> Packing:
    are_apart = list(map(is_deleted, leaves))
    if unpicked := fused._form.unpicked:
        paths = flatten(fused, "jax")[1].paths
        are_apart = [is_apart or path in unpicked for is_apart, path in zip(are_apart, paths)]
    return Packing(treedef, [None if x else key for x, key in zip(are_apart, type_keys(leaves))])


def _same(left: Sequence[object], right: Sequence[object] | None) -> bool:
    return right is not None and all(map(operator.is_, left, right))


def _flatten(fused: Fused[Any]) -> tuple[Sequence[Any], Any]:
    """Its leaves, and the treedef of its children."""
    _update(fused)
    if fused._children is not None:
        return jax.tree.flatten(fused._children)
    assert fused._packed
    if fused._leaves is None:
        fused._leaves = fused._packed.cut()
    return fused._leaves, fused._packed.packing.treedef


def _children(fused: Fused[Any]) -> tuple[object, ...]:
    _update(fused)
    if fused._children is None:
        fused._children = fused._form.unflatten(*_flatten(fused))
    return fused._children


def _lend(fused: Fused[Any]) -> Any:
    """The one copy of the tree that the user gets, so that a change to it changes `fused`."""
    if fused._lent is None:
        tree = fused.unfuse()
        fused._lent = _Lent(tree, *capture(tree, fused._form.structure.registry))
    return fused._lent.tree


def _update(fused: Fused[Any]) -> None:
    """Catch up with what has happened outside: a change to the lent tree, or a donation."""
    lent, packed = fused._lent, fused._packed
    if lent is not None and not _same(lent.leaves, lent.structure.split(lent.tree)):
        form, leaves = _recapture(fused, lent.tree)
        assemble(form, form.children(leaves), into=fused)
        fused._lent = _Lent(lent.tree, *capture(lent.tree, form.structure.registry))
    elif packed is not None and fused._leaves is not None and packed.is_donated:
        fused._children = fused._leaves = fused._lent = None


def fuse_like(fused: Fused[T], tree: T) -> Fused[T]:
    """`tree` as a `Fused` that combines with `fused`."""
    form, leaves = _recapture(fused, tree)
    return assemble(form, form.children(leaves))


def as_buffered(fused: Fused[Any]) -> Buffered:
    """How 0.2.0 would have stored it."""
    form, leaves = _recapture(fused, fused.unfuse())
    return Buffered(Fused, assemble, form, buffers_of(form, leaves))


def _recapture(fused: Fused[Any], tree: PyTree) -> tuple[Form, list[object]]:
    """The form and leaves of `tree`, whose nodes may no longer be the ones that were fused."""
    old = fused._form
    leaves, structure = capture(tree, old.structure.registry)
    by_path = list(zip(structure.paths, leaves))
    constants = {path: leaf for path, leaf in by_path if path in old.constants and is_code(leaf)}
    form = Form(structure, constants, old.unpicked)
    return form, [leaf for path, leaf in by_path if path not in constants]


def _register(cls: type[Fused[Any]]) -> None:
    def with_keys(fused: Fused[Any]) -> tuple[list[tuple[Any, object]], Form]:
        children = _children(fused)
        return list(zip(fused._form.keys, children)), fused._form

    jax.tree_util.register_pytree_with_keys(
        cls, with_keys, assemble, lambda fused: (_children(fused), fused._form)
    )


_register(Fused)
_register(CallableFused)


def _state(form: Form) -> dict[str, object]:
    indices = {path: index for index, path in enumerate(form.structure.paths)}
    constants = {indices[path]: value for path, value in form.constants.items()}
    return {
        "version": _PICKLE_VERSION,
        "structure": stored.store(form.structure, constants),
        "unpicked": list(map(tuple, form.unpicked)),
    }


def _pickle_form(form: Form) -> tuple[Any, Any]:
    if form.path:
        return Form.part, (Form(form.structure, form.constants), tuple(form.path))
    return operator.attrgetter("_fusion"), (Pickled(Fused, _state(form)),)


copyreg.pickle(Form, _pickle_form)


@functools.cache
def _teach_flax() -> None:
    """Flax's serialization has a registry of its own, in which a `TrainState` looks for params."""
    flax = sys.modules["flax.serialization"]

    def restore(fused: Fused[Any], state: object) -> Fused[Any]:
        return fuse_like(fused, flax.from_state_dict(fused.unfuse(), state))

    for cls in (Fused, CallableFused):
        flax.register_serialization_state(
            cls, lambda fused: flax.to_state_dict(fused.unfuse()), restore, override=True
        )
