"""`explain_recompiles`, which watches one function or every one that a `with` block calls."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar, cast, overload

import jax

from treekit._core import compat, libraries
from treekit._core.errors import tree_error
from treekit._core.paths import printable
from treekit._debug.recompiles import frames
from treekit._debug.recompiles.calls import Call, RecompileWarning, Signature, causes_of, record
from treekit._debug.snapshots import Snapshot, are_equal, refer_to
from treekit._debug.wording import name_of, show_brief

F = TypeVar("F", bound=Callable[..., object])

# JAX sends this as it compiles, and never on a cached call. Its event for tracing won't do: a
# change of placement compiles without it, and it can fire on a cache hit.
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_REMEMBERED = 16
_NO_CHANGE = "no argument or setting changed. JAX's caches were cleared, or a layout changed."
_MOST_LINES = 20
_BEFORE_THE_BLOCK = "it first ran before this block, with arguments that treekit didn't see."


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
        return _watch()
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
    for frame in frames.frames_above(sys._getframe()):
        if frame.f_code is _Explained.__call__.__code__:
            names = frame.f_locals
            names["self"]._note_compile(names["args"], names["kwargs"])
            if not names["self"]._is_new:
                return
            break  # only the block can tell that the wrapper itself was made again
        if frames.module_of(frame).startswith("jax.") and "callback" in frame.f_code.co_name:
            break  # the function is running, and its callback compiles something else
    if watching := _block.get():
        watching.note_compile(sys._getframe(1))


class _Explained:
    """Stands for the jitted function, whose attributes (`lower`, `clear_cache`) it passes on."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())
        static = compat.static_arguments(libraries.inner_jit(function))
        self._signature = Signature(function, *static, libraries.is_equinox(type(function)))
        self._calls: collections.deque[Call] = collections.deque(maxlen=_REMEMBERED)
        self._compiling: dict[int, Call | None] = {}  # by thread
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
            call = compiled or record(self._signature, args, kwargs)
            with self._lock:
                text = self._review(call, bool(compiled))
            if text:
                warnings.warn(text, RecompileWarning, stacklevel=2)
        return result

    def _note_compile(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Record the arguments now: once the function has run, NNX has updated them."""
        thread = threading.get_ident()
        if thread not in self._compiling:
            self._compiling[thread] = None  # flattening them may compile, and so come back here
            self._compiling[thread] = record(self._signature, args, kwargs)

    def _review(self, call: Call, compiled: bool) -> str | None:
        """Keep a call that compiled, or the first one, and say why if it was a recompile."""
        if jax.config.values["jax_disable_jit"]:  # what compiled was each operation
            return None
        if call.is_traced and not compiled:
            return None  # inside another jit, where it is not compiled on its own
        is_first, self._is_new = self._is_new, False
        call = call._replace(settings=compat.trace_settings())  # JAX changes some while it compiles
        causes = causes_of(call, self._calls) if compiled else []
        self._calls.appendleft(call)
        if is_first or not compiled or (call.is_traced and not causes):
            return None  # in the last case, grad or vmap compiled a function of its own
        self._recompiles += 1
        unseen = _NO_CHANGE
        if not (self._signature.is_filtered or type(self._function).__module__.startswith("jax")):
            unseen = "treekit sees no change. It may be inside an object that JAX doesn't flatten."
        return _message(self._function, self._recompiles, causes or [unseen])

    def __getattr__(self, name: str) -> object:
        return getattr(self._function, name)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return explain_recompiles, (self._function,)

    def __repr__(self) -> str:
        return f"explain_recompiles({self._function!r})"


class _Compile(NamedTuple):
    call: Call
    function: Snapshot
    cache_key: Callable[[], object]
    """A weak reference, where Python allows one."""
    line: tuple[types.CodeType, int]


class _WatchedBlock:
    def __init__(self) -> None:
        self._compiles: dict[Hashable, list[_Compile]] = {}
        """Of all the functions that one `def` or `lambda` made, the latest first."""
        self._recompiles = collections.Counter[Hashable]()
        self._is_reading = False

    def note_compile(self, frame: types.FrameType | None) -> None:
        # With jit off, what compiles is each operation. Flattening the arguments may compile too.
        if jax.config.values["jax_disable_jit"] or self._is_reading:
            return
        if (found := frames.find_call(frame)) is None:
            return
        self._is_reading = True
        try:
            text = self._review(found)
        finally:
            self._is_reading = False
        if text:
            inside = itertools.takewhile(
                lambda f: f is not found.caller, frames.frames_above(sys._getframe())
            )
            warnings.warn(text, RecompileWarning, stacklevel=len(list(inside)) + 1)

    def _review(self, found: frames.JitCall) -> str | None:
        function = found.signature.function
        origin = frames.origin(function)
        key = origin, found.signature.is_filtered
        call = record(found.signature, found.args, found.kwargs)
        call = call._replace(settings=call.settings | found.options)
        cache_key, line = found.cache_key, (found.caller.f_code, found.caller.f_lineno)
        this = _Compile(call, Snapshot(function), refer_to(cache_key, may_hold=True), line)
        earlier = self._compiles.get(key, [])
        self._compiles[key] = [this, *earlier][:_REMEMBERED]
        is_operation = origin.package == "jax"
        if same := [other.call for other in earlier if are_equal(other.cache_key(), cache_key)]:
            if is_operation:
                return None  # `jnp.sin` compiles for each shape, which is no fault of the caller's
            causes = causes_of(call, same)
            if not causes and call.is_traced:
                return None  # grad or vmap compiled a function of its own
        elif twins := _predecessors(this, earlier):
            causes = [_new_function(twins[0], this), *causes_of(call, [x.call for x in twins])]
        elif found.jitted and not is_operation and frames.ran_before(found.jitted):
            leaves = call.show_leaves()
            now = f" Now they are {', '.join(leaves)}." if 0 < len(leaves) <= 4 else ""
            causes = [_BEFORE_THE_BLOCK + now]
        else:
            return None
        self._recompiles[key] += 1
        return _message(function, self._recompiles[key], causes or [_NO_CHANGE])


_block: contextvars.ContextVar[_WatchedBlock | None] = contextvars.ContextVar("block", default=None)


@contextlib.contextmanager
def _watch() -> Iterator[None]:
    frames.check_frames()
    token = _block.set(_block.get() or _WatchedBlock())
    try:
        yield
    finally:
        _block.reset(token)


def _predecessors(this: _Compile, earlier: list[_Compile]) -> list[_Compile]:
    """The compiles of earlier functions that this one replaces.

    One factory may well make a training step and an evaluation step. Those differ in what they
    close over, and are called from different lines.
    """
    alike = [other for other in earlier if other.function.change(this.function) is None]
    return alike or [other for other in earlier if other.line == this.line]


def _new_function(before: _Compile, after: _Compile) -> str:
    cause = "it is a new function, as when jit is called inside a loop"
    if change := before.function.show_change(after.function, " → "):
        return f"{cause}, and {change}. Make it once, and pass what changes as an argument."
    return f"{cause}, though the same as before. Make it once, outside the loop."


def _message(function: Callable[..., object], count: int, causes: list[str]) -> str:
    if len(causes) > _MOST_LINES:
        causes = [*causes[:_MOST_LINES], f"and {len(causes) - _MOST_LINES:,} more"]
    name = printable(name_of(function) or type(function).__name__, 80)
    # Python shows a warning's text only once, so the count keeps each one visible.
    return "\n  ".join([f"{name} was compiled again (recompile {count}), because:", *causes])
