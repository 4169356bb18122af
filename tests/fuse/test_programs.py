"""Random programs over random trees give what `jax.jit` gives, and so do their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import treekit as tk
from tests.fuse.support import assert_agree
from treekit._fuse import rewrite

pytestmark = [pytest.mark.standard_promotion, pytest.mark.usefixtures("_unoptimised")]
SHAPES = [(), (1,), (2,), (3,), (1, 1), (2, 2), (2, 2), (3, 2), (2, 1, 2), (0,)]

# Each takes a leaf of two trees, a scalar that all leaves share, and the leaf's number.
FORMULAS = {
    "add": lambda x, y, s, i: x + y,
    "scale": lambda x, y, s, i: s * x - 0.5 * y,
    "own rate": lambda x, y, s, i: x * (1 + i / 8),
    "tanh": lambda x, y, s, i: jnp.tanh(x) * y,
    "root": lambda x, y, s, i: jnp.sqrt(x * x + 1),
    "where": lambda x, y, s, i: jnp.where(x > 0.125, x, s),
    "shared where": lambda x, y, s, i: jnp.where(s > 0, x, y),
    "clamp": lambda x, y, s, i: lax.clamp(-0.75, x, 0.75),
    "relu": lambda x, y, s, i: jax.nn.relu(x),
    "integers": lambda x, y, s, i: x + (jnp.full(x.shape, 5 + i) % 3).astype(x.dtype),
    "norm": lambda x, y, s, i: x / jnp.sqrt(jnp.sum(y * y) + 1),
    "max": lambda x, y, s, i: x - jnp.max(y, initial=-1),
    "centre": lambda x, y, s, i: x - y.sum(-1, keepdims=True) if x.ndim else x,
    "product": lambda x, y, s, i: jnp.tanh(x @ y.T) @ x if x.ndim == 2 else y,
    "reshape": lambda x, y, s, i: jnp.sin(x.T.reshape(-1)).reshape(x.shape),
    "reverse": lambda x, y, s, i: jnp.flip(x) + jnp.cumsum(y).reshape(y.shape),
    "zeros": lambda x, y, s, i: jnp.zeros_like(x),
    "frozen": lambda x, y, s, i: lax.stop_gradient(x) * y,
    "same": lambda x, y, s, i: y,
}
formulas = st.sampled_from(sorted(FORMULAS))
maps = st.tuples(st.just("map"), st.lists(formulas, min_size=1, max_size=3))
simple = maps | st.tuples(st.sampled_from(["swap", "norm", "chain", "mirror"]), st.none())
programs = st.recursive(
    st.lists(simple | maps, min_size=2, max_size=5),
    lambda body: st.lists(
        maps | st.tuples(st.sampled_from(["scan", "cond", "jit", "remat"]), body),
        min_size=1,
        max_size=3,
    ),
    max_leaves=3,
)


def run(program, state):
    for operation, argument in program:
        state = apply(operation, argument, state)
    return state


def apply(operation, argument, state):
    (xs, treedef), ys, scalar = jax.tree.flatten(state[0]), jax.tree.leaves(state[1]), state[2]
    if operation == "map":  # leaves take the formulas in turn, as under a mask
        chosen = [FORMULAS[argument[i % len(argument)]] for i in range(len(xs))]
        new = [f(x, y, scalar, i) for i, (f, x, y) in enumerate(zip(chosen, xs, ys))]
    elif operation == "swap":
        return state[1], state[0], scalar
    elif operation == "norm":
        return *state[:2], jnp.sqrt(1 + sum(jnp.sum(x * x) for x in xs)) / 4
    elif operation == "chain":  # each leaf needs the one before it, as a network's layers do
        new = xs[:1]
        for x in xs[1:]:
            new.append(jnp.sin(x + new[-1].sum()))
    elif operation == "mirror":
        new = [other if other.shape == x.shape else x for x, other in zip(xs, xs[::-1])]
    elif operation == "scan":
        return lax.scan(lambda state, _: (run(argument, state), None), state, length=2)[0]
    elif operation == "cond":
        return lax.cond(scalar > 0, lambda state: run(argument, state), lambda state: state, state)
    else:
        wrap = jax.jit if operation == "jit" else jax.checkpoint
        return wrap(lambda state: run(argument, state))(state)
    return treedef.unflatten(new), state[0], scalar


@settings(max_examples=16)
@given(
    programs,
    st.lists(st.sampled_from(SHAPES), min_size=5, max_size=9),
    st.sampled_from([0.5, -0.5]),
    st.sampled_from([1, 8]),
)
def test_values_and_gradients(program, shapes, scalar, most_runs):
    rng = np.random.default_rng(0)
    trees = [
        jax.device_put({f"n{i}": rng.normal(size=s).astype("f4") for i, s in enumerate(shapes)})
        for _ in range(2)
    ]

    def function(first, second, scalar):
        def total(first, scalar):
            result = run(program, (first, second, scalar))
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(result)), result

        return jax.grad(total, (0, 1), has_aux=True)(first, scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrite, "_MOST_RUNS", most_runs)  # so that small trees are gathered too
        ours = tk.jit(function)(*map(tk.fuse, trees), np.float32(scalar))
    assert_agree(ours, jax.jit(function)(*trees, np.float32(scalar)), rtol=1e-3, atol=1e-4)
