"""`convert`: one checkpoint streamed into another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import dtype_kind
from treekit.checkpoint import _casts, _lazy, _open
from treekit.checkpoint._entry import (
    Checkpoint,
    Entry,
    unreadable_faults,
)
from treekit.checkpoint._write import prepare, target_format, write_checkpoint
from treekit.checkpoint.rules.plan import plan
from treekit.checkpoint.rules.rules import RulesLike, as_rules
from treekit.checkpoint.storage.files import StrPath, file_error
from treekit.checkpoint.storage.locations import Location, is_within, location, real


def convert(
    source: StrPath,
    target: StrPath,
    rules: RulesLike = None,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Stream a checkpoint into another format, through `rules`, casting its floats to `dtype`.

    >>> tk.checkpoint.save("before.npz", {"fc.weight": np.ones((3, 2), np.float32)})
    >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
    >>> tk.checkpoint.convert("before.npz", "after.msgpack", [rule], dtype="bfloat16")
    >>> dict(tk.checkpoint.open("after.msgpack"))
    {'dense.kernel': <bfloat16[2,3]>}

    A rule's own `dtype` wins over this one.
    """
    Conversion(source, target, rules, dtype, format, overwrite).run()


class Conversion:
    """A conversion that has been checked as far as names and shapes allow."""

    def __init__(
        self,
        source: StrPath,
        target: StrPath,
        rules: RulesLike,
        dtype: Any,
        format: str | None,
        overwrite: bool,
    ) -> None:
        self.target, self.overwrite = location(target), overwrite
        self.format = target_format(self.target, format)
        if self.format == "eqx":
            cause = (
                "an .eqx file follows the order of a model's leaves, which only the model knows."
            )
            raise file_error(self.target, cause, "Load it with like=model, then save that.")
        float_dtype = None if dtype is None else _casts.parse_dtype(dtype)
        if float_dtype is not None and dtype_kind(float_dtype) != "float":
            cause = f"dtype casts floats only, and {float_dtype} is no float."
            raise tree_error(None, cause, "To cast particular tensors, give a rule a dtype.")
        rules = as_rules(rules)
        self.source = _open.open(source)
        _check_apart(self.source, self.target)
        self.result, self.moves, faults, _ = plan(self.source, rules)
        raise_faults(faults + unreadable_faults(self.result))
        if float_dtype is not None:
            typed = {n for m in self.moves if m.rule and rules[m.rule - 1].dtype for n in m.targets}
            entries = {
                name: entry if name in typed else _cast(name, entry, float_dtype)
                for name, entry in self.result.items()
            }
            self.result = dataclasses.replace(self.result, entries=entries)

    def check(self) -> None:
        """Raise what `run` would before it reads any data."""
        prepare(self.result, self.target, self.format, self.overwrite)

    def run(self, verify: bool = False, advance: Callable[[int], None] | None = None) -> None:
        """`advance` hears of each stretch of bytes that is written, and again as it is verified."""
        result = self.result
        if advance:
            entries = {
                name: dataclasses.replace(entry, data=_lazy.watched(entry.data, advance))
                for name, entry in result.items()
            }
            result = dataclasses.replace(result, entries=entries)
        write_checkpoint(result, self.target, self.format, self.overwrite, verify)


def _cast(name: str, entry: Entry, dtype: np.dtype[Any]) -> Entry:
    if entry.form != "array" or dtype_kind(entry.dtype) != "float":
        return entry
    return Entry(_casts.cast(entry.data, dtype, name, rounding=True))


def _check_apart(source: Checkpoint, target: Location) -> None:
    """A target may replace the whole source, but never a part of it or something around it."""
    parts = [real(path) for path in source.paths]
    if parts != [real(target)] and any(is_within(target, p) or is_within(p, target) for p in parts):
        cause = f"writing here would harm the source, {source.paths[0]}."
        raise file_error(target, cause, "Choose a path outside it.")
