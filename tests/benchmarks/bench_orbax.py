"""Reading Orbax, against Orbax's own restore.

python -m tests.benchmarks.bench_orbax [--rounds N] [gpt2|small ...]
"""

import argparse
import pathlib
import tempfile

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from huggingface_hub import hf_hub_download

from tests.benchmarks.harness import blocking, compare
from treekit import checkpoint

TREES = {
    "gpt2": lambda: safetensors.numpy.load_file(
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    ),
    "small": lambda: {
        f"layer_{n}": array
        for n, array in enumerate(np.random.default_rng(0).random((500, 64, 64), np.float32))
    },
}
LABELS = {"gpt2": "distilgpt2", "small": "500 arrays of 16 kB"}


def race(name, path, rounds):
    tree = TREES[name]()
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    like = {key: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=device) for key, a in tree.items()}
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(path, tree)
        orbax.wait_until_finished()
        del tree
        for kind, arguments in (("NumPy", ()), ("JAX", (like,))):
            ours, peer = (blocking(f, path, *arguments) for f in (checkpoint.load, orbax.restore))
            work = f"{LABELS[name]} from Orbax, as {kind}"
            compare(work, ours, "Orbax's restore", peer, 1, rounds=rounds)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(TREES), help=" ".join(TREES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            race(name, pathlib.Path(folder, name), options.rounds)


if __name__ == "__main__":
    main()
