"""Mutable objects that are in a tree twice, and come back as one.

A variable, such as a tied `nnx.Param`, is one wherever it is, so its copies must agree. Any other
record may be there twice only as an example, and comes back as two if its copies differ.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import libraries
from treekit._core.compat import is_tracer
from treekit._core.dtypes import dtype_kind, from_plain, to_plain
from treekit._core.errors import tree_error
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.statics import ABSENT, is_mutable, same_static
from treekit._core.nodes.unrolled import Branch
from treekit._core.paths import Path, show_path

Place = tuple[int, int, int]
"""Where a tied node is: its slot, and the start and stop of its leaves' indices."""


class Ties(NamedTuple):
    groups: list[list[Place]]
    """The places of each object that has several."""
    repeats: dict[int, int]
    """For a leaf of a variable that was met before, the index of that leaf there."""


def can_be_tied(nodedef: NodeDef, node: object) -> bool:
    """Whether two of this node would behave otherwise than one."""
    return nodedef.kind == "record" and is_mutable(node)


def find(branches: Sequence[Branch], leaf_slots: Sequence[int], values: list[Any]) -> Ties | None:
    counts = [0] * len(values)
    for slot in leaf_slots:
        counts[slot] = 1
    for _, slot, start, stop in reversed(branches):
        counts[slot] = sum(counts[start:stop])
    starts, scopes = [0] * len(values), [0] * len(values)
    groups: dict[int, list[Place]] = {}
    firsts: dict[tuple[int, int], int] = {}
    repeats: dict[int, int] = {}
    for nodedef, slot, start, stop in branches:
        node, begin, scope = values[slot], starts[slot], scopes[slot]
        starts[start:stop] = itertools.islice(
            itertools.accumulate(counts[start:stop], initial=begin), stop - start
        )
        can_tie = counts[slot] > 0 and can_be_tied(nodedef, node)
        if can_tie:
            groups.setdefault(id(node), []).append((slot, begin, begin + counts[slot]))
        first = firsts.setdefault((scope, id(node)), slot)
        if (
            first != slot
            and can_tie
            and (nodedef.wraps_value or libraries.is_from_nnx(nodedef.type))
        ):
            for offset in range(counts[slot]):
                index = starts[first] + offset
                repeats.setdefault(begin + offset, repeats.get(index, index))
        elif first != slot:  # as in {"params": state, "average": state}, which are two sets
            scope = slot
        scopes[start:stop] = [scope] * (stop - start)
    tied = [places for places in groups.values() if len(places) > 1]
    return Ties(tied, repeats) if tied else None


def join(leaves: Iterable[Any], repeats: Mapping[int, int], paths: Sequence[Path]) -> list[Any]:
    """`leaves`, with one value for all of a variable's places. Some of those may be empty."""
    joined = list(leaves)
    for index, first in repeats.items():
        value, other = joined[first], joined[index]
        if value is ABSENT or value is None:
            joined[first] = value if other is ABSENT else other
        elif other is not ABSENT and other is not None and other is not value:
            joined[first] = _checked(value, other, paths[first], paths[index])
    for index, first in repeats.items():
        joined[index] = joined[first]
    return joined


def _checked(value: Any, other: Any, first: Path, path: Path) -> Any:
    def verify(value: Any, other: Any) -> None:
        if not _same_leaf(value, other):
            cause = f"this and {show_path(first)} are one object, but are given two values."
            remedy = "Give only one of them, or untie them. A tied weight's gradient is their sum."
            raise tree_error(path, cause, remedy)

    def verify_batches(*pair: Any) -> None:
        verify(*np.broadcast_arrays(*pair))

    if not (is_tracer(value) or is_tracer(other)) or jnp.shape(value) != jnp.shape(other):
        verify(value, other)
        return value
    from treekit._core.guards import guard

    is_key = dtype_kind(jnp.result_type(value)) == "key"
    pair = [to_plain(value), to_plain(other)] if is_key else [value, other]
    checked = guard(pair, lambda a, b: (a != b).any(), verify_batches)[0]
    return from_plain(checked, value.dtype) if is_key else checked


def _same_leaf(value: Any, other: Any) -> bool:
    """Arrays are compared where they are, since their parts may be on other hosts."""
    if value is other or is_tracer(value) or is_tracer(other):
        return value is other
    if isinstance(value, jax.Array) and isinstance(other, jax.Array):
        is_alike = value.dtype == other.dtype and value.shape == other.shape
        if (
            is_alike
            and value.sharding.device_set == other.sharding.device_set
            and (not value.is_fully_addressable)
        ):
            return bool(jnp.array_equal(to_plain(value), to_plain(other), equal_nan=True))
    return same_static(value, other)


def share(
    ties: Ties, leaves: Sequence[object], subtrees: Mapping[Path, Any], paths: Sequence[Path]
) -> tuple[dict[Path, Any], dict[int, int]]:
    """Which nodes come back as one: for each of their slots, a number that they have in common.

    Also `subtrees`, where one that goes inside a tied module now goes in all its places. One that
    takes a tied node's own place unties it.
    """
    grafts, shared = dict(subtrees), {}
    for places in ties.groups:
        distinct: list[tuple[Place, dict[Any, Any]]] = []
        for place in places:
            slot, start, stop = place
            path = paths[slot]
            if any(path[:end] in subtrees for end in range(len(path) + 1)):
                continue
            inside = {p[len(path) :]: new for p, new in subtrees.items() if p[: len(path)] == path}
            for first, within in distinct:
                is_one = ties.repeats.get(start) == ties.repeats.get(first[1], first[1])
                pairs = zip(leaves[first[1] : first[2]], leaves[start:stop])
                if is_one or (not inside and not within and all(_same_leaf(*x) for x in pairs)):
                    within.update(inside)
                    shared[slot] = first[0]
                    break
            else:
                distinct.append((place, inside))
                shared[slot] = slot
        for first, within in distinct:
            members = [paths[slot] for slot, _, _ in places if shared.get(slot) == first[0]]
            grafts |= {Path((*at, *keys)): new for at in members for keys, new in within.items()}
    return grafts, shared
