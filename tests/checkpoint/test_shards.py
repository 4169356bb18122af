"""Writing safetensors in shards, and metadata."""

import concurrent.futures
import errno
import json
import os
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from tests.checkpoint.support import (
    assert_identical,
    awkward_tree,
    listing,
    ramp,
    refusal,
    write_shards,
)
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main

OLD = {name: ramp(250) + n for n, name in enumerate("abcd")}
NEW = {name: -array for name, array in OLD.items()}


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def test_the_names_and_the_index_are_those_of_transformers(tmp_path):
    ck.save(tmp_path / "model.safetensors", {**OLD, "e": ramp(900)}, max_shard_size="2KB")
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert listing(tmp_path) == [*names, "model.safetensors.index.json"]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 7600
    assert index["weight_map"] == dict(zip("abcde", [names[n] for n in (0, 0, 1, 1, 2)]))
    assert_identical(safetensors.numpy.load_file(tmp_path / names[1]), {n: OLD[n] for n in "cd"})
    assert all(metadata_of(tmp_path / name)["format"] == "pt" for name in names)
    assert list(ck.load(tmp_path / names[0])) == ["a", "b"]


@hypothesis.settings(max_examples=12)
@hypothesis.given(size=st.integers(1, 200))
def test_any_tree_comes_back(tmp_path_factory, size):
    folder = tmp_path_factory.mktemp("shards")
    ck.save(folder / "m.safetensors", awkward_tree(), max_shard_size=size)
    for path in (folder, folder / "m.safetensors"):
        assert_identical(ck.load(path), awkward_tree())
    for shard in folder.glob("m-*"):
        sizes = [entry.nbytes for entry in ck.open(shard).values()]
        assert sum(sizes) <= size or len(sizes) == 1


@pytest.mark.parametrize(
    ("size", "files"),
    [("1KB", 5), ("2 kb", 3), ("1.999KB", 5), ("3KiB", 3), ("4000", 1), (3999, 3), (2e3, 3)],
)
def test_sizes(tmp_path, size, files):
    ck.save(tmp_path / "m.safetensors", OLD, max_shard_size=size)
    assert len(listing(tmp_path)) == files


def test_bad_arguments(tmp_path):
    path = tmp_path / "m.safetensors"
    for size in (0, -1, True, 0.5, float("inf"), float("nan"), "", "GB", "5XB", "1e9", "9" * 5000):
        assert "is not a size" in refusal(ck.save, path, OLD, max_shard_size=size)
    assert "splits safetensors" in refusal(ck.save, tmp_path / "m.npz", OLD, max_shard_size=9)
    assert "no suffix" in refusal(ck.save, tmp_path / "m", OLD, "safetensors", max_shard_size=9)
    for metadata in ({"step": 1}, {1: "a"}, "a=b", {"a": "\udcff"}, {"treekit": "x"}):
        assert "metadata" in refusal(ck.save, path, OLD, metadata=metadata)
    assert not listing(tmp_path)


def test_metadata_is_stored_and_carried(tmp_path):
    ck.save(tmp_path / "a.npz", OLD, metadata={"step": "7", "é": "<b>"})
    flags = ["--metadata", "step=8=9", "--metadata", "format=flax", "--max-shard-size", "2KB"]
    assert main(["convert", str(tmp_path / "a.npz"), str(tmp_path / "b.safetensors"), *flags]) == 0
    ck.convert(tmp_path / "b.safetensors", tmp_path / "c.safetensors")
    for path in (tmp_path / "b-00002-of-00002.safetensors", tmp_path / "c.safetensors"):
        assert metadata_of(path).items() >= {"step": "8=9", "é": "<b>", "format": "flax"}.items()
    assert len(metadata_of(tmp_path / "c.safetensors")) == 4


