"""Real models train to the same loss, with steps that were written for the plain tree."""

import contextlib

import equinox as eqx
import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import treekit as tk

pytestmark = pytest.mark.standard_promotion
X = np.random.default_rng(0).normal(size=(8, 2)).astype("f4")
OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.lamb(0.05, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
)


def error(outputs):
    return jnp.mean((outputs - X[:, :1] * 3) ** 2)


def linen_model(fuse):
    model = linen.Sequential([linen.Dense(4), linen.LayerNorm(), linen.gelu, linen.Dense(1)])
    params = jax.jit(model.init)(jax.random.key(0), X)["params"]

    def step(state):
        loss, grads = jax.value_and_grad(lambda p: error(state.apply_fn({"params": p}, X)))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    return TrainState.create(apply_fn=model.apply, params=fuse(params), tx=OPTIMISER), step


def nnx_model(fuse):
    rngs = nnx.Rngs(0)
    # A bias before the norm would have only rounding for a gradient, which LAMB would scale up.
    first = nnx.Linear(2, 4, use_bias=False, rngs=rngs)
    layers = first, nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(4, 1, rngs=rngs))
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graphdef, params, jax.tree.map(lambda x: x, rest))
        return error(model(X)), nnx.split(model, nnx.Param, ...)[2]

    def step(carry):
        params, rest, state = carry
        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params, rest)
        updates, state = OPTIMISER.update(grads, state, params)
        return (optax.apply_updates(params, updates), rest, state), value

    params = fuse(params)
    return (params, rest, OPTIMISER.init(params)), step


def equinox_model(fuse):
    model = fuse(eqx.nn.MLP(2, 1, 4, 2, jnp.tanh, key=jax.random.key(0)))
    optimiser = optax.adam(0.05)

    def step(carry):
        model, state = carry
        value, grads = eqx.filter_value_and_grad(lambda model: error(jax.vmap(model)(X)))(model)
        updates, state = optimiser.update(grads, state)
        return (eqx.apply_updates(model, updates), state), value

    return (model, optimiser.init(eqx.filter(model, eqx.is_array))), step


def losses(carry, step):
    found = []
    for _ in range(12):
        carry, value = step(carry)
        found.append(float(value))
    return found


@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model])
def test_a_model_trains_as_its_tree_does(make):
    carry, step = make(lambda tree: tree)
    expected = losses(carry, eqx.filter_jit(step))
    assert expected[-1] < 0.8 * expected[0]
    carry, step = make(tk.fuse)
    assert losses(carry, tk.jit(step, donate_argnums=0)) == pytest.approx(expected, rel=1e-4)


def test_nnx_state_that_is_not_fused_may_change():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def step(params, rest):
        model = nnx.merge(graphdef, params, rest)
        return model(X), nnx.split(model, nnx.Param, ...)[2]

    expected, run = jax.jit(step)(params, rest), tk.jit(step)
    for found in (run(tk.fuse(params), rest), run(params, rest=rest)):
        tk.assert_same(found, expected, rtol=1e-5)


def test_a_step_that_flax_refuses_leaves_a_closed_over_model_whole():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    expected, apply = model(X), nnx.jit(lambda model, x: model(x))
    with contextlib.suppress(flax.errors.TraceContextError):  # Flax 0.10 lets it pass.
        tk.jit(lambda fused: apply(model, fused[0]))(tk.fuse([X, X]))
    np.testing.assert_array_equal(model(X), expected)
