"""The walk, the conversions and the import."""

import sys
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optree
import tree as dm_tree
from flax import serialization, struct

import treekit as tk
from tests.benchmarks.harness import compare, report, report_ratio, seconds, show_time
from tests.support import run_code


def layers(leaves):
    leaf = np.ones(2, np.float32)
    return {
        f"block{i}": [{"w": leaf, "b": leaf, "norm": (leaf, leaf, leaf)} for _ in range(2)]
        for i in range(leaves // 10)
    }


@struct.dataclass
class Inner:
    mean: object
    var: object
    name: str = struct.field(pytree_node=False, default="inner")


@struct.dataclass
class Outer:
    w: object
    b: object
    stats: Inner


@struct.dataclass
class Step:
    observation: dict
    action: object
    reward: object
    discount: object
    state: tuple


def walk():
    for leaves in (1_000, 10_000, 100_000):
        tree = layers(leaves)
        ours, dm, op = seconds(
            lambda tree=tree: list(tk.walk(tree)),
            lambda tree=tree: dm_tree.flatten_with_path(tree),
            lambda tree=tree: optree.tree_flatten_with_accessor(tree),
            rounds=7,
        )
        report_ratio(f"walk, {leaves:,} leaves", ours, "dm-tree", dm, 1.5)
        report_ratio(f"walk, {leaves:,} leaves", ours, "optree", op, 1.5)


def builtins():
    leaf = np.ones(2, np.float32)
    trees = {
        "1,000 records": [Outer(leaf, leaf, Inner(leaf, leaf)) for _ in range(500)],
        "250 records of dicts and tuples": [
            Step({"pos": leaf, "lidar": [leaf, leaf]}, leaf, leaf, leaf, (leaf, leaf))
            for _ in range(250)
        ],
    }
    for name, tree in trees.items():
        data, state = tk.to_builtins(tree), serialization.to_state_dict(tree)
        ours, peer = partial(tk.to_builtins, tree), partial(serialization.to_state_dict, tree)
        compare(f"to_builtins, {name}", ours, "Flax", peer, 1)
        ours = partial(tk.from_builtins, data, tree)
        peer = partial(serialization.from_state_dict, tree, state)
        compare(f"from_builtins, {name}", ours, "Flax", peer, 1.2)


def codec():
    for name, array in (("NumPy", np.asarray), ("JAX", jnp.asarray)):
        ones = [array(np.ones(size, np.float32)) for size in (3, 3, 8, 2, (), (), 16, 16)]
        step = Step(dict(zip(("pos", "vel", "lidar"), ones)), *ones[3:6], tuple(ones[6:]))
        encode = tk.Codec(step).encode
        compare(
            f"encode, 8 {name} leaves",
            lambda step=step, encode=encode: encode(step),
            "tree.map",
            lambda step=step: jax.tree.map(np.asarray, step),
            1,
        )


def imports():
    # treekit imports JAX, so one process times both, and noise between processes cancels.
    code = """
        from time import perf_counter as now
        start = now(); import jax; middle = now(); import treekit
        print(now() - start, middle - start)
    """
    runs = np.array([run_code(code).split() for _ in range(5)], float)
    (ours, peer), ratio = np.median(runs, axis=0), float(np.median(runs[:, 0] / runs[:, 1]))
    figure = f"{show_time(ours)}; jax {show_time(peer)}; {ratio:.2f} × its time"
    report("import treekit", figure, "at most 1.2 ×", ratio <= 1.2)


def growth():
    works = {
        "walk": lambda tree: list(tk.walk(tree)),
        "builtins and back": lambda tree: tk.from_builtins(tk.to_builtins(tree), tree),
        "flat and back": lambda tree: tk.from_flat(tk.to_flat(tree), tree),
    }
    for name, work in works.items():
        costs = []
        for leaves in (100_000, 1_000_000):
            tree = layers(leaves)
            (time_s,) = seconds(lambda tree=tree, work=work: work(tree), rounds=1)
            tracemalloc.start()
            work(tree)
            costs.append((time_s, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        time_ratio, memory_ratio = np.divide(costs[1], costs[0])
        figure = (
            f"{show_time(time_s)}; {time_ratio:.1f} × the time, {memory_ratio:.1f} × the memory"
        )
        report(f"{name}, 1,000,000 leaves against 100,000", figure)


if __name__ == "__main__":
    for part in (walk, builtins, codec, imports, growth):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
