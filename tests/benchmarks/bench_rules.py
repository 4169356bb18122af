"""Rules: averaging checkpoints, checking many names, and applying rules in memory. Linux only.

    python -m tests.benchmarks.bench_rules [--size 1|10] [--rounds N] [average|names|memory ...]

The average is of three copies of distilgpt2, or of a generated model ten times its size. That one
needs 15 GB of memory, for the peer, and 15 GB of disk in the temporary folder.
"""

import argparse
import os
import pathlib
import shutil
import statistics
import sys
import tempfile
import time
import tracemalloc

import numpy as np
import safetensors.numpy

from tests.benchmarks.checkpoint_worker import megabytes
from tests.benchmarks.harness import report, report_ratio, seconds, show_time
from tests.support import run_python
from treekit import checkpoint
from treekit.checkpoint import Rule, Rules
from treekit.checkpoint.rules.apply import apply_rules

PARTS = ("average", "names", "memory")


def average_once(who, target, *sources):
    """In a process of its own. Prints its seconds, and its peak memory above the imports."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = megabytes("VmRSS"), time.perf_counter()
    if who == "numpy":
        a, b, c = map(safetensors.numpy.load_file, sources)
        mean = {name: (a.pop(name) + b.pop(name) + c.pop(name)) / 3 for name in list(a)}
        safetensors.numpy.save_file(mean, target)
        with open(target, "r+b") as file:
            os.fsync(file.fileno())
    else:
        rule = Rule({key: f"{key}.{{**p}}" for key in "abc"}, "{**p}", compute="(a + b + c) / 3")
        checkpoint.convert(dict(zip("abc", map(checkpoint.open, sources))), target, rule)
    print(time.perf_counter() - start, megabytes("VmHWM") - before)


def average(folder, scale, rounds):
    from tests.benchmarks.bench_checkpoint import distilgpt2

    first, target = distilgpt2(folder, scale), folder / "mean.safetensors"
    sources = [first, *(shutil.copyfile(first, folder / f"{n}.safetensors") for n in (2, 3))]
    samples = {"treekit": [], "numpy": []}
    for _ in range(rounds):
        for who, found in samples.items():
            printed = run_python("-m", __spec__.name, "--once", who, target, *sources)
            found.append([float(figure) for figure in printed.split()])
            target.unlink()
    (ours, peak), (theirs, their_peak) = (map(statistics.median, zip(*s)) for s in samples.values())
    work = f"average of 3 × {first.stat().st_size / 1e6:,.0f} MB"
    report_ratio(work, ours, "load_file and NumPy", theirs, 1)
    limit = 4 * max(entry.nbytes for entry in checkpoint.open(first).values()) / 1e6
    figure = f"{peak:,.0f} MB; NumPy {their_peak:,.0f} MB"
    report(f"{work}, memory", figure, f"under {limit:,.0f} MB", peak < limit)


def mixture_of_experts(folder, layers):
    """300 tensors a layer, and 20 rules for them."""
    tiny = np.zeros((2, 2), np.float32)
    kinds = [f"experts.{e}.{x}" for e in range(94) for x in ("gate", "up", "down")]
    kinds += [f"part{k}" for k in range(18)]
    path = folder / f"experts{layers}.safetensors"
    names = [f"model.layers.{n}.{kind}.weight" for n in range(layers) for kind in kinds]
    safetensors.numpy.save_file(dict.fromkeys(names, tiny), path)
    flip = {"rearrange": "o i -> i o"}
    rules = [
        *(Rule(f"model.layers.{{n}}.part{k}.weight", f"h.{{n+1}}.p{k}", **flip) for k in range(18)),
        Rule("model.layers.{n}.experts.{e}.down.weight", "down.{n}", stack="e", **flip),
        Rule("{**p}.{n}.experts.{e}.{x}.weight", "moe.{x}", stack=["n", "e"], **flip),
    ]
    return checkpoint.open(path), Rules(rules)


def names(folder, rounds):
    def checking(source, rules):
        def check():
            assert not apply_rules(source, rules).faults

        return check

    def literal(count):
        tree = {f"layers.{n}.w": np.zeros(1) for n in range(count)}
        rules = Rules(Rule(name, f"new.{name}") for name in tree)
        keep = [f"new.{name}" for name in tree]
        like = {name: np.zeros(1) for name in keep}
        return lambda: (checkpoint.load(tree, like, rules, keep=keep), rules.inverse())

    calls = [checking(*mixture_of_experts(folder, layers)) for layers in (20, 200)]
    small, large = seconds(*calls, rounds=rounds)
    figure = f"{show_time(large)}, {large / small:.1f} × the time of 6,000"
    report("20 rules on 60,000 tensors", figure, "under 10 ×", large < 10 * small)
    small, large = seconds(literal(100), literal(1000), rounds=rounds)
    figure = f"{show_time(large)}, {large / small:.1f} × the time of 100"
    report("1,000 literal rules and names to keep, and the inverse", figure)


def memory():
    source = {f"h.{n}.w": np.ones((1000, 1000), np.float32) for n in range(50)}
    rules = [Rule("h.0.w", "first", rearrange="o i -> i o"), Rule("h.{n}.w", "layer{n}")]
    tracemalloc.start()
    checkpoint.load(source, rules=rules)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    report("renaming 200 MB in memory, and transposing 4 MB of it", f"{peak:.1f} MB allocated")


def main():
    if sys.argv[1:2] == ["--once"]:
        return average_once(*sys.argv[2:])
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="|".join(PARTS))
    parser.add_argument("--size", type=int, default=10, choices=(1, 10))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "average" in options.parts:
            average(pathlib.Path(folder), options.size, options.rounds)
        if "names" in options.parts:
            names(pathlib.Path(folder), options.rounds)
        if "memory" in options.parts:
            memory()


if __name__ == "__main__":
    main()
