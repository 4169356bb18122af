"""Which checkpoint a folder means, and what a file that is not what its name says is taken for."""

import bz2
import gzip
import json
import lzma
import os
import pathlib
import pickle
import shutil
import tarfile

import equinox as eqx
import flax.serialization
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training import checkpoints

from tests.checkpoint.support import assert_identical, ramp, refusal
from treekit import checkpoint as ck

pytestmark = [pytest.mark.standard_promotion, pytest.mark.any_jax]

OLD = pathlib.Path(__file__).parent / "fixtures" / "old"
OLD_TREE = {"w": ramp(2, 3), "layers": [{"b": ramp(2, dtype=jnp.bfloat16)}], "step": 3}


def touch(folder, *names):
    """A small checkpoint at each name, which holds that name."""
    for name in names:
        ck.save(folder / name, {"name": name}, format="msgpack")


@pytest.mark.parametrize(
    ("prefix", "steps"),
    [
        ("checkpoint_", [1, 1.5]),
        ("checkpoint_", [-3, -1]),
        ("checkpoint_", [1e-5, 0.5, 10, 9.75]),
        ("checkpoint_", [2, 1e20]),
        ("gen_v1.2_", [9, 10]),
        ("ckpt", [9, 10]),
        ("run_", [9, 10]),
        ("", [0.5, 0.25]),
    ],
)
@pytest.mark.parametrize("is_folder", [False, True], ids=["msgpack", "orbax"])
def test_a_flax_run_means_the_step_that_flax_restores(tmp_path, prefix, steps, is_folder):
    for step in steps:
        path = tmp_path / f"{prefix}{step}"
        ck.save(path, {"step": step}, format="orbax" if is_folder else "msgpack")
    assert ck.open(tmp_path).paths == (
        pathlib.Path(checkpoints.latest_checkpoint(tmp_path, prefix)),
    )
    (tmp_path / "events.out.tfevents.1700000000.host.7.0").write_bytes(b"\x18" + bytes(40))
    assert ck.load(tmp_path) == {"step": max(steps)}


@pytest.mark.parametrize(
    "names",
    [
        ["adapter_model.safetensors", "checkpoint-500/adapter_model.safetensors"],
        ["final.msgpack", "checkpoint_3"],
        ["last.ckpt", "7/model.safetensors"],
        ["weights.npz", "7/model.safetensors"],
        ["checkpoint_1", "checkpoint_1.0"],
        ["checkpoint_1", "checkpoint_01"],
        ["gen_1", "critic_1"],
        ["last.ckpt", "epoch=1-step=9.ckpt"],
        ["a.safetensors", "b.pt"],
        ["final_model/model.safetensors", "checkpoint-500/model.safetensors"],
        ["unet/diffusion_pytorch_model.safetensors", "text_encoder_2/model.safetensors"],
        ["mp_rank_00/model.pt", "mp_rank_01/model.pt"],
        ["run_0/model.msgpack", "run_1/model.msgpack"],
        ["checkpoint_seed_0", "checkpoint_seed_1"],
        ["checkpoints/checkpoint_5"],
    ],
    ids=" ".join,
)
def test_two_candidates_are_refused_by_name(tmp_path, names):
    touch(tmp_path, *names)
    message = refusal(ck.open, tmp_path)
    assert all(name.split("/")[0] in message.partition("Name one")[2] for name in names)


def test_a_file_beside_an_index_or_a_tree_is_a_candidate_too(tmp_path):
    touch(tmp_path, "part.safetensors")
    (tmp_path / "m.index.json").write_text('{"weight_map": {"name": "part.safetensors"}}')
    assert ck.load(tmp_path) == {"name": "part.safetensors"}
    touch(tmp_path, "other.safetensors")
    assert "m.index.json, other.safetensors" in refusal(ck.open, tmp_path)
    touch(tmp_path / "out", "a.npz")
    ck.save(tmp_path / "out" / "best", {"w": 1})
    assert "a.npz, best" in refusal(ck.open, tmp_path / "out")


@pytest.mark.parametrize(
    "names",
    [
        ["last.ckpt"],
        ["adapter_model.safetensors", "optimizer.pt", "rng_state.pth", "training_args.bin"],
        ["checkpoint-9/model.safetensors", "training_args.bin", "eval_20/losses.npz"],
        ["optimizer.pt"],
        ["step20/model.safetensors", "step3/model.safetensors", "best/model.safetensors"],
        ["model_20/model.safetensors", "model_3/model.safetensors", "eval/losses.npz"],
        ["rank_0/model.pt"],
    ],
    ids=" ".join,
)
def test_the_only_model_in_a_folder_is_found(tmp_path, names):
    touch(tmp_path, *names)
    assert ck.load(tmp_path) == {"name": names[0]}


