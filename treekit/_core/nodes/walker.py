"""`walk` and `Node`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError, tree_error
from treekit._core.nodes.nodedefs import Kind, NodeDef, flatten_treedef, is_treedef
from treekit._core.nodes.registries import Flatteners, Registry, UnsortableKeysError
from treekit._core.nodes.unrolled import Branch
from treekit._core.objects import StandIn
from treekit._core.paths import Key, Path, printable, show_path

MAX_DEPTH = 500


class Node:
    """One place in a tree, as `walk` yields it.

    >>> root, w = tk.walk({"w": 1.0})
    >>> root.kind, root.keys, root.children
    ('mapping', ('w',), (1.0,))
    >>> w.path, w.value, w.is_leaf
    (Path(('w',)), 1.0, True)
    """

    __module__ = "treekit"
    # A node knows only its parent and its position, so a walk's cost doesn't grow with depth.
    # `_children` and `_path` are set only on nodes that have a nodedef.
    __slots__ = ("_children", "_index", "_nodedef", "_parent", "_path", "value")

    value: Any
    """The object at this place."""
    _parent: Node | None
    _index: int
    _nodedef: NodeDef | None
    _children: Sequence[object]
    _path: tuple[Key, ...] | None

    @property
    def path(self) -> Path:
        """The plain keys from the root to here."""
        parent: Any = self._parent
        if parent is None:
            return Path()
        if parent._path is None:
            keys, node = [], parent
            while node._path is None and node._parent is not None:
                keys.append(node._parent._nodedef.keys[node._index])
                node = node._parent
            keys.reverse()
            parent._path = (node._path or ()) + tuple(keys)
        return Path(parent._path + (parent._nodedef.keys[self._index],))  # noqa: RUF005

    @property
    def key_path(self) -> tuple[Key, ...]:
        """The path as `jax.tree_util.tree_flatten_with_path` gives it."""
        entries = []
        node: Any = self
        while node._parent is not None:
            entries.append(node._parent._nodedef.key_entry(node._index))
            node = node._parent
        return tuple(reversed(entries))

    @property
    def type(self) -> type:
        """The class of `value`."""
        return type(self.value) if self._nodedef is None else self._nodedef.type

    @property
    def kind(self) -> Kind:
        """One of "leaf", "none", "sequence", "mapping", "namedtuple", "record" or "custom"."""
        return "leaf" if self._nodedef is None else self._nodedef.kind

    @property
    def is_leaf(self) -> bool:
        """Whether nothing opens it. An empty container is a node, not a leaf."""
        return self._nodedef is None

    @property
    def keys(self) -> tuple[Key, ...]:
        """The children's keys, in the registry's order."""
        return () if self._nodedef is None else self._nodedef.keys

    @property
    def children(self) -> tuple[Any, ...]:
        """The values one level down, in the registry's order."""
        return () if self._nodedef is None else tuple(self._children)

    @property
    def data(self) -> Any:
        """The auxiliary data, as the node's registry has it."""
        return None if self._nodedef is None else self._nodedef.data

    @property
    def static(self) -> dict[str, Any]:
        """The auxiliary data by field name, where names can be known."""
        return {} if self._nodedef is None else self._nodedef.static(self.value)

    @property
    def registry(self) -> str | None:
        """Who opened the node: "jax", "optree", "dm-tree" or "python". None for a leaf."""
        return None if self._nodedef is None else self._nodedef.registry

    def __repr__(self) -> str:
        return f"Node({show_path(self.path)}: {printable(self.type.__name__)}, {self.kind})"


class Repeat(Node):
    """Where a cycle closes: a leaf that stands for `ancestor`, whose value it has."""

    __slots__ = ("ancestor",)
    ancestor: Node


