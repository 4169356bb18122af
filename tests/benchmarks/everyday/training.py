"""`fuse`, `Fused`, `tk.jit` and `checkpoint.export`."""

import contextlib
import copy
import itertools
import json
import pathlib
import pickle
import shutil
import tempfile

import jax
import numpy as np
import optax
import safetensors.numpy

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import (
    equinox_state,
    jax_step,
    linen_state,
    make_leaves,
    nnx_state,
    numpy_100mb,
    step,
)


def numpy_leaves_1000():
    return make_leaves(1000)


def linen_params():
    return linen_state()["model"]


def nnx_params():
    return nnx_state()["opt_state"][0].mu


def equinox_params():
    return equinox_state()["opt_state"][0].mu


def four_leaves():
    return jax.device_put([{"kernel": np.ones((4, 4), "f4"), "bias": np.ones(4, "f4")}] * 2)


PARAMS = (linen_params, nnx_params, equinox_params)


@row("fuse", "flatten and np.concatenate", step, numpy_leaves_1000)
def _(tree):
    def by_hand():
        leaves, treedef = jax.tree.flatten(tree)
        groups = {}
        for index, leaf in enumerate(leaves):
            groups.setdefault(leaf.dtype, []).append(index)
        buffers = [np.concatenate([leaves[i].ravel() for i in group]) for group in groups.values()]
        return treedef, groups, [leaf.shape for leaf in leaves], buffers

    return lambda: tk.fuse(tree) and None, lambda: by_hand() and None


@row("fuse", "ravel_pytree", *PARAMS)
def _(tree):
    from jax.flatten_util import ravel_pytree

    return lambda: tk.fuse(tree) and None, lambda: ravel_pytree(tree) and None


@row("fuse, to the device", "device_put", numpy_leaves_1000, at_least=5)
def _(tree):
    move = tk.jit(lambda fused: (fused, 0))
    return lambda: move(tk.fuse(tree))[1], lambda: jax.device_put(tree)


@row("Fused.unfuse, after a step", "ravel_pytree's unravel", *PARAMS)
def _(tree):
    from jax.flatten_util import ravel_pytree

    fused, ours, peer = tk.fuse(tree), tk.jit(lambda x: x), jax.jit(lambda x: x)
    vector, unravel = ravel_pytree(tree)
    return lambda: ours(fused).unfuse(), lambda: unravel(peer(vector))


@row("Fused.unfuse", "tree.map", jax_step, *PARAMS)
def _(tree):
    fused = tk.fuse(tree)
    return fused.unfuse, lambda: jax.tree.map(lambda x: x, tree)


@row("Fused.full", "map_with_path", linen_params)
def _(tree):
    def rate(path, leaf):
        return jax.numpy.full_like(leaf, 0.0 if path[-1].key == "bias" else 0.1)

    fused = tk.fuse(tree)
    return (
        lambda: fused.full({"**.bias": 0.0}, default=0.1),
        lambda: jax.tree_util.tree_map_with_path(rate, tree),
    )


@row("Fused, indexed", "unflatten and index", linen_params)
def _(tree):
    fused, (leaves, treedef) = tk.fuse(tree), jax.tree.flatten(tree)
    return lambda: fused["params"] and None, lambda: treedef.unflatten(leaves)["params"] and None


@row("Fused, in tree.map", "the tree", jax_step, *PARAMS)
def _(tree):
    fused = tk.fuse(tree)
    return tuple(lambda x=x: jax.tree.map(lambda leaf: leaf, x) and None for x in (fused, tree))


@row("Fused, pickled", "the tree", linen_params)
def _(tree):
    return tuple(lambda x=x: pickle.loads(pickle.dumps(x)) and None for x in (tk.fuse(tree), tree))


@row("Fused, deep copy", "the tree", linen_params)
def _(tree):
    return tuple(lambda x=x: copy.deepcopy(x) and None for x in (tk.fuse(tree), tree))


def _trainer(jit, params):
    """Clipped AdamW on a stand-in gradient, with donation."""
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def update(params, state):
        updates, state = optimiser.update(params, state, params)
        return optax.apply_updates(params, updates), state

    update, shapes = jit(update, donate_argnums=(0, 1)), jax.eval_shape(optimiser.init, params)
    carry = [params, jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))]

    def take_step():
        carry[:] = update(*carry)
        return carry[1][1][0].count

    return take_step


@row("jit, AdamW", "jax.jit on the tree", four_leaves, linen_params)
def _(tree):
    own = jax.device_put(jax.tree.map(np.array, tree))
    return _trainer(tk.jit, tk.fuse(tree)), _trainer(jax.jit, own)


@row("jit, a small step", "jax.jit on the tree", four_leaves, jax_step, equinox_params)
def _(tree):
    fused, (ours, peer) = tk.fuse(tree), (jit(lambda x: (x, 0)) for jit in (tk.jit, jax.jit))
    return lambda: ours(fused)[1], lambda: peer(tree)[1]


@row("jit, nothing fused", "jax.jit", four_leaves, *PARAMS[:2])
def _(tree):
    ours, peer = (jit(lambda x: (x, 0)) for jit in (tk.jit, jax.jit))
    return lambda: ours(tree)[1], lambda: peer(tree)[1]


def _export(weights, rule, rename):
    with tempfile.TemporaryDirectory() as folder:
        base, numbers = pathlib.Path(folder, "base"), itertools.count()

        def by_hand(out):
            tensors = {
                rename(name): np.ascontiguousarray(np.asarray(leaf).T)
                for name, leaf in zip(names, jax.tree.leaves(weights))
            }
            out.mkdir()
            safetensors.numpy.save_file(tensors, out / "model.safetensors", {"format": "pt"})
            return out

        def peer():
            out = by_hand(pathlib.Path(folder, f"peer{next(numbers)}"))
            shutil.copy(base / "config.json", out)
            shutil.rmtree(out)

        def ours():
            tk.checkpoint.export(weights, out := pathlib.Path(folder, "ours"), base, rule)
            shutil.rmtree(out)

        names = list(tk.to_flat(weights))
        (by_hand(base) / "config.json").write_text(json.dumps({"dtype": "float32"}))
        yield ours, peer


@row("checkpoint.export", "transpose and save_file", numpy_100mb)
def _(tree):
    rule = tk.checkpoint.Rule("layer{i}.kernel", "layer{i}.weight", rearrange="i o -> o i")
    return contextlib.contextmanager(_export)(tree, rule, lambda x: x.replace("kernel", "weight"))
