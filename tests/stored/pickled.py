"""What the pickles beside this file hold. `write(file)` makes the one of a new version.

Call it in the oldest environment, so that all of them can read the result.
"""

import collections
import dataclasses
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.stored import classes
from tests.trees import Keyed, Keyless, Scaled

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Plain:
    weights: object
    activation: object


class Table(dict):
    pass


class Row(list):
    pass


def tree(activation=jax.nn.relu):
    """Every kind of node, and of leaf, that a layout can hold."""
    return {
        "registered": [Keyed(jnp.ones(2), jnp.int32(3)), Keyless([1.5], 7), Scaled(jnp.ones(1), 2)],
        "python": (Plain(np.arange(2, dtype=np.float32), activation), Row([True]), Table(t=2)),
        "builtin": collections.OrderedDict(z=Pair(None, np.float16(0.5)), a="text"),
        "default": collections.defaultdict(list, half=jnp.full(2, 0.25, jnp.bfloat16)),
        "mixed": {1: jnp.zeros((1, 2)), "one": collections.deque([jnp.uint8(9)])},
    }


def keyed_tree():
    return {"key": jax.random.key_data(jax.random.key(1)), "w": jnp.arange(3, dtype=jnp.float16)}


def objects():
    rule = tk.checkpoint.Rule("fc.{n}.weight", "dense.{n}.kernel", rearrange="o i -> i o")
    return {
        "layout": tk.ravel(tree())[1],
        "picked": tk.ravel(tree(), where=tk.is_inexact_array, pad_to=16)[1],
        "bytes": tk.ravel_bytes(keyed_tree())[1],
        "numpy": tk.ravel({"a": np.ones((4, 2)), "n": np.arange(4)}, batch_dims=1)[1],
        "codec": tk.Codec(tree(abs)),
        "record": tk.to_builtins(Plain(1, 2), records="namedtuple"),
        "path": tk.Path(("a", 0)),
        "rules": tk.checkpoint.Rules([rule]),
        "differences": list(tk.diff({"a": 1}, {"a": 2})),
        "problems": list(tk.check({"a": "text"})),
        "ragged": tk.ragged.Ragged(np.arange(3, dtype=np.float32), np.array([0, 1, 3], np.int32)),
    }


def newer_tree():
    """What version 3 adds: a key's dtype, names by attribute, other attributes, and a tie."""
    counted = classes.counted()
    counted.step = 500
    return {"key": jax.random.key(7), "tied": [counted] * 2, **classes.positions()}


def newer_objects():
    return {"newer codec": tk.Codec(newer_tree()), "newer layout": tk.ravel_bytes(newer_tree())[1]}


def write(file):
    made = {name: pickle.dumps(value, 4) for name, value in (objects() | newer_objects()).items()}
    pathlib.Path(file).write_bytes(pickle.dumps(made, 4))
