"""Writing and sampling against reverb's own client on plain dicts, and a queue under load.

Name the parts to run only some: `python -m tests.benchmarks.bench_reverb write queue load`.
"""

import dataclasses
import os
import statistics
import sys
import time

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import reverb

import treekit as tk
from tests.benchmarks import reverb_load
from tests.benchmarks.harness import compare, report, report_ratio

BATCH_SIZE, LENGTH, SEQUENCES, WARM_UP = 256, 16, 32, 2
SMALL, FRAMES = "small steps", "84×84×4 frames"
# The workload, the length of an item, and the targets for writing and for sampling.
CASES = [(SMALL, None, 5, 3), (FRAMES, None, 3, 2), (SMALL, LENGTH, 3, 1), (FRAMES, LENGTH, 1, 1)]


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
        if workload == SMALL:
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


def tables():
    """For each workload and kind of table, one that treekit writes and one that the peer does."""
    for workload, length, *_ in CASES:
        (step,) = steps_of(workload, 1)
        for side, codec in [("treekit", tk.Codec(step)), ("plain", tk.Codec(tk.to_flat(step)))]:
            yield tk.reverb.Table(f"{side} {workload} {length}", codec, BATCH_SIZE, length=length)
            if length is None:
                yield tk.reverb.Table(f"{side} {workload} queue", codec, 10**5, "fifo")


def our_episode(address, table, steps, length, period=None, flush=False):
    client, codec = tk.reverb.Client(address), tk.Codec(steps[0])
    writer = tk.reverb.Writer(client, f"treekit {table}", codec, length, period)

    def episode():
        for step in steps:
            writer.append(step)
            if flush:
                writer.flush()
        writer.end_episode()

    return episode


def plain_episode(address, table, steps, length, period=None, flush=False):
    """It flushes as seldom as it can without reverb logging a warning about pending items."""
    writer = reverb.Client(address).trajectory_writer(length or 1)
    dicts = [tk.to_flat(step) for step in steps]
    item, period = slice(-length, None) if length else -1, period or length or 1

    def episode():
        for count, step in enumerate(dicts, start=1):
            writer.append(step)
            if count % period == 0 and count >= (length or 1):
                trajectory = {name: column[item] for name, column in writer.history.items()}
                writer.create_item(f"plain {table}", 1.0, trajectory)
            if flush:
                writer.flush()
            elif count % (24 * period) == 0:
                writer.flush(24)
        writer.end_episode()

    return episode


def compare_reading(work, address, table, codec, batch_size, count, target, rounds=5):
    """Both read one table. Each turn has a new iterator, so neither fetches in the other's time."""

    def ours():
        return tk.reverb.batches(tk.reverb.Client(address), table, codec, batch_size)

    def plain():
        dataset = reverb.TrajectoryDataset.from_table_signature(
            address, table, max_in_flight_samples_per_worker=2 * batch_size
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
    report_ratio(work, our_time, "reverb's dataset", plain_time, target)


def write(address):
    def run(work, target, workload, length, count=1024, **options):
        case = address, f"{workload} {length}", steps_of(workload, count), length
        ours, plain = our_episode(*case, **options), plain_episode(*case, **options)
        compare(f"write {count} {work}", ours, "reverb's writer", plain, target, rounds=7)

    for workload, length, target, _ in CASES:
        run(workload + f" in sequences of {length}" * bool(length), target, workload, length)
    run(f"{SMALL}, with a sequence of {LENGTH} at each", 3, SMALL, LENGTH, 256, period=1)
    run(f"{FRAMES}, with a sequence of {LENGTH} at each", 1, FRAMES, LENGTH, 256, period=1)
    run(f"{SMALL}, with a flush after each", 1, SMALL, None, 256, flush=True)


def sample(address):
    for workload, length, _, target in CASES:
        table, steps = f"{workload} {length}", steps_of(workload)
        our_episode(address, table, steps, length)()
        plain_episode(address, table, steps, length)()
        size = SEQUENCES if length else BATCH_SIZE
        work = f"sample {size} {f'sequences of {length} ' * bool(length)}{workload}"
        compare_reading(work, address, f"treekit {table}", tk.Codec(steps[0]), size, 15, target)
        work, flat = f"{work} that reverb's writer wrote", tk.Codec(tk.to_flat(steps[0]))
        compare_reading(work, address, f"plain {table}", flat, size, 15, None)


def queue(address):
    """treekit fetches nothing ahead from a queue. The peer does, and loses it when dropped."""
    for workload in (SMALL, FRAMES):
        table, steps = f"{workload} queue", steps_of(workload)
        rounds, count, spare = 3, 10, 6
        fill = our_episode(address, table, steps, None)
        for _ in range(2 * rounds * (WARM_UP + count + spare)):
            fill()
        work, codec = f"take {BATCH_SIZE} {workload} from a queue", tk.Codec(steps[0])
        compare_reading(work, address, f"treekit {table}", codec, BATCH_SIZE, count, 1, rounds)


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
    target = f"under {reverb_load.GROWTH_MB[0]} ({reverb_load.GROWTH_MB[1]}) MB"
    report(work, figure, target, not reverb_load.leaking(result))


def main(parts):
    timings = [part for part in (write, sample, queue) if part.__name__ in parts or not parts]
    if timings:
        with tk.reverb.Server(list(tables())) as server:
            for timing in timings:
                timing(server.address)
    if "load" in parts or not parts:
        load()


if __name__ == "__main__":
    main(sys.argv[1:])
