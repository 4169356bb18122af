"""Running a program with each of its batches as one operation on a buffer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treekit._core import compat, jaxprs
from treekit._fuse.carries import Carries, carried
from treekit._fuse.program import Operation, Program, Variable
from treekit._fuse.schedule import schedule
from treekit._ravel.traced import concatenate, split

Groups = Sequence[Sequence[int]]
"""Positions in a list of values: those of each buffer, in the buffer's order."""
Bundle = tuple[list[Any], dict[int, Any]]
"""A list of values as an array for each group; and by position, each value that is in none."""

_MOST_RUNS = 8
_SHORTEST_RUN = 1024  # on average. Beyond that, slices are cheaper than a gather's indices.


class Vector:
    """Values that lie end to end in one array."""

    def __init__(self, array: Any, sizes: Sequence[int]) -> None:
        self.array, self.sizes = array, sizes
        self.starts = list(itertools.accumulate(sizes, initial=0))


class Stretch(NamedTuple):
    """A stretch of a vector, with each element repeated."""

    vector: Vector
    start: int
    stop: int
    repeats: int


class Rewriter:
    """It holds each value of one program as an array of its own, as part of a vector, or both."""

    def __init__(self, program: Program, carries: Carries) -> None:
        self._program, self._carries = program, carries
        self._arrays: dict[Variable, Any] = {}
        self._places: dict[Variable, tuple[Vector, int]] = {}
        self._parts: dict[Vector, list[Any]] = {}

    def give(self, values: Iterable[Variable], arrays: Iterable[Any]) -> None:
        self._arrays.update(zip(values, arrays))

    def place(self, values: Sequence[Variable], array: Any) -> None:
        vector = Vector(array, [value.size for value in values])
        self._places.update({value: (vector, index) for index, value in enumerate(values)})

    def run(self, groups: Groups) -> Bundle:
        """The program's outputs, once it has been given its inputs."""
        outputs = self._program.outputs
        buffers = [[outputs[index] for index in group] for group in groups]
        batches, certain, joined = schedule(self._program, buffers, self._carries)
        for batch in batches:
            if len(batch) > 1 and (batch[0] in certain or self._is_free(batch, joined)):
                with jaxprs.as_written(batch[0].equation):
                    (self._run_stacked if batch[0].kind == "stacked" else self._run_flat)(batch)
            else:
                for operation in batch:
                    self._run_alone(operation)
        return self._bundle(outputs, groups, self._program.output_types)

    def _is_free(self, batch: Sequence[Operation], joined: set[Variable]) -> bool:
        """Whether its operands are in buffers anyway."""
        if any(operation.is_fill for operation in batch) and not _varies(_columns(batch)[0]):
            return True
        operands = [value for column in _columns(batch) if _varies(column) for value in column]
        return bool(operands) and all(
            value in self._places or value in joined or value.size == 1 for value in operands
        )

    def _run_alone(self, operation: Operation) -> None:
        if operation.kind == "total":
            self.give(operation.outputs, [self._total(operation.inputs)])
        elif operation in self._carries.leaving:
            run = self._run_cond if isinstance(operation.flow, jaxprs.Cond) else self._run_loop
            with jaxprs.as_written(operation.equation):
                run(operation, self._carries.leaving[operation])
        else:
            operands = list(map(self._read, operation.inputs))
            self.give(operation.outputs, jaxprs.bind(operation.equation, operands))

    def _run_flat(self, batch: Sequence[Operation]) -> None:
        results = [operation.outputs[0] for operation in batch]
        operands = [self._join(column, [v.size for v in results]) for column in _columns(batch)]
        is_move = batch[0].kind == "move"
        self.place(results, (operands if is_move else jaxprs.bind(batch[0].equation, operands))[0])

    def _run_stacked(self, batch: Sequence[Operation]) -> None:
        def likeness(operation: Operation) -> object:
            return [value.shape for value in operation.inputs], operation.equation.params

        for _, group in itertools.groupby(batch, likeness):
            stack = list(group)
            columns = _columns(stack)
            axes = [0 if _varies(column) else None for column in columns]
            if 0 not in axes:
                for operation in stack:
                    self._run_alone(operation)
                continue
            operands = [
                self._read(column[0])
                if axis is None
                else lax.reshape(self._join(column), (len(column), *column[0].shape))
                for column, axis in zip(columns, axes)
            ]
            bind = functools.partial(jaxprs.bind, stack[0].equation)
            (result,) = jax.vmap(bind, (axes,))(operands)
            self.place([operation.outputs[0] for operation in stack], result.reshape(-1))

    def _total(self, terms: Sequence[Variable]) -> Any:
        placed = [term for term in terms if term in self._places]
        placed.sort(key=lambda term: self._places[term][1])
        by_vector: dict[Vector, list[Variable]] = {}
        for term in placed:
            by_vector.setdefault(self._places[term][0], []).append(term)
        arrays = list(map(self._join, by_vector.values()))
        arrays += [
            self._flat(v) if v.size else self._read(v) for v in terms if v not in self._places
        ]
        return functools.reduce(lax.add, map(jnp.sum, arrays))

    def _run_loop(self, loop: Operation, groups: Groups) -> None:
        flow, body, where = loop.flow, loop.bodies[0], carried(loop)
        constants, start = loop.inputs[: where.start], loop.inputs[where]
        first = self._bundle(start, groups, body.output_types)
        for value in constants:  # cut here, and not in every iteration
            self._arrays[value] = self._read(value)

        def enter(program: Program, constants: Sequence[Variable], carry: Bundle) -> Rewriter:
            inner = self._inner(program, constants)
            inner._unbundle(program.inputs[len(constants) :], groups, carry)
            return inner

        if isinstance(flow, jaxprs.Scan):

            def step(carry: Bundle, xs: list[Any]) -> tuple[Bundle, list[Any]]:
                inner = enter(body, constants, carry)
                inner.give(body.inputs[where.stop :], xs)
                buffers, others = inner.run(groups)
                ys = [others.pop(index) for index in range(len(start), len(body.outputs))]
                return (buffers, others), ys

            xs = list(map(self._read, loop.inputs[where.stop :]))
            last, ys = lax.scan(step, first, xs, flow.length, flow.reverse, flow.unroll)
            self.give(loop.outputs[len(start) :], ys)
        else:
            assert isinstance(flow, jaxprs.While)
            count, test = flow.test_constants, loop.bodies[1]
            last = lax.while_loop(
                lambda carry: enter(test, constants[:count], carry).run([])[1][0],
                lambda carry: enter(body, constants[count:], carry).run(groups),
                first,
            )
        self._unbundle(loop.outputs, groups, last)

    def _run_cond(self, cond: Operation, groups: Groups) -> None:
        def branch(body: Program) -> Bundle:
            return self._inner(body, cond.inputs[1:]).run(groups)

        branches = [functools.partial(branch, body) for body in cond.bodies]
        self._unbundle(cond.outputs, groups, lax.switch(self._read(cond.inputs[0]), branches))

    def _inner(self, program: Program, operands: Sequence[Variable]) -> Rewriter:
        """For a body whose first inputs are `operands`, which it closes over."""
        inner = Rewriter(program, self._carries)
        for outside, inside in zip(operands, program.inputs):
            if outside in self._places:
                inner._places[inside] = self._places[outside]
            if outside in self._arrays or outside not in self._places:
                inner._arrays[inside] = self._read(outside)
        return inner

    def _bundle(self, values: Sequence[Variable], groups: Groups, types: Sequence[Any]) -> Bundle:
        grouped = {index for group in groups for index in group}
        return (
            [_typed(self._join([values[i] for i in group]), types[group[0]]) for group in groups],
            {i: _typed(self._read(v), types[i]) for i, v in enumerate(values) if i not in grouped},
        )

    def _unbundle(self, values: Sequence[Variable], groups: Groups, bundle: Bundle) -> None:
        for group, array in zip(groups, bundle[0]):
            self.place([values[index] for index in group], array)
        self.give([values[index] for index in bundle[1]], bundle[1].values())

    def _read(self, value: Variable) -> Any:
        """The value as an array of its own."""
        if value.constant is not None:
            return value.constant
        if value not in self._arrays and value.producer and value.producer.is_fill:
            self._run_alone(value.producer)
        if value not in self._arrays:
            vector, index = self._places[value]
            if vector not in self._parts:
                self._parts[vector] = split(vector.array, vector.sizes)
            part = lax.reshape(self._parts[vector][index], value.shape)
            self._arrays[value] = _typed(part, value.aval)
        return self._arrays[value]

    def _join(self, values: Sequence[Variable], sizes: Sequence[int] | None = None) -> Any:
        """The values end to end. One of a single element is repeated to its size in `sizes`."""
        sizes = sizes or [value.size for value in values]
        if values[0].size == 1 and not _varies(values):
            return lax.broadcast(self._flat(values[0]).reshape(()), (sum(sizes),))
        if loose := [value for value in dict.fromkeys(values) if value not in self._places]:
            self.place(loose, concatenate(list(map(self._flat, loose))))
        runs: list[Stretch] = []
        for value, size in zip(values, sizes):
            vector, index = self._places[value]
            start, repeats = vector.starts[index], size // value.size
            if runs and runs[-1].vector is vector and runs[-1][2:] == (start, repeats):
                start = runs.pop().start
            runs.append(Stretch(vector, start, vector.starts[index + 1], repeats))
        if len(runs) > _MOST_RUNS and sum(sizes) < _SHORTEST_RUN * len(runs):
            return _gather(runs)
        return concatenate(list(map(_stretch, runs)))

    def _flat(self, value: Variable) -> Any:
        array = self._read(value)
        if not isinstance(array, jax.Array):
            array = np.asarray(array, value.aval.dtype)
        return lax.reshape(array, (value.size,))


