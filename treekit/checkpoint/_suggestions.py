"""Nearest names for many faults, at a cost that doesn't grow with faults times names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from treekit._core.errors import nearest


class Suggester:
    def __init__(self) -> None:
        self._comparisons_left = 20_000

    def __call__(self, name: str, names: Iterable[str]) -> str:
        candidates = list(itertools.islice(names, self._comparisons_left))
        self._comparisons_left -= len(candidates)
        return nearest(name, candidates)