def test_every_array_is_aligned(tmp_path):
    tree = {
        f"{n}{code}": ramp(n, dtype=code) for n in (1, 3, 8) for code in ("i1", "f8", "f2", "f4")
    }
    ck.save(tmp_path / "m.safetensors", tree)
    data = (tmp_path / "m.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert all((start + header[n]["data_offsets"][0]) % a.itemsize == 0 for n, a in tree.items())
    assert_identical(safetensors.numpy.load(data), tree)


def test_an_overwrite_leaves_no_earlier_file(tmp_path):
    path = tmp_path / "model.safetensors"
    write_shards(tmp_path, [{"x": ramp(1)}, {"y": ramp(1)}, {"z": ramp(1)}])
    (tmp_path / "config.json").write_text("{}")
    ck.save(tmp_path / "other.safetensors", OLD, max_shard_size=2000)
    for number, (size, files) in enumerate([(1000, 5), (2000, 3), (None, 1), (2000, 3), (9999, 1)]):
        assert "already exists" in refusal(ck.save, path, NEW, max_shard_size=size)
        tree = {name: array + number for name, array in OLD.items()}
        ck.save(path, tree, overwrite=True, max_shard_size=size)
        assert len(listing(tmp_path)) == files + 4
        assert_identical(ck.load(path), tree)


def test_a_source_among_the_files_that_are_replaced(tmp_path):
    index = write_shards(tmp_path, [{"a": ramp(300)}, {"b": ramp(300)}])
    path, shard = tmp_path / "model.safetensors", next(tmp_path.glob("model-*"))
    assert "harm" in refusal(ck.convert, shard, path, overwrite=True, max_shard_size=1)
    ck.convert(index, path, overwrite=True, max_shard_size=1, dtype="float16")
    assert_identical(ck.load(tmp_path), {name: ramp(300, dtype="f2") for name in "ab"})


def test_shards_of_two_saves_are_refused(tmp_path):
    for name, tree in {"old": OLD, "new": NEW}.items():
        ck.save(tmp_path / name / "model.safetensors", tree, max_shard_size=2000)
    shutil.copy(tmp_path / "new" / "model-00002-of-00002.safetensors", tmp_path / "old")
    assert "00002.safetensors is from another save" in refusal(ck.load, tmp_path / "old")


def test_racing_writers_leave_one_whole_set(tmp_path):
    def write(number):
        tree = {name: np.full(250, number) for name in OLD}
        ck.save(tmp_path / "m.safetensors", tree, overwrite=True, max_shard_size=2000)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(12)))
    assert len(np.unique(list(ck.load(tmp_path).values()))) == 1
    assert len(listing(tmp_path)) == 5


@pytest.mark.parametrize(
    ("ours", "theirs", "files"),
    [(2000, None, 5), (2000, 4000, 5), (None, None, 1), (None, 4000, 1)],
)
def test_a_set_that_lands_during_a_write_is_replaced_whole(tmp_path, ours, theirs, files):
    path, racers = tmp_path / "m.safetensors", [theirs]

    def race(x):
        while racers and any(tmp_path.glob(".m*")):
            ck.save(path, OLD, overwrite=True, max_shard_size=racers.pop())
        return x

    tree = {name: np.full(250, 7) for name in "abcd"}
    ck.save(path, tree, max_shard_size=2000)
    rule = ck.Rule({"x": "{name}"}, "{name}", compute=race)
    ck.convert(tree, path, [rule], overwrite=True, max_shard_size=ours)
    assert not racers
    assert_identical(ck.load(tmp_path), tree)
    assert len(listing(tmp_path)) == files


def test_a_file_does_not_hide_shards_that_land_during_its_write(tmp_path):
    path = tmp_path / "m.safetensors"

    def race(x):
        if any(tmp_path.glob(".m*")):
            ck.save(path, OLD, max_shard_size=2000)
        return x

    rule = ck.Rule({"x": "w"}, compute=race)
    assert "already exists" in refusal(ck.convert, {"w": ramp(2)}, path, rule)
    assert_identical(ck.load(tmp_path), OLD)


def test_an_error_among_the_renames_is_undone(tmp_path, monkeypatch):
    ck.save(tmp_path / "m.safetensors", OLD, max_shard_size=2000)
    before, rename = listing(tmp_path), os.replace

    def fail_at_the_second_shard(source, target):
        if "00002-of" in source.name:
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(os, "replace", fail_at_the_second_shard)
    options = {"overwrite": True, "max_shard_size": 2000}
    assert "as it was" in refusal(ck.save, tmp_path / "m.safetensors", NEW, **options)
    assert listing(tmp_path) == before
    assert_identical(ck.load(tmp_path), OLD)


