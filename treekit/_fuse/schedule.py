"""Which operations of a program run as one."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from treekit._fuse.carries import Carries
from treekit._fuse.packing import buffer_order
from treekit._fuse.program import Operation, Program, Variable

_FEWEST_STACKED = 8
_LARGEST_STACKED = 1024


class Schedule(NamedTuple):
    batches: list[list[Operation]]
    """In an order in which they can run. No operation depends on another in its batch."""
    certain: set[Operation]
    """The first operation of each batch that a buffer is made from."""
    joined: set[Variable]
    """The values that will be in a buffer, as the operands of those batches or as results."""


def schedule(program: Program, buffers: Iterable[Sequence[Variable]], carries: Carries) -> Schedule:
    """Work back from the buffers that the program must give.

    A value's role is its use in one of them: "in the second buffer", or "the left operand of
    that batch". Going backwards through the trace, each operation takes along those of the same
    role and formula whose users have all been scheduled. So operations only ever move later, and
    those that have effects, or that nothing is known about, keep their order.
    """
    operations = _live(program)
    users = collections.Counter(v.producer for op in operations for v in op.inputs)
    roles: dict[Variable, tuple[Hashable, int]] = {}  # and the value's place among its peers
    wanted: set[Variable] = set()  # in a buffer, and best computed there
    joined: set[Variable] = set()
    certain: set[Operation] = set()
    ready: dict[Hashable, list[Operation]] = collections.defaultdict(list)

    def assign(role: Hashable, values: Sequence[Variable], is_wanted: bool) -> None:
        for place, value in enumerate(values):
            roles.setdefault(value, (role, place))
        wanted.update(values if is_wanted else ())

    def peers(operation: Operation) -> Hashable:
        if operation.kind in ("other", "total") or operation.outputs[0] not in roles:
            return operation
        return roles[operation.outputs[0]][0], operation.formula

    for number, buffer in enumerate(buffers):
        assign(number, buffer, True)
    for operation in operations:
        if not users[operation]:
            ready[peers(operation)].append(operation)
    batches: list[list[Operation]] = []
    scheduled: set[Operation] = set()
    for last in reversed(operations):
        if last in scheduled:
            continue
        batch = ready.pop(peers(last))
        if len(batch) > 1:
            batch.sort(key=lambda operation: roles[operation.outputs[0]][1])
            if feeds := _feeds_a_buffer(batch, wanted):
                certain.add(batch[0])
                joined.update(value for operation in batch for value in operation.inputs)
            for position, column in enumerate(zip(*(op.inputs for op in batch))):
                assign((last, position), column, feeds and last.name != "dot_general")
        elif last.kind == "total":
            assign(last, sorted(last.inputs, key=lambda value: buffer_order(value.shape)), False)
        for number, group in enumerate(carries.entering.get(last, ())):
            assign((last, "buffer", number), group, True)
        batches.append(batch)
        scheduled.update(batch)
        for producer in [value.producer for operation in batch for value in operation.inputs]:
            users[producer] -= 1
            if producer is not None and not users[producer]:
                ready[peers(producer)].append(producer)
    return Schedule(batches[::-1], certain, joined | wanted)


def _feeds_a_buffer(batch: Sequence[Operation], wanted: set[Variable]) -> bool:
    """Whether its results are wanted in a buffer, and it pays to join its operands instead."""
    if 2 * sum(operation.outputs[0] in wanted for operation in batch) <= len(batch):
        return False
    if batch[0].kind != "stacked":
        return batch[0].name != "add_any"  # a gradient may be added up from many parts
    shapes = {tuple(value.shape for value in operation.inputs) for operation in batch}
    return len(batch) >= _FEWEST_STACKED * len(shapes) and all(map(_is_tiny_product, batch))


def _is_tiny_product(operation: Operation) -> bool:
    """Such as a narrow layer's weight gradient, which takes longer to start than to compute."""
    source = operation.inputs[0].producer if operation.name == "transpose" else operation
    if source is None or source.name != "dot_general":
        return False
    return all(0 < value.size <= _LARGEST_STACKED for value in source.inputs)


def _live(program: Program) -> list[Operation]:
    needed, live = {value.producer for value in program.outputs}, []
    for operation in reversed(program.operations):
        if operation in needed or operation.equation.effects:
            live.append(operation)
            needed.update(value.producer for value in operation.inputs)
    return live[::-1]
