"""Which of the values that pass through a `scan`, `while_loop` or `cond` share a buffer.

A jaxpr has no trees, so this goes by how the values are made: those that have the shape of a
fused leaf, and one formula, are taken for one `Fused`. A wrong guess costs only time.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence

from treekit._core import compat, jaxprs
from treekit._fuse.packing import buffer_order
from treekit._fuse.program import Operation, Program, Variable

_FEWEST = 4
_DEPTH = 3  # of a formula: enough to tell Adam's two moments apart


class Carries:
    def __init__(self, program: Program, buffers: Mapping[Variable, Hashable]) -> None:
        """`buffers` names the buffer of each of the program's inputs that is in one."""
        self.entering: dict[Operation, list[list[Variable]]] = {}
        """The operands that should be in buffers."""
        self.leaving: dict[Operation, list[list[int]]] = {}
        """The results that are, by position. It lacks the operations that need no rewriting."""
        self._buffers = dict(buffers)
        self._shapes = program.fused_shapes
        self._visit(program)

    def _visit(self, program: Program) -> bool:
        """Whether any of the program's control flow needs rewriting."""
        for operation in program.operations:
            flow, bodies = operation.flow, operation.bodies
            if flow is None:
                continue
            if isinstance(flow, jaxprs.Cond):
                operands = operation.inputs[1:]
                formulas = list(map(self._formula, operands))
                for body in bodies:
                    self._buffers.update(zip(body.inputs, formulas))
                holds_more = sum(map(self._visit, bodies))
                entering = self._groups(operands, [operands])
                leaving = self._groups(operation.outputs, [body.outputs for body in bodies])
            else:
                holds_more = sum(map(self._visit, bodies))
                operands = operation.inputs[carried(operation)]
                results = operation.outputs[: len(operands)]
                entering = leaving = self._groups(results, [bodies[0].outputs])
            if holds_more or leaving:
                self.entering[operation] = [[operands[i] for i in group] for group in entering]
                self.leaving[operation] = leaving
            for number, group in enumerate(leaving):
                self._buffers.update({operation.outputs[i]: (operation, number) for i in group})
        return any(operation in self.leaving for operation in program.operations)

    def _groups(
        self, values: Sequence[Variable], made: Sequence[Sequence[Variable]]
    ) -> list[list[int]]:
        """Positions in `values`, by the formulas of what each branch `made` for them."""
        groups = collections.defaultdict(list)
        for index, value in enumerate(values):
            if value.size and value.shape in self._shapes and not compat.may_be_split(value):
                formulas = [self._formula(branch[index]) for branch in made]
                if any(formula is not None for formula in formulas):
                    groups[value.aval.dtype, value.aval.weak_type, *formulas].append(index)
        return [
            sorted(group, key=lambda index: buffer_order(values[index].shape))
            for group in groups.values()
            if len(group) >= _FEWEST
        ]

    def _formula(self, value: Variable, depth: int = _DEPTH) -> Hashable:
        operation = value.producer
        if self._buffers.get(value) is not None:
            return self._buffers[value]
        if depth < _DEPTH and value.size == 1 and value.uses >= _FEWEST:
            return value  # such as a learning rate
        if not depth or operation is None or operation.kind not in ("elementwise", "move"):
            return None
        return operation.formula, *(self._formula(each, depth - 1) for each in operation.inputs)


def carried(loop: Operation) -> slice:
    """Where the carry is among a loop's operands."""
    flow = loop.flow
    if isinstance(flow, jaxprs.Scan):
        return slice(flow.constants, flow.constants + flow.carried)
    return slice(len(loop.inputs) - len(loop.outputs), None)