def test_a_link_to_the_latest_step_is_no_second_candidate(tmp_path):
    touch(tmp_path, "checkpoint-2/model.safetensors")
    (tmp_path / "latest").symlink_to("checkpoint-2")
    assert ck.open(tmp_path).paths == (tmp_path / "checkpoint-2" / "model.safetensors",)


@pytest.mark.parametrize("shard", ["model.fp16-0000{}-of-00002", "model-0000{}-of-00002.fp16"])
def test_shards_of_a_variant(tmp_path, shard):
    homes = {name: shard.format(n) + ".safetensors" for n, name in enumerate("ab", 1)}
    for name, home in homes.items():
        safetensors.numpy.save_file({name: ramp(2)}, tmp_path / home)
    assert "index" in refusal(ck.open, tmp_path)
    (tmp_path / "model.safetensors.index.fp16.json").write_text(json.dumps({"weight_map": homes}))
    assert_identical(ck.load(tmp_path), {"a": ramp(2), "b": ramp(2)})


def test_a_step_with_no_commit_file_yet_is_passed_over(tmp_path, monkeypatch):
    from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

    def save(step):
        handler = ocp.CompositeCheckpointHandler()
        saver = ocp.Checkpointer(handler, temporary_path_class=CommitFileTemporaryPath)
        saver.save(
            tmp_path / str(step), ocp.args.Composite(default=ocp.args.StandardSave({"n": step}))
        )

    save(1)
    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save(2)
    assert ck.load(tmp_path) == {"n": 1}
    assert "never finished" in refusal(ck.open, tmp_path / "2")
    (tmp_path / "2" / "_CHECKPOINT_METADATA").write_text("")
    assert ck.load(tmp_path) == {"n": 1}
    ck.save(tmp_path / "3" / "default", {"w": ramp(2)})
    for name in ("_METADATA", "commit_success.txt"):  # As Orbax left one before it noted times.
        (tmp_path / "3" / "default" / name).unlink(missing_ok=True)
    assert ck.load(tmp_path) == {"n": 1}
    shutil.rmtree(tmp_path / "3")
    shutil.rmtree(tmp_path / "1")
    assert "never finished writing 2" in refusal(ck.open, tmp_path)


@pytest.mark.parametrize("name", ["orbax-0.2.6", "orbax-0.4.1", "orbax-0.4.1-run/3/state"])
@pytest.mark.parametrize("file", ["", "checkpoint"])
def test_old_orbax_by_its_folder_or_its_file(name, file):
    assert_identical(ck.load(OLD / name / file, OLD_TREE), OLD_TREE)


def test_old_runs():
    run = {"state": OLD_TREE, "config": {"rate": 0.1}}
    assert_identical(ck.load(OLD / "orbax-0.4.1-run", run), run)
    for inside in ("", "checkpoint_3", "checkpoint_3/checkpoint"):
        assert_identical(ck.load(OLD / "flax-0.7.5-run" / inside, OLD_TREE), OLD_TREE)


def test_old_orbaxs_file_without_its_arrays_is_refused(tmp_path):
    copy = shutil.copy(OLD / "orbax-0.4.1" / "checkpoint", tmp_path)
    assert "only a placeholder" in refusal(ck.convert, copy, tmp_path / "m.npz")


def test_a_json_item_may_have_any_file_name(tmp_path):
    handlers = {name: ocp.JsonCheckpointHandler(filename=name) for name in ("config.json", "cfg")}
    items = ocp.args.Composite(**{name: ocp.args.JsonSave({"a": [1]}) for name in handlers})
    ocp.Checkpointer(ocp.CompositeCheckpointHandler(**handlers)).save(tmp_path / "1", items)
    assert ck.load(tmp_path) == {"config.json": {"a": [1]}, "cfg": {"a": [1]}}
    assert ck.load(tmp_path / "1" / "cfg") == {"a": [1]}


