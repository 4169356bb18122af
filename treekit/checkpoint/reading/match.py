"""Pairs a checkpoint's names with the leaves of `like`, and explains the ones left over."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from treekit._core.errors import Fault, LossNotice, nearest, raise_faults
from treekit._core.leaves import is_code, is_python_number, is_shaped, leaf_type, reading_fault
from treekit._core.names import pair_names as names_for
from treekit._core.nodes.structure import Structure
from treekit.checkpoint.formats import eqx
from treekit.checkpoint.model.entry import Checkpoint, name_path
from treekit.checkpoint.model.suggestions import Suggester
from treekit.checkpoint.rules.apply import Applied, nameless_fault

_MANY = 3
_INFER = " tk.checkpoint.infer(source, like) can work out the rules."


def pair_names(
    applied: Applied,
    leaves: Sequence[object],
    structure: Structure,
    faults: list[Fault],
    kept: Collection[int] = (),
    at: str = "",
    like: object = None,
) -> dict[str, int]:
    """For each name to read, in the checkpoint's order, the index of its leaf. Adds to `faults`."""
    checkpoint = applied.result
    moves = (move for each in applied.moves for move in each if move.targets)
    if checkpoint.nameless and all(list(move.targets) == list(move.sources) for move in moves):
        return _by_position(checkpoint, like, leaves, structure, kept, faults)
    paired = names_for(structure, checkpoint.entries)
    found = {name: index for index, name in enumerate(paired) if name is not None}
    absent = [i for i, name in enumerate(paired) if name is None and i not in kept]
    absent = [index for index in absent if not is_code(leaves[index])]
    if holders := {index for index in absent if leaf_type(leaves[index]).kind == "holder"}:
        faults += filter(None, (reading_fault(leaves[i], structure.paths[i]) for i in holders))
        absent = [index for index in absent if index not in holders]
    if absent or len(found) < len(checkpoint):
        if checkpoint.nameless and nameless_fault(checkpoint) not in faults:
            faults.insert(0, nameless_fault(checkpoint))
        is_all = all(index in kept for index in found.values()) and not faults
        shifted = _prefix_fault(applied, structure, absent, at) if absent and is_all else None
        faults += [shifted] if shifted else _leftovers(applied, leaves, structure, absent, found)
    return {name: found[name] for name in checkpoint if name in found and found[name] not in kept}


def _by_position(
    checkpoint: Checkpoint,
    like: object,
    leaves: Sequence[object],
    structure: Structure,
    kept: Collection[int],
    faults: list[Fault],
) -> dict[str, int]:
    """Equinox writes one record for each array or number. Kept leaves may have theirs or not."""
    every = [i for i, leaf in enumerate(leaves) if is_shaped(leaf) or is_python_number(leaf)]
    recorded = eqx.recorded_names(like)
    stored = [i for i, name in enumerate(structure.names()) if name in recorded] or every
    unkept = [[index for index in indices if index not in kept] for indices in (stored, every)]
    for indices in (stored, every, *unkept):
        if len(indices) == len(checkpoint):
            cause = "Equinox can't see this array, so the file doesn't have it."
            remedy = "It stays as `like` has it. Say so with keep=, or register its class with JAX."
            unread = sorted({*every} - {*indices, *kept})
            raise_faults(
                [
                    LossNotice(structure.paths[i], cause, remedy)
                    for i in unread
                    if is_shaped(leaves[i])
                ]
            )
            return {name: index for name, index in zip(checkpoint, indices) if index not in kept}
    cause = (
        f"{checkpoint.origin} has {len(checkpoint)} records, but `like` has {len(stored)} "
        "arrays and numbers."
    )
    remedy = "It has no names, so it loads by position: pass the model that it was saved from."
    faults.append(Fault(None, cause, remedy))
    return {}


def suggested_rule(source: str, *arguments: str, has_rules: bool) -> str:
    """Python for one more rule. It sees the names that the user's rules have made."""
    rule = f"Rule({', '.join([quoted(source), *arguments])})"
    return f"rules.then({rule})" if has_rules else rule


def quoted(name: str) -> str:
    return f'"{name}"' if name.isprintable() and not {'"', "\\"} & set(name) else repr(name)


def has_rules(applied: Applied) -> bool:
    return any(move.rule for each in applied.moves for move in each)


def _leftovers(
    applied: Applied,
    leaves: Sequence[object],
    structure: Structure,
    absent: list[int],
    found: Collection[str],
) -> list[Fault]:
    checkpoint, names = applied.result, structure.names()
    spare = [name for name in checkpoint if name not in found]
    suggest, example, missing = Suggester(), "", []
    for index in absent:
        short = str(structure.short_paths[index])
        if all(t.match(short) is t.match(names[index]) is None for t in applied.unmade):
            near = suggest.closest(short, spare)
            missing.append((index, f"missing from {checkpoint.origin}.{nearest(short, near)}"))
            is_alike = near and checkpoint[near[0]].shape == getattr(leaves[index], "shape", ())
            if is_alike and not example and "{" not in near[0] + short:
                rule = suggested_rule(near[0], quoted(short), has_rules=has_rules(applied))
                example = f", as in {rule}"
    remedy = f"Rename a tensor to it with a rule{example}, or take it from `like` with keep=."
    remedy += _INFER if min(len(missing), len(spare)) >= _MANY else ""
    unexpected = (
        "unexpected: `like` has no such leaf.",
        "Rename it with a rule, or leave it with skip=.",
    )
    return [
        *(Fault(structure.paths[index], cause, remedy) for index, cause in missing),
        *(Fault(name_path(name), *unexpected) for name in spare),
    ]


def _prefix_fault(
    applied: Applied, structure: Structure, absent: list[int], at: str
) -> Fault | None:
    """One fault for all, if the names differ only in how they start."""
    checkpoint = applied.result
    wanted = [str(structure.short_paths[index]).split(".") for index in absent]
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
    if ours or has_rules(applied):
        source, target = (f"{start}.{{**p}}".lstrip(".") for start in (theirs, ours))
        remedy = f"Use {suggested_rule(source, quoted(target), has_rules=has_rules(applied))}"
        remedy += ", and skip= for the rest." if len(ends) < count else "."
    else:
        choices = [f"at={quoted(f'{at}.{start}'.lstrip('.'))}" for start in (theirs, *others[:4])]
        remedy = f"Load that part with {choices[0]}."
        remedy += f" The same names are also {', '.join(choices[1:])}." if others else ""
    return Fault(None, cause, remedy)
