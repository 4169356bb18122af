"""Ragged operations against packed rows, padding, `jax.ops.segment_sum` and torch.nested.

`python -m tests.benchmarks.bench_ragged [NAME ...]`, where the names are those in `WORK`
and `OTHERS`.
"""

import importlib.util
import itertools
import runpy
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.benchmarks.harness import blocking, compare, report, report_ratio, seconds, show_time
from tests.support import EXAMPLES, on_cpu
from treekit.ragged import Ragged, attention, concatenate

ROWS, WIDTH, LONGEST = 1024, 64, 1024
# Padded scores for all the rows at once would take 4 GiB, several times over.
PADDED_ATTENTION_ROWS = 32 if on_cpu() else 256
ROUGHNESS = 1 if on_cpu() else 30  # By default a GPU's matmul keeps three digits.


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
    "softmax": (lambda x, _: x.softmax(axis=1).values, padded_softmax, 30),
    "matmul": (lambda x, w: (x @ w).values, lambda x, _, w: x @ w, 8),
    "attention": (self_attention, padded_attention, 30),
}


def gradient(function):
    """The gradient of a sum of squares, for the values and the matrices."""

    def loss(values, w, offsets):
        return jnp.square(function(Ragged(values, offsets), w)).sum()

    inputs = (0, 1) if function is WORK["matmul"][0] else 0
    return jax.jit(lambda x, w: jax.grad(loss, inputs)(x.values, w, x.offsets))


def recycling(function, x):
    """A call that writes its result over the last one, so that it faults in no fresh pages."""
    into = jax.jit(lambda x, _: function(x, None), donate_argnums=1, keep_unused=True)
    results = [jnp.zeros_like(x.values)]
    return lambda: results.append(into(x, results.pop()).block_until_ready())


def against_padding(name):
    ours, padded, target = WORK[name]
    x, w = workload()
    arguments = x.to_padded(), jnp.arange(LONGEST) < x.lengths[:, None], w
    run, peer = blocking(jax.jit(ours), x, w), blocking(jax.jit(padded), *arguments)
    expected = peer() if name == "sum" else Ragged.from_padded(peer(), x.lengths).values
    used = len(x) if name == "sum" else int(x.offsets[-1])
    found = run().reshape(-1, WIDTH)
    np.testing.assert_allclose(found[:used], expected[:used], atol=ROUGHNESS / 1000)
    # Long turns, or treekit's few calls would mostly time the caches that the peer has emptied.
    rounds = 1 if name == "attention" and on_cpu() else 7
    compare(name, run, "padded", peer, target, rounds=rounds, round_time=0.2)
    if name == "sum":
        by_ids = jax.jit(lambda v, ids: jax.ops.segment_sum(v, ids, ROWS, indices_are_sorted=True))
        ready = blocking(by_ids, x.values[: x.offsets[-1]], x.segment_ids[: x.offsets[-1]])
        compare(name, run, "segment_sum given ids", ready, 0.8, rounds=15)
    if name == "softmax":
        # Just after the peer has freed most of a gigabyte, new results must fault their pages in.
        (our_time,), (peer_time,) = seconds(run, round_time=0.1), seconds(peer, rounds=5)
        report_ratio("softmax, each timed alone", our_time, "padded", peer_time, target)
        (our_time,) = seconds(recycling(ours, x), round_time=0.1)
        report_ratio("softmax, into a donated buffer", our_time, "padded", peer_time, target)
        report("jnp.exp of the values", show_time(*seconds(blocking(jax.jit(jnp.exp), x.values))))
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


def sum_gradient_growth():
    """A fresh result of 200 MB is mostly page faults, which one of 16 MB escapes."""
    small, large = workload()[0], workload(10 * ROWS)[0]
    function = gradient(WORK["sum"][0])

    def ratio(*calls):
        before, after = seconds(*calls, rounds=5)
        return after / before, f"{show_time(before)} to {show_time(after)}; {after / before:.1f} ×"

    times, figure = ratio(*(blocking(function, x, None) for x in (small, large)))
    report("sum's gradient at ten times the rows", figure, "under 15 ×", times < 15)
    times, figure = ratio(recycling(function, small), recycling(function, large))
    report("the same, into a donated buffer", figure, "under 15 ×", times < 15)
    double = jax.jit(lambda values: 2 * values)
    report("2 * values", ratio(*(blocking(double, x.values) for x in (small, large)))[1])


