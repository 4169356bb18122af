"""Ragged operations against padding, `jax.ops.segment_sum` and torch.nested.

`python -m tests.benchmarks.bench_ragged [sum softmax matmul attention torch growth]`
"""

import importlib.util
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from tests.benchmarks.harness import blocking, compare, report, seconds, show_time
from treekit.ragged import Ragged, attention

ROWS, WIDTH, LONGEST = 1024, 64, 1024
# Padded scores for all the rows at once would take 4 GiB, several times over.
PADDED_ATTENTION_ROWS = 32


def workload(rows=ROWS):
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.lognormal(np.log(64) - 0.5, 1, rows).round(), LONGEST).astype(int)
    lengths[::128] = 0
    lengths[1] = LONGEST
    x = Ragged.from_rows([rng.standard_normal((n, WIDTH), np.float32) for n in lengths])
    return x, jnp.asarray(rng.standard_normal((rows, WIDTH, WIDTH), np.float32))


def self_attention(x, _):
    heads = x[..., None, :]
    return attention(heads, heads, heads).values


def padded_softmax(x, mask, _):
    return jax.nn.softmax(x, axis=1, where=mask[..., None])


def padded_attention(x, mask, _):
    def some_rows(arguments):
        x, mask = arguments
        scores = jnp.einsum("bqd,bkd->bqk", x, x) / WIDTH**0.5
        return jax.nn.softmax(jnp.where(mask[:, None], scores, -1e30)) @ x

    chunks = [a.reshape(-1, PADDED_ATTENTION_ROWS, *a.shape[1:]) for a in (x, mask)]
    return jax.lax.map(jax.checkpoint(some_rows), chunks).reshape(x.shape)


# For each work: treekit's, the padded one, and how many times as fast treekit must be.
WORK = {
    "sum": (
        lambda x, _: x.sum(axis=1),
        lambda x, mask, _: jnp.einsum("bld,bl->bd", x, mask.astype(x.dtype)),
        8,
    ),
    "softmax": (lambda x, _: x.softmax(axis=1).values, padded_softmax, 40),
    "matmul": (lambda x, w: (x @ w).values, lambda x, _, w: x @ w, 8),
    "attention": (self_attention, padded_attention, 30),
}


def gradient(function):
    """The gradient of a sum of squares, for the values and the matrices."""

    def loss(values, w, offsets):
        return jnp.square(function(Ragged(values, offsets), w)).sum()

    inputs = (0, 1) if function is WORK["matmul"][0] else 0
    return jax.jit(lambda x, w: jax.grad(loss, inputs)(x.values, w, x.offsets))


def against_padding(name):
    ours, padded, target = WORK[name]
    x, w = workload()
    arguments = x.to_padded(), jnp.arange(LONGEST) < x.lengths[:, None], w
    run, peer = blocking(jax.jit(ours), x, w), blocking(jax.jit(padded), *arguments)
    expected = peer() if name == "sum" else Ragged.from_padded(peer(), x.lengths).values
    used = len(x) if name == "sum" else int(x.offsets[-1])
    np.testing.assert_allclose(run().reshape(-1, WIDTH)[:used], expected[:used], atol=1e-3)
    # Long turns, or treekit's few calls would mostly time the caches that the peer has emptied.
    rounds = 1 if name == "attention" else 7
    compare(name, run, "padded", peer, target, rounds=rounds, round_time=0.2)
    if name == "sum":
        by_ids = jax.jit(lambda v, ids: jax.ops.segment_sum(v, ids, ROWS, indices_are_sorted=True))
        ready = blocking(by_ids, x.values[: x.offsets[-1]], x.segment_ids[: x.offsets[-1]])
        compare(name, run, "segment_sum given ids", ready, 0.6)
    report(f"{name}, gradient", show_time(*seconds(blocking(gradient(ours), x, w))))


def against_torch():
    if not importlib.util.find_spec("torch"):
        return report("torch.nested", "torch is not installed")
    import torch

    warnings.simplefilter("ignore")
    x, w = workload()
    rows = [torch.from_numpy(np.array(row)) for row in x.to_rows()]
    matrices = torch.from_numpy(np.array(w))
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    # Attention is left out: on a CPU torch.nested pads it, and runs out of memory.
    peers = {
        "sum": lambda: jagged.sum(dim=1),
        "softmax": lambda: jagged.softmax(dim=1),
        "matmul": lambda: jagged @ matrices,
    }
    for name, peer in peers.items():
        compare(name, blocking(jax.jit(WORK[name][0]), x, w), "torch.nested", peer, 3, rounds=3)


def growth():
    small, large = workload(), workload(10 * ROWS)
    ratio = int(large[0].offsets[-1]) / int(small[0].offsets[-1])
    report("ten times the rows", f"{ratio:.1f} × the elements")
    for name, (ours, _, _) in WORK.items():
        for label, function in (name, jax.jit(ours)), (f"{name}, gradient", gradient(ours)):
            programs = [function.lower(*data).compile() for data in (small, large)]
            calls = [blocking(program, *data) for program, data in zip(programs, (small, large))]
            before, after = seconds(*calls, rounds=3)
            memory = [program.memory_analysis().temp_size_in_bytes / 2**20 for program in programs]
            scratch = f"scratch memory {memory[0]:.1f} to {memory[1]:.1f} MiB"
            report(label, f"{after / before:.1f} × the time; {scratch}")


if __name__ == "__main__":
    for part in sys.argv[1:] or [*WORK, "torch", "growth"]:
        if part in WORK:
            against_padding(part)
        else:
            {"torch": against_torch, "growth": growth}[part]()
