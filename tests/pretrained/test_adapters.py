"""`merge_adapter`, against peft's own merge, and against NumPy where peft isn't installed."""

import json
import tracemalloc
import warnings

import fsspec
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main

ATTENTION = ["q_proj", "v_proj"]
CASES = {
    "plain": ("llama", {"target_modules": ATTENTION}),
    "any alpha": ("llama", {"target_modules": "all-linear", "lora_alpha": 5.5}),
    "rsLoRA": ("llama", {"target_modules": ATTENTION, "use_rslora": True}),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\..*": 3, "proj": 1},
            "alpha_pattern": {"layers.0.self_attn.v_proj": 7, "v_proj": 9},
        },
    ),
    "DoRA": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "DoRA on embeddings": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "modules_to_save": (
        "llama",
        {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]},
    ),
    "a grown table": ("grown", {"target_modules": ATTENTION}),
    "a tied table": ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a tied head": ("tied", {"target_modules": ["lm_head"]}),
    "both, tied": ("tied", {"target_modules": ["lm_head", "embed_tokens"]}),
    "both, kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a tied head saved": ("tied", {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
    "a tied table saved": (
        "tied",
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]},
    ),
    "a table saved, kept tied": (
        "tied",
        {
            "target_modules": ATTENTION,
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    "bfloat16": ("bfloat16", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "square, inputs first": ("gpt2", {"target_modules": ["attn.c_proj"]}),
    "DoRA, inputs first": ("gpt2", {"target_modules": ["c_fc", "c_proj"], "use_dora": True}),
    "trained biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    "lora_bias": ("gpt2", {"target_modules": ["c_attn"], "lora_bias": True}),
    "a new head": ("classifier", {"target_modules": ["c_attn"], "task_type": "SEQ_CLS"}),
    "convolutions": ("resnet", {"target_modules": ["convolution"], "task_type": None}),
    "DoRA on convolutions": (
        "resnet",
        {"target_modules": ["convolution"], "task_type": None, "use_dora": True},
    ),
}


def base_model(kind, folder):
    """Saves a model, and gives the one that is to be adapted."""
    torch, hf = require("torch"), require("transformers")
    torch.manual_seed(0)
    if kind == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1]))
    elif kind in ("gpt2", "classifier"):
        config = hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, n_positions=4)
        hf.GPT2Model(config).save_pretrained(folder)  # As on the hub, it has no `transformer.`.
        cls = hf.GPT2LMHeadModel if kind == "gpt2" else hf.GPT2ForSequenceClassification
        return cls.from_pretrained(folder)
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
        config = hf.LlamaConfig(
            vocab_size=20, num_hidden_layers=2, tie_word_embeddings=kind == "tied", **sizes
        )
        model = hf.LlamaForCausalLM(config).to(
            torch.bfloat16 if kind == "bfloat16" else torch.float32
        )
    model.save_pretrained(folder)
    if kind == "grown":
        model.resize_token_embeddings(23, mean_resizing=False)
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_merge_is_pefts(case, tmp_path):
    torch, peft = require("torch"), require("peft")
    kind, options = CASES[case]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", **options})
        model = peft.get_peft_model(base_model(kind, tmp_path / "base"), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 4
        model.save_pretrained(tmp_path / "tuned", save_embedding_layers=kind == "grown" or "auto")
        want = {
            name: x.float().numpy() for name, x in model.merge_and_unload().state_dict().items()
        }
    (tmp_path / "base/config.json").unlink()
    saved = json.loads((tmp_path / "tuned/adapter_config.json").read_text())
    saved |= {"target_modules": None, "fan_in_fan_out": "fan_in_fan_out" in options}
    (tmp_path / "tuned/adapter_config.json").write_text(json.dumps(saved))

    base = ck.open(tmp_path / "base")
    got = ck.load(base.merge_adapter(tmp_path / "tuned"))
    assert all(got[name].dtype == entry.dtype for name, entry in base.items())
    got = {name.removeprefix("transformer."): x for name, x in got.items()}
    table = got.get("wte.weight", got.get("model.embed_tokens.weight"))
    for name, x in want.items():
        ours = got.pop(
            name.removeprefix("transformer."), table if name == "lm_head.weight" else None
        )
        rtol = 2**-7 if kind == "bfloat16" else 1e-5
        np.testing.assert_allclose(ours.astype(np.float32), x, rtol, 1e-6, err_msg=name)
    assert got == {}


def write(folder, shape=(6, 4), dtype=np.float32, config=(), tensors=(), layers=2):
    """A base and an adapter of rank 2, and the merge in float64."""
    random = np.random.default_rng(0).normal
    base, adapter, want = {}, {}, {}
    for name in (f"h.{n}.fc" for n in range(layers)):
        w, a, b = (random(size=s).astype(np.float32) for s in (shape, (2, shape[1]), (shape[0], 2)))
        base[f"{name}.weight"] = w.astype(dtype)
        adapter |= {f"base_model.model.{name}.lora_{k}.weight": x for k, x in zip("AB", (a, b))}
        want[f"{name}.weight"] = w.astype(dtype).astype(np.float64) + 1.5 * (
            b.astype(np.float64) @ a
        )
    adapter = {name: x for name, x in (adapter | dict(tensors)).items() if x is not None}
    ck.save(f"{folder}/base/model.safetensors", base, max_shard_size=w.nbytes)
    ck.save(f"{folder}/tuned/adapter_model.safetensors", adapter)
    with fsspec.open(f"{folder}/tuned/adapter_config.json", "w") as file:
        json.dump({"peft_type": "LORA", "r": 2, "lora_alpha": 3, **dict(config)}, file)
    return want


def merge(folder):
    return ck.open(f"{folder}/base").merge_adapter(f"{folder}/tuned")


def test_a_merge_goes_through_urls_rules_and_like_and_is_rounded_once(tmp_path):
    folder = f"memory://{tmp_path.name}"
    want = np.stack([x.T for x in write(folder, dtype=jnp.bfloat16).values()])
    rule = ck.Rule("h.{n}.fc.weight", "kernel", rearrange="o i -> i o", stack="n")
    assert ck.load(merge(folder), rules=rule)["kernel"].dtype == jnp.bfloat16
    got = ck.load(merge(folder), {"kernel": jnp.zeros((2, 4, 6))}, rule)
    np.testing.assert_allclose(got["kernel"], want, 1e-5, 1e-6)


def test_every_square_weight_of_a_block_lies_as_its_others_do(tmp_path):
    """peft goes by each layer's class, whatever `fan_in_fan_out` says."""
    a, b = np.float32([[1, 2]]), np.float32([[1], [0]])
    base = {f"h.0.{name}.weight": np.zeros((2, 2), "f4") for name in "qk"}
    base |= {"h.0.up.weight": np.zeros((3, 2), "f4"), "h.0.up.bias": np.zeros(3, "f4")}
    adapter = {f"h.0.{name}.lora_{k}.weight": x for name in "qk" for k, x in zip("AB", (a, b))}
    ck.save(tmp_path / "base/model.safetensors", base)
    ck.save(tmp_path / "tuned/adapter_model.safetensors", adapter)
    config = {"r": 1, "lora_alpha": 1, "fan_in_fan_out": True}
    (tmp_path / "tuned/adapter_config.json").write_text(json.dumps(config))
    for name in "qk":
        assert merge(tmp_path)[f"h.0.{name}.weight"].read().tolist() == (b @ a).tolist()


def test_two_adapters_and_windows(tmp_path):
    want = write(tmp_path)["h.0.fc.weight"]
    once = merge(tmp_path)
    window = (slice(2, 5), slice(1, 3))
    np.testing.assert_allclose(once["h.0.fc.weight"].data.window(window).read(), want[window], 1e-5)
    twice = once.merge_adapter(tmp_path / "tuned/adapter_model.safetensors")["h.0.fc.weight"].read()
    np.testing.assert_allclose(twice, 2 * want - ck.load(tmp_path / "base")["h.0.fc.weight"], 1e-5)


def test_the_command_streams(tmp_path, monkeypatch):
    monkeypatch.setattr("treekit.checkpoint.pretrained.adapters._PRODUCT", 700_000)
    want = write(tmp_path, (1500, 1001), layers=6)
    monkeypatch.chdir(tmp_path)
    tracemalloc.start()
    assert main(["convert", "base", "out.safetensors", "--adapter", "tuned"]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 1500 * 1001 * 4
    for name, x in ck.load("out.safetensors").items():
        np.testing.assert_allclose(x, want[name], 1e-5, 1e-5)
    assert main(["diff", "base", "out.safetensors", "--adapter", "tuned"]) == 0
    assert (
        main(
            [
                "convert",
                "base",
                "tuned/adapter_model.safetensors",
                "--adapter",
                "tuned",
                "--overwrite",
            ]
        )
        == 2
    )


FC = "base_model.model.h.0.fc"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"peft_type": "IA3"}}, "kind IA3"),
        ({"config": {"init_lora_weights": "pissa"}}, "pissa"),
        ({"config": {"target_parameters": ["experts"]}}, "target_parameters"),
        ({"config": {"use_something_new": True}}, "use_something_new"),
        ({"config": {"r": 4}}, r"h\.0\.fc\.weight: .* rank of 4"),
        ({"config": {"alpha_pattern": {"fc": None}}}, "fc is null"),
        ({"config": {"lora_alpha": None}}, "lora_alpha is null"),
        ({"config": {"r": 0}}, "rank is 0"),
        ({"config": {"lora_alpha": "sixteen"}}, "lora_alpha is 'sixteen'"),
        ({"config": {"lora_alpha": float("nan")}}, "lora_alpha is nan"),
        ({"config": {"use_rslora": "false"}}, "use_rslora is 'false'"),
        ({"config": {"rank_pattern": {"(": 2}}}, "no regular expression"),
        ({"config": {"use_dora": True}}, "lora_magnitude_vector is missing"),
        (
            {"tensors": {f"{FC}.lora_magnitude_vector": np.ones(6)}},
            "magnitude_vector would go unused",
        ),
        ({"tensors": {f"{FC}.lora_B.weight": None}}, "lora_B is missing"),
        ({"tensors": {f"{FC}.lora_B.weight": np.ones((5, 2))}}, "doesn't fit"),
        ({"tensors": {f"{FC}.lora_E": np.ones(2)}}, r"h\.0\.fc\.lora_E: .* unused"),
        ({"tensors": {f"{FC}2.lora_A.weight": np.ones((2, 4))}}, r"h\.0\.fc2: .* unused"),
        ({"tensors": {f"{FC}.base_layer.weight": np.ones((7, 4))}}, r"the base float32\[6,4\]"),
        *[
            (
                {"config": {"modules_to_save": ["fc"]}, "tensors": {name: np.ones(6)}},
                "no such tensor",
            )
            for name in ("h.7.fc.weight", "h.0.fc.extra")
        ],
        ({"dtype": jnp.float8_e4m3fn}, "dequantize"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_merged_is_refused_by_name(changes, message, tmp_path):
    write(tmp_path, **changes)
    with pytest.raises(tk.TreeError, match=message):
        merge(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(encoding, tmp_path):
    want, file = write(tmp_path), tmp_path / "tuned/adapter_config.json"
    text = (
        '{\r\n "peft_type": "lora", "r": 2.0, "lora_alpha": 3e0, "rank_pattern": null, "é": 1}\r\n'
    )
    file.write_bytes(text.encode(encoding))
    np.testing.assert_allclose(merge(tmp_path)["h.1.fc.weight"].read(), want["h.1.fc.weight"], 1e-5)
    for text, message in [('{"r": 2,}', "does not parse"), ("[]", "no JSON object")]:
        file.write_text(text)
        with pytest.raises(tk.TreeError, match=f"adapter_config.json: .*{message}"):
            merge(tmp_path)
    file.unlink()
    with pytest.raises(tk.TreeError, match=r"no adapter_config\.json"):
        merge(tmp_path)


def test_a_merge_that_overflows_is_refused(tmp_path):
    write(tmp_path, dtype=np.float16, config={"lora_alpha": 1e6})
    with pytest.raises(tk.TreeError, match="overflow float16"):
        ck.load(merge(tmp_path))
