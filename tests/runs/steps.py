"""Steps whose outputs are finite, though some hold a masked NaN. Faults are planted in these."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def block(x, w):
    lengths = jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)
    h = x / lengths
    scores = (h @ w["q"]) @ (h @ w["k"]).T
    allowed = jnp.tril(jnp.ones(scores.shape, bool))
    weights = jax.nn.softmax(jnp.where(allowed, scores, -jnp.inf))
    x = x + weights @ h
    hidden = jax.nn.relu(x @ w["up"])
    hidden = jnp.sqrt(hidden + w["floor"])
    return x + hidden @ w["up"].T, None


def transformer_loss(params, ids):
    x = jnp.take(params["embed"], ids, axis=0)
    x, _ = jax.lax.scan(jax.checkpoint(block), x, params["layers"])
    logits = 30 * x @ params["embed"].T
    log_probabilities = jax.nn.log_softmax(logits)
    return -log_probabilities[jnp.arange(5), ids[1:]].mean()


def transformer():
    layers = {"q": normal(3, 8, 4), "k": normal(3, 8, 4) / 2, "up": normal(3, 8, 16) / 4}
    params = {"embed": normal(10, 8), "layers": layers | {"floor": np.float32([1, 0.5, 1])}}
    params["embed"][0] = 0
    optimiser = optax.adam(1e-3, eps=1e-8)

    @jax.jit
    def step(params, state, ids):
        loss, gradients = jax.value_and_grad(transformer_loss)(params, ids)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    return step, params, optimiser.init(params), np.int32([0, 3, 1, 4, 1, 5])


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        depth = jnp.where(x > 0, jnp.log(x), 0.0)  # a harmless NaN
        x = nn.Conv(4, (3, 3))(depth)
        x = nn.LayerNorm(epsilon=1e-5)(x)
        x = nn.softplus(100 * x)
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = x.astype(jnp.float16) * 8
        return nn.Dense(1)(x.reshape(len(x), -1).astype(jnp.float32))[:, 0]


def convolutional():
    images = normal(2, 4, 4, 1)
    images[1] = -1

    def loss(params, images, weights):
        logits = Convolutional().apply(params, images)
        losses = -jax.nn.log_sigmoid(-jnp.abs(logits))
        return (losses * weights).sum() / jnp.maximum(weights.sum(), 1)

    params = Convolutional().init(jax.random.key(0), images)
    return jax.value_and_grad(loss), params, images, np.zeros(2, np.float32)


@jax.custom_vjp
def clip_gradient(x):
    return x


def clip_gradient_backward(_, gradient):
    return (gradient / jnp.maximum(jnp.abs(gradient), 1),)


clip_gradient.defvjp(lambda x: (x, None), clip_gradient_backward)


class Recurrent(eqx.Module):
    cell: eqx.nn.GRUCell

    def __call__(self, xs):
        def step(h, x):
            x = jnp.log1p(jnp.abs(x))
            h = self.cell(x, clip_gradient(h))
            return h, h

        _, states = jax.lax.scan(step, jnp.zeros(4), xs)
        cosines = states[:4, 0] / jnp.abs(states[:4, 0])
        angles = jnp.arccos(0.9 * cosines)
        distances = optax.safe_norm(states[:4] - states[0], 1e-3, axis=-1)
        return angles.sum() + distances.sum()


def recurrent():
    xs = np.abs(normal(6, 3))
    xs[2, 1] = -4
    model = Recurrent(eqx.nn.GRUCell(3, 4, key=jax.random.key(0)))
    return eqx.filter_jit(eqx.filter_value_and_grad(lambda model, xs: model(xs))), model, xs


def solver():
    def solve(points, target):
        kernel = points @ points.T + 9 * jnp.eye(4)
        factor = jnp.linalg.cholesky(kernel)
        start = jnp.sort(jax.scipy.linalg.cho_solve((factor, True), target))

        def refine(state):
            n, x = state
            x = x - x / (5 - n)
            return n + 1, x

        _, x = jax.lax.while_loop(lambda state: state[0] < 4, refine, (0, start))
        spread = jax.lax.cond(
            x[0] < x[-1],
            lambda: jnp.power(x[-1] - x[0], 0.3),
            lambda: jnp.log(-1.0),
        )
        entropy = jax.scipy.special.xlogy(target, target).sum()
        return {"x": x, "spread": spread, "entropy": entropy, "unused": (1 / target)[1:]}

    return solve, normal(4, 2), np.float32([0, 1, 2, 3])