def race(work, ours, peer, expected):
    """Time two calls, once treekit's `Ragged` is seen to hold what the padded result does."""
    result = ours()
    used = int(result.offsets[-1])
    wanted = Ragged.from_padded(peer(), expected)
    np.testing.assert_array_equal(result.lengths, expected)
    np.testing.assert_allclose(result.values[:used], wanted.values[:used], atol=1e-3)
    compare(work, ours, "padded", peer, 5, rounds=5, round_time=0.1)


def slicing():
    x, _ = workload()
    ours = blocking(jax.jit(lambda x: x[:, 1:]), x)
    peer = blocking(jax.jit(lambda x: x[:, 1:]), x.to_padded())
    race("slicing", ours, peer, np.maximum(x.lengths - 1, 0))


def concatenation():
    x, w = workload()
    token = w[:, :1]
    ours = blocking(jax.jit(lambda *parts: concatenate(parts)), token, x)
    peer = blocking(jax.jit(lambda *parts: jnp.concatenate(parts, 1)), token, x.to_padded())
    race("concatenation, a class token", ours, peer, x.lengths + 1)

    def place(first, second, length):
        return jax.lax.dynamic_update_slice_in_dim(
            jnp.pad(first, [(0, LONGEST), (0, 0)]), second, length, 0
        )

    ours = blocking(jax.jit(lambda *parts: concatenate(parts)), x, 2 * x)
    peer = blocking(jax.jit(jax.vmap(place)), x.to_padded(), (2 * x).to_padded(), x.lengths)
    race("concatenation, two ragged arrays", ours, peer, 2 * x.lengths)


def returns():
    def discount(later, reward):
        return (reward + 0.99 * later,) * 2

    def padded(rewards):
        steps = rewards.swapaxes(0, 1)
        return jax.lax.scan(discount, jnp.zeros_like(steps[0]), steps, reverse=True)[1].swapaxes(
            0, 1
        )

    wide, _ = workload()
    for work, x in ("discounted returns", wide), ("discounted returns, scalars", wide[..., 0]):
        ours = blocking(jax.jit(lambda x: x.scan(discount, 0.0, reverse=True)[1]), x)
        race(work, ours, blocking(jax.jit(padded), x.to_padded()), x.lengths)


def window():
    def attend(x, window):
        return attention(x, x, x, causal=True, window=window).values

    values = np.random.default_rng(0).standard_normal((8 * 4096, 1, WIDTH), np.float32)
    x, sizes = Ragged.from_lengths(values, [4096] * 8), (64, 128, 256, 512, 1024, None)
    calls = [blocking(jax.jit(attend, static_argnums=1), x, size) for size in sizes]
    for size, taken in zip(sizes, seconds(*calls, rounds=3)):
        report(f"attention on 8 rows of 4,096, window={size}", show_time(taken))


def pack_rows(rows):
    """Tokens, positions, labels and segment ids, in as few rows of `LONGEST` as first fit finds."""
    bins = []
    for number, row in sorted(enumerate(rows), key=lambda pair: -len(pair[1])):
        entries = [(*pair, at, number) for at, pair in enumerate(itertools.pairwise(row))]
        if (home := next((b for b in bins if len(b) + len(entries) <= LONGEST), None)) is None:
            bins.append(home := [])
        home += entries
    filled = [entries + [(0, 0, 0, -1)] * (LONGEST - len(entries)) for entries in bins]
    return tuple(jnp.asarray(column) for column in np.array(filled).transpose(2, 0, 1))


