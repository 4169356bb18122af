"""One conversion in a process of its own. Prints its seconds, and its peak memory above imports.

python -m tests.benchmarks.checkpoint_worker treekit|libraries SOURCE TARGET [RULES]
"""

import os
import pathlib
import re
import sys
import time

import einops  # noqa: F401
import numpy as np
import safetensors.numpy

from treekit import checkpoint


def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def main(who, source, target, rules=None):
    source, target = pathlib.Path(source), pathlib.Path(target)
    if who == "libraries" and target.suffix == ".msgpack":
        import flax.serialization
        import flax.traverse_util
    if not source.suffix or not target.suffix:
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer()  # Starts JAX's backend.

    def with_libraries():
        if source.suffix:
            tensors = safetensors.numpy.load_file(source)
        else:
            tensors = checkpoint_names(ocp.PyTreeCheckpointer().restore(source))
        if target.suffix == ".safetensors":
            safetensors.numpy.save_file(tensors, target)
        elif target.suffix == ".npz":
            np.savez(target, **tensors)
        elif target.suffix == ".msgpack":
            nested = flax.traverse_util.unflatten_dict(tensors, sep=".")
            target.write_bytes(flax.serialization.msgpack_serialize(nested, in_place=True))
        else:
            ocp.PyTreeCheckpointer().save(target, tensors)  # TensorStore syncs what it writes.
            return
        with target.open("r+b") as file:
            os.fsync(file.fileno())

    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = megabytes("VmRSS"), time.perf_counter()
    if who == "libraries":
        with_libraries()
    else:
        checkpoint.convert(source, target, rules)
    print(time.perf_counter() - start, megabytes("VmHWM") - before)


def checkpoint_names(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    parts = (checkpoint_names(child, f"{prefix}{key}.") for key, child in tree.items())
    return {name: leaf for part in parts for name, leaf in part.items()}


if __name__ == "__main__":
    main(*sys.argv[1:])
