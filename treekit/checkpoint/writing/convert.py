"""`convert`: one checkpoint streamed into another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from jax.typing import DTypeLike

from treekit._core.dtypes import DType, dtype_kind
from treekit._core.errors import raise_faults, tree_error
from treekit._core.selection import Selector
from treekit.checkpoint.formats import eqx
from treekit.checkpoint.model import casts, lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, unreadable_faults
from treekit.checkpoint.model.subtrees import At, at_name
from treekit.checkpoint.reading.like import for_like, nested_like
from treekit.checkpoint.reading.sources import apply_skipping, open_source
from treekit.checkpoint.rules.apply import Move
from treekit.checkpoint.rules.rules import Rules, RulesLike, as_rules, passes_of
from treekit.checkpoint.storage.limits import StrPath, file_error
from treekit.checkpoint.storage.stores import check_options
from treekit.checkpoint.storage.url import StorageOptions
from treekit.checkpoint.writing.write import Target, prepare, write


def convert(
    source: object,
    target: StrPath,
    rules: RulesLike = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    overwrite: bool = False,
    *,
    at: At = None,
    skip: Selector = (),
    like: object = None,
    storage_options: StorageOptions = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Stream a checkpoint into another format, through `rules`, casting its floats to `dtype`.

    >>> tk.checkpoint.save("before.npz", {"fc.weight": np.ones((3, 2), np.float32)})
    >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
    >>> tk.checkpoint.convert("before.npz", "after.msgpack", [rule], dtype="bfloat16")
    >>> dict(tk.checkpoint.open("after.msgpack"))
    {'dense.kernel': <bfloat16[2,3]>}

    Args:
        source: A path or URL; or a tree in memory, which may hold opened checkpoints.
        target: A path or URL. It is written whole, or not at all.
        rules: `Rules`, a list of `Rule`, or the path of a rule file.
        dtype: The dtype for every float array, but those that a rule gives a `dtype`.
        format: The target's format, in place of the one that its suffix names.
        overwrite: Replace a checkpoint that is at `target`.
        at: Convert only the part under this name. It applies before `skip` and `rules`.
        skip: Patterns of names to leave out.
        like: The tree that Flax, Orbax or Equinox will restore from the target, or its
            `jax.eval_shape`. The target gets its containers, which the source may not know.
        storage_options: Options for a URL's fsspec file system, such as credentials.
        max_shard_size: Split a safetensors file into shards of at most this many bytes, or of a
            size such as `"5GB"`, as transformers does.
        metadata: Text to store beside the arrays, on top of the source's own.
    """
    check_options(storage_options, source, target)
    destination = Target.of(target, format, overwrite, storage_options, max_shard_size, metadata)
    opener = functools.partial(open_source, source, at, storage_options)
    with destination.together():
        Conversion(opener, destination, as_rules(rules), dtype, skip, like, at).run()


class Conversion:
    """A conversion that has been checked as far as names and shapes allow."""

    def __init__(
        self,
        open: Callable[[], Checkpoint],
        destination: Target,
        rules: Rules,
        dtype: DTypeLike | None,
        skip: Selector,
        like: object = None,
        at: At = None,
    ) -> None:
        self.destination = destination
        self.target, self.format = destination.path, destination.format
        if self.format == "eqx" and like is None:
            cause = (
                "an .eqx file follows the order of a model's leaves, which only the model knows."
            )
            raise file_error(self.target, cause, "In Python, convert it with like=model.")
        float_dtype = None if dtype is None else casts.parse_dtype(dtype)
        if float_dtype is not None and dtype_kind(float_dtype) != "float":
            cause = f"dtype casts floats only, and {float_dtype} is no float."
            raise tree_error(None, cause, "To cast particular tensors, give a rule a dtype.")
        self.source, self.passes = for_like(open(), like, rules), passes_of(rules)
        applied = apply_skipping(self.source, rules, skip)
        self.result, self.moves, faults, _ = applied
        raise_faults(faults + unreadable_faults(self.result))
        if float_dtype is not None:
            typed = _typed_names(rules, self.moves)
            entries = {
                name: entry if name in typed else _cast(name, entry, float_dtype)
                for name, entry in self.result.items()
            }
            self.result = dataclasses.replace(self.result, entries=entries)
        if like is not None:
            self.result = nested_like(applied._replace(result=self.result), like, at_name(at))
        if self.format == "eqx":
            self.result = eqx.in_record_order(self.result, like)

    def check(self) -> None:
        """Raise what `run` would before it reads any data."""
        prepare(self.result, self.destination)

    def run(self, verify: bool = False, advance: Callable[[int], None] | None = None) -> None:
        """`advance` hears of each stretch of bytes that is written, and again as it is verified."""
        result = self.result
        if advance:
            entries = {
                name: dataclasses.replace(entry, data=lazy.Watched(entry.data, advance))
                for name, entry in result.items()
            }
            result = dataclasses.replace(result, entries=entries)
        with casts.gathering_notices():
            write(result, self.destination, verify)


def _typed_names(rules: Rules, moves: list[list[Move]]) -> set[str]:
    """The names whose dtype a rule has chosen, in any pass."""
    typed: set[str] = set()
    for each, made in zip(passes_of(rules), moves):
        typed = {
            name
            for move in made
            if (move.rule and each.rules[move.rule - 1].dtype) or not typed.isdisjoint(move.sources)
            for name in move.targets
        }
    return typed


def _cast(name: str, entry: Entry, dtype: DType) -> Entry:
    if entry.form != "array" or dtype_kind(entry.dtype) != "float" or entry.dtype == dtype:
        return entry
    return Entry(casts.Cast(dtype, name).of(entry.data), layer=entry.layer)
