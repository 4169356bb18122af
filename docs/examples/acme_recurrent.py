"""An Acme actor stores its LSTM's state in the extras, and a learner resumes from it."""

import acme_repairs  # noqa: F401

# isort: split
import acme
import dm_env
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import reverb
from acme.adders import reverb as adders
from acme.datasets import make_reverb_dataset
from acme.utils.loggers import NoOpLogger
from dm_env import specs
from flax import struct

import treekit as tk

WIDTH, LENGTH, PERIOD, EPISODE_STEPS = 8, 4, 2, 9


@struct.dataclass
class Observation:
    position: np.ndarray
    goal: np.ndarray


@struct.dataclass
class Memory:
    hidden: jax.Array
    cell: jax.Array
    key: jax.Array  # a typed PRNG key, which reverb alone refuses


class Corridor(dm_env.Environment):
    """Step left or right. The goal is shown only at the start."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def reset(self):
        self.time, self.position, self.goal = 0, 0, self.random.choice([-3, 3])
        return dm_env.restart(Observation(np.float32(0), np.float32(self.goal)))

    def step(self, action):
        self.time += 1
        self.position += 2 * int(action) - 1
        make = dm_env.termination if self.time == EPISODE_STEPS else dm_env.transition
        observation = Observation(np.float32(self.position), np.float32(0))
        return make(float(self.position == self.goal), observation)

    def observation_spec(self):
        return Observation(specs.Array((), np.float32), specs.BoundedArray((), np.float32, -3, 3))

    def action_spec(self):
        return specs.DiscreteArray(2)


lstm = eqx.nn.LSTMCell(2, WIDTH, key=jax.random.key(0))


def blank_memory(seed):
    return Memory(jnp.zeros(WIDTH), jnp.zeros(WIDTH), jax.random.key(seed))


@jax.jit
def policy(memory, observation):
    inputs = jnp.stack([observation.position, observation.goal])
    hidden, cell = lstm(inputs, (memory.hidden, memory.cell))
    key, draw = jax.random.split(memory.key)
    return Memory(hidden, cell, key), jax.random.categorical(draw, hidden[:2])


class RecurrentActor(acme.Actor):
    def __init__(self, adder):
        self.adder, self.episodes = adder, 0

    def observe_first(self, timestep):
        self.memory, self.episodes = blank_memory(self.episodes), self.episodes + 1
        self.adder.add_first(timestep)

    def select_action(self, observation):
        self.memory_before = self.memory
        self.memory, action = policy(self.memory, observation)
        return action

    def observe(self, action, next_timestep):
        self.adder.add(action, next_timestep, extras=self.memory_before)

    def update(self, wait=False):
        pass


@jax.vmap
def unroll(sequence):
    """The actions of a sequence, made again from the memory stored with its first step."""
    start = jax.tree.map(lambda leaf: leaf[0], sequence.extras)
    return jax.lax.scan(policy, start, sequence.observation)[1]


def main():
    env = Corridor()
    adapter = tk.acme.Adapter(env.observation_spec(), env.action_spec(), extras=blank_memory(0))
    spec = acme.make_environment_spec(adapter.environment(env))
    table = reverb.Table(
        adders.DEFAULT_PRIORITY_TABLE,
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=1000,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature=adders.SequenceAdder.signature(spec, adapter.extras_spec, LENGTH),
    )
    server = reverb.Server([table])
    client = server.localhost_client()

    actor = RecurrentActor(adapter.adder(adders.SequenceAdder(client, LENGTH, PERIOD)))
    acme.EnvironmentLoop(env, actor, logger=NoOpLogger()).run(num_episodes=10)

    dataset = make_reverb_dataset(client.server_address, batch_size=32, num_parallel_calls=1)
    batch = adapter.decode(next(dataset.as_numpy_iterator()).data)
    print(f"extras: {type(batch.extras).__name__}, hidden {batch.extras.hidden.shape}")

    acted = batch.discount > 0  # leaves out the zeros with which Acme ends an episode
    agree = np.asarray(unroll(batch)) == batch.action
    print(f"actions made again from the stored memory: {agree[acted].mean():.0%}")
    server.stop()


if __name__ == "__main__":
    main()
