"""`record`: a call of a PyTorch module or a JAX function, kept for `diff_runs`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import jaxprs, libraries
from treekit._core.dtypes import dtype_kind
from treekit._core.paths import Path
from treekit._debug.runs.program import TracedCall, is_traceable, trace
from treekit._debug.runs.replay import Memory, Replay, Step, bytes_in, has_floats
from treekit._debug.runs.values import Output, Run, Value, derive

_KEEP_ELEMENTS = frozenset(
    """reshape squeeze transpose broadcast_in_dim rev copy stop_gradient name sharding_constraint
    device_put convert_element_type""".split()
)
_MOVES = _KEEP_ELEMENTS | frozenset(
    """slice dynamic_slice gather concatenate split pad tile stack unstack""".split()
)


@dataclasses.dataclass(frozen=True, repr=False)
class Recording:
    """PyTorch's values, or a JAX program, which is replayed when it is compared."""

    content: Run | TracedCall

    def __repr__(self) -> str:
        return f"<a recording of {'PyTorch' if isinstance(self.content, Run) else 'JAX'}>"


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Recording:
    """Record `function(*args, **kwargs)`, for `diff_runs`.

    It may be a PyTorch module, a function whose arrays are all tensors, or anything that JAX can
    trace, jitted or not: a function, linen's `apply`, or an NNX or Equinox model. Neither it nor
    its arguments are changed.
    """
    leaves = jax.tree.leaves((getattr(function, "__self__", function), args, kwargs))
    is_jax = any(is_traceable(leaf) or libraries.is_nnx_object(leaf) for leaf in leaves)
    has_tensors = any(map(libraries.is_tensor, leaves))
    if any(map(libraries.is_torch_module, leaves)) or (has_tensors and not is_jax):
        from treekit._debug.runs.pytorch import run_torch

        return Recording(run_torch(function, args, kwargs))
    if has_tensors:
        args, kwargs = jax.tree.map(_from_tensor, (args, kwargs), is_leaf=libraries.is_nnx_object)
    with jax.default_matmul_precision("highest"):  # a GPU's default keeps three digits
        program = trace(function, args, kwargs)
    Memory().check(_bytes_made(program.body))
    return Recording(program)


def _from_tensor(leaf: Any) -> Any:
    return libraries.tensor_to_numpy(leaf) if libraries.is_tensor(leaf) else leaf


def _bytes_made(body: jaxprs.Body) -> int:
    total = 0
    for equation in body.equations:
        flow = jaxprs.control_flow(equation)
        if isinstance(flow, jaxprs.Scan):
            total += flow.length * _bytes_made(flow.body)
        elif inner := jaxprs.called(equation):
            total += _bytes_made(inner)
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
