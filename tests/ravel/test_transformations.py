import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import export
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.support import JAX_VERSION
from tests.trees import assert_same_leaves, contents

pytestmark = pytest.mark.standard_promotion


def make_tree():
    return {
        "b": jnp.arange(2.0),
        "h": jnp.ones(2, jnp.bfloat16),
        "w": jnp.arange(6.0).reshape(2, 3),
        "x": jnp.array([2.0, 1.0]),  # enough leaves of one size to share a kernel
        "y": jnp.array([[1.0, 3.0]]),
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
        lambda f, tree: jax.jit(jax.grad(total(jax.checkpoint(f))))(tree),
        lambda f, tree: jax.jit(jax.hessian(total(f)))(tree),
    ],
    ids=["jit", "grad", "grad of grad", "jvp", "vmap", "scan", "remat", "hessian"],
)
def test_transformations_agree_with_ravel_pytree(transform):
    tree = make_tree()
    assert_same_leaves(transform(step(tk.ravel), tree), transform(step(ravel_pytree), tree))


def like_leaves(count):
    return tk.Layout([jax.ShapeDtypeStruct((2, 2), "float32")] * count)


def test_the_gradient_of_an_unravel_is_a_concatenation():
    layout, flat = like_leaves(6), jnp.arange(24.0)
    gradient = jax.grad(lambda flat: sum(x.sum() for x in layout(flat)[1:]))
    assert gradient(flat).tolist() == [0] * 4 + [1] * 20
    transposed = jax.linear_transpose(layout, flat)
    assert contents(transposed(layout(flat))[0]) == contents(flat)
    text = str(jax.make_jaxpr(transposed)(layout(flat)))
    assert "pad" not in text
    assert "add" not in text


@pytest.mark.skipif(JAX_VERSION < (0, 10), reason="older versions of XLA share no kernels")
@pytest.mark.cpu
def test_leaves_of_one_shape_share_a_kernel():
    """XLA compiles fusions with the same body once, so no body may hold a leaf's offset."""
    text = jax.jit(like_leaves(40)).lower(jnp.zeros(160)).compile().as_text()
    bodies = re.findall(r"^%(?:fused|wrapped)\S* .*?^}", text, re.DOTALL | re.MULTILINE)
    assert bodies
    assert not any(re.search(r" (constant|slice)\(", body) for body in bodies)


def test_vmap_over_any_axis_and_export():
    layout, rows = like_leaves(5), np.arange(60, dtype=np.float32).reshape(3, 20)
    expected = contents([rows[:, i : i + 4].reshape(3, 2, 2) for i in range(0, 20, 4)])
    assert contents(jax.vmap(layout, in_axes=1)(rows.T)) == expected
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("b, 20"), "float32")
    exported = export.export(jax.jit(layout), platforms=["cpu", "cuda"])(batch)
    assert contents(exported.call(rows)) == expected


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


def test_the_gradient_of_an_integer_is_zero():
    tree = {"n": jnp.int32(3), "w": jnp.ones(2)}
    gradient = jax.grad(lambda tree: tree["w"].sum() * tree["n"], allow_int=True)(tree)
    assert tk.Layout(tree).ravel(gradient).tolist() == [0, 3, 3]


@pytest.mark.slow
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
