"""The table of bench_everyday.py: each module adds rows for one part of treekit."""

import dataclasses
from collections.abc import Callable

ROWS = []


@dataclasses.dataclass(frozen=True)
class Row:
    call: str
    instead: str
    make_input: Callable
    prepare: Callable
    at_least: float

    @property
    def name(self):
        return f"{self.call} / {self.make_input.__name__}"


def row(call, instead, *inputs, at_least=0.5):
    """Add a row for each input. The function takes one, and gives treekit's call and the peer's.

    `call` starts with the public name, as in "ragged.pack" or "describe, with stats". `instead`
    names the peer: the best few lines that a user would write. A row that needs files or a
    server gives a context manager of the two calls.
    """

    def add(prepare):
        ROWS.extend(Row(call, instead, make, prepare, at_least) for make in inputs)
        return prepare

    return add
