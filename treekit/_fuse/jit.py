"""`tk.jit`: buffers go in and out of a `jax.jit`, inside which the step is traced and rewritten."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from treekit._core import compat
from treekit._core.dtypes import PyTree
from treekit._core.jaxprs import is_tracing
from treekit._fuse.crossing import arrive, arrive_each, cross
from treekit._fuse.fused import from_buffers
from treekit._fuse.packing import Buffers
from treekit._fuse.step import run_on_buffers

P = ParamSpec("P")
R = TypeVar("R")
_bodies: dict[Hashable, Callable[..., Any]] = {}


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with its arguments, but what is done to each leaf of a `Fused` is done once.

    >>> params = tk.fuse({"b": jnp.zeros(2), "w": jnp.ones((2, 2))})
    >>> step = tk.jit(lambda params: jax.tree.map(lambda p: p + 1, params), donate_argnums=0)
    >>> step(params)["b"]
    Array([1., 1.], dtype=float32)

    The function is traced on the real leaves, so it computes what it would under `jax.jit`.
    A formula that many leaves share then runs on their buffer, and all else is left as it is.
    Inside another transformation it is plain `jax.jit`, so make it the outermost.
    """
    return functools.partial(jit, **options) if function is None else Jitted(function, options)


class Jitted(Generic[P, R]):
    """What `tk.jit` gives. It has the methods of a `jax.jit` function."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._plain: Any = jax.jit(function, **options)
        inward, self._takes_buffers = _for_buffers(options.get("in_shardings"))
        outward, gives_buffers = _for_buffers(options.get("out_shardings"))
        shardings = {"in_shardings": inward, "out_shardings": outward}
        options = {name: shardings.get(name, value) for name, value in options.items()}
        self._jitted: Any = jax.jit(_body(function, gives_buffers), **options)
        self._static = compat.static_arguments(self._plain)[0]
        self._arrive: Any = arrive if isinstance(gives_buffers, bool) else arrive_each

    def __call__(self, /, *arguments: P.args, **options: P.kwargs) -> R:
        # An outer derivative must see the leaves apart. In a buffer, one that it doesn't depend on
        # would get a zero, and zero times an infinite slope is NaN. An outer `tk.jit` rewrites all.
        if is_tracing():
            return self._plain(*arguments, **options)  # type: ignore[no-any-return]
        crossed = cross(arguments) if self._takes_buffers is True else self._cross(arguments)
        jitted = self._jitted
        result = jitted(*crossed, **_cross_named(options)) if options else jitted(*crossed)
        return from_buffers(result) if type(result) is Buffers else self._arrive(result)  # type: ignore[return-value]

    def _cross(self, arguments: Sequence[object], has_statics: bool = True) -> Sequence[object]:
        """`in_shardings` has one entry, or one for each argument that isn't static."""
        if isinstance(self._takes_buffers, bool):
            return cross(arguments) if self._takes_buffers else arguments
        static = {n % len(arguments) for n in self._static if has_statics and n < len(arguments)}
        takes = iter(self._takes_buffers)
        return [
            cross([x])[0] if n not in static and next(takes, False) else x
            for n, x in enumerate(arguments)
        ]

    def lower(self, /, *arguments: Any, **options: Any) -> Any:
        """As `jax.jit`'s. What it compiles takes and gives a `Fused` too."""
        return _Stage(self, self._jitted.lower(*self._cross(arguments), **_cross_named(options)))

    def trace(self, /, *arguments: Any, **options: Any) -> Any:
        return _Stage(self, self._jitted.trace(*self._cross(arguments), **_cross_named(options)))

    def eval_shape(self, /, *arguments: Any, **options: Any) -> PyTree:
        return self._plain.eval_shape(*arguments, **options)

    def clear_cache(self) -> None:
        self._jitted.clear_cache()
        self._plain.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return Jitted, (self._function, self._options)


class _Stage:
    """JAX's `Traced`, `Lowered` or `Compiled`, of the function on buffers."""

    def __init__(self, jitted: Jitted[Any, Any], stage: Any) -> None:
        self._jitted, self._stage = jitted, stage

    def lower(self, *arguments: Any, **options: Any) -> _Stage:
        return _Stage(self._jitted, self._stage.lower(*arguments, **options))

    def compile(self, *arguments: Any, **options: Any) -> _Stage:
        return _Stage(self._jitted, self._stage.compile(*arguments, **options))

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        crossed = self._jitted._cross(arguments, has_statics=False)
        return self._jitted._arrive(self._stage(*crossed, **_cross_named(options)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)


def _cross_named(options: dict[str, object]) -> dict[str, object]:
    return dict(zip(options, cross(options.values())))


def _for_buffers(shardings: PyTree) -> tuple[PyTree, bool | tuple[bool, ...]]:
    """`in_shardings` or `out_shardings`, and whether buffers can stand where they apply.

    They can if all the leaves there are to be whole on the same devices, which one sharding then
    says. A tuple is answered entry by entry.
    """
    if type(shardings) in (tuple, list):
        entries = list(map(_as_one, shardings))
        return type(shardings)(entry for entry, _ in entries), tuple(may for _, may in entries)
    return _as_one(shardings)


def _as_one(shardings: PyTree) -> tuple[PyTree, bool]:
    first, *others = jax.tree.leaves(shardings, is_leaf=lambda x: x is None) or [None]
    spec = first.spec if isinstance(first, NamedSharding) else first
    is_whole = first is None or isinstance(first, SingleDeviceSharding) or spec == PartitionSpec()
    return (first, True) if is_whole and all(x == first for x in others) else (shardings, False)


def _body(function: Callable[..., Any], gives_buffers: bool | tuple[bool, ...]) -> Any:
    """What `jax.jit` traces. JAX's caches go by its identity, so each function has just one."""
    key, held = (id(function), gives_buffers), weakref.ref(function)
    if key not in _bodies:

        def body(*arguments: object, **options: object) -> PyTree:
            return run_on_buffers(held(), arguments, options, gives_buffers)  # type: ignore[arg-type]

        body.__name__ = body.__qualname__ = getattr(function, "__name__", "step")
        with contextlib.suppress(ValueError):  # A builtin has none.
            body.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        _bodies[key] = body
        weakref.finalize(function, _bodies.pop, key, None)
    return _bodies[key]
