"""Seeing, comparing and checking trees, and naming a line."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import (
    MODELS,
    TREES,
    jax_100mb,
    jax_step,
    linen_state,
    make_leaves,
    nnx_state,
    numpy_100mb,
    step,
)


@functools.cache
def bfloat16_100mb():
    return jax.tree.map(lambda x: np.tile(x.astype(jnp.bfloat16), 2), numpy_100mb())


@functools.cache
def int32_100mb():
    return jax.tree.map(lambda x: (x * 1000).astype(np.int32), numpy_100mb())


def shapes_100mb():
    values = numpy_100mb()["layer0"]["kernel"]
    return jax.device_put([values[: 1024 - n] for n in range(12)])


def leaves_30k():
    return make_leaves(30_000)


LARGE = (numpy_100mb, jax_100mb, bfloat16_100mb, int32_100mb, shapes_100mb)


def changed(tree, change=np.array):
    """A tree that shares no array with `tree`."""

    def leaf(x):
        if isinstance(x, jax.Array):
            return jax.device_put(change(np.asarray(x)))
        return change(x) if isinstance(x, np.ndarray) else x

    return jax.tree.map(leaf, tree)


def print_shapes(tree):
    return str(jax.tree.map(lambda x: (x.shape, x.dtype) if hasattr(x, "shape") else x, tree))


@row("describe", "str(tree.map(shape and dtype))", *TREES)
def _(tree):
    return lambda: repr(tk.describe(tree)), lambda: print_shapes(tree)


@row("describe, as HTML", "str(tree.map(shape and dtype))", linen_state)
def _(tree):
    return lambda: tk.describe(tree)._repr_html_(), lambda: print_shapes(tree)


@row("describe, with stats", "min, max, mean, norm, isfinite", *LARGE, at_least=2)
@row("describe, with stats", "min, max, mean, norm, isfinite", step, linen_state)
def _(tree):
    def reductions(x):
        x = np.asarray(x, np.float32 if x.dtype == jnp.bfloat16 else None)
        return x.min(), x.max(), x.mean(), np.linalg.norm(x), np.isfinite(x).all()

    return lambda: repr(tk.describe(tree, stats=True)), lambda: str(jax.tree.map(reductions, tree))


@row("assert_same", "tree.map(np.array_equal)", *LARGE[:4], at_least=1)
@row("assert_same", "tree.map(np.array_equal)", jax_step, *TREES)
def _(a):
    b = changed(a)
    return lambda: tk.assert_same(a, b), lambda: jax.tree.all(jax.tree.map(np.array_equal, a, b))


@row("assert_same, with rtol", "tree.map(np.allclose)", *LARGE[:3], at_least=2)
@row("assert_same, with rtol", "tree.map(np.allclose)", step, linen_state)
def _(a):
    b = changed(a, lambda x: (x * 1.005).astype(x.dtype))
    close = functools.partial(np.allclose, rtol=0.02)
    return lambda: tk.assert_same(a, b, rtol=0.02), lambda: jax.tree.all(jax.tree.map(close, a, b))


def print_errors(a, b):
    lines = []
    for (path, x), y in zip(jax.tree_util.tree_leaves_with_path(a), jax.tree.leaves(b)):
        x, y = np.asarray(x), np.asarray(y)
        if count := np.count_nonzero(x != y):
            error = x.dtype == bool or np.abs(x - y).max()
            lines.append(f"{jax.tree_util.keystr(path)}: {count} differ by {error}")
    return "\n".join(lines)


@row("diff, printed, all differ", "count and largest error by path", *LARGE[:4], at_least=1)
@row("diff, printed, all differ", "count and largest error by path", step, leaves_30k, *MODELS[:2])
def _(a):
    b = changed(a, lambda x: (x + 1).astype(x.dtype))
    return lambda: str(tk.diff(a, b)), lambda: print_errors(a, b)


@row("diff, printed, a few differ", "count and largest error by path", numpy_100mb, at_least=2)
def _(a):
    b = changed(a)
    for leaf in jax.tree.leaves(b):
        leaf.flat[::500_000] += 1
    return lambda: str(tk.diff(a, b)), lambda: print_errors(a, b)


@row("check", "eval_shape", step, linen_state, nnx_state, leaves_30k)
def _(tree):
    return lambda: tk.check(tree), lambda: jax.eval_shape(lambda tree: None, tree)


@row("explain_recompiles, a cached call", "the bare call", linen_state)
def _(tree):
    bare = jax.jit(lambda tree: 0)
    return functools.partial(tk.explain_recompiles(bare), tree), lambda: bare(tree)


@row("explain_recompiles, a recompile", "the bare call", linen_state)
@contextlib.contextmanager
def _(tree):
    def growing(function):
        sizes = iter(range(10**9))
        return lambda: function(tree, np.ones(next(sizes)))

    watched, bare = tk.explain_recompiles(jax.jit(lambda *_: 0)), jax.jit(lambda *_: 0)
    with warnings.catch_warnings(action="ignore"):
        yield growing(watched), growing(bare)


def mlp():
    return jax.device_put(list(np.random.default_rng(0).random((5, 32, 32), np.float32)))


def forward(x, *weights):
    for weight in weights:
        x = jax.nn.gelu(x @ weight) / 16
    return x


@row("explain_nans", "jax.debug_nans", mlp)
def _(arrays):
    def debug_nans():
        quiet = contextlib.redirect_stdout(None)
        with jax.debug_nans(True), contextlib.suppress(FloatingPointError), quiet:
            jax.jit(lambda *xs: jnp.log(-forward(*xs)))(*arrays)

    return lambda: tk.explain_nans(lambda *xs: jnp.log(-forward(*xs)), *arrays), debug_nans


@row("record", "make_jaxpr", mlp)
def _(arrays):
    return (
        lambda: tk.record(forward, *arrays),
        lambda: jax.make_jaxpr(lambda *xs: forward(*xs))(*arrays),
    )


@row("diff_runs", "jit both, and allclose of the outputs", mlp)
def _(arrays):
    def both():
        return np.allclose(*(jax.jit(lambda *xs: forward(*xs))(*arrays) for _ in range(2)))

    return lambda: tk.diff_runs(*(tk.record(forward, *arrays) for _ in range(2))), both
