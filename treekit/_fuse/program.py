"""A traced function as a flat list of operations, each marked with how it could run for many."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from treekit._core import compat, jaxprs
from treekit._core.dtypes import Shape
from treekit._fuse.fused import MARK
from treekit._fuse.packing import is_small

Kind = Literal[
    "elementwise",  # bound once, on a buffer
    "move",  # the same elements in the same order, or one element repeated
    "stacked",  # mapped over operands of one shape
    "total",  # the sum of all its operands' elements
    "other",
]

_STACKED = frozenset(
    """broadcast_in_dim dot_general reduce_and reduce_max reduce_min reduce_or reduce_sum
    transpose""".split()
)


class Variable:
    """One of the program's values. `constant` is its value, if it comes from outside."""

    __slots__ = ("aval", "constant", "producer", "shape", "size", "uses")

    def __init__(self, aval: Any, constant: Any = None) -> None:
        self.aval, self.constant = aval, constant
        self.shape: Shape = getattr(aval, "shape", ())
        self.size = _small_size(aval) if type(aval) is jax.core.ShapedArray else 0
        self.producer: Operation | None = None
        self.uses = 0


class Operation:
    __slots__ = ("bodies", "equation", "flow", "formula", "inputs", "kind", "name", "outputs")

    def __init__(self, equation: jaxprs.Equation, inputs: list[Variable]) -> None:
        self.equation, self.inputs = equation, inputs
        self.name: str = equation.primitive.name
        self.outputs = [Variable(variable.aval) for variable in equation.outvars]
        for output in self.outputs:
            output.producer = self
        self.kind: Kind = self._kind()
        self.formula: Hashable = self._formula()
        """What it does, whatever the shapes. Operations with one formula can run as one."""
        self.flow = _rewritable_flow(equation)
        self.bodies: list[Program] = []

    @property
    def is_fill(self) -> bool:
        """Whether it only repeats one element, as `zeros_like` does. That costs nothing."""
        return self.kind == "move" and self.inputs[0].size == 1 < self.outputs[0].size

    def _kind(self) -> Kind:
        values, params = [*self.inputs, *self.outputs], self.equation.params
        if self.equation.effects or len(self.outputs) != 1 or not all(v.size for v in values):
            return "other"
        fills = all(value.size in (1, self.outputs[0].size) for value in self.inputs)
        if self.name == "broadcast_in_dim":
            axes = list(params["broadcast_dimensions"])
            return "move" if fills and axes == sorted(axes) else "stacked"
        if self.name == "squeeze" or (self.name == "reshape" and params["dimensions"] is None):
            return "move"
        if self.name in jaxprs.ELEMENTWISE:
            is_placed = any(isinstance(p, jax.sharding.Sharding) for p in params.values())
            return "elementwise" if fills and not is_placed else "stacked"
        return "stacked" if self.name in _STACKED else "other"

    def _formula(self) -> Hashable:
        if self.kind == "other":
            return None
        dtypes = tuple(value.aval.dtype for value in (*self.inputs, *self.outputs))
        params = repr(self.equation.params) if self.kind == "elementwise" else None
        return self.kind, None if self.kind == "move" else self.name, dtypes, params


@functools.lru_cache(maxsize=1024)
def _small_size(aval: Any) -> int:
    """0 for a large array, or one that its type doesn't show to be whole on each device."""
    sharding, memory = getattr(aval, "sharding", None), getattr(aval, "memory_space", None)
    spec: Any = () if sharding is None else sharding.spec
    is_split = spec != type(spec)(*[None] * len(spec))
    is_manual = sharding is not None and compat.has_axes(sharding.mesh, "Manual")
    is_whole = not (is_split or is_manual) and getattr(memory, "name", "Device") == "Device"
    return math.prod(aval.shape) if is_whole and is_small(aval.shape, aval.dtype) else 0


def _rewritable_flow(equation: jaxprs.Equation) -> jaxprs.Scan | jaxprs.While | jaxprs.Cond | None:
    flow = jaxprs.control_flow(equation)
    if flow is None or (isinstance(flow, jaxprs.While) and flow.test.outputs[0].aval.shape):
        return None
    atoms = (*equation.invars, *equation.outvars)
    return flow if all(type(atom.aval) is jax.core.ShapedArray for atom in atoms) else None


