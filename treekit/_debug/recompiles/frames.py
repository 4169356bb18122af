"""Which call JAX is compiling for.

JAX's events say that something was compiled, but not with which arguments. Python's stack has
them, and reading it costs a cached call nothing. Only this module knows the layout of JAX's frames.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from treekit._core import libraries
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._debug.recompiles.calls import Signature
from treekit._debug.wording import name_of

Function = Callable[..., object]
_LIBRARIES = ("jax", "treekit", "contextlib", *libraries.JIT_PACKAGES)
_JIT_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "in_shardings_leaves",
    "out_shardings_leaves",
)
_LOOPS = ("scan", "while", "cond")
_LOOP_OPTIONS = ("length", "lower", "upper", "unroll", "reverse")


class JitCall(NamedTuple):
    signature: Signature
    args: Sequence[object]
    kwargs: Mapping[str, object]
    cache_key: Function | None
    """JAX keeps the compiled code for as long as this lives. None if a class stands for it."""
    jitted: Function | None
    """What `jax.jit` was given, if it serves this function alone."""
    options: dict[str, str]
    caller: types.FrameType
    """The line that made the call, outside JAX and the libraries that wrap `jit`."""


def frames_above(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    return (above for above, _ in traceback.walk_stack(frame)) if frame else iter(())


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in_library(frame: types.FrameType) -> bool:
    return module_of(frame).partition(".")[0] in _LIBRARIES


def _is_jax(frame: types.FrameType) -> bool:
    return module_of(frame).partition(".")[0] in ("jax", "contextlib")


def _is_miss(frame: types.FrameType) -> bool:
    names = {"fun", "jit_info", "args", "kwargs"}
    return frame.f_code.co_name == "cache_miss" and names <= set(frame.f_locals)


def find_call(start: types.FrameType | None) -> JitCall | None:
    """The call that a compile is for. None for `lower`, and for JAX's own operations."""
    frames = list(frames_above(start))
    caller = next(itertools.filterfalse(_is_in_library, frames), frames[-1])
    in_jax = list(itertools.takewhile(_is_jax, frames))
    miss = next(filter(_is_miss, in_jax), None)
    if miss is None:
        return None
    above = [f for f in frames[frames.index(miss) + 1 :] if "traceback_util" not in module_of(f)]
    names, direct = miss.f_locals, module_of(above[0]) if above else ""
    function, info = names["fun"], names["jit_info"]
    if direct.startswith("jax.") and name_of(function) in _LOOPS:
        entries = (frame for frame in reversed(in_jax) if ".control_flow." in module_of(frame))
        return next(filter(None, (_loop_call(frame, caller) for frame in entries)), None)
    options = {name: show_value(getattr(info, name, None), 200) for name in _JIT_OPTIONS}
    options = {name.removesuffix("_leaves"): text for name, text in options.items()}
    signature = Signature(function, info.static_argnums, info.static_argnames)
    call = JitCall(signature, names["args"], names["kwargs"], function, function, options, caller)
    if libraries.wraps_jit(direct):
        call = _wrapped_call(call, above)
    package = origin(call.signature.function).package
    if package == "treekit" or (package == "jax" and direct.partition(".")[0] in _LIBRARIES):
        return None
    return call


def _wrapped_call(call: JitCall, above: list[types.FrameType]) -> JitCall:
    """`eqx.filter_jit` and `nnx.jit` give `jax.jit` another function, and other arguments."""
    library = module_of(above[0])
    for frame in itertools.takewhile(_is_in_library, above):
        names = frame.f_locals
        is_entry = module_of(frame) == library and frame.f_code.co_name == "__call__"
        if is_entry and hasattr(names.get("self"), "lower"):
            function, kwargs = names["self"].__wrapped__, names["kwargs"]
            call = call._replace(args=names["args"], kwargs=kwargs)
            if not libraries.is_equinox(type(names["self"])):
                return call._replace(signature=call.signature._replace(function=function))
            call = call._replace(signature=Signature(function, is_filtered=True), options={})
            # Equinox shares one jitted function among all that have one name.
            is_named = inspect.isfunction(function) and function.__name__ != "<lambda>"
            call = call._replace(cache_key=function, jitted=call.jitted if is_named else None)
            if jax.tree_util.all_leaves([function]):
                return call
            return call._replace(cache_key=None, kwargs={**kwargs, "<function>": function})
    return call


def _loop_call(frame: types.FrameType, caller: types.FrameType) -> JitCall | None:
    """Outside `jit`, JAX compiles a `scan`, a `cond` or a loop by itself."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = {name: values.get(name) for name in [*names, *filter(None, [rest])]}
    for name, body in arguments.items():
        if callable(body) and origin(body).package not in ("jax", "treekit"):
            del arguments[name]
            static = [name for name in _LOOP_OPTIONS if isinstance(arguments.get(name), int)]
            return JitCall(Signature(body, (), static), (), arguments, body, None, {}, caller)
    return None


class Definition(NamedTuple):
    """What all functions that are made from one piece of source share."""

    package: str
    source: object
    owner: type | None
    """For a method, the class that it is bound to an instance of."""


def origin(function: object) -> Definition:
    owner = None
    for _ in range(100):  # a mock has no end of `__wrapped__`
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            owner, function = type(function.__self__), function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            break
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    if isinstance(function, types.FunctionType):
        return Definition(package, (function.__code__.co_filename, function.__code__), owner)
    return Definition(package, (type(function), name_of(function)), owner)


def ran_before(jitted: Function) -> bool:
    """Whether a `jax.jit` of this function has served a call other than the one being compiled."""
    holders = (x for x in gc.get_referrers(jitted) if type(x).__name__ == "PjitFunction")
    return any(getattr(holder, "_cache_size", int)() > 1 for holder in holders)


@functools.cache
def check_frames() -> None:
    """Refuse a JAX whose calls can't be found, where silence would pass for no recompile."""
    found: list[types.FrameType] = []

    def probe() -> None:
        found.extend(filter(_is_miss, frames_above(sys._getframe())))

    jax.eval_shape(lambda: jax.jit(probe)())
    if not found:
        raise tree_error(
            None,
            f"treekit can't see the calls that JAX {jax.__version__} compiles for.",
            "Wrap each function instead: step = explain_recompiles(step).",
        )
