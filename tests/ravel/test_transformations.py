import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.trees import assert_same_leaves, contents

pytestmark = pytest.mark.standard_promotion


def make_tree():
    return {
        "b": jnp.arange(2.0),
        "h": jnp.ones(2, jnp.bfloat16),
        "w": jnp.arange(6.0).reshape(2, 3),
    }


def step(ravel):
    def function(tree):
        flat, unravel = ravel(tree)
        return unravel(flat * flat[::-1] + jnp.arange(flat.size))

    return function


def total(function):
    return lambda tree: sum((x.astype(float) ** 2).sum() for x in function(tree).values())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, tree: jax.jit(f)(tree),
        lambda f, tree: jax.grad(total(f))(tree),
        lambda f, tree: jax.jit(jax.grad(total(jax.grad(total(f)))))(tree),
        lambda f, tree: jax.jvp(f, (tree,), (tree,)),
        lambda f, tree: jax.vmap(f)(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), tree)),
        lambda f, tree: jax.lax.scan(lambda carry, _: (f(carry), None), tree, length=2),
    ],
    ids=["jit", "grad", "grad of grad", "jvp", "vmap", "scan"],
)
def test_transformations_agree_with_ravel_pytree(transform):
    tree = make_tree()
    assert_same_leaves(transform(step(tk.ravel), tree), transform(step(ravel_pytree), tree))


def test_a_layout_passes_into_and_out_of_jit():
    tree, traces = make_tree(), []
    flat, layout = jax.jit(tk.ravel)(tree)
    assert jax.tree.leaves(layout) == []
    assert layout == tk.Layout(tree)

    @jax.jit
    def unravel(layout, flat):
        traces.append(1)
        return layout(flat)

    for twin in (layout, tk.Layout(tree)):
        assert_same_leaves(unravel(twin, flat), tree)
    assert traces == [1]


def test_concrete_values_inside_a_trace(strategy):
    tree = {"n": jnp.arange(3), "w": jnp.ones(5), "host": np.ones(2), "rate": 0.5}
    flat, layout = tk.ravel(tree)
    with jax.checking_leaks():
        inside = jax.jit(lambda: (layout.ravel(tree), layout(flat), layout(np.asarray(flat))))()
    assert contents(inside[0]) == contents(flat)
    assert contents(inside[1]["n"]) == contents(inside[2]["n"]) == contents(layout(flat)["n"])
    big = jnp.full(3, 2**24 + 1)
    with pytest.raises(tk.TreeError, match="n: the int32 value 16777217"):
        jax.jit(lambda w: layout.ravel(tree | {"w": w, "n": big}))(tree["w"])


def test_under_a_trace_promotion_warns_once_at_the_callers_line():
    tree = {"count": jnp.int32(1), "w": jnp.ones(2)}
    layout = tk.Layout(tree)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.jit(lambda tree: layout.ravel(tree))(tree)
        jax.jit(lambda tree: tk.ravel(tree, dtype=jnp.float32))(tree)
        jax.jit(lambda tree: tk.ravel(tree))({"other": tree["count"], "w": tree["w"]})
    assert [(w.filename, str(w.message).split(" of ")[1][:5]) for w in caught] == [
        (__file__, "count"),
        (__file__, "other"),
    ]


def test_the_gradient_of_an_integer_is_zero():
    tree = {"n": jnp.int32(3), "w": jnp.ones(2)}
    gradient = jax.grad(lambda tree: tree["w"].sum() * tree["n"], allow_int=True)(tree)
    assert tk.Layout(tree).ravel(gradient).tolist() == [0, 3, 3]


def test_lbfgs_trains_an_equinox_model():
    model = eqx.nn.MLP(1, 1, 16, 1, activation=jnp.tanh, key=jax.random.key(0))
    x = jnp.linspace(-2, 2, 32)[:, None]
    start, layout = tk.ravel(model, where=tk.is_inexact_array)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(model):
        return jnp.mean((jax.vmap(model)(x) - jnp.sin(2 * x)) ** 2)

    def objective(vector):
        value, gradient = loss(layout(vector))
        return float(value), np.asarray(layout.ravel(gradient), np.float64)

    result = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B")
    assert loss(layout(result.x))[0] < loss(model)[0] / 100