def walk(
    tree: PyTree, registry: str = "auto", is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[Node]:
    """Yield every node of `tree`, lazily, parents first.

    >>> for node in tk.walk((1, {5: 2.0, "hi": None})):
    ...     print(node)
    Node(<root>: tuple, sequence)
    Node(0: int, leaf)
    Node(1: dict, mapping)
    Node(1.5: float, leaf)
    Node(1.hi: NoneType, none)

    `is_leaf` takes a value, as in JAX. A `PyTreeDef` or a `PyTreeSpec` is walked with no values.
    """
    return traverse(tree, registry, is_leaf)


def traverse(
    tree: PyTree,
    registry: str | Registry = "auto",
    is_leaf: Callable[[Any], bool] | None = None,
    *,
    allow_cycles: bool = False,
    reveal: bool = False,
) -> Iterator[Node]:
    """`walk`. With `allow_cycles` a cycle ends in a `Repeat`, and `reveal` undoes a `StandIn`."""
    flatteners = Flatteners(registry)
    if is_treedef(tree):
        return _walk_treedef(tree)
    return walk_values(tree, flatteners, is_leaf, allow_cycles, reveal)


def walk_values(
    tree: PyTree,
    flatteners: Flatteners,
    is_leaf: Callable[[Any], bool] | None = None,
    allow_cycles: bool = False,
    reveal: bool = False,
) -> Iterator[Node]:
    known = flatteners.known
    ancestors: dict[int, Node] = {}
    suspended: list[Any] = []
    parent: Any = None
    siblings = enumerate((tree,))
    while True:
        for index, value in siblings:
            node = Node()
            node.value = value
            node._parent = parent
            node._index = index
            node._nodedef = None
            try:
                flattener = known[type(value)]
            except KeyError:
                flattener = flatteners.learn(value)
            if flattener is not None and reveal and isinstance(value, StandIn):
                node.value = value = value.original()
                flattener = flatteners.flattener(value)
            if flattener is None or (is_leaf is not None and is_leaf(value)):
                yield node
                continue
            if id(value) in ancestors:
                yield _close_cycle(node, ancestors[id(value)], allow_cycles)
                continue
            try:
                node._nodedef, children = flattener(value)
            except UnsortableKeysError:
                raise unsortable_error(node.path, value, flatteners) from None
            if children and len(suspended) >= MAX_DEPTH:
                raise _depth_error(node)
            node._children = children
            node._path = None
            yield node
            ancestors[id(value)] = node
            suspended.append(siblings)
            parent = node
            siblings = enumerate(children)
            break
        else:
            if parent is None:
                return
            del ancestors[id(parent.value)]
            siblings = suspended.pop()
            parent = parent._parent


def walk_slots(
    branches: Sequence[Branch], values: Sequence[object], is_done: Sequence[object]
) -> Iterator[tuple[int, Node]]:
    """Walk a tree that `flatten` has taken apart, but not into the slots that are done by then."""
    inner = {branch[1]: branch for branch in branches}
    pending: list[tuple[Node | None, int, Iterator[int]]] = [(None, 0, iter((0,)))]
    while pending:
        parent, first, slots = pending[-1]
        for slot in slots:
            if is_done[slot]:
                continue
            node = Node()
            node.value, node._parent, node._index = values[slot], parent, slot - first
            if slot not in inner:
                node._nodedef = None
                yield slot, node
                continue
            node._nodedef, _, start, stop = inner[slot]
            node._children, node._path = values[start:stop], None
            yield slot, node
            if not is_done[slot]:
                pending.append((node, start, iter(range(start, stop))))
                break
        else:
            pending.pop()


def _walk_treedef(treedef: Any) -> Iterator[Node]:
    pending: list[tuple[Any, Node | None, int, int]] = [(treedef, None, 0, 0)]
    while pending:
        node = Node()
        treedef, node._parent, node._index, depth = pending.pop()
        node.value = node._path = None
        node._nodedef, node._children = flatten_treedef(treedef) or (None, ())
        if node._children and depth >= MAX_DEPTH:
            raise _depth_error(node)
        yield node
        below = [(child, node, i, depth + 1) for i, child in enumerate(node._children)]
        pending += reversed(below)


def _close_cycle(node: Node, ancestor: Node, allowed: bool) -> Repeat:
    if not allowed:
        raise tree_error(
            node.path,
            f"a cycle: this is the same {node.type.__name__} as its ancestor "
            f"{show_path(ancestor.path)}.",
            "A tree can't contain itself. Replace the reference back with a name or an index.",
        )
    repeat = Repeat()
    repeat.value, repeat._parent, repeat._index = node.value, node._parent, node._index
    repeat._nodedef, repeat.ancestor = None, ancestor
    return repeat


def _depth_error(node: Node) -> TreeError:
    return tree_error(
        node.path,
        f"the tree is nested more than {MAX_DEPTH} levels deep.",
        "Keep a long chain in a list instead of nesting it.",
    )


def unsortable_error(path: Path, node: Any, flatteners: Flatteners) -> TreeError:
    types = sorted({type(key).__name__ for key in node})
    return tree_error(
        path,
        f"{flatteners.library} needs keys that sort together, and these are {', '.join(types)}.",
        'Use registry="auto", or keys of one type.',
    )
