"""`explain_recompiles`, and the wrapper that watches one function."""

from __future__ import annotations

import collections
import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar, cast, overload

import jax

from treekit._core import compat, libraries
from treekit._core.errors import TreeError, tree_error
from treekit._debug.recompiles import block
from treekit._debug.recompiles.calls import (
    NO_CHANGE,
    REMEMBERED,
    Call,
    RecompileWarning,
    Signature,
    causes_of,
    message,
    record,
)
from treekit._debug.recompiles.frames import frames_above, module_of
from treekit._debug.wording import show_brief

F = TypeVar("F", bound=Callable[..., object])

# JAX sends this as it compiles, and never on a cached call. Its event for tracing won't do: a
# change of placement compiles without it, and it can fire on a cache hit.
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@overload
def explain_recompiles() -> AbstractContextManager[None]: ...
@overload
def explain_recompiles(function: F) -> F: ...
def explain_recompiles(function: F | types.EllipsisType = ...) -> F | AbstractContextManager[None]:
    """Warn, with the cause, each time that JAX compiles a function again.

    With no argument it is a context manager, which watches every jitted function that the block
    calls, even one that is made inside a loop.

    >>> import warnings
    >>> step = jax.jit(lambda batch: batch["x"].sum())
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     with tk.explain_recompiles():
    ...         totals = [step({"x": np.ones(rows)}) for rows in (32, 32, 7)]
    >>> print(*[warning.message for warning in caught])
    <lambda> was compiled again (recompile 1), because:
      batch.x: shape [32] → [7]

    Given a function from `jax.jit`, `eqx.filter_jit` or `nnx.jit`, it returns a wrapper that
    watches that one. Either way the warning is a `RecompileWarning`, and the arguments are looked
    at only when JAX compiles.
    """
    _listen()
    if function is ...:
        return block.watch()
    if isinstance(function, _Explained):
        return cast(F, function)
    if not callable(function) or not callable(getattr(function, "lower", None)):
        raise tree_error(
            None,
            f"{show_brief(function)} is not a jitted function.",
            "Wrap what jit returns: explain_recompiles(jax.jit(f)). As a decorator, it goes above "
            "jit's. To watch every jit, write `with explain_recompiles():`.",
        )
    return cast(F, _Explained(function))


@functools.cache
def _listen() -> None:
    jax.monitoring.register_event_duration_secs_listener(_hear)


def _hear(event: str, duration_secs: float, **details: object) -> None:
    """Tell the wrapper whose call this is, or else the block. The stack shows which."""
    if event != _COMPILE_EVENT:
        return
    for frame in frames_above(sys._getframe()):
        if frame.f_code is _Explained.__call__.__code__:
            names = frame.f_locals
            names["self"]._note_compile(names["args"], names["kwargs"])
            if not names["self"]._is_new:
                return
            break  # only the block can tell that the wrapper itself was made again
        if module_of(frame).startswith("jax.") and "callback" in frame.f_code.co_name:
            break  # the function is running, and its callback compiles something else
    if watching := block.current.get():
        watching.note_compile(sys._getframe(1))


class _Explained:
    """Stands for the jitted function, whose attributes (`lower`, `clear_cache`) it passes on."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())
        static = compat.static_arguments(libraries.inner_jit(function))
        self._signature = Signature(function, *static, libraries.is_equinox(type(function)))
        self._calls: collections.deque[Call] = collections.deque(maxlen=REMEMBERED)
        self._compiling: dict[int, Call | str] = {}  # by thread
        self._is_new = True
        self._recompiles = 0
        self._lock = threading.RLock()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        compiled = None
        try:
            result = self._function(*args, **kwargs)
        finally:
            if self._compiling:
                compiled = self._compiling.pop(threading.get_ident(), None)
        if compiled or self._is_new:
            with self._lock:
                text = self._review(compiled or self._record(args, kwargs), bool(compiled))
            if text:
                warnings.warn(text, RecompileWarning, stacklevel=2)
        return result

    def _note_compile(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Record the arguments now: once the function has run, NNX has updated them."""
        thread = threading.get_ident()
        if thread not in self._compiling:
            self._compiling[thread] = "flattening them compiles"  # and so would come back here
            self._compiling[thread] = self._record(args, kwargs)

    def _record(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Call | str:
        """The call, or why it can't be read."""
        try:
            return record(self._signature, args, kwargs)
        except TreeError as error:
            return str(error)

    def _review(self, call: Call | str, compiled: bool) -> str | None:
        """Keep a call that compiled, or the first one, and say why if it was a recompile."""
        if jax.config.values["jax_disable_jit"]:  # what compiled was each operation
            return None
        if isinstance(call, Call) and call.is_traced and not compiled:
            return None  # inside another jit, where it is not compiled on its own
        is_first, self._is_new = self._is_new, False
        if isinstance(call, str):
            causes = [f"treekit can't read the arguments: {call}"]
        else:  # JAX changes some settings while it compiles
            call = call._replace(settings=compat.trace_settings())
            causes = causes_of(call, self._calls) if compiled else []
            self._calls.appendleft(call)
            if call.is_traced and not causes:
                return None  # grad or vmap compiled a function of its own
        if is_first or not compiled:
            return None
        self._recompiles += 1
        unseen = NO_CHANGE
        if not (self._signature.is_filtered or type(self._function).__module__.startswith("jax")):
            unseen = "treekit sees no change. It may be inside an object that JAX doesn't flatten."
        return message(self._function, self._recompiles, causes or [unseen])

    def __getattr__(self, name: str) -> object:
        return getattr(self._function, name)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return explain_recompiles, (self._function,)

    def __repr__(self) -> str:
        return f"explain_recompiles({self._function!r})"
