"""A DQN learns Catch from two actors, each in a process of its own.

Observations are dataclasses, in the environment and out of replay. The weights go back to the
actors through a table too. Name the server's interpreter, unless this one has dm-reverb:

    python reverb_dqn.py .venv-reverb/bin/python
"""

import multiprocessing
import sys

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
import optax
from dm_env import specs
from flax import nnx, struct

import treekit as tk

ROWS, COLUMNS, ACTIONS = 6, 5, 3
ACTORS, EPISODES, BATCH_SIZE, DISCOUNT, EXPLORATION = 2, 150, 64, 0.9, 0.3


@struct.dataclass
class Observation:
    ball: np.ndarray  # row and column
    paddle: np.ndarray  # column


@struct.dataclass
class Transition:
    observation: Observation
    action: int
    reward: float
    discount: float
    next_observation: Observation


class Catch(dm_env.Environment):
    """A ball falls down a column. Moving the paddle under it earns 1, and missing it -1."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def reset(self):
        self.row, self.column, self.paddle = 0, self.random.integers(COLUMNS), COLUMNS // 2
        return dm_env.restart(self.observe())

    def step(self, action):
        self.paddle = np.clip(self.paddle + action - 1, 0, COLUMNS - 1)
        self.row += 1
        if self.row < ROWS - 1:
            return dm_env.transition(0.0, self.observe())
        return dm_env.termination(1.0 if self.paddle == self.column else -1.0, self.observe())

    def observe(self):
        return Observation(np.int32([self.row, self.column]), np.int32(self.paddle))

    def observation_spec(self):
        ball = specs.BoundedArray((2,), np.int32, 0, [ROWS - 1, COLUMNS - 1])
        return Observation(ball, specs.DiscreteArray(COLUMNS))

    def action_spec(self):
        return specs.DiscreteArray(ACTIONS)


class QNetwork(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(ROWS + 2 * COLUMNS, 64, rngs=rngs)
        self.second = nnx.Linear(64, 64, rngs=rngs)
        self.head = nnx.Linear(64, ACTIONS, rngs=rngs)

    def __call__(self, observation):
        row, column = observation.ball
        parts = [(row, ROWS), (column, COLUMNS), (observation.paddle, COLUMNS)]
        x = jnp.concatenate([jax.nn.one_hot(*part) for part in parts])
        return self.head(nnx.relu(self.second(nnx.relu(self.first(x)))))


# Each process makes the same codecs for itself.
GRAPH, FIRST_WEIGHTS = nnx.split(QNetwork(nnx.Rngs(0)))
WEIGHTS = tk.Codec(FIRST_WEIGHTS)
SPEC = Catch(seed=0).observation_spec()
TRANSITION = tk.Codec(Transition(SPEC, Catch(seed=0).action_spec(), 0.0, 0.0, SPEC))
optimizer = optax.adam(3e-3)


@jax.jit
def best_action(weights, observation):
    return nnx.merge(GRAPH, weights)(observation).argmax()


def td_error(weights, target, step):
    future = nnx.merge(GRAPH, target)(step.next_observation).max()
    value = nnx.merge(GRAPH, weights)(step.observation)[step.action]
    return step.reward + DISCOUNT * step.discount * future - value


@jax.jit
def learn(weights, target, state, batch):
    def loss(weights):
        errors = jax.vmap(lambda step: td_error(weights, target, step))(batch)
        return jnp.mean(errors**2)

    updates, state = optimizer.update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, updates), state


def play(env, weights, exploration, random):
    """The transitions of one episode."""
    before = env.reset()
    while not before.last():
        explore = random.random() < exploration
        action = int(
            random.integers(ACTIONS) if explore else best_action(weights, before.observation)
        )
        after = env.step(action)
        yield Transition(
            before.observation, action, after.reward, after.discount, after.observation
        )
        before = after


def mean_return(weights, episodes=100):
    env, random = Catch(seed=1), np.random.default_rng(1)
    return sum(s.reward for _ in range(episodes) for s in play(env, weights, 0, random)) / episodes


def act(client, seed):
    env, random = Catch(seed), np.random.default_rng(seed)
    newest = tk.reverb.batches(client, "weights", WEIGHTS, batch_size=1, timeout=120)
    with tk.reverb.Writer(client, "replay", TRANSITION, timeout=120) as writer:
        for _ in range(EPISODES):
            (weights,) = tk.unstack(next(newest).data)
            for transition in play(env, weights, EXPLORATION, random):
                writer.append(transition)
            writer.end_episode()


def train(client):
    weights, state = FIRST_WEIGHTS, optimizer.init(FIRST_WEIGHTS)
    samples = tk.reverb.batches(client, "replay", TRANSITION, BATCH_SIZE, timeout=120)
    with tk.reverb.Writer(client, "weights", WEIGHTS, timeout=120) as publisher:
        for update in range(ACTORS * EPISODES * (ROWS - 1)):
            if update % 50 == 0:
                target = weights
                publisher.append(weights)
            weights, state = learn(weights, target, state, next(samples).data)
    return weights


def main(python=None):
    tables = [
        # One update for each step that is played, however fast either side is.
        tk.reverb.Table("replay", TRANSITION, 10_000, min_size=100, samples_per_insert=BATCH_SIZE),
        tk.reverb.Table("weights", WEIGHTS, max_size=1),
    ]
    print(f"mean return before: {mean_return(FIRST_WEIGHTS):.2f}")
    spawn = multiprocessing.get_context("spawn")  # JAX doesn't survive a fork.
    with tk.reverb.Server(tables, python) as server, spawn.Pool(ACTORS) as pool:
        client = tk.reverb.Client(server.address)
        actors = pool.starmap_async(act, [(client, seed) for seed in range(ACTORS)])
        weights = train(client)
        actors.get()
    print(f"mean return after: {mean_return(weights):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
