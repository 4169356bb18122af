"""`export`, judged by what transformers and peft compute from the folder."""

import json
import sys
import warnings

import fsspec
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkpoint.support import refusal
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint import Rule, Rules
from treekit.checkpoint.pretrained.base import NEVER_RENAMED

pytestmark = [pytest.mark.any_jax, pytest.mark.standard_promotion]

TOKENS = [[3, 1, 4, 1, 5, 9, 2]]
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = {"bos_token_id": 1, "eos_token_id": 2}
LLAMA = {**SIZES, **IDS, "intermediate_size": 12, "num_key_value_heads": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", {**LLAMA, "tie_word_embeddings": False}),
    "tied": ("LlamaForCausalLM", {**LLAMA, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {**SIZES, **IDS, "n_positions": 16}),
    # transformers renames the head of one, and fuses the other's experts, as it loads them.
    "neox": ("GPTNeoXForCausalLM", {**SIZES, **IDS, "intermediate_size": 12}),
    "mixtral": ("MixtralForCausalLM", {**LLAMA, "num_local_experts": 2}),
    "bert": ("BertForMaskedLM", {**SIZES, "intermediate_size": 12}),
    "t5": ("T5ForConditionalGeneration", {**SIZES, "d_ff": 12, "d_kv": 4}),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(kind, seed=0):
    torch, (name, sizes) = require("torch"), MODELS[kind]
    cls = getattr(require("transformers"), name)
    model = cls(cls.config_class(**sizes)).eval()
    torch.manual_seed(seed)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model


def logits(model):
    tokens = require("torch").tensor(TOKENS)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits.detach().float().numpy()


def assert_loads_as(folder, model):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    np.testing.assert_allclose(logits(loaded), logits(model), atol=1e-6)


def read_json(path):
    with open(path) as file:
        return json.load(file)


def write_json(path, values):
    with fsspec.open(path, "w") as file:
        json.dump(values, file)


def plain_base(weights, folder="base", **config):
    ck.save(f"{folder}/model.safetensors", weights)
    write_json(f"{folder}/config.json", config)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def strip_prefix(folder):
    """As GPT-2's own files are: with no prefix, and with masks."""
    weights = {n.removeprefix("transformer."): x for n, x in ck.load(folder).items()}
    weights["h.0.attn.bias"] = ones(1, 1, 16, 16)
    ck.save(f"{folder}/model.safetensors", weights, overwrite=True)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("stored_as", ["safetensors", "bin"])
@pytest.mark.parametrize("part", ["state_dict", "named_parameters"])
def test_a_float32_fine_tune_of_a_bfloat16_model_loads_unrounded(kind, stored_as, part, tmp_path):
    torch, base, tuned = require("torch"), made(kind), made(kind, 1)
    base.to(torch.bfloat16).save_pretrained("base")
    if stored_as == "bin":
        (tmp_path / "base/model.safetensors").unlink()
        torch.save(base.state_dict(), "base/pytorch_model.bin")
    ck.export(dict(getattr(tuned, part)()), "out", base="base", max_shard_size=1000)
    assert_loads_as("out", tuned)
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2
    assert not list(tmp_path.glob("out/*.bin"))
    # With a file that has every copy of a tied weight, only a head is known to be one.
    is_unsure = stored_as == "bin" and kind in ("bert", "t5")
    expected = len(dict(tuned.named_parameters()))
    assert len(ck.open("out")) >= expected if is_unsure else len(ck.open("out")) == expected


@pytest.mark.parametrize("short", ["base", "source"])
@pytest.mark.parametrize("is_untied", [False, True])
def test_either_side_may_lack_the_prefix_and_a_head_may_come_untied(short, is_untied):
    torch, tuned = require("torch"), made("gpt2", 1)
    made("gpt2").save_pretrained("base")
    if is_untied:
        tuned.lm_head.weight = torch.nn.Parameter(tuned.lm_head.weight * 2)
    weights = tuned.state_dict()
    if short == "base":
        strip_prefix("base")
    else:
        weights = {name.removeprefix("transformer."): x for name, x in weights.items()}
    ck.export(weights, "out", base="base")
    assert_loads_as("out", tuned)
    assert read_json("out/config.json")["tie_word_embeddings"] != is_untied
    assert ("lm_head.weight" in ck.open("out")) == is_untied


def test_a_tie_that_the_model_cannot_undo_is_refused():
    made("t5").save_pretrained("base")
    weights = made("t5", 1).state_dict()
    weights["lm_head.weight"] = weights["lm_head.weight"] * 2
    assert "differs from shared.weight" in refusal(ck.export, weights, "out", base="base")


def test_an_untied_head_is_not_made_up():
    made("llama").save_pretrained("base")
    weights = made("llama", 1).state_dict()
    assert "lm_head.weight" in refusal(ck.export, weights, "out", base="base", skip="lm_head")


def test_every_misfit_is_named_and_nothing_is_written(tmp_path):
    plain_base({"a.weight": ones(2, 3), "b.weight": ones(2), "c.weight": ones(2), "d": ones(2)})
    given = {"a.weight": ones(3, 2), "b.wieght": ones(2), "d": ones(2, dtype="int8")}
    message = refusal(ck.export, given, "out", base="base")
    for text in ("float32[3,2]", "Did you mean 'b.weight'", "c.weight", "int8[2]"):
        assert text in message
    assert "file's name" in refusal(ck.export, given, "out.safetensors", base="base")
    (tmp_path / "base/config.json").unlink()
    assert "no config.json" in refusal(ck.export, given, "out", base="base")
    assert not (tmp_path / "out").exists()


def test_buffers_and_kept_tensors_come_from_the_base():
    ids = np.arange(3)
    plain_base({"x.position_ids": ids, "x.LayerNorm.gamma": ones(2), "tower.w": ones(2)})
    given = {"x.LayerNorm.weight": 2 * ones(2), "x.rotary_emb.inv_freq": ones(4)}
    ck.export(given, "out", base="base", keep="tower", dtype="float16")
    got = {name: (str(x.dtype), x.tolist()) for name, x in ck.load("out").items()}
    assert got == {
        "x.position_ids": (str(ids.dtype), [0, 1, 2]),
        "x.LayerNorm.gamma": ("float16", [2, 2]),
        "tower.w": ("float16", [1, 1]),
    }
    assert "picks nothing" in refusal(ck.export, given, "other", base="base", keep="towr")


def test_only_the_models_own_files_are_copied(tmp_path):
    plain_base({"w": ones(2)})
    wanted = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
    wanted += ["merges.txt", "spiece.model", "chat_template.jinja", "preprocessor_config.json"]
    wanted += ["additional_chat_templates/tools.jinja", "LICENSE"]
    others = ["tf_model.h5", "tf_model.h5.index.json", "model.onnx", "q4.gguf", "rust_model.ot"]
    others += ["onnx/config.json", "optimizer.pt", "trainer_state.json", "keys.json", "train.py"]
    for name in wanted + others:
        (tmp_path / "base" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "base" / name).write_text(name)
    ck.export({"w": ones(2)}, "out", base="base")
    files = {x.relative_to(tmp_path / "out").as_posix(): x for x in tmp_path.glob("out/**/*")}
    assert files.keys() == {
        *wanted,
        "additional_chat_templates",
        "config.json",
        "model.safetensors",
    }
    assert [files[name].read_text() for name in wanted] == wanted
    write_json("base/config.json", {"auto_map": {"AutoModel": "train.Model"}})
    ck.export({"w": ones(2)}, "custom", base="base")
    assert (tmp_path / "custom/train.py").read_text() == "train.py"


@pytest.mark.parametrize(
    ("large", "small", "expected"),
    [
        ("bfloat16", "float32", "bfloat16"),  # As the base has them.
        ("float16", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "bfloat16", "float32"),
    ],
)
def test_each_config_has_a_dtype_that_holds_the_weights(large, small, expected):
    config = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16", "n": 1}}
    plain_base({"w": ones(9, dtype="bfloat16"), "norm": ones(2)}, **config)
    ck.export({"w": ones(9, dtype=large), "norm": ones(2, dtype=small)}, "out", base="base")
    assert read_json("out/config.json") == {
        "torch_dtype": expected,
        "text_config": {"dtype": expected, "n": 1},
    }


def test_a_quantised_base_keeps_its_quantization_config_only_with_its_codes():
    codes = {
        "fc.weight": ones(4, 4, dtype=jnp.float8_e4m3fn),
        "fc.weight_scale_inv": 3 * ones(2, 2),
    }
    scheme = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    plain_base(codes, dtype="bfloat16", quantization_config=scheme)
    ck.export(codes, "same", base="base")
    assert read_json("same/config.json") == read_json("base/config.json")
    assert main(["export", "base", "plain", "--base", "base", "--dequantize"]) == 0
    assert read_json("plain/config.json") == {"dtype": "float32"}
    assert {name: x.tolist() for name, x in ck.load("plain").items()} == {
        "fc.weight": [[3] * 4] * 4
    }
    assert "scale_inv" in refusal(ck.export, codes, "out", base="base", skip="**.weight_scale_inv")
    assert "float8" in refusal(ck.export, {"fc.weight": codes["fc.weight"]}, "out", base="plain")


def test_overwriting_replaces_weights_and_config_together(tmp_path):
    plain_base({"a": ones(2), "b": ones(2)}, model_type="one")
    ck.export("base", "out", base="base", max_shard_size=8)
    assert "exists" in refusal(ck.export, "base", "out", base="base", dtype="float16")
    too_large = {"a": ones(2), "b": 1e9 * ones(2)}
    refusal(ck.export, too_large, "out", base="base", dtype="float16", overwrite=True)
    assert read_json("out/config.json")["dtype"] == "float32" == ck.open("out")["a"].dtype
    ck.export("base", "out", base="base", dtype="float16", overwrite=True)
    assert read_json("out/config.json")["dtype"] == "float16" == ck.open("out")["a"].dtype
    assert sorted(x.name for x in tmp_path.glob("out/*")) == ["config.json", "model.safetensors"]
    plain_base({"a": ones(2)}, "other", model_type="two")
    for stale, base in [("tokenizer.json", "other"), ("adapter_config.json", "base")]:
        write_json(f"out/{stale}", {})
        message = refusal(ck.export, base, "out", base=base, overwrite=True)
        assert stale in message
        assert "Export to another folder" in message


def test_the_base_and_the_target_may_be_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    plain_base({"w": ones(2)}, f"{root}/base")
    write_json(f"{root}/base/tokenizer.json", {"a": 1})
    ck.export({"w": 2 * ones(2)}, f"{root}/out", base=f"{root}/base")
    assert ck.load(f"{root}/out")["w"].tolist() == [2, 2]
    assert fsspec.filesystem("memory").cat(f"{root}/out/tokenizer.json") == b'{"a": 1}'
    with_token = {"base": "hf://a/b", "storage_options": {"token": "dummy"}}
    assert "both" in refusal(ck.export, {}, "s3://bucket/out", **with_token)


def test_the_command_merges_checks_and_reports(capsys, tmp_path):
    plain_base({"fc.weight": ones(2, 3)})
    ck.save("lora.npz", {"fc": {"lora_a": ones(3, 1), "lora_b": ones(1, 2)}})
    command = ["export", "lora.npz", "tuned", "--base", "base", "--lora-alpha", "2"]
    assert main([*command, "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"] == ["adapter_config.json"]
    assert not (tmp_path / "tuned").exists()
    assert (main(command), main(command)) == (0, 2)
    assert main(["export", "base", "out", "--base", "base", "--adapter", "tuned", "--verify"]) == 0
    assert ck.load("out")["fc.weight"].tolist() == [[3] * 3] * 2


STACKED = Rules(
    [
        Rule("model.embed_tokens.weight", "embed.embedding"),
        Rule("lm_head.weight", "head.kernel", rearrange="o i -> i o"),
        Rule(  # The other way to pair a head's rotary features.
            "model.layers.{n}.self_attn.q_proj.weight",
            "blocks.q.kernel",
            rearrange="(h two d) i -> i (h d two)",
            axes={"h": 2, "two": 2},
            stack="n",
        ),
        Rule(
            "model.layers.{n}.self_attn.o_proj.weight",
            "blocks.o.kernel",
            rearrange="o (h d) -> h d o",
            axes={"h": 2},
            stack="n",
        ),
        Rule(
            "model.layers.{n}.mlp.{s}_proj.weight",
            "mlps.{n}.gate_up.kernel",
            concat={"s": {"gate": 12, "up": 12}},
            rearrange="o i -> i o",
        ),
    ]
)
SPLIT = Rules([Rule("transformer.{**p}", "{**p}")]).then(
    [
        Rule(
            "h.{n}.attn.c_attn.weight",
            "blocks.{s}.kernel",
            rearrange="i (s o) -> s i o",
            split={"s": ["q", "k", "v"]},
            stack="n",
        ),
        Rule("h.{n}.attn.c_proj.weight", "outs.{n}.kernel"),
    ]
)
TIED = Rules([Rule(["model.embed_tokens.weight", "lm_head.weight"], "embed.embedding")])
# A model, its rules, and each adapted weight's rank and number of stacked and input axes.
ADAPTERS = {
    "reordered": ("llama", STACKED, {"blocks.q.kernel": (2, 1, 1)}),
    "by heads": ("llama", STACKED, {"blocks.o.kernel": (3, 1, 2)}),
    "fused, in one layer": ("llama", STACKED, {"mlps.1.gate_up.kernel": (2, 0, 1)}),
    "two ranks": ("llama", STACKED, {"embed.embedding": (3, 0, 1), "head.kernel": (2, 0, 1)}),
    "a part of c_attn": ("gpt2", SPLIT, {"blocks.v.kernel": (2, 1, 1)}),
    "two parts": ("gpt2", SPLIT, {"blocks.q.kernel": (1, 1, 1), "blocks.v.kernel": (3, 1, 1)}),
    "square": ("gpt2", SPLIT, {"outs.0.kernel": (2, 0, 1), "outs.1.kernel": (4, 0, 1)}),
}


def with_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # As for a key that is missing, or a wrong fan_in_fan_out.
        return require("peft").PeftModel.from_pretrained(model, folder)


@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.parametrize("alpha", [None, 5])
def test_an_adapter_computes_what_adding_it_to_the_weights_does(case, alpha):
    (kind, rules, adapted), torch = ADAPTERS[case], require("torch")
    model, random, lora = made(kind), np.random.default_rng(0), {}
    model.save_pretrained("base")
    weights = ck.load("base", rules=rules)
    if kind == "gpt2":
        strip_prefix("base")
    for name, (rank, stacked, inputs) in adapted.items():
        shape, layer = weights[name].shape, name.rpartition(".")[0]
        a = random.normal(0, 0.3, (*shape[: stacked + inputs], rank)).astype("f4")
        b = random.normal(0, 0.3, (*shape[:stacked], rank, shape[-1])).astype("f4")
        lora |= {f"{layer}.lora_a": a, f"{layer}.lora_b": b}
        update = (a.reshape(*shape[:stacked], -1, rank) @ b).reshape(shape)
        weights[name] = weights[name] + update * (alpha or rank) / rank
    ck.export(lora, "adapter", base="base", rules=rules.inverse(), lora_alpha=alpha)
    summed = made(kind)
    back = ck.load(weights, rules=rules.inverse())
    summed.load_state_dict({name: torch.tensor(x) for name, x in back.items()}, strict=False)
    assert np.abs(logits(summed) - logits(model)).max() > 1e-2
    np.testing.assert_allclose(logits(with_adapter(model, "adapter")), logits(summed), atol=2e-5)
    ck.export(ck.open("base").merge_adapter("adapter"), "merged", base="base")
    merged = type(summed).from_pretrained("merged")
    np.testing.assert_allclose(logits(merged), logits(summed), atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt2", ["attn.c_proj"]),
        ("gpt2", ["c_fc"]),
        ("neox", ["dense", "lm_head"]),
        ("tied", ["embed_tokens", "lm_head", "v_proj"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
def test_pefts_own_matrices_need_no_rules(kind, targets):
    peft = require("peft")
    made(kind).save_pretrained("base")
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(made(kind), config).eval()
    matrices = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    assert "lora_alpha" in refusal(ck.export, matrices, "adapter", base="base")
    ck.export(matrices, "adapter", base="base", lora_alpha=7)
    assert read_json("adapter/adapter_config.json")["fan_in_fan_out"] == (kind == "gpt2")
    ours = peft.PeftModel.from_pretrained(made(kind), "adapter")
    np.testing.assert_allclose(logits(ours), logits(theirs), atol=1e-6)


@pytest.mark.parametrize("architectures", ["saved", None, ["FlaxModel"]])
@pytest.mark.parametrize("kind", ["neox", "vit"])
def test_adapters_have_the_names_that_transformers_gives_layers_as_it_loads(kind, architectures):
    torch, transformers = require("torch"), require("transformers")
    if kind == "vit":
        config = transformers.ViTConfig(**SIZES, intermediate_size=12, image_size=4, patch_size=2)
        model, inputs = transformers.ViTForImageClassification(config), torch.randn(1, 3, 4, 4)
    else:
        model, inputs = made(kind), torch.tensor(TOKENS)
    model.save_pretrained("base")
    if architectures != "saved":
        config = read_json("base/config.json")
        write_json("base/config.json", config | {"architectures": architectures})
    weights, random, lora = ck.load("base"), np.random.default_rng(0), {}
    for name, weight in weights.items():
        if name.endswith(("embed_out.weight", "value.weight", "output.dense.weight")):
            a, b = (random.normal(0, 0.3, (n, 2)).astype("f4") for n in weight.shape[::-1])
            layer = name.removesuffix("weight")
            lora |= {f"{layer}lora_A.weight": a.T, f"{layer}lora_B.weight": b}
            weights[name] = weight + b @ a.T
    ck.export(weights, "summed", base="base")
    ck.export(lora, "adapter", base="base", lora_alpha=2)
    ck.export(ck.open("base").merge_adapter("adapter"), "merged", base="base")
    summed, merged = (type(model).from_pretrained(x) for x in ("summed", "merged"))
    for ours in (with_adapter(model, "adapter"), merged):
        torch.testing.assert_close(ours(inputs).logits, summed(inputs).logits)


def test_without_transformers_only_a_model_that_it_never_renames_gets_an_adapter(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    lora = {"fc.lora_a": ones(4, 2), "fc.lora_b": ones(2, 4)}
    for kind in ("llama", "vit"):
        plain_base({"fc.weight": ones(4, 4)}, kind, model_type=kind, architectures=["Model"])
    ck.export(lora, "adapter", "llama")
    assert "pip install transformers" in refusal(ck.export, lora, "other", "vit")
    assert ck.open("vit").merge_adapter("adapter")["fc.weight"].read()[0, 0] == 3


def test_a_config_that_transformers_cannot_build_gets_no_adapter():
    require("transformers")
    plain_base({"fc.weight": ones(4, 4)}, model_type="vit", hidden_act="unheard of")
    lora = {"fc.lora_a": ones(4, 2), "fc.lora_b": ones(2, 4)}
    assert "can build this config" in refusal(ck.export, lora, "adapter", "base")


def test_transformers_renames_none_of_the_models_that_are_listed_so():
    mapping = require("transformers.conversion_mapping").get_checkpoint_conversion_mapping
    auto = require("transformers.models.auto.modeling_auto")
    tables = [table for name, table in vars(auto).items() if name.endswith("_MAPPING_NAMES")]
    for kind in NEVER_RENAMED:
        classes = [table[kind] for table in tables if isinstance(table.get(kind), str)]
        assert classes
        assert not any(map(mapping, [kind, *classes])), kind


def test_a_lora_on_weights_that_transformers_joins_is_not_exported():
    made("mixtral").save_pretrained("base")
    layer = "model.layers.0.block_sparse_moe.experts.0.w1"
    lora = {f"{layer}.lora_A.weight": ones(2, 8), f"{layer}.lora_B.weight": ones(12, 2)}
    assert "joins" in refusal(ck.export, lora, "adapter", base="base", lora_alpha=2)


def test_nnx_layers_go_out_through_inferred_rules():
    nnx = require("flax.nnx")
    if not hasattr(nnx, "Pytree"):
        pytest.skip("this Flax's modules are not pytrees")

    class Model(nnx.Module):
        def __init__(self):
            self.up = nnx.Linear(3, 5, use_bias=False, rngs=nnx.Rngs(0))
            self.down = nnx.Linear(5, 2, use_bias=False, rngs=nnx.Rngs(0))

    plain_base({"mlp.up_proj.weight": ones(5, 3), "mlp.down_proj.weight": ones(2, 5)})
    rules = ck.infer("base", nnx.eval_shape(Model)).rules
    model = ck.load("base", Model(), rules)
    model.up = nnx.LoRA(3, 2, 5, base_module=model.up, rngs=nnx.Rngs(1))
    model.down = nnx.LoRALinear(5, 2, lora_rank=1, use_bias=False, rngs=nnx.Rngs(2))
    model.down.kernel.set_value(jnp.ones((5, 2)))
    for layer in (model.up, model.down.lora):
        layer.lora_b.set_value(
            jnp.arange(layer.lora_b.size, dtype="f4").reshape(layer.lora_b.shape)
        )
    assert "nnx.LoRAParam" in refusal(ck.export, model, "adapter", "base", rules.inverse())
    ck.export(nnx.state(model, nnx.LoRAParam), "adapter", "base", rules.inverse())
    merged = ck.open("base").merge_adapter("adapter")
    up, down = (merged[f"mlp.{name}_proj.weight"].read() for name in ("up", "down"))
    np.testing.assert_allclose(up.T, model.up(jnp.eye(3)), rtol=1e-5)
    np.testing.assert_allclose(down.T, model.down(jnp.eye(5)), rtol=1e-5)


def test_a_tied_tables_lora_is_not_copied_to_the_head():
    plain_base({"model.embed_tokens.weight": ones(5, 3)}, tie_word_embeddings=True)
    lora = {"embed": {"lora_a": ones(5, 1), "lora_b": ones(1, 3)}}
    ck.export(lora, "adapter", "base", TIED.inverse())
    assert read_json("adapter/adapter_config.json")["target_modules"] == ["embed_tokens"]
    assert [entry.shape for entry in ck.open("adapter").values()] == [(1, 5), (3, 1)]


@pytest.mark.parametrize(
    ("changes", "rule", "cause"),
    [
        ({}, Rule("y.kernel", "fc.weight"), "no rule takes"),
        ({"x.lora_b": ones(2, 6)}, Rule("x.kernel", "fc.weight"), "[4, 6]"),
        ({"x.lora_b": ones(3, 4)}, Rule("x.kernel", "fc.weight"), "[rank, outputs]"),
        ({"y.lora_a": ones(4, 2)}, Rule("x.kernel", "fc.weight"), "[rank, outputs]"),
        ({}, Rule({"w": "x.kernel"}, "fc.weight", compute="w * w"), "computes"),
        (
            {},
            Rule(
                "x.kernel",
                "fc.weight",
                rearrange="(a b) (c d) -> (a c) (b d)",
                axes={"a": 2, "c": 2},
            ),
            "mix",
        ),
    ],
)
def test_a_lora_that_is_no_adapter_of_the_base_is_refused(changes, rule, cause):
    plain_base({"fc.weight": ones(4, 4)})
    lora = {"x.lora_a": ones(4, 2), "x.lora_b": ones(2, 4)} | changes
    assert cause in refusal(ck.export, lora, "adapter", "base", rule, lora_alpha=2)
    assert "positive" in refusal(ck.export, lora, "adapter", "base", rule, lora_alpha="16")


def test_a_new_head_and_a_norm_are_saved_whole():
    torch, cls = require("torch"), require("transformers").LlamaForSequenceClassification
    made("llama").save_pretrained("base")
    tuned, random = cls.from_pretrained("base"), np.random.default_rng(0)
    shapes = {"o.lora_a": (8, 2), "o.lora_b": (2, 8), "norm.scale": (8,), "out.kernel": (8, 2)}
    trained = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    rules = [
        Rule("o.kernel", "model.layers.1.self_attn.o_proj.weight", rearrange="i o -> o i"),
        Rule("norm.scale", "model.norm.weight"),
        Rule("out.kernel", "score.weight", rearrange="i o -> o i"),
    ]
    ck.export(trained, "adapter", "base", rules)
    a, b, scale, kernel = map(torch.tensor, trained.values())
    tuned.model.layers[1].self_attn.o_proj.weight.data += (a @ b).T
    tuned.model.norm.weight.data, tuned.score.weight.data = scale, kernel.T
    ours = with_adapter(cls.from_pretrained("base"), "adapter")
    np.testing.assert_allclose(logits(ours), logits(tuned), atol=2e-5)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("fc.weight", (4, 4), "has a LoRA"),
        ("norm.weight", (4,), "norm.bias: this is missing"),
        ("wte.weight", (5, 4), "untie"),
        ("other", (4,), "no such tensor"),
    ],
)
def test_a_tensor_that_peft_would_not_apply_as_it_is_is_refused(name, shape, cause):
    weights = {"fc.weight": ones(4, 4), "norm.weight": ones(4), "norm.bias": ones(4)}
    plain_base(weights | {"wte.weight": ones(5, 4)}, architectures=["MyForCausalLM"])
    lora = {"fc.lora_a": ones(4, 2), "fc.lora_b": ones(2, 4), name: ones(*shape)}
    assert cause in refusal(ck.export, lora, "adapter", "base")
