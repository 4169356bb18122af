"""Pairs of models with a known answer. README.md says where they come from.

Each number in a model has an id, and two models of one family give the same number the same id.
So a port is right if it turns the source's ids into the target's.
"""

import collections
import functools
import json
import lzma
import pathlib
from typing import NamedTuple

import jax
import numpy as np

FOLDER = pathlib.Path(__file__).parent


def encode(ids):
    """An array of ids as its shape, its first id and each axis' step or offsets."""
    first, axes = int(ids.flat[0]), []
    for axis in range(ids.ndim):
        line = np.moveaxis(ids, axis, 0).reshape(ids.shape[axis], -1)[:, 0] - first
        steps = set(np.diff(line).tolist()) or {0}
        axes.append(steps.pop() if len(steps) == 1 else line.tolist())
    record = [list(ids.shape), first, axes]
    assert np.array_equal(decode(record), ids)
    return record


def decode(record):
    shape, first, axes = record
    lines = [np.arange(n) * a if isinstance(a, int) else np.array(a) for n, a in zip(shape, axes)]
    return np.asarray(first + sum(np.ix_(*lines)), np.int64)


def write(name, families):
    text = json.dumps(families, separators=(",", ":"))
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))


class Model(NamedTuple):
    """Leaves in the order that the real tree has: an array's record and dtype, or a constant."""

    leaves: dict

    def map(self, function):
        return collections.OrderedDict(
            (name, function(name, leaf[0], np.dtype(leaf[1])) if isinstance(leaf, list) else leaf)
            for name, leaf in self.leaves.items()
        )

    def shapes(self):
        return self.map(lambda _, record, dtype: jax.ShapeDtypeStruct(tuple(record[0]), dtype))

    def ids(self):
        return {n: decode(leaf[0]) for n, leaf in self.leaves.items() if isinstance(leaf, list)}


class Pair(NamedTuple):
    name: str
    alike: bool
    set_aside: bool
    source: Model
    target: Model


@functools.cache
def pairs():
    found = []
    for file in ("twins", "strangers"):
        for name, family in json.loads(
            lzma.decompress((FOLDER / f"{file}.json.xz").read_bytes())
        ).items():
            for pair in family["pairs"]:
                models = [Model(family["models"][key]) for key in pair]
                label = f"{name}:{pair[0]}>{pair[1]}"
                found.append(Pair(label, file == "twins", family["set_aside"], *models))
    return found
