"""`dequantize`, against transformers' own functions and against NumPy."""

import json
import tracemalloc

import fsspec
import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main

RANDOM = np.random.default_rng(0)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 8]}


def float8(*shape, dtype=jnp.float8_e4m3fn):
    return (RANDOM.normal(size=shape) * 50).astype(dtype)


def scales(*shape):
    return np.asarray(RANDOM.uniform(1e-4, 1e-2, shape), np.float32)


def exponents(*shape):
    return RANDOM.integers(100, 140, shape, np.uint8)


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def write(folder, tensors, config, **options):
    ck.save(f"{folder}/model.safetensors", tensors, overwrite=True, **options)
    if config is not None:
        with fsspec.open(f"{folder}/config.json", "w") as file:
            json.dump({"quantization_config": config} if config else {}, file)
    return ck.open(str(folder))


def as_torch(array):
    torch = require("torch")
    flat = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)


@pytest.mark.parametrize(
    ("weight", "scale", "config"),
    [
        (float8(8, 24), scales(2, 3), BLOCKS),
        (float8(3, 8, 24), scales(3, 2, 3), BLOCKS),
        (float8(8, 24), scales(2, 3).astype(jnp.bfloat16), BLOCKS),
        (float8(8, 24, dtype=jnp.float8_e5m2), scales(2, 3), BLOCKS),
        (float8(256, 384), scales(2, 3), {"quant_method": "fp8"}),
        (float8(8, 24), scales(), {"quant_method": "fp8", "weight_block_size": None}),
        (float8(8, 24), scales(8, 1), {"quant_method": "fbgemm_fp8"}),
        (float8(4, 64), exponents(4, 2), {"quant_method": "mxfp8"}),
        (
            RANDOM.integers(-128, 128, (4, 32), np.int8),
            exponents(4, 2),
            BLOCKS | {"expert_dtype": "fp4"},
        ),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_float8_is_as_in_transformers(weight, scale, config, dtype, tmp_path):
    torch, fp8 = require("torch"), require("transformers.integrations.finegrained_fp8")
    want = fp8.Fp8Dequantize(None)._dequantize_one(
        as_torch(weight), as_torch(scale), getattr(torch, dtype)
    )
    source = write(tmp_path, {"fc.weight": weight, "fc.weight_scale_inv": scale}, config)
    [got] = ck.load(source.dequantize(None if dtype == "float32" else dtype)).values()
    assert got.dtype.name == dtype
    np.testing.assert_array_equal(got.astype(np.float32), want.float().numpy())


def test_mxfp4_is_as_in_transformers(tmp_path):
    torch, mxfp4 = require("torch"), require("transformers.integrations.mxfp4")
    blocks, scale = RANDOM.integers(256, size=(3, 5, 2, 16), dtype=np.uint8), exponents(3, 5, 2)
    want = mxfp4.convert_moe_packed_tensors(
        as_torch(blocks), as_torch(scale), dtype=torch.float32
    ).numpy()
    tensors = {"up_proj_blocks": blocks, "up_proj_scales": scale, "up_proj_bias": scales(3, 5)}
    source = write(tmp_path, tensors, {"quant_method": "mxfp4"}).dequantize()
    tk.assert_same(ck.load(source), {"up_proj": want, "up_proj_bias": tensors["up_proj_bias"]})
    for window in [np.s_[1:, 3:41, 2:4], np.s_[:2, :, 1:]]:
        np.testing.assert_array_equal(source["up_proj"].data.window(window).read(), want[window])


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.data())
def test_ragged_blocks_and_their_windows(tmp_path_factory, data):
    shape, block = (data.draw(st.tuples(*[st.integers(1, most)] * 2)) for most in (20, 9))
    weight, scale = float8(*shape), scales(*(-(-n // size) for n, size in zip(shape, block)))
    want = (
        weight.astype(np.float32)
        * np.kron(scale, np.ones(block, np.float32))[: shape[0], : shape[1]]
    )
    config = BLOCKS | {"weight_block_size": block}
    got = write(tmp_path_factory.mktemp("m"), {"w": weight, "w_scale_inv": scale}, config)
    part = got.dequantize()["w"].data
    for _ in range(3):
        np.testing.assert_array_equal(part.read(), want)
        window = tuple(slice(data.draw(st.integers(0, n - 1)), n) for n in want.shape)
        part, want = part.window(window), want[window]


@pytest.mark.parametrize(
    ("name", "scale", "spread", "config"),
    [
        ("weight_scale", scales(1), lambda s: s, compressed(strategy="tensor")),
        ("weight_scale", scales(6, 1), lambda s: s, compressed(strategy="channel")),
        ("weight_scale", scales(6), lambda s: s[:, None], None),
        ("weight_scale", scales(), lambda s: s, {"quant_method": "fp8"}),
        (
            "weight_scale",
            scales(6, 2),
            lambda s: s.repeat(3, 1),
            compressed(strategy="group", group_size=3),
        ),
        (
            "weight_scale",
            scales(2, 1),
            lambda s: s.repeat(4, 0)[:6],
            compressed(strategy="block", block_structure=[4, 8]),
        ),
        ("scale", scales(2, 1), lambda s: s.repeat(4, 0)[:6], BLOCKS),
    ],
    ids=range(7),
)
def test_other_tools_scales(name, scale, spread, config, tmp_path):
    weight, norm = float8(6, 6), scales(6).astype(jnp.bfloat16)
    tensors = {
        "fc.weight": weight,
        f"fc.{name}": scale,
        "fc.input_scale": scales(),
        "norm.scale": norm,
    }
    want = {"fc.weight": weight.astype(np.float32) * spread(scale), "norm.scale": norm}
    tk.assert_same(ck.load(write(tmp_path, tensors, config).dequantize()), want)


def test_it_goes_through_urls_shards_rules_and_like(tmp_path):
    tensors = {f"h.{n}.w": float8(4, 8) for n in range(2)}
    tensors |= {f"h.{n}.w_scale_inv": scales(1, 1) for n in range(2)}
    source = write(f"memory://{tmp_path.name}", tensors, BLOCKS, max_shard_size=33).dequantize()
    rule = ck.Rule("h.{n}.w", "w", rearrange="o i -> i o", stack="n")
    want = [
        tensors[f"h.{n}.w"].astype(np.float32).T * tensors[f"h.{n}.w_scale_inv"] for n in (0, 1)
    ]
    got = ck.load(source, {"w": jnp.zeros((2, 8, 4), jnp.bfloat16)}, rule, cast=True)
    np.testing.assert_array_equal(got["w"], np.stack(want).astype(jnp.bfloat16))


def test_the_command_streams_and_merges_an_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight, scale, a, b = float8(1500, 1001), scales(12, 8), scales(2, 1001), scales(1500, 2)
    config = BLOCKS | {"weight_block_size": [128, 128]}
    write("base", {"fc.weight": weight, "fc.weight_scale_inv": scale}, config)
    ck.save("tuned/adapter_model.safetensors", {"fc.lora_A.weight": a, "fc.lora_B.weight": b})
    (tmp_path / "tuned/adapter_config.json").write_text('{"r": 2, "lora_alpha": 2000}')
    tracemalloc.start()
    assert main(["convert", "base", "out.npz", "--adapter", "tuned", "--dequantize"]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 1500 * 1001 * 4
    want = (
        weight.astype(np.float32) * scale.repeat(128, 0).repeat(128, 1)[:1500, :1001] + 1000 * b @ a
    )
    np.testing.assert_allclose(ck.load("out.npz")["fc.weight"], want, 1e-5, 1e-6)


W = {"fc.weight": float8(8, 24)}
WHOLE = W | {"fc.weight_scale_inv": scales(2, 3)}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (WHOLE, {"quant_method": "gptq"}, "'gptq' is unknown"),
        (WHOLE, compressed(type="int", num_bits=4), "int4"),
        (WHOLE, compressed(symmetric=False), "asymmetric"),
        (WHOLE, compressed(strategy="tensor_group"), "tensor_group"),
        (WHOLE, {}, "no quantization_config"),
        (WHOLE, None, r"config\.json beside"),
        (WHOLE, BLOCKS | {"weight_block_size": [8, 4]}, r"fc\.weight: .*does not fit"),
        (WHOLE, BLOCKS | {"weight_block_size": [4]}, "weight_block_size is"),
        (WHOLE, BLOCKS | {"weight_block_size": "4x8"}, "weight_block_size is"),
        (W | {"fc.weight_scale_inv": scales()}, BLOCKS, "does not fit"),
        (W, BLOCKS, r"fc\.weight_scale_inv is missing"),
        (WHOLE | {"fc.weight_scale": scales(2, 3)}, BLOCKS, "two scales"),
        (
            WHOLE | {"b.weight_scale_inv": scales(1, 1)},
            BLOCKS,
            r"b\.weight_scale_inv: no quantised",
        ),
        ({"w": scales(2)}, BLOCKS, "no quantised tensor"),
        ({"w_blocks": exponents(1, 2, 3, 16)}, {"quant_method": "mxfp4"}, "w_scales is missing"),
        (
            {"w_blocks": exponents(1, 2, 3, 16), "w_scales": exponents(1, 2, 2)},
            {"quant_method": "mxfp4"},
            "does not fit",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_unknown_or_inconsistent_is_refused_by_name(tensors, config, message, tmp_path):
    with pytest.raises(tk.TreeError, match=message):
        write(tmp_path, tensors, config).dequantize()


def test_the_dtype_must_be_a_float_that_holds_the_values(tmp_path):
    source = write(tmp_path, W | {"fc.weight_scale_inv": scales(2, 3) * 1e7}, BLOCKS)
    with pytest.raises(tk.TreeError, match="no float"):
        source.dequantize("int8")
    with pytest.raises(tk.TreeError, match="overflow float16"):
        ck.load(source.dequantize("float16"))
