"""REINFORCE learns to cross a grid, from whole episodes that go through a reverb queue.

Only an episode's last step earns a reward, so the learner needs every episode to its end. Episodes
have 1 to 60 steps. They come back as `Ragged` arrays, with no padding and no mask.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import reverb
from flax import struct

import treekit as tk

SIZE, TIME_LIMIT, GOAL = 6, 60, (4, 3)
MOVES = np.int32([[1, 0], [-1, 0], [0, 1], [0, -1]])
UPDATES, EPISODES_PER_UPDATE, DISCOUNT = 60, 16, 0.9


@struct.dataclass
class Step:
    position: np.ndarray  # row and column
    action: int
    reward: float


def logits(network, position):
    return network(jax.nn.one_hot(position, SIZE).ravel())


@eqx.filter_jit
def policy_of(network):
    """The probability of each action in each cell, so that acting needs only NumPy."""
    cells = jnp.indices((SIZE, SIZE)).reshape(2, -1).T
    return jax.nn.softmax(jax.vmap(lambda cell: logits(network, cell))(cells))


def play(policy, random):
    """The steps of one episode, which starts anywhere and ends at the goal or the time limit."""
    position = random.integers(SIZE, size=2, dtype=np.int32)
    for _ in range(TIME_LIMIT):
        action = int(random.choice(len(MOVES), p=policy[position[0] * SIZE + position[1]]))
        following = np.clip(position + MOVES[action], 0, SIZE - 1)
        arrived = tuple(following) == GOAL
        yield Step(position, action, float(arrived))
        if arrived:
            return
        position = following


def discount(later, reward):
    total = reward + DISCOUNT * later
    return total, total


def loss(network, batch):
    """`batch` is a `Step` whose fields are `Ragged`, with a row for each episode."""
    _, returns = batch.reward.scan(discount, 0.0, reverse=True)
    advantages = returns - returns.mean(axis=None)
    # The fields have the same lengths. `with_values` says so, which spares a check under jit.
    positions = returns.with_values(batch.position.values)
    actions = returns.with_values(batch.action.values)
    log_probabilities = positions.map(
        lambda position, action: jax.nn.log_softmax(logits(network, position))[action], actions
    )
    return -(log_probabilities * advantages).sum(axis=1).mean()


optimizer = optax.adam(1e-2)


@eqx.filter_jit
def learn(network, state, batch):
    print(f"compiling for a capacity of {len(batch.reward.values)} steps")
    updates, state = optimizer.update(eqx.filter_grad(loss)(network, batch), state)
    return eqx.apply_updates(network, updates), state


def mean_length(network, episodes=200):
    policy, random = np.asarray(policy_of(network)), np.random.default_rng(1)
    return sum(1 for _ in range(episodes) for _ in play(policy, random)) / episodes


def main():
    codec = tk.Codec(Step(np.zeros(2, np.int32), 0, 0.0))
    signature = tk.reverb.signature(codec, length="episode")
    server = reverb.Server([reverb.Table.queue("episodes", 100, signature=signature)])
    client = server.localhost_client()

    random = np.random.default_rng(0)
    network = eqx.nn.MLP(2 * SIZE, len(MOVES), 32, depth=1, key=jax.random.key(0))
    state = optimizer.init(eqx.filter(network, eqx.is_array))
    print(f"mean length before: {mean_length(network):.1f}")
    samples = tk.reverb.batches(client, "episodes", codec, EPISODES_PER_UPDATE, timeout=60)
    with tk.reverb.Writer(client, "episodes", codec, length="episode", timeout=60) as writer:
        for _ in range(UPDATES):
            policy = np.asarray(policy_of(network))
            for _ in range(EPISODES_PER_UPDATE):
                for step in play(policy, random):
                    writer.append(step)
                writer.end_episode()
            network, state = learn(network, state, next(samples).data)
    print(f"mean length after: {mean_length(network):.1f}")
    server.stop()


if __name__ == "__main__":
    main()
