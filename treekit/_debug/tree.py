"""A tree walked to the end, which is what every report starts from."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from treekit._core.nodes.nodedefs import are_sortable, is_treedef
from treekit._core.nodes.ties import can_be_tied
from treekit._core.nodes.walker import Node, Repeat, traverse
from treekit._core.paths import Path

_IsLeaf = Callable[[object], bool]


@dataclasses.dataclass(frozen=True)
class Word:
    """Stands where there is no value, and prints as its text."""

    text: str

    def __repr__(self) -> str:
        return self.text


UNKNOWN = Word("*")
"""A treedef's leaf, which could be anything."""


@dataclasses.dataclass(frozen=True)
class Cycle:
    """Stands where a tree holds one of its own ancestors."""

    ancestor: Path


class Tree:
    """The walker's nodes, parents first, and the children of each.

    The children are kept here, since a cycle of references between a node and its parent would
    keep the user's arrays alive until the next garbage collection.
    """

    def __init__(self, nodes: Iterable[Node], has_values: bool = True) -> None:
        self.nodes = list(nodes)
        self.root = self.nodes[0]
        for node in self.nodes:
            if type(node) is Repeat:
                node.value = Cycle(node.ancestor.path)
            elif not has_values and node._nodedef is None:
                node.value = UNKNOWN

    @classmethod
    def of(cls, tree: object, registry: str = "auto", is_leaf: _IsLeaf | None = None) -> Tree:
        nodes = traverse(tree, registry, is_leaf, allow_cycles=True, reveal=registry != "jax")
        return cls(nodes, not is_treedef(tree))

    @functools.cached_property
    def _children(self) -> dict[Node | None, list[Node]]:
        children = collections.defaultdict(list)
        for node in self.nodes:
            children[node._parent].append(node)
        return children

    def children(self, node: Node) -> Sequence[Node]:
        return self._children.get(node, ())

    def leaves(self, node: Node) -> Iterator[Node]:
        pending = [node]
        while pending:
            if (node := pending.pop())._nodedef is None:
                yield node
            else:
                pending += reversed(self.children(node))

    def repeated_records(self) -> dict[Node, Path]:
        """Each mutable record that was met before, and where. JAX would make two of it."""
        first: dict[int, Node] = {}
        repeats: dict[Node, Path] = {}
        inside_repeats: set[Node | None] = set()
        for node in self.nodes:
            if node._nodedef is None:
                continue
            if node._parent in inside_repeats:
                inside_repeats.add(node)
            elif node._nodedef.kind == "record" and node.value is not None:
                seen = first.setdefault(id(node.value), node)
                if (
                    seen is not node
                    and can_be_tied(node._nodedef, node.value)
                    and any(self.leaves(node))
                ):
                    repeats[node] = seen.path
                    inside_repeats.add(node)
        return repeats


def has_unsortable_keys(node: Node) -> bool:
    """Whether it is a dict that JAX would sort, and can't."""
    return node.type in (dict, collections.defaultdict) and not are_sortable(node.keys)
