"""`python -m tests.benchmarks.bench_debug [assert_same describe recompiles block scaling]`"""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import treescope

import treekit as tk
from tests.benchmarks import harness


def parameters(leaves, place=jnp.asarray, shape=(16, 16), fold=True):
    """Dicts of ten float32 arrays. Unless `fold`, no two keys are numbered alike."""
    rng = np.random.default_rng(0)

    def name(stem, number):
        digits = str(number)
        return stem + (
            digits if fold else digits.translate(str.maketrans("0123456789", "abcdefghij"))
        )

    return {
        name("layer_", i): {name("w_", j): place(rng.random(shape, np.float32)) for j in range(10)}
        for i in range(leaves // 10)
    }


def assert_same():
    for shape in ((16, 16), (128, 128)):
        a, b = parameters(1000, shape=shape), parameters(1000, shape=shape)
        harness.compare(
            f"assert_same, 1,000 equal leaves of {shape}",
            lambda a=a, b=b: tk.assert_same(a, b),
            "chex",
            lambda a=a, b=b: chex.assert_trees_all_equal(a, b),
            at_least=5,
            rounds=7,
        )


def describe():
    # Nothing folds, so both sides write a line for each leaf.
    tree = parameters(1000, fold=False)

    def as_text():
        with treescope.using_expansion_strategy(max_height=None):
            return treescope.render_to_text(tree)

    for form, ours, peer in (
        ("text", lambda: repr(tk.describe(tree, stats=True)), as_text),
        (
            "HTML",
            lambda: tk.describe(tree, stats=True)._repr_html_(),
            lambda: treescope.render_to_html(tree),
        ),
    ):
        work = f"describe(stats=True) as {form}, 1,000 leaves"
        harness.compare(work, ours, "treescope", peer, at_least=5, rounds=3)


def recompiles():
    for leaves, tree in ((1000, parameters(1000)), (1, {"layer_0": {"w_0": jnp.ones((16, 16))}})):
        bare = jax.jit(lambda tree: tree["layer_0"]["w_0"].sum())
        calls = (harness.blocking(f, tree) for f in (tk.explain_recompiles(bare), bare))
        ours, theirs = harness.seconds(*calls, rounds=21)
        figure = f"{harness.show_time(ours)}; bare {harness.show_time(theirs)}"
        work = f"a cached call through explain_recompiles, {leaves:,} leaves"
        met = ours <= 1.5 * theirs
        harness.report(work, f"{figure}; {ours / theirs:.2f} × its time", "at most 1.5 ×", met)


def block():
    for leaves, tree in ((1000, parameters(1000)), (1, {"layer_0": {"w_0": jnp.ones((16, 16))}})):
        call = harness.blocking(jax.jit(lambda tree: tree["layer_0"]["w_0"].sum()), tree)
        calls = 20 if leaves > 1 else 1000

        def bare(call=call, calls=calls):
            for _ in range(calls):
                call()

        # Entering and leaving the block are timed too.
        def watched(bare=bare):
            with tk.explain_recompiles():
                bare()

        ours, theirs = (time / calls for time in harness.seconds(watched, bare, rounds=41))
        figure = f"{harness.show_time(ours)}; bare {harness.show_time(theirs)}"
        work = f"a cached call in a block of explain_recompiles, {leaves:,} leaves"
        met = ours <= 1.05 * theirs
        harness.report(work, f"{figure}; {ours / theirs:.2f} × its time", "at most 1.05 ×", met)


def scaling():
    works = {
        "describe": lambda a, b, renamed: repr(tk.describe(a)),
        "describe(stats=True) as HTML": lambda a, b, _: tk.describe(a, stats=True)._repr_html_(),
        "assert_same": lambda a, b, renamed: tk.assert_same(a, b),
        "diff, every layer renamed": lambda a, b, renamed: str(tk.diff(a, renamed)),
        "diff, every leaf cast": lambda a, b, renamed: str(tk.diff(a, jax.tree.map(np.float16, b))),
        "check": lambda a, b, renamed: tk.check(a),
    }
    times = {work: [] for work in works}
    for leaves in (1000, 100_000):
        a, b = (parameters(leaves, np.asarray, (4,), fold=False) for _ in range(2))
        trees = a, b, {f"model.{name}": layer for name, layer in b.items()}
        for work, function in works.items():
            (time,) = harness.seconds(lambda f=function, trees=trees: f(*trees), rounds=1)
            times[work].append(time / leaves)
    for work, (small, large) in times.items():
        figure = (
            f"{harness.show_time(small)} a leaf at 1,000, {harness.show_time(large)} at 100,000"
        )
        harness.report(work, figure, "linear, within 3 ×", large <= 3 * small)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (assert_same, describe, recompiles, block, scaling)}
    for name in sys.argv[1:] or parts:
        parts[name]()
