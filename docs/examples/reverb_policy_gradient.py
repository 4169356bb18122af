"""REINFORCE learns to cross a grid, from whole episodes that go through a reverb queue.

Only an episode's last step earns a reward, so the learner needs every episode to its end. Episodes
have 1 to 60 steps. They come back as `Ragged` arrays, with no padding and no mask.

Two actors play, each in a process of its own. Name the server's interpreter, unless this one has
dm-reverb:

    python reverb_policy_gradient.py .venv-reverb/bin/python
"""

import multiprocessing
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct

import treekit as tk

SIZE, TIME_LIMIT, GOAL = 6, 60, (4, 3)
MOVES = np.int32([[1, 0], [-1, 0], [0, 1], [0, -1]])
UPDATES, ACTORS, EPISODES_PER_ACTOR, DISCOUNT = 60, 2, 8, 0.9


@struct.dataclass
class Step:
    position: np.ndarray  # row and column
    action: int
    reward: float


class Policy(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(2 * SIZE, 32, rngs=rngs)
        self.head = nnx.Linear(32, len(MOVES), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, position):
        return self.head(nnx.relu(self.hidden(jax.nn.one_hot(position, SIZE).ravel())))


# Each process makes the same codecs for itself.
GRAPH, FIRST_WEIGHTS = nnx.split(Policy(nnx.Rngs(0)))
WEIGHTS, STEP = tk.Codec(FIRST_WEIGHTS), tk.Codec(Step(np.zeros(2, np.int32), 0, 0.0))


def logits(weights, position):
    return nnx.merge(GRAPH, weights)(position)


@jax.jit
def policy_of(weights):
    """The probability of each action in each cell, so that acting needs only NumPy."""
    cells = jnp.indices((SIZE, SIZE)).reshape(2, -1).T
    return jax.nn.softmax(jax.vmap(lambda cell: logits(weights, cell))(cells))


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


def loss(weights, batch):
    """`batch` is a `Step` whose fields are `Ragged`, with a row for each episode."""
    _, returns = batch.reward.scan(discount, 0.0, reverse=True)
    advantages = returns - returns.mean(axis=None)
    # The fields have the same lengths. `with_values` says so, which spares a check under jit.
    positions = returns.with_values(batch.position.values)
    actions = returns.with_values(batch.action.values)
    log_probabilities = positions.map(
        lambda position, action: jax.nn.log_softmax(logits(weights, position))[action], actions
    )
    return -(log_probabilities * advantages).sum(axis=1).mean()


optimizer = optax.adam(1e-2)


@jax.jit
def learn(weights, state, batch):
    print(f"compiling for a capacity of {len(batch.reward.values)} steps")
    updates, state = optimizer.update(jax.grad(loss)(weights, batch), state)
    return optax.apply_updates(weights, updates), state


def mean_length(weights, episodes=200):
    policy, random = np.asarray(policy_of(weights)), np.random.default_rng(1)
    return sum(1 for _ in range(episodes) for _ in play(policy, random)) / episodes


def act(client, seed):
    random = np.random.default_rng(seed)
    published = tk.reverb.batches(client, "weights", WEIGHTS, batch_size=1, timeout=120)
    with tk.reverb.Writer(client, "episodes", STEP, length="episode", timeout=120) as writer:
        for _ in range(UPDATES):
            (weights,) = tk.unstack(next(published).data)
            policy = np.asarray(policy_of(weights))
            for _ in range(EPISODES_PER_ACTOR):
                for step in play(policy, random):
                    writer.append(step)
                writer.end_episode()


def train(client):
    weights, state = FIRST_WEIGHTS, optimizer.init(FIRST_WEIGHTS)
    samples = tk.reverb.batches(client, "episodes", STEP, ACTORS * EPISODES_PER_ACTOR, timeout=120)
    with tk.reverb.Writer(client, "weights", WEIGHTS, timeout=120) as publisher:
        for _ in range(UPDATES):
            publisher.append(weights)
            weights, state = learn(weights, state, next(samples).data)
    return weights


def main(python=None):
    tables = [
        tk.reverb.Table("episodes", STEP, 100, sampler="fifo", length="episode"),
        # Each version of the weights is taken twice, so every episode is played on the newest.
        tk.reverb.Table("weights", WEIGHTS, 1, sampler="fifo", max_times_sampled=ACTORS),
    ]
    print(f"mean length before: {mean_length(FIRST_WEIGHTS):.1f}")
    spawn = multiprocessing.get_context("spawn")  # JAX doesn't survive a fork.
    with tk.reverb.Server(tables, python) as server, spawn.Pool(ACTORS) as pool:
        client = tk.reverb.Client(server.address)
        actors = pool.starmap_async(act, [(client, seed) for seed in range(ACTORS)])
        weights = train(client)
        actors.get()
    print(f"mean length after: {mean_length(weights):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
