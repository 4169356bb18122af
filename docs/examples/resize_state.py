"""Grow a model's vocabulary, remove a middle layer, and resume training with the same optimiser.

Needs optax and orbax-checkpoint. The rules are in resize.toml.
"""

import pathlib
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import treekit as tk

RULES = pathlib.Path(__file__).with_name("resize.toml")
OPTIMISER = optax.adam(1e-2)
WIDTH = 16


class State(NamedTuple):
    params: dict
    optimiser: optax.OptState


def fresh_state(vocabulary, depth):
    first, *keys = jax.random.split(jax.random.key(0), depth + 1)
    params = {
        "embedding": jax.random.normal(first, (vocabulary, WIDTH)) / 4,
        "layers": [
            {"kernel": jax.random.normal(key, (WIDTH, WIDTH)) / 8, "bias": jnp.zeros(WIDTH)}
            for key in keys
        ],
    }
    return State(params, OPTIMISER.init(params))


def loss(params):
    """The model learns to count: each token predicts the next."""
    x = params["embedding"]
    for layer in params["layers"]:
        x = x + jnp.tanh(x @ layer["kernel"] + layer["bias"])
    following = jnp.roll(jnp.arange(len(x)), -1)
    logits = x @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean()


@jax.jit
def train_step(state):
    updates, optimiser = OPTIMISER.update(jax.grad(loss)(state.params), state.optimiser)
    return State(optax.apply_updates(state.params, updates), optimiser)


def train(state, steps):
    before = loss(state.params)
    for _ in range(steps):
        state = train_step(state)
    print(f"In {steps} steps, the loss went from {before:.3f} to {loss(state.params):.3f}.")
    return state


def main(run):
    old = train(fresh_state(vocabulary=12, depth=4), 50)
    tk.checkpoint.save(f"{run}/50", old)
    like = jax.eval_shape(lambda: fresh_state(vocabulary=16, depth=3))
    resized = tk.checkpoint.load(run, like, RULES)
    return old, resized, train(resized, 200)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        main(run)
