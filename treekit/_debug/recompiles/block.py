"""Watching every jitted function that a `with` block calls."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from treekit._core.errors import TreeError
from treekit._core.paths import show_path
from treekit._debug.recompiles import frames
from treekit._debug.recompiles.calls import (
    NO_CHANGE,
    REMEMBERED,
    Call,
    RecompileWarning,
    causes_of,
    message,
    record,
    show_argument,
)
from treekit._debug.snapshots import Snapshot, are_equal

_BEFORE_THE_BLOCK = "it first ran before this block, with arguments that treekit didn't see."


class _Compile(NamedTuple):
    call: Call
    function: Snapshot
    cache_key: Callable[[], object]
    """A weak reference, where Python allows one."""
    line: tuple[types.CodeType, int]


@dataclasses.dataclass
class _Source:
    """The compiles of all functions that one `def` or `lambda` made, the latest first."""

    compiles: collections.deque[_Compile]
    recompiles: int = 0


class Block:
    def __init__(self) -> None:
        self._sources: dict[tuple[frames.Definition, bool], _Source] = {}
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
        source = self._sources.setdefault(key, _Source(collections.deque(maxlen=REMEMBERED)))
        unreadable = []
        try:
            call = record(found.signature, found.args, found.kwargs)
        except TreeError as error:
            call = record(found.signature, (), {})
            unreadable = [f"treekit can't read the arguments: {error}"]
        call = call._replace(settings=call.settings | found.options)
        line = found.caller.f_code, found.caller.f_lineno
        this = _Compile(call, Snapshot(function), _refer_to(found.cache_key), line)
        earlier = list(source.compiles)
        source.compiles.appendleft(this)
        is_operation = origin.package == "jax"
        if same := [other.call for other in earlier if _is_same(other, found.cache_key)]:
            if is_operation:
                return None  # `jnp.sin` compiles for each shape, which is no fault of the caller's
            causes = unreadable or causes_of(call, same)
            if not causes and call.is_traced:
                return None  # grad or vmap compiled a function of its own
        elif twins := _predecessors(this, earlier):
            causes = [_new_function(twins[0], this), *causes_of(call, [x.call for x in twins])]
        elif found.jitted and not is_operation and frames.ran_before(found.jitted):
            causes = [_BEFORE_THE_BLOCK + _arguments(call)]
        else:
            return None
        source.recompiles += 1
        return message(function, source.recompiles, causes or [NO_CHANGE])


current: contextvars.ContextVar[Block | None] = contextvars.ContextVar("block", default=None)


@contextlib.contextmanager
def watch() -> Iterator[None]:
    frames.check_frames()
    token = current.set(current.get() or Block())
    try:
        yield
    finally:
        current.reset(token)


def _refer_to(function: object) -> Callable[[], object]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_same(earlier: _Compile, cache_key: object) -> bool:
    return are_equal(earlier.cache_key(), cache_key)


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


def _arguments(call: Call) -> str:
    leaves = [node for node in call.arguments.nodes if node.is_leaf]
    if not 0 < len(leaves) <= 4:
        return ""
    texts = (f"{show_path(leaf.path)}: {show_argument(leaf.value)}" for leaf in leaves)
    return f" Now they are {', '.join(texts)}."
