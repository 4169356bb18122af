"""Remote and sharded checkpoints, on distilgpt2. Linux only. S3 is SeaweedFS, on localhost.

    python -m tests.benchmarks.bench_storage [--rounds N] [--copies N] [PART ...]

`convert` needs 7 GB of disk in the temporary folder, for the server.
"""

import argparse
import concurrent.futures
import contextlib
import io
import os
import pathlib
import tempfile

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

from tests.benchmarks.harness import compare, report, report_ratio, seconds, show_time
from tests.checkpoint import servers
from tests.support import run_python
from treekit import checkpoint
from treekit._cli import main as command

REMOTE_PARTS = ("bytes", "load", "convert")
PARTS = ("tiny", "processes", "hub", *REMOTE_PARTS)
URL = f"s3://{servers.BUCKET}/model.safetensors"


def distilgpt2():
    return pathlib.Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))


def worker(*arguments, **options):
    printed = run_python("-m", "tests.benchmarks.storage_worker", *arguments, **options)
    return [float(word) for word in printed.splitlines()[-1].split()]


def show(path):
    with contextlib.redirect_stdout(io.StringIO()):
        assert command(["show", path]) == 0


def tiny(folder, rounds):
    path = folder / "tiny.safetensors"
    tensors = {f"layers.{n}.w": np.full(4, n, np.float32) for n in range(20_000)}
    safetensors.numpy.save_file(tensors, path)
    ours, peer = (lambda f=f: f(path) for f in (checkpoint.load, safetensors.numpy.load_file))
    compare("20,000 tensors of 16 bytes", ours, "load_file", peer, 0.5, rounds=3 * rounds)


def processes():
    path = distilgpt2()
    size = path.stat().st_size / 1e6
    for axis, name in enumerate(("first", "last")):
        [port] = servers.free_ports(1)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            arguments = [("shards", path, port, rank, -axis) for rank in range(2)]
            runs = list(pool.map(lambda own: worker(*own, JAX_PLATFORMS="cpu"), arguments))
        read, memory = (max(column) / size for column in zip(*runs))
        figure = f"{read:.2f} of the file is read, and {memory:.2f} of it is the peak memory"
        work = f"a load in each of 2 processes, sharded on the {name} axis"
        report(work, figure, "about half", max(read, memory) < 0.6)


def hub(rounds):
    [elapsed] = seconds(lambda: show("hf://openai-community/gpt2"), rounds=rounds)
    report("show hf://openai-community/gpt2", show_time(elapsed), "seconds", elapsed < 5)


def bytes_moved(traffic):
    os.environ["AWS_ENDPOINT_URL"] = servers.s3_options(traffic.port)["endpoint_url"]
    checkpoint.convert(distilgpt2(), URL.replace("safetensors", "npz"))
    for format in ("safetensors", "npz"):
        url, name = URL.replace("safetensors", format), "transformer.h.0.attn.c_proj.weight"
        for work, function in (("show", show), ("open", checkpoint.open)):
            traffic.sent = 0
            function(url)
            header = traffic.sent
            report(f"{work} of a remote {format}", f"{header / 1e3:.0f} KB", "1 MB", header < 1e6)
        traffic.sent = 0
        size = checkpoint.load(url, at=name).nbytes
        ratio = (traffic.sent - header) / size
        report(f"one tensor of a remote {format}", f"{ratio:.3f} × its bytes", "1.2", ratio <= 1.2)


def slow_load(traffic, folder, rounds):
    traffic.delay = 0.02
    ours, peer = worker("load", URL, traffic.port, folder / "download", rounds)
    traffic.delay = 0
    report_ratio("load from S3, 20 ms a request", ours, "get_file and load_file", peer, 1)


def convert(port, copies):
    source = URL.replace("model.", "large.")
    tree = {f"copy{n}": checkpoint.open(distilgpt2()) for n in range(copies)}
    checkpoint.convert(tree, source, storage_options=servers.s3_options(port))
    elapsed, above, peak, written = worker("convert", source, port, URL.replace("model.", "out."))
    figure = (
        f"{above:.0f} MB above its imports and {peak:.0f} MB in all, "
        f"{written:.0f} MB written to disk, in {show_time(elapsed)}"
    )
    work = f"S3 to S3 convert of {copies * distilgpt2().stat().st_size / 1e9:.1f} GB"
    report(work, figure, "300 MB, and no local copy", peak < 300 and written < 1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=PARTS, help=" ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--copies", type=int, default=10, help="of distilgpt2, for convert")
    options = parser.parse_args()
    os.environ.update(servers.ENVIRONMENT)
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port = traffic = None
        if set(options.parts) & set(REMOTE_PARTS):
            port = stack.enter_context(servers.seaweedfs(folder))
            traffic = stack.enter_context(servers.relay(port))
            checkpoint.convert(distilgpt2(), URL, storage_options=servers.s3_options(port))
        parts = {
            "tiny": lambda: tiny(folder, options.rounds),
            "processes": processes,
            "hub": lambda: hub(options.rounds),
            "bytes": lambda: bytes_moved(traffic),
            "load": lambda: slow_load(traffic, folder, options.rounds),
            "convert": lambda: convert(port, options.copies),
        }
        for part in options.parts:
            parts[part]()


if __name__ == "__main__":
    main()