def decoder_steps(rows):
    """The example's training step at a width of 64, and the same on packed rows with masks."""
    model = runpy.run_path(str(EXAMPLES / "decoder.py"))
    rng, lengths = np.random.default_rng(0), workload(rows)[0].lengths.tolist()
    text = [rng.integers(0, model["VOCABULARY"], n) for n in lengths]
    parameters = model["initial_parameters"](rng, WIDTH, longest=LONGEST)
    state, normalise = model["optimizer"].init(parameters), model["normalise"]

    def packed_loss(parameters, tokens, labels, positions, segments):
        x = model["embed"](parameters, tokens, positions)
        mask = (segments[:, :, None] == segments[:, None, :])[:, None]
        for layer in parameters["layers"]:
            heads = *tokens.shape, model["HEADS"], -1
            q, k, v = ((normalise(x) @ w).reshape(heads) for w in layer["qkv"])
            attended = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
            x = model["feed_forward"](layer, x + attended.reshape(x.shape) @ layer["out"])
        logits = normalise(x) @ parameters["head"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=segments >= 0)

    @jax.jit
    def packed_step(parameters, state, batch):
        value, gradients = jax.value_and_grad(packed_loss)(parameters, *batch)
        updates, state = model["optimizer"].update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    return (
        blocking(model["train_step"], parameters, state, Ragged.from_rows(text)),
        blocking(packed_step, parameters, state, pack_rows(text)),
    )


def packed():
    def first_call(step):
        jax.clear_caches()
        start = time.perf_counter()
        loss = step()[2]
        return time.perf_counter() - start, loss

    for rows, target in (64, 2.5), (16, 1.2):
        steps = decoder_steps(rows)
        times, losses = np.array([[*map(first_call, steps)] for _ in range(3)]).T
        np.testing.assert_allclose(*losses, rtol=1e-4 * ROUGHNESS)
        work = f"a decoder's step, {rows} rows"
        compare(work, steps[0], "packed", steps[1], target, rounds=5, round_time=0.3)
        ours, theirs = np.median(times, axis=1)
        report_ratio(f"{work}, its first call", ours, "packed", theirs, 0.7)


def decoder():
    """The example's step at a width of 64. Its padded twin adds up gradients over a few rows at a
    time, to fit in memory. To be brisk, the batch is an eighth of the workload's rows."""
    model = runpy.run_path(str(EXAMPLES / "decoder.py"))
    rng, lengths = np.random.default_rng(0), workload(ROWS // 8)[0].lengths.tolist()
    text = Ragged.from_rows([rng.integers(0, model["VOCABULARY"], n) for n in lengths])
    parameters = model["initial_parameters"](rng, WIDTH, longest=LONGEST)
    state = model["optimizer"].init(parameters)

    @jax.jit
    def padded_step(parameters, state, text):
        def share(parameters, rows):
            losses, counts = model["padded_losses"](parameters, rows)
            return losses.sum(where=counts) / (text[:, 1:] >= 0).sum()

        chunks = text.reshape(-1, 4, LONGEST)
        parts = jax.lax.map(lambda rows: jax.value_and_grad(share)(parameters, rows), chunks)
        value, gradients = jax.tree.map(lambda part: part.sum(0), parts)
        updates, state = model["optimizer"].update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    ours = blocking(model["train_step"], parameters, state, text)
    padded = text.to_padded(fill=-1)
    program = padded_step.lower(parameters, state, padded).compile()
    start = time.perf_counter()
    expected = blocking(program, parameters, state, padded)()
    peer_time = time.perf_counter() - start
    np.testing.assert_allclose(ours()[2], expected[2], rtol=1e-4 * ROUGHNESS)
    report_ratio("the decoder's training step", *seconds(ours, rounds=3), "padded", peer_time, 5)


OTHERS = {
    "torch": against_torch,
    "growth": growth,
    "sum-gradient": sum_gradient_growth,
    "slicing": slicing,
    "concatenation": concatenation,
    "returns": returns,
    "window": window,
    "packed": packed,
    "decoder": decoder,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or [*WORK, *OTHERS]:
        if part in WORK:
            against_padding(part)
        else:
            OTHERS[part]()
