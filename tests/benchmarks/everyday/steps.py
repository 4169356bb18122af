"""Stacking steps, and the Codec."""

import jax
import numpy as np

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import make_step


def steps_1000():
    rng = np.random.default_rng(0)
    return [make_step(rng) for _ in range(1000)]


@row("stack", "tree.map(np.stack)", steps_1000, at_least=2)
def _(steps):
    return lambda: tk.stack(steps), lambda: jax.tree.map(lambda *xs: np.stack(xs), *steps)
