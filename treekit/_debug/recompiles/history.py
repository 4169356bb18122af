"""`RecompileWarning`, and its message: how a call differs from those that compiled before."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treekit._core.paths import printable
from treekit._debug.diff.differences import Difference
from treekit._debug.diff.report import report_lines
from treekit._debug.recompiles.calls import Call
from treekit._debug.wording import name_of

REMEMBERED = 16
NO_CHANGE = "no argument or setting changed. JAX's caches were cleared, or a layout changed."
_MOST_LINES = 20


class RecompileWarning(UserWarning):
    """What `explain_recompiles` warns with. To make a recompile an error, as in a test:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", tk.RecompileWarning)
    """


def causes_of(call: Call, earlier: Sequence[Call]) -> list[str]:
    """How `call` differs from the most similar of the earlier ones."""
    as_mapped = [other for other in earlier if len(other.batch) == len(call.batch)]
    changes = (call.changes_since(other) for other in as_mapped or earlier)
    return report_lines(min(changes, key=_distance, default=[]))


def _distance(changes: Sequence[Difference]) -> tuple[int, int]:
    """A change of structure hides all that differs beneath it, so it counts for most."""
    structural = sum(change.kind in ("only_left", "only_right", "type") for change in changes)
    return structural, len({change.path for change in changes})


def message(function: Callable[..., object], count: int, causes: list[str]) -> str:
    if len(causes) > _MOST_LINES:
        causes = [*causes[:_MOST_LINES], f"and {len(causes) - _MOST_LINES:,} more"]
    name = printable(name_of(function) or type(function).__name__, 80)
    # Python shows a warning's text only once, so the count keeps each one visible.
    return "\n  ".join([f"{name} was compiled again (recompile {count}), because:", *causes])
