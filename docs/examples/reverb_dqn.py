"""A DQN learns Catch. Its observations are dataclasses, in the environment and out of replay."""

import dm_env
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import reverb
from dm_env import specs
from flax import struct

import treekit as tk

ROWS, COLUMNS, ACTIONS = 6, 5, 3
EPISODES, WARM_UP, BATCH_SIZE, DISCOUNT, EXPLORATION = 300, 20, 64, 0.9, 0.3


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


def q_values(network, observation):
    row, column = observation.ball
    parts = [(row, ROWS), (column, COLUMNS), (observation.paddle, COLUMNS)]
    return network(jnp.concatenate([jax.nn.one_hot(*part) for part in parts]))


@eqx.filter_jit
def best_action(network, observation):
    return q_values(network, observation).argmax()


def td_error(network, target, step):
    future = q_values(target, step.next_observation).max()
    value = q_values(network, step.observation)[step.action]
    return step.reward + DISCOUNT * step.discount * future - value


optimizer = optax.adam(3e-3)


@eqx.filter_jit
def learn(network, target, state, batch):
    def loss(network):
        errors = jax.vmap(lambda step: td_error(network, target, step))(batch)
        return jnp.mean(errors**2)

    updates, state = optimizer.update(eqx.filter_grad(loss)(network), state)
    return eqx.apply_updates(network, updates), state


def play(env, network, exploration, random):
    """The transitions of one episode."""
    before = env.reset()
    while not before.last():
        explore = random.random() < exploration
        action = int(
            random.integers(ACTIONS) if explore else best_action(network, before.observation)
        )
        after = env.step(action)
        yield Transition(
            before.observation, action, after.reward, after.discount, after.observation
        )
        before = after


def mean_return(network, episodes=100):
    env, random = Catch(seed=1), np.random.default_rng(1)
    return sum(s.reward for _ in range(episodes) for s in play(env, network, 0, random)) / episodes


def main():
    env, random = Catch(seed=0), np.random.default_rng(0)
    spec = env.observation_spec()
    codec = tk.Codec(Transition(spec, env.action_spec(), 0.0, 0.0, spec))
    table = reverb.Table(
        "replay",
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=10_000,
        rate_limiter=reverb.rate_limiters.MinSize(BATCH_SIZE),
        signature=tk.reverb.signature(codec),
    )
    server = reverb.Server([table])
    client = server.localhost_client()

    network = eqx.nn.MLP(ROWS + 2 * COLUMNS, ACTIONS, 64, depth=2, key=jax.random.key(0))
    state = optimizer.init(eqx.filter(network, eqx.is_array))
    print(f"mean return before: {mean_return(network):.2f}")
    samples = tk.reverb.batches(client, "replay", codec, BATCH_SIZE, timeout=60)
    with tk.reverb.Writer(client, "replay", codec, timeout=60) as writer:
        for episode in range(EPISODES):
            if episode % 10 == 0:
                target = network
            for transition in play(env, network, EXPLORATION, random):
                writer.append(transition)
                if episode >= WARM_UP:
                    network, state = learn(network, target, state, next(samples).data)
            writer.end_episode()
    print(f"mean return after: {mean_return(network):.2f}")
    server.stop()


if __name__ == "__main__":
    main()
