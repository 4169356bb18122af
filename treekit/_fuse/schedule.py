"""Which operations of a program run as one."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from treekit._fuse.carries import Carries
from treekit._fuse.packing import buffer_order
from treekit._fuse.program import Operation, Program, Value


class Schedule(NamedTuple):
    batches: list[list[Operation]]
    """In an order in which they can run. No operation depends on another in its batch."""
    wanted: set[Value]
    """The values that a buffer is made from, element by element."""


def schedule(program: Program, buffers: Iterable[Sequence[Value]], carries: Carries) -> Schedule:
    """Work back from the buffers that the program must give.

    A value's role is its use in one of them: "in the second buffer", or "the left operand of
    that batch". Going backwards through the trace, each operation takes along those of the same
    role and formula whose users have all been scheduled. So operations only ever move later, and
    those that have effects, or that nothing is known about, keep their order.
    """
    operations = _live(program)
    users = collections.Counter(v.producer for op in operations for v in op.inputs)
    roles: dict[Value, tuple[Hashable, int]] = {}  # and the value's place among its peers
    wanted: set[Value] = set()
    ready: dict[Hashable, list[Operation]] = collections.defaultdict(list)

    def assign(role: Hashable, values: Sequence[Value], is_wanted: bool) -> None:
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
            # Gradients are added up from many parts, and joining each would cost more.
            spreads = last.kind != "stacked" and last.name != "add_any" and is_wanted(batch, wanted)
            for position, column in enumerate(zip(*(op.inputs for op in batch))):
                assign((last, position), column, spreads)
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
    return Schedule(batches[::-1], wanted)


def is_wanted(batch: Sequence[Operation], wanted: set[Value]) -> bool:
    return 2 * sum(operation.outputs[0] in wanted for operation in batch) > len(batch)


def _live(program: Program) -> list[Operation]:
    needed, live = {value.producer for value in program.outputs}, []
    for operation in reversed(program.operations):
        if operation in needed or operation.equation.effects:
            live.append(operation)
            needed.update(value.producer for value in operation.inputs)
    return live[::-1]
