"""`diff_runs` between two JAX functions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import treekit as tk

pytestmark = pytest.mark.standard_promotion

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32) / 4


def compare(reference, port, x=X, **options):
    return tk.diff_runs(tk.record(reference, x), tk.record(port, x), **options)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.LayerNorm(1e-5, use_bias=False, use_scale=False)(
            linen.Dense(16, use_bias=False, name="up")(x)
        )


class NNX(nnx.Module):
    def __init__(self, epsilon):
        self.up = nnx.Linear(16, 16, kernel_init=lambda *_: jnp.asarray(W), rngs=nnx.Rngs(0))
        self.norm = nnx.LayerNorm(16, epsilon=epsilon, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(self.up(x))


def equinox(epsilon):
    up = eqx.nn.Linear(16, 16, use_bias=False, key=jax.random.key(0))
    up = eqx.tree_at(lambda layer: layer.weight, up, jnp.asarray(W.T))
    return eqx.filter_jit(eqx.filter_vmap(eqx.nn.Sequential([up, eqx.nn.LayerNorm(16, epsilon)])))


@pytest.mark.parametrize("make", [NNX, equinox])
def test_models_of_each_library(make):
    reference = tk.record(jax.jit(Linen().apply), {"params": {"up": {"kernel": W}}}, X)
    assert not tk.diff_runs(reference, tk.record(make(1e-5), X))
    found = tk.diff_runs(reference, tk.record(make(1e-6), X))
    assert found.outputs_agree
    assert "root is 1e-5 in the reference and 1e-6 here" in str(found)
    assert found.lines


def test_an_epsilon_that_is_missing_or_outside_the_root():
    variance = X.var(1, keepdims=True)

    def inside(x):
        return x / jnp.sqrt(x.var(1, keepdims=True) + 1e-5)

    for port in (lambda x: x / x.std(1)[:, None], lambda x: x / (x.std(1)[:, None] + 1e-5)):
        assert "1e-5 in the reference and 0 here" in str(compare(inside, port))
        assert "0 in the reference and 1e-5 here" in str(compare(port, inside))
    assert not compare(inside, lambda x: x * jax.lax.rsqrt(variance + 1e-5))
    assert not compare(lambda x: inside(x) + x.std(1)[0], lambda x: x.std(1)[0] + inside(x))


def test_the_forms_of_gelu_are_told_apart_near_zero():
    def exact(x):
        return x * (1 + jax.lax.erf(x / 2**0.5)) / 2

    found = compare(exact, lambda x: jax.nn.gelu(x), X / 16)
    assert found.outputs_agree
    assert "erf in the reference and tanh here" in str(found)
    assert not compare(exact, lambda x: jax.nn.gelu(x, approximate=False), X / 16)


def test_the_error_ignores_the_order_of_axes():
    found = compare(lambda x: jnp.tanh(x).sum(), lambda x: jnp.tanh(1.001 * x.T).sum(), W)
    assert found.error < 1e-3


def test_the_error_is_that_of_the_first_step_that_differs():
    found = compare(lambda x: jnp.tanh(x @ W) @ W, lambda x: jnp.tanh(1.001 * x @ W) @ W)
    assert found.operation == "dot_general"
    assert found.error == pytest.approx(1e-3, 0.01)
    assert not compare(lambda x: x @ W, lambda x: 1.001 * x @ W, rtol=0.01)


@pytest.mark.parametrize(
    "port",
    [
        lambda x: (jnp.sin(x)[::-1], jnp.cos(x)),
        lambda x: (jnp.cos(x), jnp.sin(x)),
        lambda x: (jnp.sin(x), jnp.cos(x)[1:]),
        lambda x: (jnp.sin(x), jnp.cos(x).at[0, 0].set(jnp.nan)),
        lambda x: (jnp.sin(x), jnp.cos(x).at[0, 0].set(-1e9)),
        lambda x: (jnp.sin(x), x),
    ],
)
def test_outputs_must_agree_in_place(port):
    found = compare(lambda x: (jnp.sin(x), jnp.cos(x)), port)
    assert found
    assert not found.outputs_agree


def test_outputs_may_have_another_layout_and_more_beside_them():
    assert not compare(jnp.sin, lambda x: {"y": jnp.sin(x).T, "steps": jnp.zeros(3)})
    assert not compare(lambda x: x.argmax(1), lambda x: (2 * x).argmax(1))
    assert compare(lambda x: x.argmax(1), lambda x: x.argmin(1)).lines
    assert not compare(lambda x: jnp.fft.ifft(jnp.fft.fft(x)).real, lambda x: x)
    assert compare(jnp.fft.fft, lambda x: jnp.fft.fft(x).conj())


def test_rounding_that_grows_is_not_put_on_a_line():
    def iterate(step):
        return lambda x: jax.lax.fori_loop(0, 60, lambda _, x: step(x), jax.nn.sigmoid(x))

    found = compare(iterate(lambda x: 3.9 * x * (1 - x)), iterate(lambda x: 3.9 * (x * (1 - x))))
    assert found.lines == ()
    assert not found.outputs_agree
    assert "at no one line" in str(found)


def test_a_recording_keeps_its_arguments():
    x = X.copy()
    recorded = tk.record(jnp.sin, x)
    x[:] = 0
    assert not tk.diff_runs(recorded, tk.record(jnp.sin, X))


def test_refusals():
    half = X.astype(jnp.bfloat16)
    with pytest.raises(tk.TreeError, match=r"bfloat16.*\n.*pass rtol"):
        compare(jnp.sin, jnp.sin, half)
    assert not compare(lambda x: jnp.sin(x.astype(float)), jnp.sin, half, rtol=0.01)
    with pytest.raises(tk.TreeError, match=r"tk\.record"):
        tk.diff_runs(jnp.sin, jnp.cos)
    with pytest.raises(tk.TreeError, match="rtol is -1"):
        compare(jnp.sin, jnp.sin, rtol=-1)
    with pytest.raises(tk.TreeError, match="returns no array"):
        compare(jnp.sin, lambda x: None)
    with pytest.raises(tk.TreeError, match="a third of the memory"):
        tk.record(lambda x: jax.lax.scan(lambda x, _: (x @ W, None), x, length=10**9)[0], X)
