"""Classes and trees that the tests of this part share."""

import collections
import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Plain:
    x: Any


@dataclasses.dataclass(frozen=True)
class Scaled:
    x: Any
    scale: Any = 1


@dataclasses.dataclass
class Mutable:
    x: Any


@dataclasses.dataclass
class Picky:
    """Its constructor fails on the placeholders that JAX's own explainers use."""

    x: Any

    def __post_init__(self):
        self.x.ndim  # noqa: B018


jax.tree_util.register_dataclass(Scaled, data_fields=["x"], meta_fields=["scale"])
jax.tree_util.register_dataclass(Mutable, data_fields=["x"], meta_fields=[])
jax.tree_util.register_dataclass(Picky, data_fields=["x"], meta_fields=[])


@jax.tree_util.register_pytree_node_class
class Custom:
    """Its children and its static data have no names."""

    def __init__(self, x, data=None):
        self.x, self.data = x, data

    def tree_flatten(self):
        return (self.x,), self.data

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(*children, data)


class Layer(eqx.Module):
    w: Any
    activation: Any = jax.nn.relu
    heads: Any = eqx.field(static=True, default=4)


class Opaque:
    def __init__(self, x):
        self.x = x


class Hostile:
    """Nothing that is asked of it works."""

    def __repr__(self):
        raise RuntimeError("no repr")

    def __eq__(self, other):
        raise RuntimeError("no eq")

    def __hash__(self):
        return 0

    @property
    def shape(self):
        raise RuntimeError("no shape")


class Elementwise:
    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return np.array([True, False])

    def __repr__(self):
        return np.ones(2)


def sharded(array, *axes):
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("data", "model"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def cyclic():
    tree = {"a": [1.0]}
    tree["a"].append(tree)
    return tree


def nested(depth, wrap=lambda tree: {"a": tree}, leaf=1.0):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf
