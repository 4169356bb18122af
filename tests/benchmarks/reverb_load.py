"""Two actor processes and a learner process move numbered steps through a queue table.

Each builds its own codec.
"""

import contextlib
import ctypes
import dataclasses
import json
import pathlib
import resource
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np

import treekit as tk
from tests.support import ROOT, python_environment

ACTORS, BATCH_SIZE, QUEUE_SIZE, EPISODE_STEPS, TIMEOUT = 2, 250, 500, 1000, 120
# Allocated and resident. An actor's steps take 200 MB.
GROWTH_MB = 3, 20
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
    """For each client, the growth of its allocated and of its resident memory."""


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
    return any(np.greater_equal(mb, GROWTH_MB).any() for mb in result.growth_mb.values())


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


def run(steps, python=None):
    table = tk.reverb.Table("queue", tk.Codec(step(0)), QUEUE_SIZE, "fifo")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(tk.reverb.Server([table], python))
        workers = {}
        for role in ["learner", *(f"actor {actor}" for actor in range(ACTORS))]:
            workers[role] = stack.enter_context(start(role, server.address, steps))
            stack.callback(workers[role].kill)
        for worker in workers.values():
            worker.stdout.readline()
        began = time.perf_counter()
        for worker in workers.values():
            worker.stdin.close()
        reports = {role: json.loads(worker.stdout.readline()) for role, worker in workers.items()}
        seconds = time.perf_counter() - began
        growth_mb = {role: report.pop("growth") for role, report in reports.items()}
        left = tk.reverb.Client(server.address).server_info(TIMEOUT)["queue"].current_size
        reports["learner"]["doubled"] += left
    return Result(**reports["learner"], seconds=seconds, growth_mb=growth_mb)


def start(role, address, steps):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, role, address, str(steps)],
        env=python_environment(),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def work(role, address, steps):
    client = tk.reverb.Client(address)
    print("ready", flush=True)
    sys.stdin.read()
    report = learn(client, steps) if role == "learner" else act(client, steps, int(role[-1]))
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2], int(sys.argv[3]))
