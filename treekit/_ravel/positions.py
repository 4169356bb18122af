"""From a name to its place in the vector, and from a place to its leaf."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treekit._core.compat import is_tracer
from treekit._core.errors import TreeError, nearest, tree_error
from treekit._core.leaves import is_array, show_leaf
from treekit._core.paths import Path, show_path, show_value
from treekit._ravel.segments import PathOf, Segments


class NoSuchSliceError(TreeError, KeyError):
    __str__ = TreeError.__str__


class Slices(dict[Any, slice]):
    """A dict of the leaves' slices, which also answers to the names of subtrees, and to paths."""

    def __init__(self, names: Sequence[str], paths: Sequence[Path], cuts: Sequence[slice]) -> None:
        super().__init__(zip(names, cuts))
        self._names, self._paths, self._cuts = names, paths, cuts

    @functools.cached_property
    def _leaves_under(self) -> dict[object, list[int]]:
        under: dict[object, list[int]] = {}
        for index, (name, path) in enumerate(zip(self._names, self._paths)):
            names = itertools.accumulate(name.split("."), "{}.{}".format)
            for prefix in {"", *names, *(path[:length] for length in range(len(path) + 1))}:
                under.setdefault(prefix, []).append(index)
        return under

    def __missing__(self, key: object) -> slice:
        path = Path(key if isinstance(key, tuple) else (key,))
        indices = self._leaves_under.get(key) or self._leaves_under.get(str(path))
        if indices and indices[-1] - indices[0] < len(indices):
            return slice(self._cuts[indices[0]].start, self._cuts[indices[-1]].stop)
        if indices:
            cause = "other leaves lie between the leaves of this name.\n  Pass a Path instead."
        else:
            cause = f"the vector has no such leaf or subtree.{nearest(str(path), self)}"
            cause += "\n  Use a key of layout.slices, or the start of one."
        raise NoSuchSliceError(f"{show_path(path)}: {cause}", path)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return dict, (dict(self),)


def locate(segments: Segments, index: Any, path_of: PathOf) -> object:
    if is_array(index) and not is_tracer(index) and index.dtype != bool:
        index = index.tolist()
    if isinstance(index, (list, tuple, range)):
        return [locate(segments, item, path_of) for item in index]
    try:
        index = operator.index(index)
    except TypeError:
        cause = f"the index is {show_leaf(index) if is_array(index) else show_value(index)}."
        remedy = "Pass concrete integers. For a mask, those are np.flatnonzero(mask)."
        raise tree_error(None, cause, remedy) from None
    position, used = index + segments.size if index < 0 else index, segments.offsets[-1]
    if not 0 <= position < used:
        where = "in the padding" if 0 <= position < segments.size else "outside the vector"
        raise tree_error(None, f"index {index} is {where}.", f"Pass one below {used}.")
    leaf = bisect.bisect_right(segments.offsets, position) - 1
    shape = segments.shapes[leaf]
    inside = (position - segments.offsets[leaf]) // (segments.counts[leaf] // math.prod(shape))
    return path_of(leaf), tuple(map(int, np.unravel_index(inside, shape)))
