"""Pairs a checkpoint's names with the leaves of `like`, and explains the ones left over."""

from __future__ import annotations

import itertools
import math
import operator
import string
from collections.abc import Collection
from typing import NamedTuple

import jax

from treekit._core import libraries
from treekit._core.dtypes import Shape
from treekit._core.errors import Fault, Suggester, nearest
from treekit._core.leaves import is_code, leaf_type, reading_fault, show_leaf
from treekit._core.names import pair_names
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.structure import Purpose, flatten
from treekit._core.selection import Selector, pick_in
from treekit.checkpoint.model import casts, nesting
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint, Entry, Like, name_path
from treekit.checkpoint.reading import constants
from treekit.checkpoint.reading.equinox_state import follow_layers
from treekit.checkpoint.reading.transform import is_nothing, unmatched_faults
from treekit.checkpoint.rules.apply import Applied
from treekit.checkpoint.rules.steps import resizing

_MANY = 3
_INFER = " tk.checkpoint.infer(source, like) can work out the rules."


def as_like(tree: object, registry: str, keep: Selector | None, faults: list[Fault]) -> Like:
    """Without a `keep`, not even an empty one, the tree is only a pattern and is not rebuilt."""
    purpose: Purpose | None = None if keep is None else "rebuild"
    leaves, structure = flatten(tree, Registry(registry, (Checkpoint, Entry)), purpose)
    if any(issubclass(cls, Checkpoint | Entry) for cls in set(map(type, leaves))):
        return as_like(structure.unflatten(list(map(_outline, leaves))), registry, keep, faults)
    names, kept, outside = structure.names(), set[int](), set[str]()
    if keep is not None and not is_nothing(keep):
        others = constants.outside_leaves(leaves, structure)
        outside, picked = constants.pick_outside(others, pick_in(structure, keep))
        faults += unmatched_faults(picked, "keep", names)
        kept = structure.with_ties(picked.indices)
    for index in sorted(kept):
        is_meta = libraries.is_tensor(leaves[index]) and leaves[index].is_meta
        if is_meta or leaf_type(leaves[index]).kind in ("struct", "spec"):
            cause = "keep picks it, but `like` has only its shape."
            faults.append(Fault(structure.paths[index], cause, "Give `like` a real array there."))
    return Like(tree, leaves, structure, names, kept, keep is not None, outside)


def _outline(leaf: object) -> object:
    """An opened checkpoint stands for a tree of its shapes and dtypes."""
    if isinstance(leaf, Checkpoint):
        outlines = {name: _outline(entry) for name, entry in leaf.items()}
        return (
            outlines if leaf.nesting is nesting.FLAT else nesting.fill(leaf.nesting, outlines.get)
        )
    if not isinstance(leaf, Entry):
        return leaf
    if leaf.form == "number":
        return leaf.dtype.type(0).item()
    has_axes = leaf.form in ("array", "key")
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if has_axes else leaf.read()


class Pairs(NamedTuple):
    """Which entry goes to which leaf."""

    applied: Applied
    like: Like
    indices: dict[str, int]  # For each name to read, in the source's order, the index of its leaf.

    def mismatch(self, name: str) -> Fault:
        """The fault of an entry that can't be its leaf."""
        entry, index = self.applied.result.entries[name], self.indices[name]
        leaf, wanted = self.like.leaves[index], leaf_type(self.like.leaves[index])
        holder = "the source" if self.applied.result.format == IN_MEMORY else "the file"
        cause = f"{holder} has {entry}, but `like` has {show_leaf(leaf)}."
        remedy = "Give `like` what is stored"
        is_plain = "{" not in name and all(isinstance(size, int) for size in wanted.shape)
        if is_plain and entry.form == "array" and casts.is_castable(entry.dtype, wanted.dtype):
            keys = _reshaping(entry.shape, wanted.shape)
            rule = _rule(self.applied, name, *keys)
            remedy = f"Change it with a rule, {rule}" if keys else remedy
        return Fault(self.like.structure.paths[index], cause, remedy + _or_keep(self.like))


def match(applied: Applied, like: Like, at: str, faults: list[Fault]) -> Pairs:
    """By names alone."""
    applied = applied._replace(result=follow_layers(applied, like, faults))
    source, leaves, structure, kept = applied.result, like.leaves, like.structure, like.kept
    faults += constants.check(like, source.extra, at) if like.can_keep else ()
    paired = pair_names(structure, source.entries)
    found = {name: index for index, name in enumerate(paired) if name is not None}
    tied = structure.with_ties(found.values()) if structure.repeats else ()
    absent = []
    for index, name in enumerate(paired):
        if name is None and not (index in kept or index in tied or is_code(leaves[index])):
            if leaf_type(leaves[index]).kind != "opaque_with_arrays":
                absent.append(index)
            elif fault := reading_fault(leaves[index], structure.paths[index]):
                faults.append(fault)
    has_spare = len(found) < len(source)
    exported = constants.exported_constants(like, source, faults) if has_spare else set()
    if absent or len(found) + len(exported) < len(source):
        is_all = all(index in kept for index in found.values()) and not faults
        shifted = _prefix_fault(applied, like, absent, at) if absent and is_all else None
        faults += [shifted] if shifted else _leftovers(applied, like, absent, {*found, *exported})
    indices = {name: found[name] for name in source if name in found and found[name] not in kept}
    return Pairs(applied, like, indices)


def has_shape(shape: Shape, wanted: Shape) -> bool:
    """A length of None in `like` stands for any."""
    return shape == wanted or (
        len(shape) == len(wanted) and all(b is None or a == b for a, b in zip(shape, wanted))
    )


def _or_keep(like: Like) -> str:
    return ", or take it from `like` with keep=." if like.can_keep else "."


