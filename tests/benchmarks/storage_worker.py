"""The parts of bench_storage.py that need a process of their own. Each prints its figures."""

import pathlib
import re
import sys
import time

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.benchmarks.checkpoint_worker import megabytes
from tests.benchmarks.harness import seconds
from tests.checkpoint.servers import s3_options
from treekit import checkpoint


def io_megabytes(field):
    return int(re.search(rf"{field}: (\d+)", pathlib.Path("/proc/self/io").read_text())[1]) / 1e6


def reset_peak():
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def load(url, port, download, rounds):
    import s3fs

    def peer():
        s3fs.S3FileSystem(**s3_options(port)).get_file(url, download)
        safetensors.numpy.load_file(download)

    def ours():
        checkpoint.load(url, storage_options=s3_options(port))

    print(*seconds(ours, peer, rounds=int(rounds)))


def convert(source, port, target):
    checkpoint.open(source, storage_options=s3_options(port))  # Imports the client.
    before, written, start = reset_peak(), io_megabytes("write_bytes"), time.perf_counter()
    checkpoint.convert(source, target, storage_options=s3_options(port))
    elapsed, peak = time.perf_counter() - start, megabytes("VmHWM")
    print(elapsed, peak - before, peak, io_megabytes("write_bytes") - written)


def shards(path, port, rank, axis):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ("x",))

    def struct(entry):
        spec = [None] * len(entry.shape)
        # The vocabulary's size is odd, so that axis can't be halved.
        spec[int(axis) if entry.shape[int(axis)] % 2 == 0 else -1] = "x"
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(entry.shape, entry.dtype, sharding=sharding)

    like = {name: struct(entry) for name, entry in checkpoint.open(path).items()}
    small = min(like, key=lambda name: like[name].size)
    checkpoint.load(path, like[small], at=small)  # Starts the backend and the collectives.
    before, read = reset_peak(), io_megabytes("rchar")
    jax.block_until_ready(checkpoint.load(path, like))
    print(io_megabytes("rchar") - read, megabytes("VmHWM") - before)


if __name__ == "__main__":
    {"load": load, "convert": convert, "shards": shards}[sys.argv[1]](*sys.argv[2:])
