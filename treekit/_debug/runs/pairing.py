"""Replays a JAX program as a `Run`; and a port beside its reference, pairing values that agree.

A paired value is replaced by the reference's, so each step is judged alone and rounding doesn't
add up.
"""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treekit._core import jaxprs
from treekit._core.dtypes import dtype_kind
from treekit._core.paths import Path
from treekit._debug.runs.program import TracedCall
from treekit._debug.runs.replay import Memory, Replay, Step, bytes_in, has_floats
from treekit._debug.runs.values import Norm, Output, Run, Value, derive, is_plain, relative_error
from treekit._debug.wording import show_number

_KEEP_ELEMENTS = frozenset(
    """reshape squeeze transpose broadcast_in_dim rev copy stop_gradient name sharding_constraint
    device_put convert_element_type""".split()
)
_MOVES = _KEEP_ELEMENTS | frozenset(
    """slice dynamic_slice gather concatenate split pad tile stack unstack""".split()
)
_ROUNDING = 5e-7  # What a sum can be off by in float32, when its terms are right.
_FORMULA_MARGIN = 1000  # A formula is known exactly, so its effect needs no room for rounding.
_MAGNITUDE = operator.attrgetter("magnitude")
_CURVES = {"erf": "erf", "erfc": "erf", "tanh": "tanh", "logistic": "tanh", "sigmoid": "tanh"}


def bytes_made(body: jaxprs.Body) -> int:
    total = 0
    for equation in body.equations:
        flow = jaxprs.control_flow(equation)
        if isinstance(flow, jaxprs.Scan):
            total += flow.length * bytes_made(flow.body)
        elif inner := jaxprs.called(equation):
            total += bytes_made(inner)
        elif equation.primitive.name not in _MOVES:
            total += sum(bytes_in(variable.aval) + Memory.OVERHEAD for variable in equation.outvars)
    return total


class ValueReplay(Replay[Value]):
    """Makes a `Run` of a JAX program."""

    def __init__(self) -> None:
        super().__init__()
        self.made = Run()

    def record(self, program: TracedCall) -> Run:
        for (array, value), path in zip(self.run(program), program.output_paths):
            if dtype_kind(array.dtype) != "key":
                self.made.outputs.append(Output(path, np.asarray(array), value))
        return self.made

    def given(self, array: Any, path: Path | None) -> Value:
        value = Value("argument", is_given=True, is_active=path is not None, path=path)
        if has_floats(array):
            value.hold(np.asarray(array))
        return value

    def computed(self, step: Step, operands: list[Any], results: Sequence[Any]) -> list[Any]:
        inputs = [value for _, value in operands]
        return [self.value_of(step, inputs, array) for array in results]

    def value_of(self, step: Step, inputs: list[Value], array: Any) -> tuple[Any, Value]:
        value = derive(step.name, inputs, step.name in _MOVES, place=step.place)
        if has_floats(array):
            # Rounding to a narrower float makes new elements.
            is_narrowed = step.name == "convert_element_type" and array.dtype.itemsize < 4
            if step.name in _KEEP_ELEMENTS and inputs[0].size and not is_narrowed:
                value.copy(inputs[0])
            else:
                value.hold(np.asarray(array))
                self.made.note_dtype(value, array.dtype)
        self.memory.keep(2 * bytes_in(value.array))  # and its sorted copy
        self.made.add(value)
        return array, value


class Parting(NamedTuple):
    """Two values that should agree and don't, though what is made of them may."""

    theirs: Value | None
    ours: Value
    error: float
    reason: str = ""
    """How the formulas differ, where that is known."""


