"""A user's function as a value that `jit` can take, so that eager calls of it compile once.

The function is traced on every call, since what it closes over may have changed. Those numbers
become arguments, and the rest is compared by what it computes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import compat, jaxprs
from treekit._core.jaxprs import Atom, Body


@dataclasses.dataclass(frozen=True)
class Staged:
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
        return program, [*literals, *(value for _, value in closed.constants)]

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
