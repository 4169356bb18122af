"""`Problem`, and the survey of a tree that every target's checks share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from treekit._core.nodes.registries import Openers, UnsortableKeysError
from treekit._core.nodes.shells import Opener, Shell, open_none
from treekit._core.nodes.treedefs import is_treedef
from treekit._core.nodes.walker import walk_values
from treekit._core.paths import Path
from treekit._debug.tree import UNKNOWN, Cycle, Part, assemble, take_apart
from treekit._debug.wording import show_error, show_name, show_type

Verdict = tuple[str, str]
"""A message and its remedy."""


@dataclasses.dataclass(frozen=True, repr=False)
class Problem:
    """Something that a tool would refuse, or get wrong without a word.

    >>> (problem,) = tk.check({"n": 2**40})
    >>> problem.path, problem.message
    (Path(('n',)), "jit refuses 1099511627776, which int32 can't hold.")
    >>> problem.remedy
    'Keep it out of the tree, split it into smaller numbers, or turn on jax_enable_x64.'
    """

    path: Path
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{show_name(self.path)}: {self.message}\n  {self.remedy}"

    def __repr__(self) -> str:
        return f"Problem({show_name(self.path)}: {self.message} {self.remedy})"


class _Undaunted(Openers):
    """Learning how a class opens runs its flatten function, which may raise."""

    def learn(self, node: Any) -> Opener | None:
        try:
            return super().learn(node)
        except Exception:
            return open_none  # never called: the survey meets the same error, and stops there


class Survey:
    """Walks a tree, and asks a target's subclass about each node and leaf."""

    def __init__(self, tree: Any, registry: str) -> None:
        self._openers = Openers(registry)
        self._unopenable: dict[int, str] = {}
        if is_treedef(tree):
            self.root = take_apart(tree, registry)
        else:
            nodes = walk_values(tree, _Undaunted(registry), self._fails_to_open, allow_cycles=True)
            self.root = assemble(nodes)

    def node(self, path: Path, part: Part) -> Iterator[Problem]:
        raise NotImplementedError

    def leaf(self, path: Path, value: Any) -> Verdict | None:
        raise NotImplementedError

    def problems(self) -> Iterator[Problem]:
        for keys, part in self.root.descend_with_paths():
            path, value = Path(keys), part.value
            if part.shell is not None:
                yield from self.node(path, part)
            elif type(value) is Cycle:
                message = f"a cycle: this is its own ancestor, {show_name(value.ancestor)}."
                yield Problem(path, message, "Replace the reference back with a name or an index.")
            elif id(value) in self._unopenable:
                yield Problem(path, self._unopenable[id(value)], "Make the class flatten as it is.")
            elif value is not UNKNOWN and (verdict := self.leaf(path, value)):
                yield Problem(path, *verdict)

    def _fails_to_open(self, value: Any) -> bool:
        if type(value) in (tuple, list, dict, type(None)):
            return False
        try:
            self._openers.open(value)
        except UnsortableKeysError:
            return False  # the walker names the path
        except Exception as error:
            message = f"flattening this {show_type(type(value))} raises {show_error(error)}."
            self._unopenable[id(value)] = message
            return True
        return False


def deleted() -> Verdict:
    return (
        "this array was deleted, as by donation to an earlier call.",
        "Use what that call returned, or don't donate it.",
    )


def unsortable(tool: str, shell: Shell) -> Verdict:
    types = ", ".join(sorted({show_type(type(key)) for key in shell.keys}))
    return f"{tool} refuses keys that don't sort together ({types}).", "Use keys of one type."
