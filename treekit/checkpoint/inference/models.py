"""What `infer` is given: two models' names, shapes and maybe values, and rules that stand."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core.dtypes import DType, dtype_kind
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.libraries import is_tensor, tensor_dtype
from treekit._core.names import short_names
from treekit._core.nodes.structure import flatten
from treekit.checkpoint.inference import layouts
from treekit.checkpoint.inference.draft import SlicePair
from treekit.checkpoint.inference.layers import Tensor, grouped, shared_tensor
from treekit.checkpoint.inference.layouts import TensorSlice
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.reading.locate import is_path, open_source
from treekit.checkpoint.rules.apply import apply_rules
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.storage.url import StorageOptions


class Model(NamedTuple):
    tensors: dict[str, Tensor]
    entries: dict[str, Entry]  # Those that have values.

    @property
    def weights(self) -> dict[str, Entry]:
        return {n: entry for n, entry in self.entries.items() if self.tensors[n].kind == "float"}

    @property
    def ties(self) -> list[list[str]]:
        """The names of each array that is in the tree more than once."""
        in_memory = (name for name, entry in self.entries.items() if entry.leaf is not None)
        names = grouped(in_memory, lambda name: _identity(self.entries[name].leaf))
        return [each for each in names.values() if len(each) > 1]

    def without(self, names: Collection[str]) -> Model:
        return Model(
            {name: tensor for name, tensor in self.tensors.items() if name not in names},
            {name: entry for name, entry in self.entries.items() if name not in names},
        )


def _identity(leaf: Any) -> object:
    return (leaf.data_ptr(), leaf.shape, leaf.stride()) if is_tensor(leaf) else id(leaf)


def read_model(model: object, storage_options: StorageOptions) -> Model:
    shapes: dict[str, Tensor] = {}
    order: Sequence[str] = []
    if not (is_path(model) or isinstance(model, Checkpoint)):
        leaves, structure = flatten(model, "auto")
        order = structure.names()
        shapes = {n: found for n, x in zip(order, leaves) if (found := _shape_only(x)) is not None}
        model = {n: x for n, x in zip(order, leaves) if n not in shapes} if shapes else model
    entries = open_source(model, storage_options=storage_options).entries
    tensors = {name: _described(entry) for name, entry in entries.items()} | shapes
    if shapes:
        tensors = {name: tensors[name] for name in order if name in tensors}
    if name := next((name for name in tensors if "{" in name or "}" in name), None):
        raise tree_error(name_path(name), "a rule can't spell a brace.", "Rename this tensor.")
    return Model(tensors, entries)


def _shape_only(leaf: Any) -> Tensor | None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return shared_tensor(leaf.shape, _kind(leaf.dtype))
    if is_tensor(leaf) and leaf.is_meta:
        return shared_tensor(tuple(leaf.shape), _kind(tensor_dtype(leaf.dtype)))
    return None


def _described(entry: Entry) -> Tensor:
    if entry.form in ("constant", "unreadable"):
        return shared_tensor((), "string")
    return shared_tensor(entry.shape, "number" if entry.form == "number" else _kind(entry.dtype))


def _kind(dtype: DType) -> str:
    kind = dtype_kind(dtype)
    return {"complex": "float", "bool": "integer"}.get(kind, kind)


class Hints(NamedTuple):
    """What the caller's own rules make of the source. The inferred passes come after them."""

    rules: Rules
    sources: list[str]  # The source's own names.
    origins: dict[str, Collection[str]]  # Each name that the rules leave, and what it is made of.
    placed: dict[str, TensorSlice]  # The target's tensors that they make.
    # The source of each of those that has only one. It shows where the rest of its layer goes.
    given: dict[str, str]
    renamed: list[str]  # What they make that is not placed yet.
    reordered: set[str]  # Those whose values are computed, or change places within an axis.

    @property
    def links(self) -> list[SlicePair]:
        """They keep what is placed as it is."""
        return [SlicePair(x, x, layouts.unchanged(x.shape)) for x in self.placed.values()]

    def still_needed(self, links: list[SlicePair]) -> list[SlicePair]:
        taken = {link.target.name for link in links if link.source.name in self.given}
        taken.update(self.placed)
        return [link for link in links if link.target.name not in taken]

    def unused(self, links: Iterable[SlicePair]) -> list[str]:
        used = {name for link in (*links, *self.links) for name in self.origins[link.source.name]}
        return [name for name in self.sources if name not in used]


