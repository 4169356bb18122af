"""Damaged and oversized files are refused by name and cause, and cheaply."""

import contextlib
import io
import json
import os
import shutil
import struct
import tracemalloc
import zipfile

import flax.serialization
import hypothesis
import hypothesis.strategies as st
import msgpack
import numpy as np
import pytest

import treekit as tk
from tests.checkpoint.support import (
    assert_identical,
    awkward_tree,
    field,
    ramp,
    refusal,
    write_safetensors,
    write_shards,
)
from tests.support import require
from treekit import checkpoint as ck

FILE_SUFFIXES = [".safetensors", ".msgpack", ".npz", ".eqx"]
file_suffix = pytest.mark.parametrize("suffix", FILE_SUFFIXES)


def assert_refused(path, *causes):
    message = refusal(ck.load, path)
    assert all(str(part) in message for part in (path.name, *causes)), message


@pytest.mark.any_jax
@file_suffix
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    ck.save(path, {"a": ramp(2), "b": (ramp(3), 1)})
    whole = path.read_bytes()
    for size in reversed(range(1, len(whole))):
        os.truncate(path, size)
        assert path.name in refusal(ck.open, path), size
    path.write_bytes(whole[: len(whole) // 2])
    assert_refused(path, "cut short")


def test_a_cut_torch_file(tmp_path):
    torch = require("torch")
    torch.save({"w": torch.ones(100)}, tmp_path / "m.pt")
    (tmp_path / "m.pt").write_bytes((tmp_path / "m.pt").read_bytes()[:-100])
    assert_refused(tmp_path / "m.pt", "cut short")


@pytest.mark.any_jax
@file_suffix
def test_damage_gives_a_tree_error_or_a_whole_result(tmp_path, suffix):
    """Without a checksum, an edit may change what it hits. It must never change anything else."""
    path = tmp_path / f"m{suffix}"
    random = np.random.default_rng(0)
    witnesses = {f"witness{n}": random.integers(0, 256, 24, np.uint8) for n in range(4)}
    ck.save(path, {**awkward_tree(), **witnesses})
    whole, names = path.read_bytes(), set(ck.open(path))
    new_bytes = st.binary(max_size=4) | st.sampled_from([b"9", b"-", b"\xff" * 4, b"[", b"null"])
    edit = st.tuples(st.sampled_from(range(len(whole))), st.booleans(), new_bytes)

    @hypothesis.settings(max_examples=400)
    @hypothesis.given(st.lists(edit, min_size=1, max_size=3))
    def check(edits):
        data = bytearray(whole)
        for position, is_insertion, new in edits:
            data[position : position + (0 if is_insertion else len(new) or 1)] = new
        path.unlink()  # Writing over a file makes ext4 wait for the disk.
        path.write_bytes(data)
        try:
            loaded, opened = ck.load(path), ck.open(path)
        except tk.TreeError as error:
            message = str(error)
        else:
            assert len(tk.to_flat(loaded)) == len(opened)
            for name, want in witnesses.items():
                start = whole.index(want.tobytes())
                is_unhurt = data[start : start + want.size] == want.tobytes()
                has_name = data.count(name.encode()) == whole.count(name.encode())
                if suffix == ".npz" or (is_unhurt and has_name):  # Only npz has checksums.
                    assert opened[name].read().tobytes() == want.tobytes()
            if suffix == ".npz":
                assert set(opened) == names
                assert_identical(loaded, {**awkward_tree(), **witnesses})
            return
        assert path.name in message

    check()


@pytest.mark.parametrize("suffix", [*FILE_SUFFIXES, ".bin", ".json", ""])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "web page"),
    ],
    ids=["lfs", "html"],
)
def test_what_a_bad_download_leaves(tmp_path, suffix, contents, cause):
    (tmp_path / f"m{suffix}").write_bytes(contents)
    assert_refused(tmp_path / f"m{suffix}", cause)


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": field(0, 4), "b": field(2, 6)}, 6, "'a' and 'b' overlap"),
        ({"a": field(0, 4), "b": field(0, 4)}, 4, "overlap"),
        ({"a": field(0, 2), "b": field(4, 6)}, 6, "gap"),
        ({"a": field(0, 2)}, 6, "trailing"),
        ({"a": field(0, 8)}, 6, "cut short"),
        ({"a": field(0, 4, [5])}, 4, "needs 5 bytes"),
        ({"a": field(0, 4, [-2, -2])}, 4, "impossible shape"),
        ({"a": field(0, 0, [0, 2**62])}, 0, "impossible shape"),
        ({"a": field(4, 0, [4])}, 4, "impossible offsets"),
        ({"a": {"dtype": "U8", "shape": [0]}}, 0, "'data_offsets' is missing"),
        (
            b'{"a": %s, "a": %s}' % ((json.dumps(field(0, 1)).encode(),) * 2),
            1,
            "duplicate name 'a'",
        ),
    ],
)
def test_safetensors_headers(tmp_path, header, size, cause):
    assert_refused(write_safetensors(tmp_path / "m.safetensors", header, bytes(size)), cause)


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def test_duplicate_names_in_npz_and_msgpack(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("a.npy", npy_bytes(ramp(1)))
        archive.writestr("a", npy_bytes(ramp(2)))
    assert_refused(tmp_path / "m.npz", "duplicate name 'a'")
    (tmp_path / "m.msgpack").write_bytes(b"\x82\xa1a\x01\xa1a\x02")
    assert_refused(tmp_path / "m.msgpack", "duplicate name 'a'")
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes({"a.b": 1, "a": {"b": 2}}))
    assert_refused(tmp_path / "m.msgpack", "duplicate name 'a.b'")


