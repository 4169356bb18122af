"""Builds the target's tree for each port that the search tries, and scores it."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import HostArray
from treekit._core.errors import tree_error
from treekit._core.nodes.structure import flatten
from treekit._core.paths import show_value
from treekit.checkpoint._load import load
from treekit.checkpoint.inference.draft import Choices, Draft, Link, Question, tensor_names
from treekit.checkpoint.inference.layers import Segments
from treekit.checkpoint.inference.models import Model
from treekit.checkpoint.inference.pairing import Pair

_PROBES = 4
Score = Callable[[Any], Any]


class Trials:
    """Holds the source's tensors, and the latest value of each of the target's."""

    def __init__(
        self, draft: Draft, questions: Sequence[Question], source: Model, like: object, score: Score
    ) -> None:
        self._draft, self._questions = draft, questions
        self._source, self._like, self._score = source, like, score
        leaves, structure = flatten(like, "auto")
        self._own = {n: x for n, x in zip(structure.names(), leaves) if n in draft.tensors[1]}
        self._arrays: dict[str, HostArray] = {}
        self._latest: dict[str, tuple[list[Link], object]] = {}
        self._families: dict[Segments, list[Pair]] = collections.defaultdict(list)
        for pair in draft.pairs:
            if pair[1].rank and not pair[1].buffer:
                self._families[pair[1].family].append(pair)

    def families(self, names: Iterable[str]) -> list[Segments]:
        """Those of the target's families of layers that have one of these tensors."""
        wanted = set(names)
        return [
            family
            for family, pairs in self._families.items()
            if not wanted.isdisjoint(tensor_names(target for _, target in pairs))
        ]

    def probes(self) -> list[Segments]:
        """Families to scramble, to see what a fault scores. A query's faults show the least."""

        def place(family: Segments) -> tuple[bool, bool]:
            source, target = self._families[family][0]
            return target.rank < 2, not (source.words | target.words) & {"q", "qkv"}

        return sorted(self._families, key=place)[:_PROBES]

    def score(self, answers: Sequence[int], scrambled: Segments | None = None) -> float:
        leaves = self._leaves(self._draft.answered(self._questions, answers))
        pieces = [] if scrambled is None else [t.main for _, t in self._families[scrambled]]
        pieces = [piece for piece in pieces if piece.name in self._latest]
        changed = {name: np.array(leaves[name]) for name in {piece.name for piece in pieces}}
        for piece in pieces:
            view = piece.view(changed[piece.name])
            view[...] = np.flip(view).copy()
        return self._scored(leaves | changed)

    def _leaves(self, choices: Choices) -> dict[str, object]:
        by_target = collections.defaultdict(list)
        for link in self._draft.links(choices):
            by_target[link.target.name].append(link)
        for name, links in by_target.items():
            if name not in self._latest or self._latest[name][0] != links:
                self._latest[name] = (links, self._built(name, links))
        return {
            name: self._latest[name][1] if name in by_target else _stand_in(leaf)
            for name, leaf in self._own.items()
        }

    def _built(self, name: str, links: Sequence[Link]) -> object:
        first = self._source.entries[links[0].source.name]
        if first.form != "array":
            return first
        result = np.empty(self._draft.tensors[1][name].shape, first.data.dtype)
        for source, target, layout in links:
            if source.name not in self._arrays:
                self._arrays[source.name] = self._source.entries[source.name].data.read()
            view = target.view(result)
            view[...] = layout.view(source.view(self._arrays[source.name])).reshape(view.shape)
        return result

    def _scored(self, leaves: dict[str, object]) -> float:
        value = self._score(load(leaves, self._like, cast=True))
        try:
            number = float(value)
        except (TypeError, ValueError):
            cause = f"score returned {show_value(value)}, which is not one number."
            raise tree_error(None, cause, "Return a distance, such as abs(a - b).max().") from None
        return math.inf if math.isnan(number) else number


def _stand_in(leaf: object) -> object:
    """What the score sees where the source has nothing: the target's own leaf, or zeros."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
