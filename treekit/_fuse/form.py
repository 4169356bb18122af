"""What JAX sees of a `Fused`: the tree's own nodes and leaves, under its own keys."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import FlattenedIndexKey

from treekit._core.dtypes import PyTree
from treekit._core.nodes.nodedefs import BUILTIN_TYPES, NodeDef
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure
from treekit._core.objects import StandIn, revealed
from treekit._core.paths import Key, Keys, Path, show_value


class Form:
    """The static data of a `Fused`, or of a `Part` of one: the node at `path` in a fused tree.

    Two are equal if those nodes are. The rest of the tree only serves to give it back exactly.
    """

    def __init__(
        self,
        structure: Structure,
        constants: dict[Path, object],
        unpicked: Collection[Path] = (),
        path: Path = Path(),  # noqa: B008
        node: NodeDef | None = None,
    ) -> None:
        self.structure, self.constants, self.unpicked = structure, constants, unpicked
        self.path = path
        self.node = node if path else next(structure.nodedefs(), node)
        """None for a leaf."""
        self.treedef: Any = None
        """That of the `children`, which holds for as long as only their leaves change."""

    def part(self, path: Keys) -> Form:
        node = dict(self.structure.nodes()).get(Path(path))
        return Form(self.structure, self.constants, (), Path(path), node)

    @functools.cached_property
    def keys(self) -> list[Key]:
        if self.node is not None:
            return [self.node.key_entry(index) for index in range(len(self.node.keys))]
        return [] if self.path in self.constants else [FlattenedIndexKey(0)]

    @functools.cached_property
    def is_callable(self) -> bool:
        return self.node is not None and any("__call__" in vars(c) for c in self.node.type.__mro__)

    def children(self, leaves: Sequence[object]) -> tuple[object, ...]:
        """The root's children, with a `Part` for whatever JAX couldn't take."""

        def close(path: Path, node: NodeDef, children: list[object]) -> object:
            if not path:
                return tuple(children)
            return node.unflatten(children) if _jax_opens(node) else part(path, node, children)

        def part(path: Path, node: NodeDef | None, children: Iterable[object]) -> Part:
            return Part(Form(self.structure, self.constants, (), path, node), children)

        parts = {path: part(path, None, ()) for path in self.constants}
        root: Any = self.node and self.structure.fold(self._among(leaves, parts), close)
        children: tuple[object, ...] = tuple(leaves if self.node is None else root)
        if self.treedef is None:
            self._learn_treedef(children, leaves)
        return children

    def learn_treedef(self, tree: PyTree, leaves: Sequence[object]) -> None:
        """From the tree that this was made of, if JAX can be shown that tree's own nodes."""
        nodes = set(self.structure.nodedefs())
        is_as_it_is = not (self.constants or self.structure.mutable_slots)
        if self.node and is_as_it_is and all(map(_jax_opens, nodes)):
            self._learn_treedef(tuple(self.node.split(tree) or ()), leaves)

    def _learn_treedef(self, children: tuple[object, ...], leaves: Sequence[object]) -> None:
        found, treedef = jax.tree.flatten(children)
        if len(found) == len(leaves) and all(map(operator.is_, found, leaves)):
            self.treedef = treedef

    def unflatten(self, leaves: Sequence[object], treedef: Any) -> tuple[object, ...]:
        """`treedef.unflatten`, without running the nodes' constructors again if it can."""
        return self.children(leaves) if self._fits(treedef) else treedef.unflatten(leaves)

    def tree(self, leaves: Sequence[object], treedef: Any) -> PyTree:
        """The tree that has these leaves, given the `treedef` of its children."""
        if self._fits(treedef):
            whole, repeats = self._among(leaves, self.constants), self.structure.repeats
            # JAX unties a variable that is in a tree twice, and then its copies may differ.
            if all(same_static(whole[index], whole[first]) for index, first in repeats.items()):
                return self.structure.unflatten(whole)
        return self.close(treedef.unflatten(leaves))

    def _fits(self, treedef: Any) -> bool:
        return self.treedef is not None and treedef == self.treedef

    def close(self, children: Sequence[object]) -> PyTree:
        children = revealed(children)
        if self.node is not None:
            return self.node.unflatten(children)
        return children[0] if children else self.constants[self.path]

    def _among(self, leaves: Sequence[object], constants: dict[Path, Any]) -> Sequence[object]:
        if not constants:
            return leaves
        given = iter(leaves)
        return [constants[p] if p in constants else next(given) for p in self.structure.paths]

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Form):
            return self is other
        if self.node is not None and other.node is not None:
            return self.node.equals(other.node)
        return self.node is other.node and same_static(
            self.constants.get(self.path), other.constants.get(other.path)
        )

    def __hash__(self) -> int:
        return hash(self.node and (self.node.type, self.node.keys))

    def __repr__(self) -> str:
        if self.node is None:
            return show_value(self.constants.get(self.path, "a leaf"))
        return f"{self.node.type.__name__} of {', '.join(map(str, self.node.keys))}"


def _jax_opens(node: NodeDef) -> bool:
    """Whether JAX finds the node's children, and in the same order."""
    if node.registry != "jax" or node.type in BUILTIN_TYPES:
        return node.registry == "jax"
    keys = enumerate(map(node.key_entry, range(len(node.keys))))
    return all(not isinstance(key, FlattenedIndexKey) or key.key == index for index, key in keys)


@jax.tree_util.register_pytree_with_keys_class
class Part(StandIn):
    """A node of a fused tree that only another registry opens; or a function or a string."""

    __slots__ = ("children", "form")

    def __init__(self, form: Form, children: Iterable[object]) -> None:
        self.form, self.children = form, tuple(children)

    def original(self) -> Any:
        return self.form.close(self.children)

    def __call__(self, *arguments: object, **options: object) -> Any:
        """A layer that `is_leaf` has picked out can still call its activation."""
        return self.original()(*arguments, **options)

    def __repr__(self) -> str:
        return repr(self.original())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Key, object]], Form]:
        return list(zip(self.form.keys, self.children)), self.form

    @classmethod
    def tree_unflatten(cls, form: Form, children: Iterable[object]) -> Part:
        return cls(form, children)