@pytest.mark.parametrize("position", [0, 1])
def test_a_flipped_bit_in_npz_data(tmp_path, position):
    ck.save(tmp_path / "m.npz", [ramp(5000), ramp(5000) + 5000])
    data = bytearray((tmp_path / "m.npz").read_bytes())
    data[data.index(np.float32(4000 + 5000 * position).tobytes() + b"\0")] ^= 1
    (tmp_path / "m.npz").write_bytes(data)
    assert_refused(tmp_path / "m.npz", "CRC")
    assert "CRC" in refusal(ck.convert, tmp_path / "m.npz", tmp_path / "m.safetensors")


def test_shards_that_disagree_with_their_index(tmp_path):
    index = write_shards(
        tmp_path / "m", [{"a": ramp(1)}, {"b": ramp(1), "a": ramp(2), "c": ramp(1)}]
    )
    homes = json.loads(index.read_text())["weight_map"]
    first, second = sorted(file.name for file in index.parent.glob("*.safetensors"))
    index.write_text(json.dumps({"weight_map": {"a": first, "b": second, "z": first}}))
    assert_refused(index, "'c', which the index")
    index.write_text(json.dumps({"weight_map": {**homes, "a": first}}))
    (index.parent / first).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{first}: this is a Git LFS pointer" in refusal(ck.open, index)
    (index.parent / first).unlink()
    assert_refused(index, f"{first} is missing")
    index.unlink()
    assert_refused(index.parent, "index (*.index.json) is missing")


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "/"]
)
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, name):
    ck.save(tmp_path / "x.safetensors", {"a": ramp(1)})
    index = write_shards(tmp_path / "m", [{"a": ramp(1)}])
    name = str(tmp_path / "x.safetensors") if name == "/" else name
    index.write_text(json.dumps({"weight_map": {"a": name}}))
    assert_refused(index, "outside its folder")


def test_an_index_that_names_itself(tmp_path):
    (tmp_path / "i.json").write_text(json.dumps({"weight_map": {"a": "i.json"}}))
    assert_refused(tmp_path / "i.json", "holds JSON")


