"""How often `infer` is wholly right on the corpus, and what it costs.

python -m tests.benchmarks.bench_infer [shapes] [scores] [values] [time] [memory]
"""

import collections
import pathlib
import sys
import tempfile
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

from tests.benchmarks.harness import report, show_time
from tests.infer.corpus import pairs
from tests.infer.grading import grade
from treekit import checkpoint as ck


def accuracy(evidence, alike, target):
    for set_aside in (False, True):
        grades = [
            grade(p, evidence) for p in pairs() if (p.alike, p.set_aside) == (alike, set_aside)
        ]
        right = sum(not each.wrong for each in grades)
        silent = sum(bool(each.silent) for each in grades)
        doubts = max(len(each.port.doubts) for each in grades)
        short = sum(len(each.port.rules) < 30 for each in grades)
        calls = max(each.calls for each in grades)
        report(
            f"{'like' if alike else 'different'} names, {evidence}{', set aside' * set_aside}",
            f"{right} of {len(grades)} right ({right / len(grades):.0%}); {silent} wrong with no "
            f"doubt; at most {doubts} doubts; {short} under 30 rules"
            + f"; at most {calls} scores"
            * bool(calls),
            f"{target:.0%}",
            right >= target * len(grades) and not silent and doubts <= 8,
        )


def shapes():
    accuracy("shapes", alike=True, target=0.95)
    accuracy("shapes", alike=False, target=0.6)


def scores():
    accuracy("distance", alike=False, target=0.85)
    accuracy("all or nothing", alike=False, target=0.85)


def values():
    accuracy("values", alike=False, target=1)


def decoder(depth, experts, style):
    """A mixture of experts, in PyTorch's names or in a linen model's."""
    attention = {
        "q": (96, 64),
        "k": (24, 64),
        "v": (24, 64),
        "o": (64, 96),
        "router": (experts, 64),
    }
    mlp = {"gate": (40, 64), "up": (40, 64), "down": (64, 40)}
    found = {}
    for n in range(depth):
        if style == "torch":
            found |= {f"model.layers.{n}.{x}_layernorm.weight": (64,) for x in ("pre", "post")}
            found |= {f"model.layers.{n}.{x}_proj.weight": s for x, s in attention.items()}
            for e in range(experts):
                found |= {f"model.layers.{n}.experts.{e}.{x}.weight": s for x, s in mlp.items()}
        elif style == "linen":
            found |= {f"Block_{n}.RMSNorm_{k}.scale": (64,) for k in (0, 1)}
            found |= {f"Block_{n}.{x}.kernel": s[::-1] for x, s in attention.items()}
            for e in range(experts):
                for k, shape in enumerate(mlp.values()):
                    found[f"Block_{n}.Expert_{e}.Dense_{k}.kernel"] = shape[::-1]
        else:
            found |= {f"blocks.ln{k}.scale": (depth, 64) for k in (1, 2)}
            found |= {f"blocks.{x}.kernel": (depth, *s[::-1]) for x, s in attention.items()}
            found |= {f"blocks.moe.{x}.kernel": (depth, experts, *s[::-1]) for x, s in mlp.items()}
    structs = {shape: jax.ShapeDtypeStruct(shape, jnp.float32) for shape in set(found.values())}
    return collections.OrderedDict((name, structs[shape]) for name, shape in found.items())


def time_():
    ck.infer(decoder(2, 2, "torch"), decoder(2, 2, "linen"))  # Imports SciPy.
    for depth, experts, limit in [(77, 2, 2), (78, 256, 30)]:
        for style in ("linen", "stacked"):
            source, like = decoder(depth, experts, "torch"), decoder(depth, experts, style)
            start = time.perf_counter()
            port = ck.infer(source, like)
            taken = time.perf_counter() - start
            assert port.missing == port.unused == []
            figure = f"{show_time(taken)}; {len(port.rules)} rules"
            report(f"{len(source):,} shapes to {style}", figure, f"{limit} s", taken < limit)


def memory():
    random = np.random.default_rng(0)
    weights = [random.standard_normal((1024, 1024), np.float32) for _ in range(32)]
    with tempfile.TemporaryDirectory() as folder:
        source, target = (pathlib.Path(folder, f"{name}.safetensors") for name in "ab")
        ck.save(source, {f"h.{n}.weight": w for n, w in enumerate(weights)})
        ck.save(target, {f"d{n}": w.T.astype(jnp.bfloat16) for n, w in enumerate(weights[::-1])})
        ck.infer({"w": np.ones(2)}, {"w": np.ones(2)})
        tracemalloc.start()
        port = ck.infer(source, target)
        peak = tracemalloc.get_traced_memory()[1] / weights[0].nbytes
        tracemalloc.stop()
    assert port.doubts == port.missing == []
    report("values of 32 tensors, peak memory", f"{peak:.1f} tensors", "a few", peak < 6)


if __name__ == "__main__":
    rows = {"shapes": shapes, "scores": scores, "values": values, "time": time_, "memory": memory}
    for name in sys.argv[1:] or rows:
        rows[name]()
