"""What the files named *-0.2.0.* hold. treekit 0.2.0 wrote them, by `write`.

It ran in the oldest environment, so that all of them can read the result.
"""

import dataclasses
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import treekit as tk

C = tk.checkpoint


@jax.tree_util.register_pytree_node_class
class Gaussian:
    """Registered without keys, so 0.2.0 named its children 0 and 1."""

    def __init__(self, mean, deviation):
        self.mean, self.deviation = mean, deviation

    def tree_flatten(self):
        return (self.mean, self.deviation), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@dataclasses.dataclass
class Counted:
    """0.2.0 took `step`, which is no field, for static data."""

    w: object

    def __post_init__(self):
        self.step = 0


def positions(n=1.0):
    return {"prior": Gaussian(np.float32([5 * n]), np.float32([n / 2])), "w": np.float32([n])}


def counted():
    return Counted(np.float32([1, 2]))


def params():
    return {"dense": {"kernel": jnp.ones((2, 2)), "bias": jnp.arange(2.0)}, "step": jnp.int32(3)}


def keyed():
    return {"key": jax.random.key(7), "w": np.float32([1])}


def objects():
    theirs = {"fc.weight": np.ones((3, 2), np.float32), "fc.bias": np.ones(3, np.float32)}
    ours = {"fc": {"kernel": np.ones((2, 3), np.float32), "bias": np.ones(3, np.float32)}}
    rule = C.Rule("{n}.qk", "{n}.{s}", split={"s": ["q", "k"]})
    return {
        "fused": tk.fuse(params()),
        "error": tk.TreeError("a: wrong.", ("a",)),
        "loss warning": tk.LossWarning("a: lost.", ("a",)),
        "recompile warning": tk.RecompileWarning("again"),
        "node": list(tk.walk({"a": [1]}))[-1],
        "description": tk.describe({"a": np.ones(2)}),
        "diff": tk.diff({"a": 1}, {"a": 2}),
        "check": tk.check({"a": "text"}),
        "rule": rule,
        "passes": C.Rules([rule]).then(C.Rule({"x": "a.q"}, "b", compute="x * 2")),
        "port": C.infer(theirs, ours),
        "codec of positions": tk.Codec(positions()),
        "wire of positions": tk.Codec(positions()).encode(positions()),
        "layout of positions": tk.ravel(positions())[1],
        "codec of a counter": tk.Codec(counted()),
        "layout of a counter": tk.ravel(counted())[1],
        "codec of a key": tk.Codec(keyed()),
        "layout of a key": tk.ravel_bytes(keyed())[1],
    }


def write(folder):
    made = {name: pickle.dumps(value, 4) for name, value in objects().items()}
    pathlib.Path(folder, "classes-0.2.0.pickle").write_bytes(pickle.dumps(made, 4))
    C.save(pathlib.Path(folder, "positions-0.2.0.safetensors"), positions())
    C.save(pathlib.Path(folder, "counter-0.2.0.safetensors"), counted())