@pytest.mark.parametrize("lost", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0", "data"])
def test_an_orbax_folder_with_a_part_missing(tmp_path, lost):
    path = tmp_path / "broken"
    ck.save(path, {"w": np.random.default_rng(0).random(100_000)})
    if lost == "data":
        largest = max(
            filter(lambda p: p.is_file(), path.rglob("*")), key=lambda p: p.stat().st_size
        )
        largest.write_bytes(largest.read_bytes()[:1000])
    else:
        shutil.rmtree(path / lost) if (path / lost).is_dir() else (path / lost).unlink()
    assert_refused(path, "damaged")


def test_a_file_replaced_after_it_was_opened(tmp_path):
    ck.save(tmp_path / "m.safetensors", {"w": ramp(2)})
    opened = ck.open(tmp_path / "m.safetensors")
    ck.save(tmp_path / "m.safetensors", {"w": ramp(2) + 1}, overwrite=True)
    assert "changed after it was opened" in refusal(opened["w"].read)


def test_paths_that_are_no_checkpoint(tmp_path):
    ck.save(tmp_path / "two" / "a.npz", {})
    ck.save(tmp_path / "two" / "b.npz", {})
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'a\.npz'"):
        ck.open(tmp_path / "two" / "a.npy")
    assert_refused(tmp_path / "two", "several checkpoints", "a.npz, b.npz")
    assert_refused(tmp_path, "no model file")
    for name, text, cause in [
        ("e.npz", "", "empty"),
        ("a.txt", "hi", "known format"),
        ("c.json", "{}", "weight_map"),
    ]:
        (tmp_path / name).write_text(text)
        assert_refused(tmp_path / name, cause)


def _zip_claiming(path, header, size=None):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", header)
        if size:
            archive.infolist()[0].file_size = size


def _npy_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue()


_HUGE_ARRAY = msgpack.packb({"a": msgpack.ExtType(1, msgpack.packb([[2**40], "float32", b""]))})
_MANY_MEMBERS = b"PK\6\6" + struct.pack("<QHHLLQQQQ", 44, 0, 0, 0, 0, 10**9, 10**9, 0, 0)
CLAIMS = {
    "header.safetensors": (lambda p: p.write_bytes(struct.pack("<Q", 2**40) + b"{}"), "limit"),
    "nesting.safetensors": (lambda p: write_safetensors(p, b'{"a":' + b"[" * 10**5), "nesting"),
    "axes.safetensors": (lambda p: write_safetensors(p, {"a": field(0, 0, [0] * 33)}), "axes"),
    "name.safetensors": (lambda p: write_safetensors(p, {"a" * 2001: field(0, 0)}), "name"),
    "dots.safetensors": (lambda p: write_safetensors(p, {"a." * 200: field(0, 0)}), "nesting"),
    "size.safetensors": (lambda p: write_safetensors(p, {"a": field(0, 2**40)}), "cut short"),
    "entries.msgpack": (lambda p: p.write_bytes(b"\xdf\xff\xff\xff\xff"), "entries"),
    "string.msgpack": (lambda p: p.write_bytes(b"\x81\xdb\xff\xff\xff\xff"), "limit"),
    "nesting.msgpack": (lambda p: p.write_bytes(b"\x81\xa1a" * 10**5), "nesting"),
    "size.msgpack": (lambda p: p.write_bytes(_HUGE_ARRAY), "does not fit"),
    "size.npz": (lambda p: _zip_claiming(p, _npy_header((2**38,))), "more bytes"),
    "bomb.npz": (lambda p: _zip_claiming(p, _npy_header((2**29,)), 2**31 + 128), "claims"),
    "entries.npz": (
        lambda p: p.write_bytes(_MANY_MEMBERS + bytes(20) + b"PK\5\6" + bytes(18)),
        "entries",
    ),
    "size.eqx": (lambda p: p.write_bytes(_npy_header((2**38,))), "cut short"),
    "header.eqx": (lambda p: p.write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff"), "limit"),
}


@contextlib.contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", CLAIMS)
def test_what_a_file_claims_is_not_allocated(tmp_path, name):
    write, cause = CLAIMS[name]
    write(tmp_path / name)
    with allocating_at_most(5_000_000):
        message = refusal(ck.load, tmp_path / name)
    assert cause in message.partition(name)[2]


def test_too_many_entries_are_refused_without_being_parsed(tmp_path):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    header = b"{%s}" % b",".join(entry % n for n in range(250_001))
    path = write_safetensors(tmp_path / "m.safetensors", header)
    with allocating_at_most(1.5 * len(header)):
        assert_refused(path, "limit of 250,000")


@file_suffix
def test_opening_reads_no_data_and_converting_holds_little(tmp_path, suffix):
    ck.save(tmp_path / f"m{suffix}", {"w": np.zeros((4096, 2048), np.float32)})
    with allocating_at_most(500_000):
        assert ck.open(tmp_path / f"m{suffix}")["w"].shape == (4096, 2048)
    for target in FILE_SUFFIXES[:3]:
        with allocating_at_most(6_000_000):
            ck.convert(tmp_path / f"m{suffix}", tmp_path / f"n{target}", dtype="bf16")


def test_rules_hold_one_group_at_a_time(tmp_path):
    group = np.zeros((4, 3, 256, 256), np.float32)
    ck.save(tmp_path / "m.safetensors", {f"g{n}": group for n in range(12)})
    rules = ck.Rules([ck.Rule("g{g}", "h.{n}.{s}.{g}", unstack="n", split={"s": ["q", "k", "v"]})])
    with allocating_at_most(3 * group.nbytes):
        ck.convert(tmp_path / "m.safetensors", tmp_path / "m.msgpack", rules)
        ck.convert(tmp_path / "m.msgpack", tmp_path / "m.npz", rules.inverse())