@pytest.mark.parametrize("name", ["m.ckpt", "m", "m.bin", "m.safetensors"])
def test_equinoxs_file_with_a_json_line_under_any_name(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write(json.dumps({"notes": "x" * 900}).encode() + b"\n")
        eqx.tree_serialise_leaves(file, [ramp(2)])
    assert_identical(ck.load(tmp_path / name, [ramp(2) * 0]), [ramp(2)])


@pytest.mark.parametrize("suffix", [".safetensors", ".msgpack", ".npz", ".eqx", ".bin"])
@pytest.mark.parametrize("text", ["Entry not found", "<Error><Code>AccessDenied</Code></Error>\n"])
def test_a_servers_message_in_place_of_weights_is_quoted(tmp_path, suffix, text):
    (tmp_path / f"m{suffix}").write_text(text)
    assert f"text, not weights: {text.strip()!r}" in refusal(ck.open, tmp_path / f"m{suffix}")


@pytest.mark.parametrize("indent", [None, 2])
def test_an_eqx_file_of_json_alone_is_refused(tmp_path, indent):
    (tmp_path / "m.eqx").write_text(json.dumps({"width": 4}, indent=indent) + "\n")
    assert "JSON, and no arrays" in refusal(ck.open, tmp_path / "m.eqx")


@pytest.mark.parametrize(
    "array", [ramp(2, 3), ramp(0, 2), ramp(), ramp(300, dtype=np.int8)], ids=str
)
def test_a_bare_array_in_msgpack_both_ways(tmp_path, array):
    (tmp_path / "theirs").write_bytes(flax.serialization.to_bytes(array))
    assert_identical(ck.load(tmp_path / "theirs"), array)
    ck.save(tmp_path / "saved.msgpack", array)
    ck.convert(tmp_path / "theirs", tmp_path / "converted.msgpack")
    for path in tmp_path.glob("*.msgpack"):
        assert_identical(flax.serialization.from_bytes(array, path.read_bytes()), array)
        assert_identical(ck.load(path), array)


@pytest.mark.parametrize("old", ["relu", 2**70, np.zeros(0), np.array([1j, 2j])], ids=str)
def test_a_tensor_that_another_tool_put_under_a_name_in_the_metadata(tmp_path, old):
    ck.save(tmp_path / "a.safetensors", {"w": ramp(2), "x": old})
    with safetensors.safe_open(tmp_path / "a.safetensors", "np") as file:
        metadata = file.metadata()
    tensors = {"w": ramp(2), "x": ramp(8)}
    safetensors.numpy.save_file(tensors, tmp_path / "b.safetensors", metadata)
    assert_identical(ck.load(tmp_path / "b.safetensors"), tensors)


@pytest.mark.parametrize("suffix", [".safetensors", ".msgpack", ".bin"])
def test_an_archive_under_a_checkpoints_suffix(tmp_path, suffix):
    plain, path = tmp_path / "plain.safetensors", tmp_path / f"model{suffix}"
    ck.save(plain, {"w": ramp(2)})
    for name, library in {"gzip": gzip, "bzip2": bz2, "xz": lzma}.items():
        path.write_bytes(library.compress(plain.read_bytes()))
        assert f"compressed with {name}" in refusal(ck.open, path)
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(path, "w", format=format) as archive:
            archive.add(plain, plain.name)
        assert "a tar archive" in refusal(ck.open, path)


@pytest.mark.parametrize("data", ["Accès refusé".encode(), b"\x80\x04\x95" + bytes(range(1, 99))])
def test_other_bytes_are_not_taken_for_a_huge_header(tmp_path, data):
    (path := tmp_path / "model.safetensors").write_bytes(data)
    assert "not a safetensors file" in refusal(ck.open, path)


@pytest.mark.parametrize("name", ["params.pkl", "params.pt"])
def test_a_plain_pickle_is_named_as_one(tmp_path, name):
    (path := tmp_path / name).write_bytes(pickle.dumps({"w": ramp(2)}))
    assert "load it with pickle.load" in refusal(ck.open, path)


def saved_in_turn(folder, *names):
    for second, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file({name: ramp(1)}, folder / name)
        os.utime(folder / name, (second, second))


def test_a_later_save_in_another_format_is_not_passed_over(tmp_path):
    saved_in_turn(tmp_path / "a", "flax_model.msgpack", "model.safetensors")
    assert list(ck.load(tmp_path / "a")) == ["model.safetensors"]
    saved_in_turn(tmp_path / "b", "model.safetensors", "flax_model.msgpack")
    assert "model.safetensors, flax_model.msgpack" in refusal(ck.load, tmp_path / "b")


@pytest.mark.parametrize(
    "receipt", [".git/index", ".cache/huggingface/download/pytorch_model.bin.metadata"]
)
def test_a_hubs_copies_may_arrive_in_any_order(tmp_path, receipt):
    saved_in_turn(tmp_path, "model.safetensors", "pytorch_model.bin", receipt)
    assert list(ck.load(tmp_path)) == ["model.safetensors"]
    (tmp_path / "pytorch_model.bin").touch()
    assert "several checkpoints" in refusal(ck.load, tmp_path)


def test_a_snapshot_in_the_hubs_cache(tmp_path):
    saved_in_turn(tmp_path / "blobs", "first", "second")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.safetensors").symlink_to("../blobs/first")
    (snapshot / "flax_model.msgpack").symlink_to("../blobs/second")
    assert list(ck.load(snapshot)) == ["first"]
    ck.save(tmp_path / "blobs" / "second", {}, format="msgpack", overwrite=True)
    assert "several checkpoints" in refusal(ck.load, snapshot)


def test_two_formats_in_a_bucket(s3):
    for name in ("model.safetensors", "flax_model.msgpack"):
        ck.save(f"{s3.url}/{name}", {"name": name}, storage_options=s3.options)
    assert "several checkpoints" in refusal(ck.load, s3.url, storage_options=s3.options)
