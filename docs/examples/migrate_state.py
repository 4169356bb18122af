"""Resume training, optimiser included, after a field is renamed and the head is replaced.

Needs equinox and optax. The rule is in migrate.toml.
"""

import pathlib
import tempfile
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import treekit as tk

RULES = pathlib.Path(__file__).with_name("migrate.toml")
OPTIMISER = optax.adam(1e-2)


class OldModel(eqx.Module):
    backbone: eqx.nn.MLP
    head: eqx.nn.Linear

    def __call__(self, x):
        return self.head(self.backbone(x))


class NewModel(eqx.Module):
    encoder: eqx.nn.MLP
    head: eqx.nn.Linear

    def __call__(self, x):
        return self.head(self.encoder(x))


class State(NamedTuple):
    model: eqx.Module
    optimiser: optax.OptState
    key: jax.Array
    step: jax.Array


def fresh_state(cls, outputs, seed):
    body, head, data = jax.random.split(jax.random.key(seed), 3)
    model = cls(eqx.nn.MLP(4, 16, 32, 1, key=body), eqx.nn.Linear(16, outputs, key=head))
    return State(model, OPTIMISER.init(eqx.filter(model, eqx.is_array)), data, jnp.int32(0))


@eqx.filter_jit
def train_step(state):
    key, batch_key = jax.random.split(state.key)
    x = jax.random.normal(batch_key, (64, 4))
    y = jnp.sin(x[:, : state.model.head.out_features])
    loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - y) ** 2))(
        state.model
    )
    updates, optimiser = OPTIMISER.update(grads, state.optimiser)
    return State(eqx.apply_updates(state.model, updates), optimiser, key, state.step + 1), loss


def train(state, steps):
    losses = []
    for _ in range(steps):
        state, loss = train_step(state)
        losses.append(float(loss))
    print(f"step {state.step}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return state, losses


def migrate(run, like):
    # The new head, and the optimiser's moments for it, stay as `like` has them.
    return tk.checkpoint.load(run, like, rules=RULES, keep="**.head")


def main():
    old, _ = train(fresh_state(OldModel, outputs=2, seed=0), 100)
    with tempfile.TemporaryDirectory() as run:
        tk.checkpoint.save(f"{run}/{old.step}", old)
        migrated = migrate(run, fresh_state(NewModel, outputs=3, seed=1))
    return old, migrated, *train(migrated, 100)


if __name__ == "__main__":
    main()
