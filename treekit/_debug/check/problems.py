"""`Problem`, and the walk over a tree that every target's checks share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from treekit._core.leaves import subclass_attributes
from treekit._core.nodes.nodedefs import Flattener, is_treedef
from treekit._core.nodes.registries import Flatteners, UnsortableKeysError
from treekit._core.nodes.walker import Node, walk_values
from treekit._core.paths import Path, printable, show_path
from treekit._debug.tree import UNKNOWN, Cycle, Tree
from treekit._debug.wording import show_error, show_type

Verdict = tuple[str, str]
"""A message and its remedy."""
DELETED = (
    "this array was deleted, as by donation to an earlier call.",
    "Use what that call returned, or don't donate it.",
)


@dataclasses.dataclass(frozen=True, repr=False)
class Problem:
    """Something that a tool would refuse, or silently get wrong.

    >>> (problem,) = tk.check({"n": 2**40})
    >>> problem.path, problem.message
    (Path(('n',)), "jit refuses 1099511627776, which int32 can't hold.")
    >>> problem.remedy
    'Keep it out of the tree, split it into smaller numbers, or turn on jax_enable_x64.'
    """

    __module__ = "treekit"
    path: Path
    """Where the problem is."""
    message: str
    """What the tool would do."""
    remedy: str
    """What to do about it."""

    def __str__(self) -> str:
        return f"{show_path(self.path)}: {self.message}\n  {self.remedy}"

    def __repr__(self) -> str:
        return f"Problem({show_path(self.path)}: {self.message} {self.remedy})"


class _TolerantFlatteners(Flatteners):
    """A node whose flattening raises is a leaf. So each node is tried, and no class is learnt."""

    def __init__(self, registry: str) -> None:
        super().__init__(registry)
        self._strict = Flatteners(registry)
        self.failures: dict[int, str] = {}

    def learn(self, node: object) -> Flattener | None:
        try:
            opened = self._strict.flatten(node)
        except UnsortableKeysError:
            return self._strict.flattener(node)  # the walker names the path
        except Exception as error:
            name = show_type(type(node))
            self.failures[id(node)] = f"flattening this {name} raises {show_error(error)}."
            return None
        return opened and (lambda _: opened)


class Checker:
    """Walks a tree, and asks a target's subclass about each node and leaf."""

    def __init__(self, tree: object, registry: str) -> None:
        self._flatteners = _TolerantFlatteners(registry)
        nodes = walk_values(tree, self._flatteners, allow_cycles=True)
        self.tree = Tree.of(tree) if is_treedef(tree) else Tree(nodes)

    def branch(self, node: Node) -> Iterator[Problem]:
        raise NotImplementedError

    def leaf(self, node: Node) -> Verdict | None:
        raise NotImplementedError

    def problems(self) -> Iterator[Problem]:
        for node in self.tree.nodes:
            value = node.value
            if not node.is_leaf:
                yield from self.branch(node)
            elif type(value) is Cycle:
                message = f"a cycle: this is its own ancestor, {show_path(value.ancestor)}."
                remedy = "Replace the reference back with a name or an index."
                yield Problem(node.path, message, remedy)
            elif cause := self._flatteners.failures.get(id(value)):
                yield Problem(node.path, cause, "Make the class flatten as it is.")
            elif value is not UNKNOWN and (verdict := self.leaf(node)):
                yield Problem(node.path, *verdict)


def lost_extras(tool: str, leaf: object) -> Verdict | None:
    if not (extras := subclass_attributes(leaf)):
        return None
    names = printable(", ".join(extras), 80)
    message = f"{tool} silently keeps only the values of this {show_type(type(leaf))}, not {names}."
    return message, "Convert it to a plain array or number, or register its class with JAX."


def unsortable(tool: str, node: Node) -> Verdict:
    types = ", ".join(sorted({show_type(type(key)) for key in node.keys}))
    return f"{tool} refuses keys that don't sort together ({types}).", "Use keys of one type."