def with_hints(
    source: Model, target: Model, rules: Rules
) -> tuple[Hints, Model, Model, dict[str, Entry]]:
    """The hints, what is left to pair of each model, and the values of what the hints place."""
    if not rules:
        names = list(source.tensors)
        return Hints(rules, names, {n: (n,) for n in names}, {}, {}, [], set()), source, target, {}
    entries = {n: source.entries.get(n) or _stand_in(x) for n, x in source.tensors.items()}
    applied = apply_rules(Checkpoint(entries), rules)
    raise_faults(applied.faults)
    result, origins, made_by = applied.result, applied.origins(), applied.made_by()
    places = _places(result, made_by, target)
    rest = {name: entry for name, entry in result.items() if name not in places}
    uses = collections.Counter(name for origin in origins.values() for name in origin)
    given = {
        first: place
        for name, place in places.items()
        for first, *others in [origins[name]]
        if not others and uses[first] == 1 and first not in rest
        if entries[first].data.size == result[name].data.size
    }
    rest |= {name: entries[name] for name in given}
    order = {name: position for position, name in enumerate(entries)}
    made_of = origins | {name: (name,) for name in given}
    firsts = {name: min(order[each] for each in made_of[name]) for name in rest}
    rest = {name: rest[name] for name in sorted(rest, key=firsts.__getitem__)}
    hints = Hints(
        rules,
        list(entries),
        origins,
        {place: TensorSlice(name, result[name].shape) for name, place in places.items()},
        given,
        [name for name in result if made_by[name] and name not in places],
        {place for name, place in places.items() if any(map(_reorders, made_by[name]))},
    )
    values = {n: e for n, e in rest.items() if all(x in source.entries for x in made_of[n])}
    return (
        hints,
        Model({name: _described(entry) for name, entry in rest.items()}, values),
        target.without(hints.placed.keys() - given.values()),
        {place: result[name] for name, place in places.items()},
    )


def _places(result: Checkpoint, made_by: dict[str, list[Rule]], target: Model) -> dict[str, str]:
    """The target's name for each tensor that the rules finish.

    A rule that leaves some tensor the wrong way round only renames, so it finishes none: a square
    one may be the wrong way round too.
    """
    names = {short: name for name, short in short_names(target.tensors).items()}
    names.update((name, name) for name in target.tensors)
    places = {name: names[name] for name in result if made_by[name] and name in names}
    unfinished, faults = set(), []
    for name, place in places.items():
        entry, shape = result[name], target.tensors[place].shape
        if math.prod(entry.shape) != math.prod(shape):
            cause = f"the given rules make it {entry}, and the target has the shape {list(shape)}."
            faults.append(Fault(name_path(name), cause, "Correct the rule that gives this name."))
        elif entry.shape != shape:
            unfinished.add(made_by[name][-1])
    raise_faults(faults)
    return {name: place for name, place in places.items() if made_by[name][-1] not in unfinished}


def _reorders(rule: Rule) -> bool:
    regroups = all("(" in side for side in (rule.rearrange or "").split("->"))
    return bool(regroups or rule.compute or rule.take)


def _stand_in(tensor: Tensor) -> Entry:
    """For a tensor that has only a shape. It takes no memory, and is never read."""
    if tensor.kind == "key":
        return Entry(_stand_in(Tensor((*tensor.shape, 2), "integer")).data, "key", "threefry2x32")
    zero = np.zeros((), np.float32 if tensor.kind == "float" else np.uint32)
    return Entry(lazy.InMemory(np.broadcast_to(zero, tensor.shape)))
