"""Writing and sampling against reverb's own API on plain dicts, and a queue under load.

Name the parts to run only some: `python -m tests.benchmarks.bench_reverb write queue load`.
"""

import contextlib
import dataclasses
import itertools
import os
import statistics
import subprocess
import sys
import time

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import reverb
import tensorflow as tf

import treekit as tk
from tests.benchmarks import reverb_load
from tests.benchmarks.harness import compare, report, report_ratio

BATCH_SIZE, LENGTH, WARM_UP, TARGET = 256, 8, 2, 0.9


@dataclasses.dataclass
class Observation:
    view: np.ndarray
    velocity: np.ndarray
    target: np.ndarray


@dataclasses.dataclass
class Step:
    observation: Observation
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    first: np.ndarray
    memory: np.ndarray


def steps_of(workload, count=BATCH_SIZE):
    random = np.random.default_rng(0)

    def floats(*shape):
        return np.asarray(random.normal(size=shape), np.float32)

    def view():
        if workload == "small steps":
            return floats(16)
        # Blocks of one shade, so that frames compress as a game's do.
        return random.integers(0, 256, (21, 21, 4), np.uint8).repeat(4, 0).repeat(4, 1)

    return [
        Step(
            Observation(view(), floats(3), floats(3)),
            *(np.array(index, np.int32), floats(), floats(), np.array(False), floats(8)),
        )
        for index in range(count)
    ]


WORKLOADS = ["small steps", "84×84×4 frames"]


def tables():
    """For each workload and kind of table, one for treekit and one for the peer."""
    for workload, length in itertools.product(WORKLOADS, [None, LENGTH]):
        (step,) = steps_of(workload, 1)
        leading = () if length is None else (length,)
        signatures = {
            "treekit": tk.reverb.signature(tk.Codec(step), length),
            "plain": {
                name: tf.TensorSpec((*leading, *array.shape), array.dtype)
                for name, array in tk.to_flat(step).items()
            },
        }
        for side, signature in signatures.items():
            yield reverb.Table(
                f"{side} {workload} {length}",
                reverb.selectors.Uniform(),
                reverb.selectors.Fifo(),
                max_size=BATCH_SIZE,
                rate_limiter=reverb.rate_limiters.MinSize(1),
                signature=signature,
            )
            if length is None:
                yield reverb.Table.queue(f"{side} {workload} queue", 10**5, signature=signature)


@contextlib.contextmanager
def remote_server():
    command = [sys.executable, "-m", "tests.benchmarks.bench_reverb", "--serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield reverb.Client(f"localhost:{int(server.stdout.readline())}")


def our_episode(client, table, steps, length):
    writer = tk.reverb.Writer(client, f"treekit {table}", tk.Codec(steps[0]), length)

    def episode():
        for step in steps:
            writer.append(step)
        writer.end_episode()

    return episode


def plain_episode(client, table, steps, length):
    """It flushes as seldom as it can without reverb logging a warning about pending items."""
    writer = client.trajectory_writer(length or 1)
    dicts = [tk.to_flat(step) for step in steps]
    item = slice(-length, None) if length else -1

    def episode():
        for count, step in enumerate(dicts, start=1):
            writer.append(step)
            if count % (length or 1) == 0:
                trajectory = {name: column[item] for name, column in writer.history.items()}
                writer.create_item(f"plain {table}", 1.0, trajectory)
            if count % (24 * (length or 1)) == 0:
                writer.flush(24)
        writer.end_episode()

    return episode


def compare_reading(work, client, table, steps, batch_size, count, rounds=7):
    """Each turn has a new iterator, so that neither side fetches ahead in the other's time."""

    def ours():
        return tk.reverb.batches(client, f"treekit {table}", tk.Codec(steps[0]), batch_size)

    def plain():
        dataset = reverb.TrajectoryDataset.from_table_signature(
            client.server_address, f"plain {table}", max_in_flight_samples_per_worker=2 * batch_size
        )
        return dataset.batch(batch_size).as_numpy_iterator()

    def turn(open_samples):
        samples = open_samples()
        for _ in range(WARM_UP):
            next(samples)
        start = time.perf_counter()
        for _ in range(count):
            next(samples)
        return (time.perf_counter() - start) / count

    times = [(turn(ours), turn(plain)) for _ in range(rounds)]
    our_time, plain_time = map(statistics.median, zip(*times))
    report_ratio(work, our_time, "plain dicts", plain_time, TARGET)


def cases():
    for workload, length in itertools.product(WORKLOADS, [None, LENGTH]):
        name = workload + (f" in sequences of {length}" if length else "")
        yield name, f"{workload} {length}", steps_of(workload), length


def write(client):
    for name, *case in cases():
        ours, plain = our_episode(client, *case), plain_episode(client, *case)
        compare(f"write {BATCH_SIZE} {name}", ours, "plain dicts", plain, TARGET, rounds=15)


def sample(client):
    for name, table, steps, length in cases():
        our_episode(client, table, steps, length)()
        plain_episode(client, table, steps, length)()
        batch_size = BATCH_SIZE // (length or 1)
        compare_reading(f"sample {BATCH_SIZE} {name}", client, table, steps, batch_size, count=20)


def queue(client):
    """treekit fetches nothing ahead from a queue. The peer does, and loses it when dropped."""
    for workload in WORKLOADS:
        table, steps = f"{workload} queue", steps_of(workload)
        rounds, count, spare = 5, 10, 6
        for episode in (our_episode, plain_episode):
            fill = episode(client, table, steps, None)
            for _ in range(rounds * (WARM_UP + count + spare)):
                fill()
        work = f"take {BATCH_SIZE} {workload} from a queue"
        compare_reading(work, client, table, steps, BATCH_SIZE, count, rounds)


def load(steps=100_000):
    result = reverb_load.run(steps)
    faults = f"{result.lost} lost, {result.doubled} doubled, {result.altered} altered"
    exact = result.received == steps and not (result.lost or result.doubled or result.altered)
    figure = f"{steps / result.seconds:,.0f} steps a second; {faults}"
    report(f"{steps:,} steps from two actors to a learner", figure, "none", exact)
    figure = ", ".join(
        f"{role} {allocated:+.1f} ({resident:+.1f}) MB"
        for role, (allocated, resident) in result.growth_mb.items()
    )
    work = "allocated (and resident) memory, from the second quarter to the last"
    target = (
        f"under {reverb_load.CLIENT_GROWTH_MB} MB; {reverb_load.SERVER_GROWTH_MB} in the server"
    )
    steady = max(resident for _, resident in result.growth_mb.values()) < 40
    report(work, figure, f"{target} (40)", steady and not reverb_load.leaking(result))


def main(parts):
    if parts == ["--serve"]:
        server = reverb.Server(list(tables()))
        print(server.port, flush=True)
        sys.stdin.read()
        return
    timings = [part for part in (write, sample, queue) if part.__name__ in parts or not parts]
    if timings:
        with remote_server() as client:
            for timing in timings:
                timing(client)
    if "load" in parts or not parts:
        load()


if __name__ == "__main__":
    main(sys.argv[1:])