class Program:
    """Calls that add nothing are inlined, and a scalar that each leaf computed is computed once.

    `fused_shapes` is shared with the bodies of its loops, and gains those of the leaves that any
    of them fuses.
    """

    def __init__(self, body: jaxprs.Body, fused_shapes: set[Shape]) -> None:
        self.fused_shapes = fused_shapes
        self.inputs = [Variable(variable.aval) for variable in body.inputs]
        self.operations: list[Operation] = []
        self._scalars: dict[Hashable, Variable] = {}
        self.outputs = self._inline(body, self.inputs)
        self.output_types = [atom.aval for atom in body.outputs]
        for value in self.outputs:
            value.uses += 1
        self._gather_sums()

    def _inline(self, body: jaxprs.Body, inputs: Sequence[Variable]) -> list[Variable]:
        values = {variable: Variable(variable.aval, given) for variable, given in body.constants}
        values.update(zip(body.inputs, inputs))

        def read(atoms: Sequence[jaxprs.Atom]) -> list[Variable]:
            return [self._literal(a) if jaxprs.is_literal(a) else values[a] for a in atoms]

        for equation in body.equations:
            operands = read(equation.invars)
            if equation.primitive.name == "name" and equation.params["name"] == MARK:
                self.fused_shapes.add(operands[0].shape)
                results = operands
            elif (called := jaxprs.inlinable(equation)) is not None:
                results = self._inline(called, operands)
            else:
                results = self._add(Operation(equation, operands))
            values.update(zip(equation.outvars, results))
        return read(body.outputs)

    def _literal(self, atom: jaxprs.Atom) -> Variable:
        value = Variable(atom.aval, atom.val)
        if value.size != 1:
            return value
        return self._scalars.setdefault((atom.aval, np.asarray(atom.val).tobytes()), value)

    def _add(self, operation: Operation) -> list[Variable]:
        if operation.kind in ("elementwise", "move") and operation.outputs[0].size == 1:
            (result,) = operation.outputs
            key = operation.formula, result.aval, *operation.inputs
            if self._scalars.setdefault(key, result) is not result:
                return [self._scalars[key]]
        if (flow := operation.flow) is not None:
            if isinstance(flow, jaxprs.Cond):
                (bodies,) = flow
            else:
                bodies = [flow.body, flow.test] if isinstance(flow, jaxprs.While) else [flow.body]
            operation.bodies = [Program(body, self.fused_shapes) for body in bodies]
        for value in operation.inputs:
            value.uses += 1
        self.operations.append(operation)
        return operation.outputs

    def _gather_sums(self) -> None:
        """A global norm adds up one sum for each leaf. Make that one operation on them all.

        That reorders the additions, which is harmless only because no term is negative.
        """
        terms: dict[Variable, list[Variable]] = {}
        magnitudes: set[Variable] = set()
        for operation in self.operations:
            if len(operation.outputs) != 1:
                continue
            inputs, (result,) = operation.inputs, operation.outputs
            if _is_square(operation) or (operation.name == "add" and magnitudes.issuperset(inputs)):
                magnitudes.add(result)
            if result.shape or not result.size or result.aval.dtype not in (np.float32, np.float64):
                continue
            if operation.name == "reduce_sum" and inputs[0] in magnitudes:
                terms[result] = list(inputs)
            elif operation.name == "add" and all(v in terms or _is_zero(v) for v in inputs):
                # A partial sum that has no other use hands its terms on, and is dropped.
                left, right = (terms.pop(v) if v in terms and v.uses == 1 else [v] for v in inputs)
                left += right
                terms[result] = left
            elif result in magnitudes:
                terms[result] = [result]
        for result, found in terms.items():
            if len(found) > 2 and result.producer is not None and result.producer.name == "add":
                result.producer.kind, result.producer.inputs = "total", found


def _is_square(operation: Operation) -> bool:
    """Or anything else that can't be negative."""
    return (
        operation.name in ("abs", "square")
        or (operation.name == "mul" and operation.inputs[0] is operation.inputs[1])
        or (operation.name == "integer_pow" and operation.equation.params["y"] == 2)
    )


def _is_zero(value: Variable) -> bool:
    return isinstance(value.constant, (int, float, np.ndarray, np.generic)) and value.constant == 0
