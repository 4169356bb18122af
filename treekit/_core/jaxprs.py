"""Reading jaxprs, whose classes and parameters differ between the versions of JAX.

Whatever isn't recognised here is reported as None, so that a caller binds it as it is.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util
from jax.extend.core import Literal

Equation = Any
Atom = Any
"""A variable, or a literal with its value in `val`. Both have an `aval`."""

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max
    min mul ne neg not or pow real reduce_precision rem round rsqrt select_n sign sin sinh sqrt
    square stop_gradient sub tan tanh xor""".split()
)
"""Primitives that make each element from the operands' elements at its own index."""

_JITS = ("jit", "pjit")
_PLAIN_CALLS = ("closed_call", "core_call")
_CALLS_WITH_RULES = (
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vjp_call_jaxpr",
)


class Body(NamedTuple):
    """A jaxpr, open or closed, in one form. `constants` pairs variables with their values."""

    inputs: Sequence[Atom]
    constants: Sequence[tuple[Atom, Any]]
    equations: Sequence[Equation]
    outputs: Sequence[Atom]

    @classmethod
    def of(cls, jaxpr: Any) -> Body:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        constants = list(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
        return cls(inner.invars, constants, inner.eqns, inner.outvars)


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Body, Any]:
    """What `function` does to its arguments' leaves, and the shapes of its result."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return Body.of(jaxpr), shapes


_trace_state: Any = getattr(core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state
_top_trace: Any = getattr(core, "find_top_trace", None) or jax.core.find_top_trace
_HAS_TRACE_STACK = jax.__version_info__ < (0, 4, 36)
with jax.core.eval_context():
    _UNTRACED = _top_trace(())


def is_tracing() -> bool:
    """Whether this runs under `jit`, `grad`, `vmap` or their like. `tk.jit` asks at every call."""
    if _HAS_TRACE_STACK:
        return not jax.core.trace_state_clean()  # type: ignore[attr-defined]
    return _top_trace(()) is not _UNTRACED


def current_trace() -> object:
    """Equal only within one trace. In JAX 0.4.34, it takes both conventions to tell all apart."""
    return _trace_state("haiku"), _trace_state("nnx")


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, Literal)


def bind(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """The results of an equation's primitive on these operands, as a list even if there is one."""
    primitive = equation.primitive
    found = primitive.get_bind_params(equation.params)
    functions, params = found if isinstance(found, tuple) else ((), found)
    with as_written(equation):
        results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def as_written(equation: Equation) -> Iterator[None]:
    """What is bound in this context has the equation's line, names and settings."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def called(equation: Equation) -> Body | None:
    """The body of an equation that only calls it once, on the equation's own operands."""
    if equation.primitive.name not in (*_JITS, *_PLAIN_CALLS, *_CALLS_WITH_RULES):
        return None
    params = equation.params
    names = [name for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in params]
    return _fitting(Body.of(params[names[0]]), equation.invars, equation) if names else None


def inlinable(equation: Equation) -> Body | None:
    """`called`, if the call adds nothing: no sharding, layout, derivative or recomputation."""
    name, params = equation.primitive.name, equation.params
    if name in _JITS:
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        is_placed = any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings)
        is_tuned = any(layout is not None for layout in layouts) or params.get(
            "compiler_options_kvs"
        )
        return None if is_placed or is_tuned else called(equation)
    return called(equation) if name in _PLAIN_CALLS else None


def _fitting(body: Body, operands: Sequence[Atom], equation: Equation) -> Body | None:
    fits = len(body.inputs) == len(operands) and len(body.outputs) == len(equation.outvars)
    return body if fits else None


class Scan(NamedTuple):
    """Its operands are constants, the carry and xs. Its results are the carry and ys."""

    body: Body
    constants: int
    carried: int
    length: int
    reverse: bool
    unroll: int


class While(NamedTuple):
    """Its operands are the test's constants, the body's, and the carry.

    Under `vmap` the test gives an array, and only the lanes where it holds go on.
    """

    test: Body
    body: Body
    test_constants: int
    body_constants: int


class Cond(NamedTuple):
    """Its first operand is the index of a branch, which gets the others."""

    branches: list[Body]


def control_flow(equation: Equation) -> Scan | While | Cond | None:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return _scan(equation)
    if name == "while":
        test, body = Body.of(params["cond_jaxpr"]), Body.of(params["body_jaxpr"])
        return While(test, body, params["cond_nconsts"], params["body_nconsts"])
    # `lax.platform_dependent` is a cond whose branch is chosen as it is lowered.
    if name == "cond" and params.get("branches_platforms") is None:
        return Cond([Body.of(branch) for branch in params["branches"]])
    return None


def _scan(equation: Equation) -> Scan | None:
    params = equation.params
    body = _fitting(Body.of(params["jaxpr"]), equation.invars, equation)
    if body is None:
        return None
    # Newer versions don't count the parts. What is scanned over has one more axis outside.
    carried = sum(map(_same_rank, equation.outvars, body.outputs))
    constants = sum(map(_same_rank, equation.invars, body.inputs)) - carried
    return Scan(body, constants, carried, params["length"], params["reverse"], params["unroll"])


def _same_rank(outer: Atom, inner: Atom) -> bool:
    return len(getattr(outer.aval, "shape", ())) == len(getattr(inner.aval, "shape", ()))


def equations(*jaxprs: Any) -> Iterator[Equation]:
    """The equations of those that are jaxprs, at any depth."""
    for found in jax.tree.leaves(jaxprs):
        for equation in getattr(getattr(found, "jaxpr", found), "eqns", ()):
            yield equation
            yield from inner_equations(equation)


def inner_equations(equation: Equation) -> Iterator[Equation]:
    """Those among its parameters. A scatter's are only how it combines two numbers."""
    return equations(*(p for name, p in equation.params.items() if name != "update_jaxpr"))


def frames(equation: Equation) -> list[tuple[str, int]]:
    """The files and lines that wrote an equation, innermost first, within its own jaxpr.

    Beyond the trace's boundary, older versions go on with whoever first called a cached function.
    """
    traceback = equation.source_info.traceback
    inside = itertools.takewhile(
        lambda frame: not frame.function_name.startswith("trace_to_jaxpr_dynamic"),
        traceback.frames if traceback else (),
    )
    return [(frame.file_name, frame.line_num) for frame in inside]


def scope(equation: Equation) -> str:
    """Its named scopes and transformations within its own jaxpr, as in "transpose(jvp(MLP))/up"."""
    return str(equation.source_info.name_stack)


def is_transposed(equation: Equation) -> bool:
    """Whether a backward pass wrote it. Older versions leave this out of an empty `scope`."""
    parts = equation.source_info.name_stack.stack
    return any(type(part).__name__ == "Transform" and part.name == "transpose" for part in parts)


def changes_state(equation: Equation) -> bool:
    """Whether it writes to a `Ref`, or calls Python for its effect."""
    kinds = ("IOEffect", "OrderedIOEffect", "WriteEffect", "AccumEffect")
    return any(type(effect).__name__ in kinds for effect in equation.effects)


def without_donation(equation: Equation) -> Equation:
    if not any(donated := equation.params.get("donated_invars", ())):
        return equation
    return equation.replace(params=equation.params | {"donated_invars": (False,) * len(donated)})
