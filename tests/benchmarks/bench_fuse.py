"""Staying flat: the traced unravel, and training steps on a `Fused`, on JAX's default device."""

import gc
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
from tests.benchmarks.harness import blocking, compare, report_ratio, seconds

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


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


def trainer(depth, width, fuse=False, optimiser=ADAMW):
    """A function that takes one step of a residual MLP, with donation, and waits for it."""
    kernels = np.random.default_rng(0).normal(size=(depth, width, width)) / width
    layers = [{"kernel": k.astype("f4"), "bias": np.zeros(width, "f4")} for k in kernels]
    params = jax.device_put(tk.fuse(layers) if fuse else layers)
    x = jnp.ones((32, width))

    def step(params, state, x):
        grads = jax.grad(lambda p: residual_loss(p.unfuse() if fuse else p, x))(params)
        updates, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    program = jax.jit(step, donate_argnums=(0, 1))
    shapes = jax.eval_shape(optimiser.init, params)
    carry = [params, jax.device_put(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))]

    def take_step():
        carry[:] = jax.block_until_ready(program(*carry, x))

    return take_step


def small():
    work = "clipped AdamW, 300 small leaves"
    on_tree, tree = first_call_time(lambda: trainer(150, 16))
    on_fused, fused = first_call_time(lambda: trainer(150, 16, fuse=True))
    report_ratio(f"{work}: first call", on_fused, "the tree", on_tree, 2.5)
    flattened = trainer(150, 16, optimiser=optax.flatten(ADAMW))
    ours, plain, flat = seconds(fused, tree, flattened, rounds=31)
    report_ratio(f"{work}: warm", ours, "the tree", plain, 3)
    report_ratio(f"{work}: warm", ours, "optax.flatten", flat, 1.3)


def large():
    for depth, width in ((50, 64), (24, 128), (24, 256), (8, 1024)):
        work = f"clipped AdamW, {depth} layers of {width:,} × {width:,}: warm"
        fused, tree = trainer(depth, width, fuse=True), trainer(depth, width)
        compare(work, fused, "the tree", tree, 0.95, rounds=31)


def passing():
    tree = jax_tree(1_000)
    call = jax.jit(lambda tree: tree)
    ours, peer = blocking(call, tk.fuse(tree)), blocking(call, tree)
    compare("a jitted call, 1,000 leaves in and out", ours, "the tree", peer, 20)


def transfer():
    tree = numpy_tree(1_000)
    ours, peer = blocking(lambda: jax.device_put(tk.fuse(tree))), blocking(jax.device_put, tree)
    compare("1,000 NumPy leaves to the device, with fuse", ours, "device_put", peer, 5, rounds=21)


if __name__ == "__main__":
    print(f"on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for part in (unravel, small, large, passing, transfer):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
