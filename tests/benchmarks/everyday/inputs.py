"""The trees that the rows share. Each is made once."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx, struct

LAYERS, WIDTH, HEADS = 12, 32, 4


@struct.dataclass
class Step:
    observation: dict
    action: object
    reward: object
    discount: object
    done: object
    state: tuple


def make_step(rng, array=np.asarray, scalar=None):
    """A step of ten leaves. `scalar` makes its reward, discount and flag."""
    scalar = scalar or array

    def floats(*shape):
        return array(rng.random(shape, np.float32))

    return Step(
        observation={"position": floats(3), "velocity": floats(3), "lidar": floats(16)},
        action=floats(2),
        reward=scalar(np.float32(rng.random())),
        discount=scalar(np.float32(1)),
        done=scalar(np.False_),
        state=(floats(32), floats(32), array(np.int32(0))),
    )


@functools.cache
def step():
    return make_step(np.random.default_rng(0))


@functools.cache
def jax_step():
    return make_step(np.random.default_rng(0), jax.device_put)


@functools.cache
def scalar_step():
    return make_step(np.random.default_rng(0), scalar=np.generic.item)


def _with_adam(model, params):
    return {"model": model, "opt_state": jax.jit(optax.adamw(1e-3).init)(params)}


@functools.cache
def linen_state():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x += linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm()(x))
            return x + linen.Dense(WIDTH)(linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x))))

    model = linen.Sequential([Block() for _ in range(LAYERS)])
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((2, WIDTH)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: jax.device_put(rng.random(x.shape, np.float32)), shapes)
    return _with_adam(params, params)


@functools.cache
def nnx_state():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
            self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
            self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
    return _with_adam(model, nnx.state(model, nnx.Param))


@functools.cache
def equinox_state():
    class Block(eqx.Module):
        norms: tuple
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP

    def block(key):
        norms = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
        return Block(norms, attention, eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, key=key))

    model = [block(key) for key in jax.random.split(jax.random.key(0), LAYERS)]
    return _with_adam(model, eqx.filter(model, eqx.is_inexact_array))


def make_leaves(count):
    def layer():
        kernel, bias, *norm = np.ones((5, 2), np.float32)
        return {"kernel": kernel, "bias": bias, "norm": tuple(norm)}

    return {f"block{i}": [layer(), layer()] for i in range(count // 10)}


@functools.cache
def leaves_100k():
    return make_leaves(100_000)


@functools.cache
def numpy_100mb():
    rng = np.random.default_rng(0)
    return {
        f"layer{i}": {
            "kernel": rng.standard_normal((1024, 2048), np.float32),
            "bias": rng.standard_normal(2048, np.float32),
        }
        for i in range(12)
    }


@functools.cache
def jax_100mb():
    return jax.device_put(numpy_100mb())


MODELS = (linen_state, nnx_state, equinox_state)
TREES = (step, *MODELS, leaves_100k)
