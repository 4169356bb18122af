"""Reverb's own client reads what treekit writes, and the other way round, bit for bit."""

import pathlib
import subprocess

import numpy as np
import pytest

import treekit as tk
from tests.replay.servers import TIMEOUT, emptied, server_python, share, size
from tests.support import require

require("cramjam")

STEPS = 9
LENGTHS = {"steps": None, "sequences": 4, "episodes": "episode"}


def make_columns():
    random = np.random.default_rng(0)

    def noise(dtype, *shape):
        data = random.bytes(STEPS * int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(STEPS, *shape)

    columns = {np.dtype(code).name: noise(code, 2, 3) for code in "bBhHiIlLefdFD"}
    # Sizes on both sides of where the ways to compress and to decompress change.
    columns |= {f"bytes {n}": noise(np.uint8, n) for n in (1, 60, 61, 128, 256, 257, 4097, 70_000)}
    repeats = noise(np.uint8, 10).repeat(40, 1)
    return columns | {"bool": noise(np.uint8) > 127, "scalar": noise(np.int32), "runs": repeats}


COLUMNS = make_columns()
CODEC = tk.Codec({name: column[0] for name, column in COLUMNS.items()})
TABLES = share(
    *[
        tk.reverb.Table(f"{way} {kind}", CODEC, 100, "fifo", length=length)
        for way in ("to", "from")
        for kind, length in LENGTHS.items()
    ]
)


def picked(pick):
    return {name: column[pick] for name, column in COLUMNS.items()}


def bits(arrays):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


@pytest.fixture(scope="module")
def exchanged(shared_server, tmp_path_factory):
    """A client and the peer's folder, once both sides have written and the peer has read."""
    folder = tmp_path_factory.mktemp("peer")
    np.savez(folder / "steps.npz", **COLUMNS)
    client = emptied(shared_server, TABLES)
    for kind, length in LENGTHS.items():
        period = 3 if kind == "sequences" else None
        with tk.reverb.Writer(client, f"to {kind}", CODEC, length, period, TIMEOUT) as writer:
            for episode in (slice(0, 5), slice(5, None)):
                writer.extend(picked(episode), np.arange(STEPS)[episode])
                writer.end_episode()
    peer = pathlib.Path(__file__).with_name("native_peer.py")
    subprocess.run([server_python(), "-I", peer, shared_server.address, folder], check=True)
    return client, folder


@pytest.mark.parametrize(
    ("kind", "picks"),
    [
        ("steps", range(STEPS)),
        ("sequences", [slice(0, 4), slice(1, 5), slice(5, 9)]),
        ("episodes", [slice(0, 5), slice(5, 9)]),
    ],
)
def test_reverbs_dataset_reads_what_treekit_wrote(exchanged, kind, picks):
    _, folder = exchanged
    assert len(list(folder.glob(f"to {kind} *"))) == len(picks)
    for index, pick in enumerate(picks):
        with np.load(folder / f"to {kind} {index}.npz") as file:
            item = dict(file)
        assert item.pop("priority") == np.arange(STEPS)[pick].max()
        assert bits(item) == bits(picked(pick))


@pytest.mark.parametrize(
    ("kind", "picks"),
    [
        ("steps", range(STEPS)),
        # The third is stored as one step, and the fourth is delta-encoded.
        ("sequences", [slice(0, 4), slice(3, 7), slice(2, 6), slice(1, 5)]),
        ("episodes", [slice(0, 5), slice(5, 6), slice(6, 9)]),
    ],
)
def test_treekit_reads_what_reverbs_writers_wrote(exchanged, kind, picks):
    client, _ = exchanged
    info, batch = next(tk.reverb.batches(client, f"from {kind}", CODEC, len(picks), TIMEOUT))
    assert info.priority.tolist() == list(range(len(picks)))
    assert size(client, f"from {kind}") == 0
    if kind == "episodes":
        assert batch["scalar"].offsets.tolist() == [0, 5, 6, 9]
        assert bits({k: np.asarray(v.values)[:STEPS] for k, v in batch.items()}) == bits(COLUMNS)
    else:
        items = [{name: x[index] for name, x in batch.items()} for index in range(len(picks))]
        assert list(map(bits, items)) == [bits(picked(pick)) for pick in picks]
