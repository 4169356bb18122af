"""Runs `infer` on a pair of the corpus, and checks the rules by what they do to the ids."""

import collections
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.infer.corpus import decode
from treekit import checkpoint as ck

EVIDENCE = ("shapes", "all or nothing", "distance", "values")


class Grade(NamedTuple):
    port: object
    wrong: set  # Filled wrongly, or left missing though the source has it.
    silent: set  # Filled wrongly, with no doubt that names it.
    calls: int


def numbers(name, ids, dtype, constants):
    """A number for each id. With `constants`, as a fresh model has them: biases 0, scales 1."""
    if constants and re.search(r"(bias|\.b|offset)(\.value)?$", name):
        return np.zeros(ids.shape, dtype)
    mixed = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed >> np.uint64(40)) / 2**23 - 1).astype(np.float32).astype(dtype)


def filled(model, float_dtype=np.float32, constants=False):
    def leaf(name, record, dtype):
        with np.errstate(over="ignore"):
            dtype = float_dtype if dtype.kind == "f" else dtype
            return np.asarray(numbers(name, decode(record), dtype, constants))

    return model.map(leaf)


def first_guess(port):
    return port.answer([0] * len(port.doubts)).rules


def grade(pair, evidence):
    source, target = pair.source.ids(), pair.target.ids()
    present = np.concatenate([ids.ravel() for ids in source.values()])
    present.sort()

    def is_in_source(ids):
        ends = np.array([ids.min(), ids.max()])
        return np.array_equal(present[np.searchsorted(present, ends) % len(present)], ends)

    portable = {name for name, ids in target.items() if is_in_source(ids)}
    calls = 0
    if evidence == "shapes":
        port = ck.infer(pair.source.shapes(), pair.target.shapes())
    elif evidence == "values":
        port = ck.infer(filled(pair.source), filled(pair.target, jnp.bfloat16))
    else:
        right = filled(pair.target)

        def score(tree):
            nonlocal calls
            calls += 1
            errors = [np.mean((tree[name] - right[name]) ** 2) for name in sorted(portable)]
            return float(any(errors) if evidence == "all or nothing" else sum(errors))

        like = collections.OrderedDict(
            (name, np.zeros_like(x) if hasattr(x, "shape") else x) for name, x in right.items()
        )
        port = ck.infer(filled(pair.source), like, score)

    result = tk.to_flat(ck.load({**pair.source.leaves, **source}, rules=first_guess(port)))
    assert result.keys() & target.keys() == target.keys() - set(port.missing)
    assert result.keys() <= pair.target.leaves.keys()
    bad = {
        name
        for name in result.keys() & target.keys()
        if not np.array_equal(result[name], target[name])
    }
    doubted = {name for doubt in port.doubts for name in doubt.names}
    return Grade(port, bad | (portable & set(port.missing)), bad - doubted, calls)