def _rule(applied: Applied, source: str, *arguments: str) -> str:
    """Python for one more rule. It sees the names that the user's rules have made."""
    rule = f"Rule({', '.join([_quoted(source), *arguments])})"
    return f"rules.then({rule})" if _has_rules(applied) else rule


def _quoted(name: str) -> str:
    return f'"{name}"' if name.isprintable() and not {'"', "\\"} & set(name) else repr(name)


def _has_rules(applied: Applied) -> bool:
    return any(move.applier for each in applied.moves for move in each)


def _leftovers(
    applied: Applied, like: Like, absent: list[int], found: Collection[str]
) -> list[Fault]:
    checkpoint, leaves, structure, names = applied.result, like.leaves, like.structure, like.names
    spare = [name for name in checkpoint if name not in found]
    suggest, example, missing = Suggester(), "", []
    for index in absent:
        short = str(structure.short_paths[index])
        if all(t.match(short) is t.match(names[index]) is None for t in applied.unmade):
            near = suggest.closest(short, spare)
            missing.append((index, f"missing from {checkpoint.origin}.{nearest(short, near)}"))
            is_alike = near and checkpoint[near[0]].shape == getattr(leaves[index], "shape", ())
            if is_alike and not example and "{" not in near[0] + short:
                example = f", as in {_rule(applied, near[0], _quoted(short))}"
    remedy = f"Rename a tensor to it with a rule{example}{_or_keep(like)}"
    remedy += _INFER if min(len(missing), len(spare)) >= _MANY else ""
    faults = [Fault(structure.paths[index], cause, remedy) for index, cause in missing]
    cause = "unexpected: `like` has no such leaf."
    remedy = "Rename it with a rule, or leave it with skip=."
    return faults + [Fault(name_path(name), cause, remedy) for name in spare]


def _prefix_fault(applied: Applied, like: Like, absent: list[int], at: str) -> Fault | None:
    """One fault for all, if the names differ only in how they start."""
    checkpoint = applied.result
    wanted = [str(like.structure.short_paths[index]).split(".") for index in absent]
    have = {*checkpoint, *checkpoint.long_names}
    columns = zip(*(path[:-1] for path in wanted)) if wanted[1:] else ()
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    count = sum(entry.form != "constant" for entry in checkpoint.values())  # `like` may keep text.
    for depth in range(shared + 1):
        ends = [".".join(path[depth:]) for path in wanted]
        starts = [name.removesuffix(ends[0]) for name in have if f".{name}".endswith(f".{ends[0]}")]
        prefixes = [start for start in starts if all(start + end in have for end in ends)]
        # Past the root of `like`, the rest of the file would be left unexplained.
        if prefixes and (not depth or len(ends) >= count):
            break
    else:
        return None
    theirs, *others = sorted((p[:-1] for p in prefixes), key=lambda p: (p.count("."), p))
    ours = ".".join(wanted[0][:depth])
    cause = f"the names in `like` are missing from {checkpoint.origin}: all differ by a prefix. "
    cause += f"It has {f'{theirs}.{ends[0]}'.lstrip('.')} for {'.'.join(wanted[0])}."
    if ours or _has_rules(applied):
        source, target = (f"{start}.{{**p}}".lstrip(".") for start in (theirs, ours))
        remedy = f"Use {_rule(applied, source, _quoted(target))}"
        remedy += ", and skip= for the rest." if len(ends) < count else "."
    else:
        choices = [f"at={_quoted(f'{at}.{start}'.lstrip('.'))}" for start in (theirs, *others[:4])]
        remedy = f"Load that part with {choices[0]}."
        remedy += f" The same names are also {', '.join(choices[1:])}." if others else ""
    return Fault(None, cause, remedy)


def _reshaping(have: Shape, want: Shape) -> list[str]:
    """The keys of a rule that would turn one shape into the other, if there is a plain one."""
    if have == want or 0 in have + want:
        return []
    old, new = ([size for size in shape if size != 1] for shape in (have, want))
    if sorted(old) != sorted(new):
        if len(have) != len(want) or math.prod(have) == math.prod(want):
            return _regrouping(have, want)
        # A length that has moved means a transpose. Cutting and padding would fit, and be wrong.
        before, after = zip(*((a, b) for a, b in zip(have, want) if a != b))
        is_mixed = len({a < b for a, b in zip(before, after)}) > 1
        return [] if is_mixed and {*before} & {*after} else resizing(have, want)
    names = string.ascii_letters[: len(old)]
    by_size: dict[int, list[str]] = {}
    for name, size in zip(names, old):
        by_size.setdefault(size, []).append(name)
    orders = iter(names), (by_size[size].pop(0) for size in new)
    left, right = (
        " ".join("1" if size == 1 else next(order) for size in shape)
        for shape, order in zip((have, want), orders)
    )
    return [f'rearrange="{left} -> {right}"']


def _regrouping(have: Shape, want: Shape) -> list[str]:
    """Axes that are split or merged, as attention's heads are."""
    ends = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (have, want)]
    cuts = sorted({*ends[0], *ends[1]})
    if ends[0][-1] != ends[1][-1] or any(b % a for a, b in itertools.pairwise(cuts)):
        return []
    names = string.ascii_letters
    sides = (
        [" ".join(names[cuts.index(a) : cuts.index(b)]) for a, b in itertools.pairwise(side)]
        for side in ends
    )
    left, right = (" ".join(a if len(a) == 1 else f"({a})" for a in side) for side in sides)
    axes = ", ".join(f'"{n}": {b // a}' for n, (a, b) in zip(names, itertools.pairwise(cuts)))
    return [f'rearrange="{left} -> {right}"', f"axes={{{axes}}}"]
