"""Ragged inputs of a few fixed shapes, so that the tests share what XLA compiles."""

import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import treekit as tk
from tests.support import on_cpu
from treekit.ragged import Ragged

ROWS, CAPACITY, WIDTH = 4, 24, 3
INNER_CAPACITY, OUTER_CAPACITY = 24, 8
seeds = st.integers(0, 2**16)
junk = st.sampled_from([np.nan, np.inf, -1e38, 0.0])


def lengths(rows=ROWS, capacity=CAPACITY):
    """Any lengths that fit: cuts at the very ends, and so empty and full rows, are common."""
    cuts = st.lists(st.integers(0, capacity), min_size=rows, max_size=rows)
    return cuts.map(lambda ends: np.diff([0, *sorted(ends)]))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def ragged(lengths, seed=0, shape=(WIDTH,), spare=np.nan, capacity=CAPACITY):
    values = normal(seed, capacity, *shape)
    values[sum(lengths) :] = spare
    return Ragged.from_lengths(values, lengths)


@st.composite
def one_level(draw, shape=(WIDTH,)):
    return ragged(draw(lengths()), draw(seeds), shape, draw(junk))


@st.composite
def two_levels(draw, shape=(WIDTH,)):
    """The inner level's spare rows are not empty: they hold junk."""
    outer = draw(lengths(ROWS, OUTER_CAPACITY))
    inner = draw(lengths(OUTER_CAPACITY, INNER_CAPACITY))
    values = normal(draw(seeds), INNER_CAPACITY, *shape)
    values[inner[: outer.sum()].sum() :] = draw(junk)
    return Ragged.from_lengths(Ragged.from_lengths(values, inner), outer)


def nested(x):
    """The oracle's view: lists of NumPy rows, cut by hand. A dense array is itself."""
    if not isinstance(x, Ragged):
        return np.asarray(x)
    values, offsets = nested(x.values), np.asarray(x.offsets)
    return [values[start:stop] for start, stop in itertools.pairwise(offsets)]


def innermost(x):
    return innermost(x.values) if isinstance(x, Ragged) else x


def with_values(x, values):
    leaves, treedef = jax.tree.flatten(x)
    return jax.tree.unflatten(treedef, [values, *leaves[1:]])


def run_to_run():
    """A GPU adds the terms of a scatter in any order."""
    return 0 if on_cpu() else 1e-5


def assert_close(actual, expected, tolerance=1e-4):
    actual = nested(actual) if isinstance(actual, Ragged) else actual
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair, tolerance)
    else:
        assert np.shape(actual) == np.shape(expected)
        wide = np.complex128 if np.iscomplexobj(expected) else np.float64
        actual, expected = (np.asarray(array).astype(wide) for array in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def total(x):
    """A scalar that every real element of `x`, ragged or dense, affects in its own way."""
    return x.map(jnp.sin).sum(axis=None) if isinstance(x, Ragged) else jnp.sin(x).sum()


def loop_total(rows):
    return sum(np.sin(leaf).sum() for leaf in jax.tree.leaves(rows))


def widened(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def slope(function, point, direction, step=1e-6):
    """The derivative of a NumPy function of lists of rows, by central differences in float64."""
    point, direction = widened(point), widened(direction)
    ahead, behind = (
        function(jax.tree.map(lambda p, d, s=sign: p + s * d, point, direction))
        for sign in (step, -step)
    )
    return (ahead - behind) / (2 * step)


class Differentiated:
    """An operation on arrays, jitted with its derivatives, to compare with a loop over rows."""

    def __init__(self, operation, loop):
        self.loop = loop

        def run(arguments, directions):
            def loss(values):
                result = operation(*map(with_values, arguments, values))
                return total(result), result

            values = [innermost(argument) for argument in arguments]
            gradients, result = jax.grad(loss, has_aux=True)(values)
            return result, gradients, jax.jvp(lambda v: loss(v)[0], [values], [directions])[1]

        self.run = jax.jit(run)

    def check(self, *arguments, tolerance=1e-3):
        directions = [normal(i + 1, *innermost(a).shape) for i, a in enumerate(arguments)]
        result, gradients, forward = self.run(arguments, directions)
        rows = [nested(argument) for argument in arguments]
        assert_close(result, self.loop(*widened(rows)), tolerance)
        along = [nested(with_values(*pair)) for pair in zip(arguments, directions)]
        expected = slope(lambda rows: loop_total(self.loop(*rows)), rows, along)
        # The directions reach into the spare capacity, so the gradient there must be zero.
        backward = sum(np.vdot(*pair) for pair in zip(gradients, directions))
        assert_close([forward, backward], [expected, expected], 10 * tolerance)


def check_every_transformation(operation, loop, *members):
    """`Differentiated.check` under `remat`, and under `vmap` too. Each member is its arguments."""

    def batched(*stacked):
        results = jax.vmap(jax.checkpoint(operation))(*stacked)
        return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(members))]

    def loss(values, stacked):
        results = batched(*map(with_values, stacked, values))
        return sum(map(total, results)), results

    stacked = [tk.stack(column) for column in zip(*members)]
    values = [innermost(argument) for argument in stacked]
    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(values, stacked)
    for i, (arguments, result) in enumerate(zip(members, results)):
        rows = [nested(argument) for argument in arguments]
        assert_close(result, loop(*widened(rows)), 1e-3)
        directions = [normal(j, *innermost(a).shape) for j, a in enumerate(arguments)]
        along = [nested(with_values(*pair)) for pair in zip(arguments, directions)]
        expected = slope(lambda rows: loop_total(loop(*rows)), rows, along)
        assert_close(sum(np.vdot(g[i], d) for g, d in zip(gradients, directions)), expected, 1e-2)


def softmax(x, axis=0):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


RUNTIME_ERROR = jax.errors.JaxRuntimeError, ValueError


def has_callback(function, *arguments):
    return "callback" in jax.jit(function).lower(*arguments).as_text()


def fails_under_jit(function, *arguments, match):
    """Assert that `function` traces without complaint, and raises when it runs."""
    program = jax.jit(function).lower(*arguments).compile()
    with pytest.raises(RUNTIME_ERROR, match=match):
        jax.block_until_ready(program(*arguments))


def shard_map(function, mesh, in_specs, out_specs):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    experimental = importlib.import_module("jax.experimental.shard_map")
    return experimental.shard_map(function, mesh, in_specs, out_specs, check_rep=False)


def over_two_devices(function):
    """`function` under `shard_map`, which shares its first argument and splits the other two."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ["data"])
    split, whole = jax.sharding.PartitionSpec("data"), jax.sharding.PartitionSpec()
    return shard_map(function, mesh, (whole, split, split), split)
