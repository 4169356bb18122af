"""`get`, `select` and `replace`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from treekit._core.errors import Fault, nearest, raise_faults
from treekit._core.leaves import show_leaf
from treekit._core.nodes.registries import Openers, UnsortableKeysError
from treekit._core.nodes.structure import flatten
from treekit._core.nodes.walker import Node, make_node, unsortable_error
from treekit._core.paths import Path, show_path, show_value
from treekit._core.patterns import Selector, mark_leaves

T = TypeVar("T")
PathLike = str | int | tuple[Any, ...]


def get(tree: Any, path: PathLike, *, registry: str = "auto") -> Any:
    """The leaf or subtree at `path`, which is a name or a tuple of keys.

    >>> tk.get({"layers": [{"w": 1.0}]}, "layers.0.w")
    1.0
    """
    finder = _Finder(tree, registry)
    node = finder.find(path)
    raise_faults(finder.faults)
    assert node is not None
    return finder.unwrap(node, path).value


def select(tree: Any, where: Selector, *, registry: str = "auto") -> dict[Path, Any]:
    """The leaves that a pattern, a predicate on `Node`, or a list of them picks.

    >>> tk.select({"a": {"w": 1, "b": 2}, "c": {"w": 3}}, "**.w")
    {Path(('a', 'w')): 1, Path(('c', 'w')): 3}
    """
    return {node.path: node.value for node, picked in mark_leaves(tree, where, registry) if picked}


def replace(tree: T, values: Mapping[Any, Any], *, registry: str = "auto") -> T:
    """A new tree of the same classes, with `values[path]` at each path.

    >>> tk.replace({"layers": [1, 2]}, {"layers.1": 5})
    {'layers': [1, 5]}
    """
    leaves, structure = flatten(tree, registry)
    first_child = {slot: start for _, slot, start, _ in structure.branches}
    finder = _Finder(tree, registry)
    lineages = []
    new: dict[int, Any] = {}
    for path, value in values.items():
        node = finder.find(path)
        if node is None:
            continue
        opened = Openers(registry).open(value) if not node.is_leaf else None
        if opened is None or not opened[0].wraps_value:
            node = finder.unwrap(node, path)
        slots = _slots_down_to(node, first_child)
        if slots[-1] in new:
            finder.faults.append(Fault(node.path, "given twice.", "Give it one value."))
        new[slots[-1]] = value
        lineages.append((node, slots[:-1]))
    for node, above in lineages:
        if not new.keys().isdisjoint(above):
            cause = "lies inside a subtree that is replaced too."
            finder.faults.append(Fault(node.path, cause, "Replace one or the other."))
    raise_faults(finder.faults)

    built = dict(zip(structure.leaf_slots, leaves)) | new
    for shell, slot, start, stop in reversed(structure.branches):
        if slot not in new:
            built[slot] = shell.close([built[child] for child in range(start, stop)])
    return built[0]  # type: ignore[no-any-return]


def _slots_down_to(node: Node, first_child: dict[int, int]) -> list[int]:
    indices = []
    while node._parent is not None:
        indices.append(node._index)
        node = node._parent
    slots = [0]
    for index in reversed(indices):
        slots.append(first_child[slots[-1]] + index)
    return slots


class _Finder:
    """Looks up paths, opening only the nodes on the way, and each of those once."""

    def __init__(self, tree: Any, registry: str) -> None:
        self._openers = Openers(registry)
        self._children: dict[tuple[Node, int], Node] = {}
        self._indices: dict[Node, dict[str, list[int]]] = {}
        self._root = self._open(tree, None, 0)
        self.faults: list[Fault] = []

    def find(self, path: Any) -> Node | None:
        is_name = isinstance(path, str)
        if is_name:
            parts: Any = path.split(".") if path or "" in self._root.keys else []
        else:
            parts = path if isinstance(path, (tuple, list)) else (path,)
        found = []
        furthest = (self._root, 0)
        pending = [furthest]
        while pending:
            node, used = pending.pop()
            if used == len(parts):
                found.append(node)
                continue
            if used > furthest[1]:
                furthest = (node, used)
            # In a name, one key may span several segments.
            for stop in range(used + 1, len(parts) + 1 if is_name else used + 2):
                key = ".".join(parts[used:stop]) if is_name else parts[used]
                indices = self._indices_named(node).get(str(key), [])
                if not is_name:
                    indices = [i for i in indices if node.keys[i] == key] or indices
                pending += [(self._child(node, index), stop) for index in indices]
        if len(found) == 1:
            return found[0]
        self.faults.append(_ambiguous(parts, found) if found else _absent(parts, *furthest))
        return None

    def unwrap(self, node: Node, path: Any) -> Node:
        """The leaf that an NNX variable lends its name to. A `Path` is exact, so means the node."""
        lends = node._shell is not None and node._shell.wraps_value and node._parent is not None
        if lends and not isinstance(path, Path) and self._child(node, 0).is_leaf:
            return self._child(node, 0)
        return node

    def _open(self, value: Any, parent: Node | None, index: int) -> Node:
        try:
            return make_node(value, parent, index, self._openers.open(value))
        except UnsortableKeysError:
            raise unsortable_error(make_node(value, parent, index, None), self._openers) from None

    def _child(self, node: Node, index: int) -> Node:
        if (node, index) not in self._children:
            self._children[node, index] = self._open(node._children[index], node, index)
        return self._children[node, index]

    def _indices_named(self, node: Node) -> dict[str, list[int]]:
        if node not in self._indices:
            names = self._indices[node] = {}
            for index, key in enumerate(node.keys):
                names.setdefault(str(key), []).append(index)
        return self._indices[node]


def _ambiguous(parts: Any, found: list[Node]) -> Fault:
    paths = " and ".join(sorted(show_value(tuple(node.path), 200) for node in found))
    return Fault(parts, f"this name fits {paths}.", "Give the path as a tuple.")


def _absent(parts: Any, node: Node, used: int) -> Fault:
    key, where = str(parts[used]), show_path(node.path)
    names = [str(key) for key in node.keys]
    if key in node.static:
        return Fault(
            parts,
            f"{key!r} is a static field of {where}, not a child.",
            "Read it from node.static, or change it with the class's own constructor.",
        )
    if node.is_leaf:
        cause = f"{where} is a leaf, {show_leaf(node.value)}, with nothing beneath it."
    else:
        listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
        cause = f"{where} has no child {key!r}; it has {listed or 'none'}.{nearest(key, names)}"
    return Fault(parts, cause, "List the tree's names with to_flat(tree).")
