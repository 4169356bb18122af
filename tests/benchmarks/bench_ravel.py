"""Ravel and unravel of float32 leaves, on JAX's default device."""

import resource
import sys
import time

import jax
import numpy as np
import optree.integrations.numpy
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.benchmarks.harness import blocking, compare, report, report_ratio, seconds, show_time
from tests.support import on_cpu, run_python

SHAPES = [(8, 8), (8,), (16, 4), (3,)]
LARGE = (1024, 1152)


def numpy_tree(leaves, distinct=False):
    shapes = [(i + 1, 3) if distinct else SHAPES[i % 4] for i in range(leaves)]
    return {
        f"layer{i:05}": {"w": np.ones(shapes[i], "f4"), "b": np.ones(shapes[i + 1], "f4")}
        for i in range(0, leaves, 2)
    }


def jax_tree(leaves, distinct=False):
    return jax.block_until_ready(jax.device_put(numpy_tree(leaves, distinct)))


def round_trip(ravel, tree):
    flat, unravel = ravel(tree)
    return unravel(flat)


def in_new_process(function, *arguments):
    return float(run_python("-m", __spec__.name, "--child", function.__name__, *arguments))


def first_call_time(who, leaves, distinct):
    tree = jax_tree(int(leaves), distinct == "True")
    start = time.perf_counter()
    jax.block_until_ready(round_trip(tk.ravel if who == "treekit" else ravel_pytree, tree))
    return time.perf_counter() - start


def first_call():
    for leaves, distinct in ((1_000, False), (200, True)):
        ours = np.median(
            [in_new_process(first_call_time, "treekit", leaves, distinct) for _ in "abc"]
        )
        peer = in_new_process(first_call_time, "peer", leaves, distinct)
        work = f"first call, {leaves:,} leaves of {'distinct' if distinct else 'repeated'} shapes"
        report_ratio(work, float(ours), "ravel_pytree", peer, 50)


def warm():
    for leaves, target in ((300, 0.9), (1_000, 0.8)):
        tree = jax_tree(leaves)
        layout = tk.Layout(tree)
        unravel = ravel_pytree(tree)[1]
        jit_ravel, jit_unravel = jax.jit(lambda tree: ravel_pytree(tree)[0]), jax.jit(unravel)
        ours = blocking(lambda tree=tree, layout=layout: layout.unravel(layout.ravel(tree)))
        for _ in range(300):  # a long loop, and no call of compile()
            ours()
        our_time, eager, jitted = seconds(
            ours,
            blocking(round_trip, ravel_pytree, tree),
            blocking(lambda tree=tree, r=jit_ravel, u=jit_unravel: u(r(tree))),
            rounds=15,
        )
        report_ratio(f"warm, {leaves:,} leaves", our_time, "eager ravel_pytree", eager, 5)
        report_ratio(f"warm, {leaves:,} leaves", our_time, "jitted ravel_pytree", jitted, target)
        compare(
            f"ravel(tree) afresh, {leaves:,} leaves",
            lambda tree=tree: tk.ravel(tree)[0].block_until_ready(),
            "eager ravel_pytree",
            lambda tree=tree: ravel_pytree(tree)[0].block_until_ready(),
            3,
        )


def large_tree():
    return jax.block_until_ready([jax.numpy.ones(LARGE) for _ in range(24)])


def peak_growth(work):
    """How far peak memory rises, in multiples of the output."""
    tree = large_tree()
    layout = tk.Layout(tree)
    flat = layout.ravel(tree) if work == "unravel" else None
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    jax.block_until_ready(layout.ravel(tree) if flat is None else layout.unravel(flat))
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit / (4 * layout.size)


def large():
    for work in ("ravel", "unravel") if on_cpu() else ():
        growth = in_new_process(peak_growth, work)
        report(
            f"peak memory of {work}", f"{growth:.2f} × the output", "at most 1.1 ×", growth <= 1.1
        )
    tree = large_tree()
    flat, layout = tk.ravel(tree)
    copy = np.array(flat).copy if on_cpu() else blocking(flat.copy)
    megabytes = f"24 leaves, {flat.nbytes / 1e6:.0f} MB"
    compare(f"ravel, {megabytes}", blocking(layout.ravel, tree), "a copy", copy, 0.8, rounds=21)
    compare(f"unravel, {megabytes}", blocking(layout, flat), "a copy", copy, 0.65, rounds=21)


def numpy():
    tree = numpy_tree(1_000)
    layout = tk.Layout(tree)
    compare(
        "NumPy tree, 1,000 leaves",
        lambda: layout.unravel(layout.ravel(tree)),
        "optree",
        lambda: round_trip(optree.integrations.numpy.tree_ravel, tree),
        2,
    )


def inside_jit():
    tree = jax_tree(200)

    def forward(ravel):
        def doubled(tree):
            flat, unravel = ravel(tree)
            return unravel(flat * 2)

        return doubled

    def gradient(ravel):
        def loss(tree):
            flat, unravel = ravel(tree)
            return sum(leaf.sum() for leaf in jax.tree.leaves(unravel(jax.numpy.sin(flat))))

        return jax.grad(loss)

    for make in (forward, gradient):
        programs, compile_times = [], []
        for ravel in (tk.ravel, ravel_pytree):
            jax.clear_caches()
            start = time.perf_counter()
            programs.append(jax.jit(make(ravel)).lower(tree).compile())
            compile_times.append(time.perf_counter() - start)
        work = f"inside jit, 200 leaves, {make.__name__}"
        report_ratio(f"{work}: compile", compile_times[0], "ravel_pytree", compile_times[1], 1)
        ours, peer = (blocking(program, tree) for program in programs)
        compare(f"{work}: run", ours, "ravel_pytree", peer, 1, rounds=21)


def growth():
    costs = []
    for leaves in (1_000, 10_000):
        tree = jax_tree(leaves)
        first = in_new_process(first_call_time, "treekit", leaves, False)
        tk.Layout(tree).compile()
        costs.append((first, *seconds(blocking(round_trip, tk.ravel, tree))))
    for name, small, big in zip(("first call", "warm"), *costs):
        report(
            f"{name}, 10,000 leaves against 1,000",
            f"{show_time(big)}; {big / small:.1f} × the time",
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(globals()[sys.argv[2]](*sys.argv[3:]))
    else:
        print(f"on {jax.devices()[0].device_kind}")
        for part in (first_call, large, warm, numpy, inside_jit, growth):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
