"""Stacking steps, and the Codec."""

import collections
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import (
    MODELS,
    Step,
    jax_step,
    linen_state,
    make_step,
    scalar_step,
    step,
)

TupleStep = collections.namedtuple("TupleStep", Step.__dataclass_fields__)


def steps(count, kind, container=Step, **options):
    def make():
        rng = np.random.default_rng(0)
        return [container(**vars(make_step(rng, **options))) for _ in range(count)]

    make.__name__ = f"{count}_{kind}"
    return make


def ensemble(make_state):
    def make():
        return [jax.tree.map(lambda x: x, make_state()["model"]) for _ in range(8)]

    make.__name__ = f"8_{make_state.__name__.removesuffix('_state')}_models"
    return make


def lists(*counts):
    return [
        make
        for count in counts
        for make in (
            steps(count, "structs"),
            steps(count, "dicts", dict),
            steps(count, "namedtuples", TupleStep),
            steps(count, "with_scalars", scalar=np.generic.item),
            steps(count, "jax_steps", array=jax.device_put),
        )
    ]


def plain_stack(trees):
    leaves = jax.tree.leaves(trees[0])
    xp = jnp if isinstance(leaves[0], jax.Array) else np
    if not any(map(callable, leaves)):
        return lambda trees: jax.tree.map(lambda *xs: xp.stack(xs), *trees)
    return lambda trees: jax.tree.map(
        lambda *xs: xs[0] if callable(xs[0]) else xp.stack(xs), *trees
    )


def plain_unstack(tree):
    leaves, treedef = jax.tree.flatten(tree)
    columns = [itertools.repeat(x) if callable(x) else x for x in leaves]
    return [treedef.unflatten(row) for row in zip(*columns)]


@row("stack", "tree.map(np.stack)", *lists(1000)[:-1], at_least=2)
@row("stack", "tree.map(np.stack)", *lists(2, 8, 100), *map(ensemble, MODELS), at_least=1)
def _(trees):
    peer = plain_stack(trees)
    return lambda: tk.stack(trees), lambda: peer(trees)


@row("stack", "tree.map(jnp.asarray(np.stack))", lists(1000)[-1], at_least=2)
def _(trees):
    return lambda: tk.stack(trees), lambda: jax.tree.map(
        lambda *x: jnp.asarray(np.stack(x)), *trees
    )


@row("unstack", "zip, unflatten", *lists(1000), at_least=2)
@row("unstack", "zip, unflatten", *lists(2, 8, 100), *map(ensemble, MODELS), at_least=1)
def _(trees):
    batch = tk.stack(trees)
    return lambda: tk.unstack(batch)[-1], lambda: plain_unstack(batch)[-1]


@row("stack, unstack, new lengths", "on the host", lists(100)[-1], at_least=1)
def _(trees):
    def peer(episode):
        batch = jax.tree.map(lambda *xs: jax.device_put(np.stack(xs)), *episode)
        return jax.device_put(plain_unstack(jax.device_get(batch)))

    ours, theirs = (itertools.cycle(range(20, 100)) for _ in range(2))
    return (
        lambda: tk.unstack(tk.stack(trees[: next(ours)]))[-1],
        lambda: peer(trees[: next(theirs)])[-1],
    )


def _flat_wire(tree):
    paths, treedef = jax.tree_util.tree_flatten_with_path(tree)
    return [jax.tree_util.keystr(path) for path, _ in paths], treedef, [x for _, x in paths]


@row("Codec", "flatten_with_path, keystr", step, linen_state)
def _(tree):
    def peer():
        names, treedef, leaves = _flat_wire(tree)
        return treedef, {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in zip(names, leaves)}

    return lambda: tk.Codec(tree), peer


@row("Codec.encode", "tree.map(np.asarray)", step, jax_step, scalar_step, linen_state, at_least=1)
def _(tree):
    codec = tk.Codec(tree)
    return lambda: codec.encode(tree), lambda: jax.tree.map(np.asarray, tree)


def batch_of_steps():
    return tk.stack([step()] * 32)


@row("Codec.decode", "unflatten(leaves)", step, batch_of_steps, linen_state)
def _(tree):
    like = step() if isinstance(tree, Step) else tree
    codec, treedef = tk.Codec(like), jax.tree.structure(like)
    wire = codec.encode(tree)
    return lambda: codec.decode(wire), lambda: treedef.unflatten(jax.tree.leaves(wire))


@row("Codec.spec", "tree.map(ShapeDtypeStruct)", step)
def _(tree):
    codec = tk.Codec(tree)
    return (
        lambda: codec.spec,
        lambda: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree),
    )


@row("Codec, pickled and loaded", "pickle of an example", step)
def _(tree):
    codec = tk.Codec(tree)
    return lambda: pickle.loads(pickle.dumps(codec)), lambda: pickle.loads(pickle.dumps(tree))
