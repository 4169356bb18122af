"""Orbax folders and PyTorch files in a real S3 bucket: only the bytes that are asked for move."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from tests.checkpoint.support import assert_identical, awkward_tree, ramp, refusal
from tests.checkpoint.test_locating import OLD, OLD_TREE
from tests.checkpoint.test_orbax import CONFIG, LAYOUTS, orbax_save
from tests.support import require
from treekit import checkpoint as ck

pytestmark = [pytest.mark.standard_promotion, pytest.mark.slow, pytest.mark.any_jax]

NOISE = np.random.default_rng(0).integers(
    0, 256, (3, 1024, 1024), np.uint8
)  # It can't be compressed.


def put(s3, folder, name="m"):
    s3.client.put(str(folder), f"{s3.url}/{name}", recursive=True)
    return f"{s3.url}/{name}"


def moved(s3, function):
    before = s3.traffic.sent
    return function(), s3.traffic.sent - before


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_open_reads_no_array_and_load_only_those_it_needs(tmp_path, s3, layout):
    tree = {"a": NOISE[0], "b": {"c/d": NOISE[1]}, "e": [NOISE[2], 3, ramp()], "s": "text"}
    orbax_save(tmp_path / "m", tree, 1 << 18, **layout)
    url = put(s3, tmp_path / "m")
    opened, sent = moved(s3, lambda: ck.open(url, storage_options=s3.options))
    assert sent < 50_000
    got, sent = moved(s3, opened["a"].read)
    assert_identical(got, NOISE[0])
    assert sent < 1.05 * NOISE[0].nbytes
    got, sent = moved(s3, opened["e.0"].data.window((slice(600, 700), slice(5, 9))).read)
    assert_identical(got, NOISE[2, 600:700, 5:9])
    assert sent < 0.3 * NOISE[0].nbytes
    assert_identical(ck.load(url, storage_options=s3.options), tree)


def test_a_run_is_written_and_read_by_its_url(s3):
    options = {"storage_options": s3.options}
    step = {"state": awkward_tree(), "config": CONFIG, "rng": jax.random.key(1), "seen": ramp(2)}
    del step["state"]["dotted.name"]  # skip= would nest it.
    ck.save(f"{s3.url}/9", step, "orbax-step", **options)
    ck.convert(f"{s3.url}/9", f"{s3.url}/10", format="orbax-step", skip="seen", **options)
    s3.client.pipe_file(f"{s3.url}/11/_CHECKPOINT_METADATA", b'{"init_timestamp_nsecs": 1}')
    del step["seen"]
    assert_identical(ck.load(s3.url, **options), step)


@pytest.mark.parametrize("name", ["orbax-0.2.6", "orbax-0.4.1", "flax-0.7.5-run"])
def test_old_checkpoints(s3, name):
    assert_identical(ck.load(put(s3, OLD / name), OLD_TREE, storage_options=s3.options), OLD_TREE)


def test_an_index_of_several_levels(tmp_path, s3):
    tree = {f"layer_{n}": NOISE[0, n] for n in range(30)}
    ocp.PyTreeCheckpointer().save(tmp_path / "flat", tree)
    ocp.PyTreeCheckpointer().save(tmp_path / "m", tree)
    (tmp_path / "m" / "manifest.ocdbt").unlink()
    old, new = (
        tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/{name}/", **more})
        for name, more in [("flat", {}), ("m", {"config": {"max_decoded_node_bytes": 400}})]
    )
    with tensorstore.Transaction() as together:
        for key in old.result().list().result():
            new.result().with_transaction(together)[key] = old.result()[key]
    manifest = tensorstore.ocdbt.dump(tensorstore.KvStore.open(f"file://{tmp_path}/m/").result())
    assert manifest.result()["versions"][-1]["root_height"] > 1
    assert_identical(ck.load(put(s3, tmp_path / "m"), storage_options=s3.options), tree)


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_a_folder_that_changes_or_loses_a_file(tmp_path, s3, layout):
    for number in (0, 1):
        orbax_save(tmp_path / str(number), {"w": NOISE[number], f"n{number}": 1}, **layout)
    url = put(s3, tmp_path / "0")
    opened = ck.open(url, storage_options=s3.options)
    s3.client.rm(url, recursive=True)
    put(s3, tmp_path / "1")
    assert "changed after it was opened" in refusal(opened["w"].read)
    s3.client.rm(max(s3.client.find(url), key=s3.client.size))
    assert url in refusal(ck.load, url, storage_options=s3.options)


def test_a_pytorch_file_is_read_by_range(tmp_path, s3):
    torch = require("torch")
    tensors = {name: torch.from_numpy(NOISE[n].copy()) for n, name in enumerate("abc")}
    torch.save({**tensors, "t": tensors["a"].T, "best": np.float64(1)}, tmp_path / "m.pt")
    url = put(s3, tmp_path / "m.pt", "m.pt")
    opened, sent = moved(s3, lambda: ck.open(url, storage_options=s3.options))
    assert sent < 1_000_000
    got, sent = moved(s3, opened["b"].read)
    assert_identical(got, NOISE[1])
    assert sent < 1.2 * NOISE[1].nbytes
    assert_identical(opened["t"].read(), NOISE[0].T)
