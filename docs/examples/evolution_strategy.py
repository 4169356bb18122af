"""An evolution strategy trains a Flax pole-balancing policy from a [population, size] matrix."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import treekit as tk

POPULATION, GENERATIONS, NOISE, LEARNING_RATE, STEPS = 128, 60, 0.1, 0.05, 200


class Policy(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.tanh(nn.Dense(1)(nn.tanh(nn.Dense(16)(observation))))[0]


def cart_pole(state, force):
    """20 ms of a 1 m pole of 0.1 kg on a cart of 1 kg."""
    _, speed, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (force + 0.05 * spin**2 * sin) / 1.1
    torque = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
    return state + 0.02 * jnp.array([speed, push - 0.05 * torque * cos / 1.1, spin, torque])


def steps_upright(params, start):
    def step(carry, _):
        state, upright = carry
        state = cart_pole(state, 10 * Policy().apply(params, state))
        upright &= (jnp.abs(state[0]) < 2.4) & (jnp.abs(state[2]) < 0.21)
        return (state, upright), upright

    return jax.lax.scan(step, (start, jnp.array(True)), length=STEPS)[1].sum()


@jax.jit
def fitness(params, key):
    starts = jax.random.uniform(key, (8, 4), minval=-0.05, maxval=0.05)
    return jax.vmap(steps_upright, (None, 0))(params, starts).mean()


population_fitness = jax.jit(jax.vmap(fitness, (0, None)))
init_key, test_key, *keys = jax.random.split(jax.random.key(0), GENERATIONS + 2)
mean, layout = tk.ravel(Policy().init(init_key, jnp.zeros(4)))
print(f"before: {fitness(layout(mean), test_key):.0f} of {STEPS} steps")

for noise_key, start_key in map(jax.random.split, keys):
    noise = jax.random.normal(noise_key, (POPULATION // 2, layout.size))
    noise = jnp.concatenate([noise, -noise])
    population = layout(mean + NOISE * noise)  # one call; every leaf gains a leading axis
    scores = population_fitness(population, start_key)
    advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
    mean += LEARNING_RATE / (POPULATION * NOISE) * advantages @ noise

print(f"after: {fitness(layout(mean), test_key):.0f} of {STEPS} steps")
