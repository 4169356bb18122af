"""How long `diff_runs` and `explain_nans` take on real work, in their first call."""

import runpy
import threading
import time

import jax
import psutil

import treekit as tk
from tests.benchmarks.harness import report
from tests.support import EXAMPLES


def measured(function):
    """Its result, its seconds, and how far it raised the process's memory."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        return function(), time.perf_counter() - start, max(sizes) - sizes[0]
    finally:
        done.set()


def main():
    example = runpy.run_path(EXAMPLES / "find_departure.py")
    original, params, tokens = example["load"]()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    found, seconds, grown = measured(
        lambda: tk.diff_runs(
            tk.record(original, tokens), tk.record(example["gpt2"], params, tokens, False)
        )
    )
    assert found.lines
    report("distilgpt2 against its port, 32 tokens", f"{seconds:.1f} s", "10 s", seconds < 10)
    report("its memory", f"{grown / size:.2f} × the model's", "3 ×", grown < 3 * size)

    example = runpy.run_path(EXAMPLES / "find_nan.py")
    model, optimiser, tokens = example["build"](304)
    count = sum(leaf.size for leaf in jax.tree.leaves(model))
    births, seconds, _ = measured(
        lambda: tk.explain_nans(example["step"], model, optimiser, tokens)
    )
    assert births
    report(
        f"a NaN in an Adam step of {count:,} parameters", f"{seconds:.1f} s", "10 s", seconds < 10
    )


if __name__ == "__main__":
    main()
