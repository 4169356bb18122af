"""`explain_recompiles`."""

from __future__ import annotations

import collections
import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from treekit._core.compat import trace_settings
from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import printable
from treekit._debug.diff.differences import report_lines
from treekit._debug.recompiles.calls import Call, CallComparer, FilteredCallComparer, Recorder
from treekit._debug.wording import name_of, show_brief, show_shape

F = TypeVar("F", bound=Callable[..., Any])

# JAX sends these as it compiles, and never on a cached call. Its event for tracing won't do: a
# change of placement compiles without it, and it can fire on a cache hit.
_COMPILE_EVENTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)
_REMEMBERED = 16
_MOST_LINES = 20


class RecompileWarning(UserWarning):
    """What `explain_recompiles` warns with. To make a recompile an error, as in a test:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", tk.RecompileWarning)
    """


def _hear(event: str, duration_secs: float, **details: Any) -> None:
    """Tell the wrapper whose call this is. The stack shows which, at no cost to a cached call."""
    frame: types.FrameType | None = sys._getframe() if event in _COMPILE_EVENTS else None
    while frame is not None:
        if frame.f_code is _Explained.__call__.__code__:
            names = frame.f_locals
            names["self"]._note_compile(names["args"], names["kwargs"])
            return
        is_jax = str(frame.f_globals.get("__name__")).startswith("jax.")
        if is_jax and "callback" in frame.f_code.co_name:
            return  # the function is running, and its callback compiles something else
        frame = frame.f_back


@functools.cache
def _listen() -> None:
    jax.monitoring.register_event_duration_secs_listener(_hear)


def explain_recompiles(function: F) -> F:
    """Wrap a jitted function, so that each recompile warns with what changed.

    >>> import warnings
    >>> step = tk.explain_recompiles(jax.jit(lambda batch: batch["x"].sum()))
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     totals = [step({"x": np.ones(rows)}) for rows in (32, 32, 7)]
    >>> print(*[warning.message for warning in caught])
    <lambda> was compiled again (recompile 1), because:
      batch.x: shape [32] → [7]

    `function` comes from `jax.jit` or `eqx.filter_jit`. A call that compiles nothing costs no look
    at the arguments.
    """
    if isinstance(function, _Explained):
        return function
    if not callable(function) or not callable(getattr(function, "lower", None)):
        raise tree_error(
            None,
            f"{show_brief(function)} is not a jitted function.",
            "Wrap what jit returns: explain_recompiles(jax.jit(f)). As a decorator, it goes above "
            "jit's.",
        )
    _listen()
    return cast(F, _Explained(function))


class _Explained:
    """Stands for the jitted function, whose attributes (`lower`, `clear_cache`) it passes on."""

    def __init__(self, function: Any) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())
        self._recorder = Recorder(function)
        self._calls: collections.deque[Call] = collections.deque(maxlen=_REMEMBERED)
        self._compiling: dict[int, Call | str] = {}  # by thread
        self._is_new = True
        self._recompiles = 0
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled = None
        try:
            result = self._function(*args, **kwargs)
        finally:
            if self._compiling:
                compiled = self._compiling.pop(threading.get_ident(), None)
        if compiled or self._is_new:
            with self._lock:
                message = self._review(compiled or self._record(args, kwargs), bool(compiled))
            if message:
                warnings.warn(message, RecompileWarning, stacklevel=2)
        return result

    def _note_compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take down the arguments now: once the function has run, NNX has updated them."""
        thread = threading.get_ident()
        if thread not in self._compiling:
            self._compiling[thread] = "flattening them compiles"  # and so would come back here
            self._compiling[thread] = self._record(args, kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | str:
        """The call, or why it can't be read."""
        try:
            # Donated arrays may be deleted by now, but still know their types and shardings.
            return self._recorder.record(args, kwargs)
        except TreeError as error:
            return str(error)

    def _review(self, record: Call | str, compiled: bool) -> str | None:
        """Keep a call that compiled, or the first one, and say why if it was a recompile."""
        if jax.config.values["jax_disable_jit"]:  # what compiled was each operation
            return None
        if isinstance(record, str):
            call, causes = None, [f"treekit can't read the arguments: {record}"]
        else:  # JAX changes some settings while it compiles
            call = record._replace(settings=trace_settings())
        if call is not None and call.is_traced and not compiled:
            return None  # inside another jit, where it is not compiled on its own
        is_first, self._is_new = self._is_new, False
        if call is not None:
            causes = self._causes(call) if compiled and self._calls else []
            self._calls.appendleft(call)
            if call.is_traced and not causes:
                return None  # grad or vmap compiled a function of its own
        if is_first or not compiled:
            return None
        self._recompiles += 1
        if len(causes) > _MOST_LINES:
            causes[_MOST_LINES:] = [f"and {len(causes) - _MOST_LINES:,} more"]
        name = printable(name_of(self._function) or "The function", 80)
        # Python shows a warning's text only once, so the count keeps each one visible.
        heading = f"{name} was compiled again (recompile {self._recompiles}), because:"
        unseen = "no argument or setting changed. JAX's caches were cleared, or a layout changed."
        if not type(self._function).__module__.startswith(("jax", "equinox.")):
            unseen = "treekit sees no change. It may be inside an object that JAX doesn't flatten."
        return "\n  ".join([heading, *(causes or [unseen])])

    def _causes(self, call: Call) -> list[str]:
        """How `call` differs from the most similar one that was compiled for."""
        comparer = FilteredCallComparer if self._recorder.is_filtered else CallComparer
        fewest: list[str] | None = None
        as_mapped = [earlier for earlier in self._calls if len(earlier.batch) == len(call.batch)]
        for earlier in as_mapped or self._calls:
            causes = report_lines(comparer().run(earlier.arguments, call.arguments))
            causes += _passing_changes(earlier, call) + _setting_changes(earlier, call)
            if as_mapped and earlier.batch != call.batch:
                causes.append(f"vmap: batch {show_shape(earlier.batch)} → {show_shape(call.batch)}")
            if fewest is None or len(causes) < len(fewest):
                fewest = causes
        return fewest or []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return explain_recompiles, (self._function,)

    def __repr__(self) -> str:
        return f"explain_recompiles({self._function!r})"


def _passing_changes(before: Call, after: Call) -> list[str]:
    shells: Any = before.arguments.shell, after.arguments.shell
    moved = (before.keywords ^ after.keywords).intersection(shells[0].keys, shells[1].keys)
    ways = "passed by keyword → by position", "passed by position → by keyword"
    return [f"{printable(name)}: {ways[name in after.keywords]}" for name in sorted(moved)]


def _setting_changes(before: Call, after: Call) -> list[str]:
    return [
        f"{name}: setting {before.settings[name]} → {value}"
        for name, value in after.settings.items()
        if before.settings.get(name, value) != value
    ]
