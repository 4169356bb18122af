"""Average the parameters of a run's last three Orbax steps.

Needs optax and orbax-checkpoint.
"""

import tempfile

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import treekit as tk

OPTIMISER = optax.adam(0.3)
AVERAGE = tk.checkpoint.Rule(
    {"a": "0.{**p}", "b": "1.{**p}", "c": "2.{**p}"}, "{**p}", compute="(a + b + c) / 3"
)


def loss(params, key):
    x = jax.random.normal(key, (8, 4))
    return jnp.mean((x @ params["dense"]["kernel"] + params["dense"]["bias"] - x[:, :2]) ** 2)


@jax.jit
def train_step(state, key):
    updates, moments = OPTIMISER.update(jax.grad(loss)(state["params"], key), state["moments"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}


def train(run):
    params = {"dense": {"kernel": jnp.zeros((4, 2)), "bias": jnp.zeros(2)}}
    state = {"params": params, "moments": OPTIMISER.init(params)}
    with ocp.CheckpointManager(run) as manager:
        for step in range(1, 31):
            state = train_step(state, jax.random.key(step))
            if step % 10 == 0:
                manager.save(step, args=ocp.args.StandardSave(state))
    return state


def main(run):
    state = train(run)
    steps = [tk.checkpoint.open(f"{run}/{step}", at="params") for step in (10, 20, 30)]
    average = tk.checkpoint.load(steps, state["params"], AVERAGE)
    print(tk.describe(average, stats=True))
    return average


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        main(run)
