"""Reads a user's traced function: its random draws, its use of elements, and what it computes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from treekit._core import compat, jaxprs, libraries
from treekit._core.dtypes import PyTree, is_inexact
from treekit._core.errors import tree_error
from treekit._core.jaxprs import Atom, Body
from treekit.ragged._values import to_operand

_Jaxpr: TypeAlias = Any
"""A jaxpr, open or closed, or one of its equations or variables."""

PROBE_SIZE = 100_003
"""A prime that no layer has as a size, so the axis of elements can be told from all others."""

_DRAWS = {"random_bits", "random_gamma"}
_MASKABLE = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")} | {
    "dot_general"
}
# `jnp` leaves these out where they would change nothing, and `einsum` orders them by their cost.
_CHOSEN_BY_SIZE = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "dot_general"}


def trace(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> tuple[_Jaxpr, PyTree]:
    """The closed jaxpr of `function`, and the shapes of its result."""
    # Behind a lambda, since JAX would reuse the trace of a function whose closure has changed.
    return jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)


def trace_elementwise(
    function: Callable[..., PyTree], arguments: Sequence[PyTree]
) -> tuple[_Jaxpr, PyTree]:
    """`trace`, of a function whose random draws its arguments must decide."""
    try:
        traced, shapes = trace(function, arguments)
    except Exception as error:
        if not libraries.is_flax_trace_error(error):
            raise
        cause = "a Flax layer can't change its state or draw a key for one element at a time."
        remedy = "Give it all the elements at once, with r.apply(layer)."
        raise tree_error(None, cause, remedy) from error
    for equation, marks in _marked(traced, [True] * len(traced.in_avals), lambda _: True):
        if equation.primitive.name in _DRAWS and not marks[0]:
            raise tree_error(
                None,
                "the function draws from one PRNG key, so every element would get the same noise.",
                "Give each its own: r.map(lambda x, key: dropout(x, key=key), key=key), or call "
                "a Flax layer with r.apply(layer). Draw numbers that all elements share outside.",
            )
    return traced, shapes


def first_mixing(traced: _Jaxpr, has_mask: bool) -> str | None:
    """The first operation through which spare elements could reach real ones, or a state.

    The elements lie along an axis of `PROBE_SIZE`. A mask is the last input.
    """
    is_mask = [False] * (len(traced.in_avals) - 1) + [has_mask]
    for equation, marks in _marked(traced, is_mask, lambda var: bool(_element_axes(var))):
        name = equation.primitive.name
        if name == "scan" and _counts_elements(equation.params["length"]):
            return str(name)
        is_call = any(_inner(equation)) and not name.startswith(("scatter", "reduce"))
        if is_call or not any(map(_element_axes, equation.invars)):
            continue
        counts = [len(_element_axes(var)) for var in equation.outvars]
        is_reduction = 0 in counts and not (name in _MASKABLE and any(marks))
        runs_along = {*_element_axes(equation.invars[0])} & {*_axes_crossed(equation)}
        if is_reduction or runs_along or max(counts, default=0) > 1:
            return str(name)
    return None


def fingerprints(traced: _Jaxpr, size: int) -> set[int]:
    """A hash of how each result and each float is computed, were there `size` elements.

    Each has two, with and without the constants, of which Python may draw some anew in each call.
    """
    found: set[int] = set()

    def param(value: Any, with_values: bool) -> Hashable:
        if isinstance(value, tuple):
            return tuple(param(item, with_values) for item in value)
        if hasattr(value, "eqns"):
            return run(value, with_values)
        if isinstance(value, int | np.integer):
            is_count = is_probe and _counts_elements(int(value))
            return value // PROBE_SIZE * size if is_count else value
        return value if isinstance(value, float | str | np.dtype) else None

    def run(jaxpr: _Jaxpr, with_values: bool) -> tuple[int, ...]:
        inner: _Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        hashes = {id(var): hash(("input", n)) for n, var in enumerate(inner.invars)}

        def constant(x: Any) -> int:
            if not with_values or isinstance(x, jax.Array):
                return hash((with_values and id(x),))
            rows = np.atleast_1d(x)  # `np.ones(x.shape)` is the same at any size.
            return hash((rows[:1] if (rows == rows[:1]).all() else rows).tobytes())

        def read(atom: Atom) -> int:
            if _kind(atom) == "key":  # Its value means nothing, so it may come from the capacity.
                return 0
            return constant(atom.val) if jaxprs.is_literal(atom) else hashes.get(id(atom), 0)

        hashes.update(zip(map(id, inner.constvars), map(constant, getattr(jaxpr, "consts", ()))))
        for equation in inner.eqns:
            name, operands = equation.primitive.name, [*map(read, equation.invars)]
            if name in _CHOSEN_BY_SIZE:
                hashes[id(equation.outvars[0])] = sum(operands)
                continue
            step = name, *operands, *[param(x, with_values) for x in equation.params.values()]
            hashes.update({id(var): hash((step, n)) for n, var in enumerate(equation.outvars)})
            literals = filter(jaxprs.is_literal, equation.invars)
            found.update(read(x) for x in (*literals, *equation.outvars) if _kind(x) == "f")
        return tuple(map(read, inner.outvars))

    is_probe = bool(_element_axes(traced.jaxpr.invars[0]))
    results = [hash(run(traced, with_values)) for with_values in (False, True)]
    return found.union(results)


def reads_places(traced: _Jaxpr) -> bool:
    """Whether a float or a result comes from an element's place. Keys and random bits may."""
    results = {*map(id, traced.jaxpr.outvars)}

    def is_source(item: _Jaxpr) -> bool:
        is_iota = item.primitive is jax.lax.iota_p
        return is_iota and item.params["dimension"] in _element_axes(item.outvars[0])

    def shows(var: _Jaxpr, equation: _Jaxpr) -> bool:
        if id(var) in results and _element_axes(var) and _kind(var) in "ib":
            return True
        return _kind(var) == "f" and not any(_inner(equation))

    return any(
        (any(marks) or is_source(equation)) and any(shows(x, equation) for x in equation.outvars)
        for equation, marks in _marked(traced, [], lambda var: _kind(var) in "ib", is_source)
    )