@pytest.mark.slow
def test_transformers_loads_shards_and_a_converted_pickle(tmp_path):
    torch, transformers = require("torch"), require("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for name, size in {"single": None, "shards": "8KB"}.items():
        target = tmp_path / name / "model.safetensors"
        ck.convert(tmp_path / "pytorch_model.bin", target, max_shard_size=size)
        config.save_pretrained(target.parent)
        assert target.exists() == (size is None)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(target.parent)
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_the_index_says_where_a_name_is(tmp_path):
    index = write_shards(tmp_path, [{"a": ramp(1), "b": ramp(2)}, {"c": ramp(3)}])
    safetensors.numpy.save_file({"a": -ramp(4)}, tmp_path / "patch.safetensors")
    homes = json.loads(index.read_text())["weight_map"]
    homes.update(a="patch.safetensors", tied=homes["c"])
    index.write_text(json.dumps({"weight_map": homes}))
    assert f"puts 'tied' in {homes['c']}, which lacks it" in refusal(ck.load, tmp_path)
    assert_identical(ck.load(tmp_path, skip="tied"), {"a": -ramp(4), "b": ramp(2), "c": ramp(3)})


@pytest.mark.parametrize("suffix", [".msgpack", ".npz"])
def test_a_file_replaces_another_tools_shards_in_any_format(tmp_path, suffix):
    homes = {name: f"m-{n:05}-of-00004{suffix}" for n, name in enumerate(OLD, 1)}
    for name, home in homes.items():
        ck.save(tmp_path / home, {name: OLD[name]})
    path = tmp_path / f"m{suffix}"
    index = tmp_path / f"m{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    assert "index.json: it already exists" in refusal(ck.save, path, NEW)
    assert "harm the source" in refusal(ck.convert, tmp_path / homes["a"], path, overwrite=True)
    ck.convert(path, path, overwrite=True)
    assert listing(tmp_path) == [path.name]
    assert_identical(ck.load(tmp_path), OLD)


def test_files_that_only_look_like_shards_of_another_format_stay(tmp_path):
    ck.save(tmp_path / "m-00001-of-00002.npz", OLD)
    (tmp_path / "m.npz.index.json").write_text('{"rows": 250}')
    ck.save(tmp_path / "m.npz", OLD)
    ck.save(tmp_path / "m.npz", NEW, overwrite=True)
    assert len(listing(tmp_path)) == 3


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_name_that_leaves_no_room_for_an_index(tmp_path, suffix):
    ck.save(path := tmp_path / suffix.rjust(250, "m"), OLD)
    assert_identical(ck.load(path), OLD)


@pytest.mark.parametrize("size", [None, 2000])
@pytest.mark.parametrize(
    ("name", "index", "shard"),
    [
        ("m.fp16.safetensors", "m.safetensors.index.fp16.json", "m.fp16-0000{}-of-00004"),
        ("m.fp16.safetensors", "m.safetensors.index.fp16.json", "m-0000{}-of-00004.fp16"),
        ("m.safetensors", "m.safetensors.index.json", "m-{}-of-4"),
    ],
)
def test_shards_under_other_tools_names_are_replaced_whole(tmp_path, name, index, shard, size):
    homes = {key: f"{shard.format(n)}.safetensors" for n, key in enumerate(OLD, 1)}
    for key, home in homes.items():
        safetensors.numpy.save_file({key: OLD[key]}, tmp_path / home)
    (tmp_path / index).write_text(json.dumps({"weight_map": homes}))
    assert_identical(ck.load(tmp_path / name), OLD)
    assert f"{index}: it already exists" in refusal(ck.save, tmp_path / name, NEW)
    ck.save(tmp_path / name, NEW, overwrite=True, max_shard_size=size)
    parts = [name.replace(".safe", f"-0000{n}-of-00002.safe") for n in (1, 2)]
    assert listing(tmp_path) == sorted([*parts, index] if size else [name])
    assert_identical(ck.load(tmp_path), NEW)
