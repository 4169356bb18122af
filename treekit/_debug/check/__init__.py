"""`check`: what jit, reverb or dm-tree would refuse or get wrong."""

from __future__ import annotations

from typing import Literal

from treekit._core.errors import nearest, tree_error
from treekit._core.paths import show_value
from treekit._debug.check.jit import JitChecker
from treekit._debug.check.nests import DmTreeChecker, ReverbChecker
from treekit._debug.check.problems import Checker, Problem

__all__ = ["Problem", "check"]

_CHECKERS: dict[str, type[Checker]] = {
    "jit": JitChecker,
    "reverb": ReverbChecker,
    "dm-tree": DmTreeChecker,
}


def check(
    tree: object, target: Literal["jit", "reverb", "dm-tree"] = "jit", *, registry: str = "auto"
) -> list[Problem]:
    """List what `target` would refuse in `tree`, or silently get wrong.

    >>> for problem in tk.check({"id": np.array([2**40 + 1]), "task": "reach"}):
    ...     print(problem)
    id: jit silently narrows int64 to int32, so 1099511627777 becomes 1.
      Accept that with .astype(np.int32), or turn on jax_enable_x64.
    task: jit takes only arrays and numbers, and this is 'reach'.
      Make it a static field or a static argument, or use eqx.filter_jit.

    The list is empty if there is no problem. `target` is "jit", "reverb" or "dm-tree". Nothing is
    compiled, and reverb need not be installed.
    """
    if not isinstance(target, str) or target not in _CHECKERS:
        cause = f"there is no target {show_value(target)}.{nearest(str(target), _CHECKERS)}"
        raise tree_error(None, cause, 'Use "jit", "reverb" or "dm-tree".')
    return list(_CHECKERS[target](tree, registry).problems())