def _kind(var: _Jaxpr) -> str:
    dtype = getattr(var.aval, "dtype", np.dtype(object))
    return "f" if is_inexact(dtype) else getattr(dtype, "kind", "key")


def _counts_elements(size: int) -> bool:
    return size > 0 and size % PROBE_SIZE == 0


def _element_axes(var: _Jaxpr) -> list[int]:
    return [i for i, size in enumerate(getattr(var.aval, "shape", ())) if _counts_elements(size)]


def _axes_crossed(equation: _Jaxpr) -> Sequence[int]:
    """The axes of the first operand along which values move, though the axis may keep its size."""
    name, params = equation.primitive.name, equation.params
    shape = getattr(equation.invars[0].aval, "shape", ())
    numbers = params.get("dimension_numbers")
    if name.startswith("cum"):
        return [params["axis"]]
    if name == "sort":
        return [params["dimension"]]
    if name == "rev":
        return list(params["dimensions"])
    if name == "fft":
        return range(len(shape) - len(params["fft_lengths"]), len(shape))
    if name == "conv_general_dilated":
        return list(numbers.lhs_spec[1:])
    if name.startswith("reduce_window"):
        return [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
    if name == "gather":
        return [i for i in numbers.start_index_map if params["slice_sizes"][i] < shape[i]]
    if name.startswith("scatter"):
        return list(numbers.inserted_window_dims)
    return []


def _inner(equation: _Jaxpr) -> list[_Jaxpr]:
    return [item for item in jax.tree.leaves(equation.params) if hasattr(item, "eqns")]


def _marked(
    jaxpr: _Jaxpr,
    marks: Sequence[bool],
    takes_mark: Callable[[_Jaxpr], bool],
    is_source: Callable[[_Jaxpr], bool] = lambda _: False,
) -> Iterator[tuple[_Jaxpr, list[bool]]]:
    """Every equation at any depth, and which of its operands depend on a marked input or source."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    # A branch or a loop's body takes the last of its equation's operands.
    marked = {id(var) for var, mark in zip(reversed(jaxpr.invars), reversed(marks)) if mark}
    for equation in jaxpr.eqns:
        operands = [id(x) in marked for x in equation.invars]
        yield equation, operands
        for inner in _inner(equation):
            yield from _marked(inner, operands, takes_mark, is_source)
        if any(operands) or is_source(equation):
            marked.update(id(var) for var in equation.outvars if takes_mark(var))


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function as a value that `jit` can take, so that eager calls of it compile once.

    The function is traced on every call, since what it closes over may have changed. Those numbers
    become arguments, and the rest is compared by what it computes.
    """

    body: Body = dataclasses.field(compare=False)
    computation: Hashable
    is_eager: bool
    """Nothing will differentiate it, and its literals are among the constants."""

    @classmethod
    def of(cls, traced: Any) -> tuple[Staged, list[Any]]:
        """The program of a closed jaxpr, and the constants to call it with."""
        closed, is_eager = Body.of(traced), not jaxprs.is_tracing()
        variables = [variable for variable, _ in closed.constants]
        body = closed._replace(inputs=[*variables, *closed.inputs], constants=())
        literals = [np.asarray(x.val, x.aval.dtype) for x in _literals(body)] if is_eager else []
        program = cls(body, _computation(body, is_eager, not is_eager), is_eager)
        # JAX runs the program later, by when a NumPy array in the closure may have been written to.
        values = [
            x if isinstance(x, jax.Array) else to_operand(np.asarray(x, variable.aval.dtype))
            for variable, x in closed.constants
        ]
        return program, [*literals, *values]

    def __call__(self, constants: Sequence[jax.Array], *inputs: jax.Array) -> list[jax.Array]:
        literals = _literals(self.body) if self.is_eager else ()
        given = {
            id(atom): compat.as_weak(value) if atom.aval.weak_type else value
            for atom, value in zip(literals, constants)
        }
        return _evaluate(self.body, [*constants[len(given) :], *inputs], given)


def _literals(body: Body) -> list[Atom]:
    atoms = [*(x for equation in body.equations for x in equation.invars), *body.outputs]
    return list({id(x): x for x in atoms if jaxprs.is_literal(x)}.values())


def _computation(body: Body, is_eager: bool, with_literals: bool = True) -> Hashable:
    """Equal only for bodies that compute the same."""
    places: dict[int, int] = {}

    def read(atom: Atom) -> Hashable:
        place = places.setdefault(id(atom), len(places))
        if not jaxprs.is_literal(atom):
            return place
        return atom.aval, np.asarray(atom.val).tobytes() if with_literals else place

    def param(value: Any) -> Hashable:
        if type(value) is tuple:
            return tuple(map(param, value))
        if hasattr(value, "eqns") and not getattr(value, "jaxpr", value).constvars:
            return _computation(Body.of(value), is_eager)
        return value if isinstance(value, Hashable) else id(value)  # The program keeps it alive.

    steps: list[Hashable] = [(read(x), x.aval) for x in body.inputs]
    for equation in body.equations:
        has_idle_rules = is_eager and equation.primitive.name.startswith("custom_")
        if has_idle_rules and (inner := jaxprs.called(equation)) and not inner.constants:
            what = _computation(inner, is_eager)  # The rules are new objects on every call.
        else:
            what = equation.primitive, *((name, param(x)) for name, x in equation.params.items())
        steps.append((what, *map(read, equation.invars), *map(read, equation.outvars)))
    return *steps, *map(read, body.outputs)


def _evaluate(body: Body, inputs: Sequence[Any], literals: dict[int, Any]) -> list[jax.Array]:
    """It leaves out the marks of `shard_map`, which mean nothing inside attention's loop."""
    values = literals | {id(var): x for var, x in [*body.constants, *zip(body.inputs, inputs)]}

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [values.get(id(atom), getattr(atom, "val", None)) for atom in atoms]

    for equation in body.equations:
        results = read(equation.invars)
        if inner := jaxprs.inlinable(equation):
            results = _evaluate(inner, results, {})
        elif equation.primitive.name != "pvary":
            results = jaxprs.bind(equation, results)
        values.update(zip(map(id, equation.outvars), results))
    return read(body.outputs)
