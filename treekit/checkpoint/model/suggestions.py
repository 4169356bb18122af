"""Nearest names for many faults, at a cost that doesn't grow with faults times names."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable

from treekit._core.errors import nearest


class Suggester:
    def __init__(self) -> None:
        self._comparisons_left = 20_000

    def closest(self, name: str, names: Iterable[str]) -> list[str]:
        """One of `names`, or none."""
        candidates = list(itertools.islice(names, self._comparisons_left))
        self._comparisons_left -= len(candidates)
        return difflib.get_close_matches(name, candidates, n=1)

    def __call__(self, name: str, names: Iterable[str]) -> str:
        return nearest(name, self.closest(name, names))


def node_names(names: Iterable[str]) -> list[str]:
    """The names of some leaves, and of every node above them."""
    paths = (itertools.accumulate(name.split("."), "{}.{}".format) for name in names)
    return list(dict.fromkeys(itertools.chain.from_iterable(paths)))
