"""A tree as one vector, and the Layout's methods."""

import bisect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import (
    equinox_state,
    jax_100mb,
    jax_step,
    leaves_100k,
    linen_state,
    nnx_state,
    numpy_100mb,
    scalar_step,
    step,
)


def linen_model():
    return linen_state()["model"]


def nnx_model():
    return nnx_state()["model"]


def equinox_adam():
    return equinox_state()["opt_state"]


def small_model():
    return {f"layer{i}": {"w": jnp.ones((8, 8)), "b": jnp.ones(8)} for i in range(3)}


JAX_TREES = (jax_step, linen_model, nnx_model, equinox_adam, jax_100mb)
NUMPY_TREES = (step, scalar_step, leaves_100k, numpy_100mb)


def numpy_ravel(tree):
    leaves, treedef = jax.tree.flatten(tree)
    leaves = [np.asarray(leaf) for leaf in leaves]
    types = [(leaf.shape, leaf.dtype) for leaf in leaves]
    ends = list(itertools.accumulate(leaf.size for leaf in leaves))

    def unravel(flat):
        parts = zip(np.split(flat, ends[:-1]), types)
        return treedef.unflatten(x.reshape(s).astype(d, copy=False) for x, (s, d) in parts)

    return np.concatenate([leaf.ravel() for leaf in leaves]), unravel


def plain_ravel(tree):
    return ravel_pytree if isinstance(jax.tree.leaves(tree)[0], jax.Array) else numpy_ravel


@row("ravel", "ravel_pytree, or NumPy", *JAX_TREES, *NUMPY_TREES)
def _(tree):
    peer = plain_ravel(tree)
    return lambda: tk.ravel(tree)[0], lambda: peer(tree)[0]


@row("ravel_bytes", 'b"".join, with the types', step, *JAX_TREES)
def _(tree):
    def peer():
        leaves, treedef = jax.tree.flatten(tree)
        types = [(leaf.shape, leaf.dtype) for leaf in leaves]
        return [b"".join(np.asarray(leaf).tobytes() for leaf in leaves), treedef, types][0]

    return lambda: tk.ravel_bytes(tree)[0], peer


@row("Layout", "flatten, offsets", step, linen_model, nnx_model)
def _(tree):
    def peer():
        leaves, treedef = jax.tree.flatten(tree)
        types = [(leaf.shape, leaf.dtype) for leaf in leaves]
        return [treedef, types, np.cumsum([leaf.size for leaf in leaves])][0]

    return lambda: tk.Layout(tree), peer


@row("Layout.ravel", "ravel_pytree, or NumPy", *JAX_TREES, *NUMPY_TREES)
def _(tree):
    layout, peer = tk.Layout(tree), plain_ravel(tree)
    return lambda: layout.ravel(tree), lambda: peer(tree)[0]


@row("Layout.unravel", "ravel_pytree's, or np.split", *JAX_TREES, *NUMPY_TREES)
def _(tree):
    (flat, layout), (peer_flat, unravel) = tk.ravel(tree), plain_ravel(tree)(tree)
    return lambda: layout.unravel(flat), lambda: unravel(peer_flat)


@row("Layout.compile, then both ways", "jit of ravel_pytree", small_model)
def _(tree):
    layout, (flat, unravel) = tk.Layout(tree).compile(), ravel_pytree(tree)
    ravel, unravel = jax.jit(lambda tree: ravel_pytree(tree)[0]), jax.jit(unravel)
    return lambda: layout.ravel(layout.unravel(flat)), lambda: ravel(unravel(flat))


def _offsets(tree):
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    ends = list(itertools.accumulate((leaf.size for _, leaf in pairs), initial=0))
    return pairs, ends


@row("Layout.slices", "leaves_with_path, keystr", linen_model)
def _(tree):
    def peer():
        pairs, ends = _offsets(tree)
        names = (jax.tree_util.keystr(path) for path, _ in pairs)
        return len(dict(zip(names, map(slice, ends, ends[1:]))))

    return lambda: len(tk.Layout(tree).slices), peer


@row("Layout.locate", "bisect, unravel_index", linen_model)
def _(tree):
    layout, (pairs, ends) = tk.Layout(tree), _offsets(tree)

    def peer(index):
        leaf = bisect.bisect_right(ends, index) - 1
        return pairs[leaf][0], np.unravel_index(index - ends[leaf], pairs[leaf][1].shape)

    return lambda: layout.locate(5000)[1], lambda: peer(5000)[1]


@row("Layout.full", "map_with_path, concatenate", linen_model)
def _(tree):
    layout = tk.Layout(tree)

    def peer():
        pairs = jax.tree_util.tree_leaves_with_path(tree)
        parts = [np.full(x.size, path[-1].key != "bias", np.float32) for path, x in pairs]
        return jnp.asarray(np.concatenate(parts))

    return lambda: layout.full({"**.bias": 0.0}, default=1.0), peer


@row("Layout.blocks", "slices, reshape", small_model)
def _(tree):
    layout, (pairs, ends), treedef = tk.Layout(tree), _offsets(tree), jax.tree.structure(tree)
    places = list(zip(map(slice, ends, ends[1:]), (leaf.shape for _, leaf in pairs)))
    matrix = jnp.eye(layout.size)

    def peer():
        rows = ([matrix[i, j].reshape(a + b) for j, b in places] for i, a in places)
        return treedef.unflatten(map(treedef.unflatten, rows))

    return lambda: layout.blocks(matrix), peer


@row("Layout.matrix", "jnp.block", small_model)
def _(tree):
    layout, sizes = tk.Layout(tree), [leaf.size for leaf in jax.tree.leaves(tree)]
    blocks = layout.blocks(jnp.eye(layout.size))

    def peer():
        parts = iter(jax.tree.leaves(blocks))
        return jnp.block([[next(parts).reshape(a, b) for b in sizes] for a in sizes])

    return lambda: layout.matrix(blocks), peer