def _columns(batch: Sequence[Operation]) -> list[tuple[Variable, ...]]:
    """The first operand of each operation, the second of each, and so on."""
    return list(zip(*(operation.inputs for operation in batch)))


def _varies(column: Sequence[Variable]) -> bool:
    return any(value is not column[0] for value in column)


def _stretch(run: Stretch) -> Any:
    part = run.vector.array
    if run.stop - run.start < len(part):
        part = lax.slice(part, (run.start,), (run.stop,))
    if run.repeats > 1:
        part = lax.broadcast_in_dim(part, (len(part), run.repeats), (0,)).reshape(-1)
    return part


def _gather(runs: Sequence[Stretch]) -> Any:
    vectors = list(dict.fromkeys(run.vector for run in runs))
    offsets = dict(zip(vectors, itertools.accumulate((v.starts[-1] for v in vectors), initial=0)))
    indices = [np.arange(r.start, r.stop).repeat(r.repeats) + offsets[r.vector] for r in runs]
    source = concatenate([vector.array for vector in vectors])
    return (
        jnp.asarray(source)
        .at[np.concatenate(indices, dtype=np.int32)]
        .get(mode="promise_in_bounds")
    )


def _typed(array: Any, aval: Any) -> Any:
    """`array` with the weak type that the trace had, which joining and cutting may have changed."""
    weak = getattr(aval, "weak_type", None)
    if not compat.is_tracer(array) or getattr(array.aval, "weak_type", None) == weak:
        return array
    return compat.as_weak(array) if weak else lax.convert_element_type(array, array.dtype)
