"""The traced unravel, and training steps on a `Fused` under `tk.jit`, on JAX's default device."""

import gc
import itertools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.benchmarks.bench_ravel import jax_tree, numpy_tree
from tests.benchmarks.harness import blocking, compare, report_ratio


def clipped(optimiser):
    return optax.chain(optax.clip_by_global_norm(1.0), optimiser)


ADAMW = clipped(optax.adamw(1e-3))
NARROW = [16] * 151


def first_call_time(make_call, samples=5):
    """The median time of a call that has to trace and compile, and the last such call."""
    times = []
    for _ in range(samples):
        jax.clear_caches()
        call = make_call()
        gc.collect()  # Or this call may pay for collecting what the last one left in JAX's caches.
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), call


def unravel():
    tree = jax_tree(500)
    flat, layout = tk.ravel(tree)
    peer = ravel_pytree(tree)[1]
    ours, ours_warm = first_call_time(lambda: blocking(jax.jit(layout.unravel), flat))
    theirs, theirs_warm = first_call_time(lambda: blocking(jax.jit(peer), flat))
    report_ratio("compile an unravel, 500 leaves", ours, "ravel_pytree", theirs, 15)
    compare("run it", ours_warm, "ravel_pytree", theirs_warm, rounds=21)


def residual_loss(layers, x):
    for layer in layers:
        x = x + jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.mean(x**2)


def chain_loss(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.mean(x**2)


def trainer(widths, fuse, optimiser=ADAMW, steps=None):
    """A function that takes a step of an MLP, or `steps` in a scan, with donation, and waits."""
    rng = np.random.default_rng(0)
    layers = [
        {"kernel": rng.normal(0, 1 / n, (n, m)).astype("f4"), "bias": np.zeros(m, "f4")}
        for n, m in itertools.pairwise(widths)
    ]
    loss = residual_loss if len(set(widths)) == 1 else chain_loss
    x = jax.device_put(rng.normal(size=(32, widths[0])).astype("f4"))

    def step(params, state, x):
        updates, state = optimiser.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    def loop(params, state, x):
        return jax.lax.scan(lambda c, _: (step(*c, x), None), (params, state), length=steps)[0]

    program = (tk.jit if fuse else jax.jit)(loop if steps else step, donate_argnums=(0, 1))
    params = tk.fuse(jax.device_put(layers)) if fuse else jax.device_put(layers)
    shapes = jax.eval_shape(optimiser.init, params)
    state = jax.device_put(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))
    carry = [params, state]

    def take_step():
        carry[:] = program(*carry, x)
        # All of a program's results are ready together. Each optimiser here counts its steps.
        carry[1][1][0].count.block_until_ready()

    return take_step


def against_the_tree(work, target, *arguments, **options):
    fused, tree = (trainer(*arguments, fuse=fuse, **options) for fuse in (True, False))
    compare(work, fused, "the tree", tree, target, rounds=21)


def first():
    on_tree, _ = first_call_time(lambda: trainer(NARROW, fuse=False), samples=3)
    on_fused, _ = first_call_time(lambda: trainer(NARROW, fuse=True), samples=3)
    report_ratio("clipped AdamW, 300 small leaves: first call", on_fused, "the tree", on_tree, 1.4)


def small():
    against_the_tree("clipped AdamW, 300 small leaves", 4, NARROW)
    against_the_tree("100 such steps in one scan", 2, NARROW, steps=100)


def leafwise():
    masked = optax.adamw(1e-3, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params))
    against_the_tree("AdamW with a mask", 2.5, NARROW, optimiser=clipped(masked))
    against_the_tree("LAMB", 2, NARROW, optimiser=clipped(optax.lamb(1e-3)))


def shapes():
    widths = np.random.default_rng(0).integers(4, 33, 101).tolist()
    against_the_tree("clipped AdamW, 200 leaves of many shapes", 3, widths)


def large():
    for depth, width in ((50, 64), (24, 128), (24, 256), (4, 512)):
        work = f"clipped AdamW, {depth} layers of {width} × {width}"
        against_the_tree(work, 0.95, [width] * (depth + 1))


def passing():
    tree = jax_tree(1_000)
    ours, peer = tk.jit(lambda tree: tree), jax.jit(lambda tree: tree)
    fused = tk.fuse(tree)
    work = "a jitted call, 1,000 leaves in and out"
    compare(work, lambda: ours(fused), "the tree", lambda: peer(tree), 20)


def transfer():
    tree, move = numpy_tree(1_000), tk.jit(lambda fused: (fused, 0))
    ours, peer = lambda: move(tk.fuse(tree))[1].block_until_ready(), blocking(jax.device_put, tree)
    compare("1,000 NumPy leaves to the device, with fuse", ours, "device_put", peer, 5, rounds=21)


if __name__ == "__main__":
    print(f"on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for part in (unravel, first, small, leafwise, shapes, large, passing, transfer):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
