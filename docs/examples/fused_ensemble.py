"""An ensemble of small networks that says where it is unsure, trained as a tree and fused.

The members differ in depth, so they can't be stacked and vmapped. Their 216 leaves are tiny, and
a step spends most of its time going from one leaf to the next. `tk.fuse` and `tk.jit` remove
most of that.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treekit as tk

MEMBERS, WIDTH, STEPS = 24, 16, 1500
rng = np.random.default_rng(0)
X = np.linspace(-2, 2, 16, dtype=np.float32)[:, None]
Y = np.sin(2 * X)


def make_member(depth):
    sizes = [1, *[WIDTH] * depth, 1]
    return [
        {"kernel": rng.normal(0, n**-0.5, (n, m)).astype("f4"), "bias": np.zeros(m, "f4")}
        for n, m in itertools.pairwise(sizes)
    ]


def predict(ensemble, x):
    outputs = []
    for *hidden, last in ensemble:
        h = x
        for layer in hidden:
            h = jnp.tanh(h @ layer["kernel"] + layer["bias"])
        outputs.append(h @ last["kernel"] + last["bias"])
    return jnp.stack(outputs)


def train(name, params, jit):
    """The same step serves both."""
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))

    def loss(params):
        return jnp.mean((predict(params, X) - Y) ** 2)

    def step(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    step = jit(step, donate_argnums=(0, 1))
    carry = params, optimiser.init(params)
    start = time.perf_counter()
    carry = jax.block_until_ready(step(*carry))
    compiled = time.perf_counter()
    for _ in range(STEPS):
        carry = step(*carry)
    jax.block_until_ready(carry)
    each = (time.perf_counter() - compiled) / STEPS
    print(f"{name}: first step {compiled - start:.1f} s, then {each * 1e3:.2f} ms a step")
    return carry[0]


ensemble = [make_member(depth=2 + number % 4) for number in range(MEMBERS)]
results = {
    "tree": train("tree", jax.device_put(ensemble), jax.jit),
    "fused": train("fused", tk.fuse(jax.device_put(ensemble)), tk.jit).unfuse(),
}
for name, trained in results.items():
    near, far = (jax.jit(predict)(trained, x) for x in (X, X + 6))
    error = jnp.abs(near.mean(0) - Y).max()
    print(
        f"{name}: error {error:.3f}; members differ by {near.std(0).mean():.3f} on the data, "
        f"and by {far.std(0).mean():.3f} far from it"
    )
