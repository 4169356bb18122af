"""Two actor processes and a learner process move numbered steps through a queue table.

Each builds its own codec. This process holds the server.
"""

import contextlib
import ctypes
import dataclasses
import json
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.support import ROOT, python_environment

ACTORS, BATCH_SIZE, QUEUE_SIZE, EPISODE_STEPS, TIMEOUT = 2, 250, 500, 1000, 120
# The server's own buffers fill and drain: by under 30 MB in 200,000 steps, which carry 800 MB.
CLIENT_GROWTH_MB, SERVER_GROWTH_MB = 6, 30
NOISE = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)


@dataclasses.dataclass
class Step:
    number: np.ndarray
    pixels: np.ndarray
    memory: np.ndarray
    task: str = "count"


@dataclasses.dataclass
class Result:
    received: int
    lost: int
    doubled: int
    altered: int
    seconds: float
    growth_mb: dict
    """For each process, the growth of its allocated and of its resident memory."""


def step(number):
    """Works on a vector of numbers too, which lets the learner check a batch at once."""
    number = np.asarray(number, np.int64)
    column = number[..., None]
    memory = (column + np.arange(8)).astype(np.uint16).view(jnp.bfloat16)
    return Step(number, NOISE + column.astype(np.uint8), memory)


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def memory_mb():
    """Allocated and resident memory. The second wanders by tens of MB as threads come and go."""
    heap = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return (heap.mapped + heap.in_use) / 2**20, pages * resource.getpagesize() / 2**20


def growth(readings):
    """From the second quarter of the run to the last. A leak lifts the floor; a backlog doesn't."""
    quarters = np.array_split(np.array(readings), 4)
    return (quarters[3].min(0) - quarters[1].min(0)).tolist()


def leaking(result):
    return any(
        allocated >= (SERVER_GROWTH_MB if role == "server" else CLIENT_GROWTH_MB)
        for role, (allocated, _) in result.growth_mb.items()
    )


def act(client, steps, actor):
    readings = []
    with tk.reverb.Writer(client, "queue", tk.Codec(step(0)), timeout=TIMEOUT) as writer:
        for index, number in enumerate(range(actor, steps, ACTORS), start=1):
            writer.append(step(number))
            if index % BATCH_SIZE == 0:
                readings.append(memory_mb())
            if index % EPISODE_STEPS == 0:
                writer.end_episode()
    return {"growth": growth(readings)}


def learn(client, steps):
    seen, altered, readings = np.zeros(steps, int), 0, []
    samples = tk.reverb.batches(client, "queue", tk.Codec(step(0)), BATCH_SIZE, TIMEOUT)
    for _ in range(steps // BATCH_SIZE):
        got = next(samples).data
        expected = step(got.number)
        np.add.at(seen, got.number, 1)
        wrong = (got.pixels != expected.pixels).any(1)
        wrong |= (got.memory.view(np.uint16) != expected.memory.view(np.uint16)).any(1)
        altered += int(wrong.sum())
        readings.append(memory_mb())
    counts = {"received": seen.sum(), "lost": (seen == 0).sum(), "doubled": (seen > 1).sum()}
    return {"growth": growth(readings), "altered": altered} | {k: int(n) for k, n in counts.items()}


def run(steps):
    import reverb

    table = reverb.Table.queue(
        "queue", QUEUE_SIZE, signature=tk.reverb.signature(tk.Codec(step(0)))
    )
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = reverb.Server([table], None, reverb.checkpointers.DefaultCheckpointer(folder))
        stack.callback(server.stop)
        workers = {}
        for role in ["learner", *(f"actor {actor}" for actor in range(ACTORS))]:
            workers[role] = stack.enter_context(start(role, server.port, steps))
            stack.callback(workers[role].kill)
        for worker in workers.values():
            worker.stdout.readline()
        began, readings = time.perf_counter(), []
        for worker in workers.values():
            worker.stdin.close()
        while workers["learner"].poll() is None:
            if table.info.num_unique_samples < steps:
                readings.append(memory_mb())
                seconds = time.perf_counter() - began
            time.sleep(0.02)
        reports = {role: json.loads(worker.stdout.read()) for role, worker in workers.items()}
        growth_mb = {role: report.pop("growth") for role, report in reports.items()}
        reports["learner"]["doubled"] += table.info.current_size
    growth_mb["server"] = growth(readings)
    return Result(**reports["learner"], seconds=seconds, growth_mb=growth_mb)


def start(role, port, steps):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, role, str(port), str(steps)],
        env=python_environment(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2"),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def work(role, port, steps):
    import reverb

    client = reverb.Client(f"localhost:{port}")
    print("ready", flush=True)
    sys.stdin.read()
    report = learn(client, steps) if role == "learner" else act(client, steps, int(role[-1]))
    print(json.dumps(report))


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