class Pairing(ValueReplay):
    def __init__(self, reference: Run, rtol: float) -> None:
        super().__init__()
        self.reference, self.rtol = reference, rtol
        self.worst_step = 0.0
        self.parting: Parting | None = None
        self._norms = list(reference.norms)
        self._by_size: dict[int, list[Value]] = collections.defaultdict(list)
        for value in sorted(reference.values, key=_MAGNITUDE):
            value.twin = None  # a recording may be compared again
            if value.array is not None:
                self._by_size[value.size].append(value)

    def value_of(self, step: Step, inputs: list[Value], array: Any) -> tuple[Any, Value]:
        norms = len(self.made.norms)
        _, value = super().value_of(step, inputs, array)
        if not self.parting and len(self.made.norms) > norms:
            self.parting = self._other_epsilon(self.made.norms[-1])
        if self.parting or value.array is None or not (matches := self._matches(value)):
            return array, value
        error, twin = min(matches, key=lambda match: match[0])
        self.parting = self._other_gelu(twin, value, error) or self._diluted(twin, value, error)
        if self.parting:
            return array, value
        for _, match in matches:
            match.twin = value
        value.twin, self.worst_step = twin, max(self.worst_step, error)
        ours, value.array = value.array, None
        del value.in_order
        if not error or ours.shape != array.shape:  # complex numbers stay
            return array, value
        # The n-th smallest takes the n-th smallest's place, whatever the layout.
        flat = ours.flatten()
        plain = np.flatnonzero(is_plain(flat))
        flat[plain[np.argsort(flat[plain])]] = twin.in_order
        return flat.reshape(ours.shape).astype(array.dtype, copy=False), value

    def _matches(self, value: Value) -> list[tuple[float, Value]]:
        alike = self._by_size.get(value.size, [])
        first = bisect.bisect_left(alike, value.magnitude / (1 + self.rtol), key=_MAGNITUDE)
        last = bisect.bisect_right(alike, value.magnitude * (1 + 2 * self.rtol), key=_MAGNITUDE)
        errors = [(value.distance(other), other) for other in alike[first:last]]
        return [(error, other) for error, other in errors if error <= self.rtol]

    def _other_epsilon(self, ours: Norm) -> Parting | None:
        def error(theirs: Norm, is_mended: bool = True) -> float:
            # Either may have repeated a group's variance for each of its channels.
            size = min(ours.radicand.size, theirs.radicand.size)
            left, right = (norm.radicand[:: norm.radicand.size // size] for norm in (ours, theirs))
            shift = (theirs.epsilon - ours.epsilon) * is_mended
            return relative_error(left + shift, right) if left.size == right.size else 1

        def unlikeness(theirs: Norm) -> tuple[bool, bool]:
            is_sized = theirs.radicand.size == ours.radicand.size
            return bool(theirs.epsilon) != bool(ours.epsilon), not is_sized

        # Untrained statistics are all alike, so the order decides among them.
        alike = [each for each in self._norms if error(each) <= 10 * self.rtol]
        if not alike:
            return None
        theirs = min(alike, key=unlikeness)
        self._norms.remove(theirs)
        effect = abs(ours.epsilon - theirs.epsilon) * float(np.mean(0.5 / theirs.radicand))
        if np.isclose(ours.epsilon, theirs.epsilon, 0.01, 0) or not self._matters(effect):
            return None
        # One that seems to have none may have added it beforehand, as to a stored variance.
        if not (ours.epsilon and theirs.epsilon) and error(theirs) >= error(theirs, False) / 2:
            return None
        reason = f"the epsilon under the root is {show_number(theirs.epsilon)} in the reference"
        reason += f" and {show_number(ours.epsilon)} here"
        return Parting(theirs.value, ours.value, effect, reason)

    def _other_gelu(self, theirs: Value, ours: Value, error: float) -> Parting | None:
        """Near zero, where a new model's activations are, GELU's two forms agree to `rtol`."""
        if not self._matters(error) or theirs.twin:
            return None
        expected, found = (
            {_CURVES[v.operation]: v for v in last.since_settled() if v.operation in _CURVES}
            for last in (theirs, ours)
        )
        if len(expected) != 1 or len(found) != 1 or expected.keys() == found.keys():
            return None
        reason = "GELU is made with {} in the reference and {} here".format(*expected, *found)
        return Parting(theirs, next(iter(found.values())), error, reason)

    def _matters(self, effect: float) -> bool:
        return effect > self.rtol / _FORMULA_MARGIN

    def _diluted(self, theirs: Value, ours: Value, error: float) -> Parting | None:
        """A residual sum can agree although its small branch doesn't."""
        if theirs.operation != "add" or theirs.twin:
            return None
        branches = _unsettled_terms(theirs)
        if len(branches) != 1 or not branches[0].magnitude:
            return None
        (branch,), own = branches, _unsettled_terms(ours)
        twins = [term.root.twin for term in ours.inputs]
        shares_a_term = any(term.root in twins for term in theirs.inputs)
        if ours.operation == "add" and len(own) == 1 and shares_a_term:
            return Parting(branch, own[0], own[0].distance(branch))
        implied = (error - max(_ROUNDING, self.rtol / 20)) * theirs.magnitude / branch.magnitude
        return Parting(branch, ours, implied) if implied > self.rtol else None


def _unsettled_terms(total: Value) -> list[Value]:
    roots = [term.root for term in total.inputs if not term.is_settled]
    return [root for root in roots if root.size == total.size and root.array is not None]
