"""GGUF files, judged against the gguf package."""

import json

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.checkpoint.support import assert_identical, ramp, refusal
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main

gguf = require("gguf")
KINDS = gguf.GGMLQuantizationType
QUANTISED = [kind for kind, (length, _) in gguf.GGML_QUANT_SIZES.items() if length > 1]


def write(path, tensors, fill=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def q8(*shape):
    data = gguf.quantize(np.sin(ramp(*shape)), KINDS.Q8_0)
    return (data, KINDS.Q8_0), gguf.dequantize(data, KINDS.Q8_0)


def test_dequantize_casts_only_what_was_quantised(tmp_path):
    stored, want = q8(2, 64)
    opened = ck.open(write(tmp_path / "m.gguf", {"w": stored, "b": ramp(3)}))
    assert_identical(ck.load(opened.dequantize()), {"w": want, "b": ramp(3)})
    narrow = {"w": want.astype(jnp.bfloat16), "b": ramp(3)}
    assert_identical(ck.load(opened.dequantize("bfloat16")), narrow)


@pytest.mark.parametrize("kind", QUANTISED, ids=lambda kind: kind.name)
def test_every_quantisation(tmp_path, kind):
    length, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (2, 3, 2 * nbytes), np.uint8)
    path = write(tmp_path / "m.gguf", {"w": (data, kind), "b": ramp(3)})
    with np.errstate(all="ignore"):  # Random bytes make some scales infinite.
        try:
            want = gguf.dequantize(gguf.GGUFReader(path).tensors[0].data, kind)
        except NotImplementedError:
            assert f"stores it as {kind.name}" in refusal(ck.load, path)
            assert_identical(ck.load(path, skip="w"), {"b": ramp(3)})
            return
        assert want.shape == (2, 3, 2 * length)
        assert_identical(ck.load(path)["w"], want)
        for take, index in [
            ("1, 1:, 5:-9", np.s_[1, 1:, 5:-9]),
            (f"..., {length}:", np.s_[..., length:]),
        ]:
            assert_identical(ck.load(path, rules=ck.Rule("w", take=take))["w"], want[index])


def test_plain_dtypes_alignment_and_metadata(tmp_path):
    tensors = {name: ramp(2, 3, dtype=name) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    half = ramp(3, 2, dtype=jnp.bfloat16)

    def fill(writer):
        writer.add_custom_alignment(256)
        writer.add_block_count(2)
        writer.add_token_list(["a", "é", b"\xff"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)

    path = write(tmp_path / "blob", {**tensors, "half": (half.view(np.uint8), KINDS.BF16)}, fill)
    assert_identical(ck.load(path), {**tensors, "half": half})
    extra = ck.open(path).extra
    assert (extra["general.architecture"], extra["llama.block_count"]) == ("llama", "2")
    assert json.loads(extra["tokenizer.ggml.tokens"])[:2] == ["a", "é"]
    assert (extra["nested"], extra["flag"]) == ("[[1, 2], [3]]", "true")


def test_opening_at_a_url_reads_no_tensor(tmp_path, web):
    stored, want = q8(3000, 1024)
    write(tmp_path / "m.gguf", {"blk.0.w": stored})
    opened = ck.open(f"{web.url}/m.gguf")
    assert opened["blk.0.w"].shape == want.shape
    assert web.traffic.sent < 10_000
    assert_identical(opened["blk.0.w"].read(), want)


def test_a_split_model_opens_by_any_part_its_folder_or_a_url(tmp_path, web):
    stored, want = q8(2, 64)
    tensors = {"a": stored, "b": ramp(2), "c": ramp(3)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=1, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.iterdir())
    for path in (first, last, tmp_path, f"{web.url}/{first.name}"):
        assert_identical(ck.load(path), {**tensors, "a": want})
        assert ck.open(path).extra == {"general.architecture": "llama"}
    write(tmp_path / "other.gguf", {"a": ramp(2)})
    assert "other.gguf" in refusal(ck.open, tmp_path)
    second.write_bytes(last.read_bytes().replace(b"\x01\0\0\0\0\0\0\0c", b"\x01\0\0\0\0\0\0\0d"))
    assert "another model" in refusal(ck.open, first)
    second.unlink()
    assert f"{second.name} is missing" in refusal(ck.open, first)
    assert "one of 4 parts" in refusal(ck.open, first.rename(tmp_path / "renamed.gguf"))


def test_on_the_command_line(tmp_path, capsys):
    stored, want = q8(2, 64)
    path, target = str(write(tmp_path / "m.gguf", {"w": stored})), str(tmp_path / "m.safetensors")
    assert main(["show", path, "--stats"]) == 0
    assert "(gguf)" in capsys.readouterr().out
    assert main(["convert", path, target, "--verify"]) == main(["diff", path, target]) == 0
    assert_identical(ck.load(target), {"w": want})


def test_big_endian_is_refused_by_name(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": ramp(2)}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal(ck.open, path)


def test_a_cut_or_damaged_file_gives_a_tree_error(tmp_path):
    tensors = {"a": q8(2, 32)[0], "b": ramp(8)}
    path = write(tmp_path / "m.gguf", tensors, lambda writer: writer.add_token_list(["a", "b"]))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert "m.gguf" in refusal(ck.open, path)

    @hypothesis.given(st.sampled_from(range(len(whole))), st.sampled_from([0, 9, 255]))
    def check(position, byte):
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            with np.errstate(all="ignore"):
                loaded = ck.load(path)
        except tk.TreeError as error:
            loaded = str(error)
            assert "m.gguf" in loaded
        else:
            assert sum(array.nbytes for array in loaded.values()) < 8 * len(whole)

    check()
