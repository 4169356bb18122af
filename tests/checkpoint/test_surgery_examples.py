"""The examples of surgery in docs/examples, each against another library or plain NumPy."""

import runpy

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.checkpoint.support import assert_same_tree
from tests.support import EXAMPLES, ROOT, require
from treekit import checkpoint as ck

pytestmark = pytest.mark.standard_promotion


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.slow
def test_smollm_goes_to_nnx_and_back_bit_for_bit(tmp_path):
    torch = require("torch")
    require("transformers")
    from safetensors.torch import load_file

    script = example("port_smollm")
    changed, error = script["main"](tmp_path)
    assert changed == []
    assert error < 1e-3
    shards = list(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    exported = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    published = load_file(hf_hub_download(script["MODEL"], "model.safetensors"))
    assert exported.keys() == published.keys()
    for name, tensor in published.items():
        assert torch.equal(exported[name].view(torch.int16), tensor.view(torch.int16))


@pytest.mark.slow
@pytest.mark.any_jax
def test_a_lora_trained_in_nnx_gives_the_same_logits_in_transformers(tmp_path, monkeypatch):
    require("peft")
    monkeypatch.syspath_prepend(EXAMPLES)
    losses, errors = example("finetune_smollm")["main"](tmp_path)
    assert losses[-1] < losses[0] - 0.1
    assert max(errors["adapter"], errors["merged"]) < 2e-3
    assert errors["base"] > 1


@pytest.mark.any_jax
def test_smollms_rules_take_its_own_download():
    weights = ck.open(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
    assert "lm_head.weight" not in weights
    got = ck.load(weights, rules=EXAMPLES / "smollm.toml", skip="blocks")
    assert got.keys() == {"embed.embedding", "norm.scale"}
    assert_same_tree(got["embed.embedding"], weights["model.embed_tokens.weight"].read())


@pytest.mark.slow
def test_a_lora_merges_as_peft_merges_it(tmp_path, monkeypatch):
    torch = require("torch")
    require("peft")
    from safetensors.torch import load_file

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = example("merge_lora")
    ours, theirs = script["main"](tmp_path)
    base = load_file(hf_hub_download(script["MODEL"], "model.safetensors"))
    assert ours.keys() == base.keys()
    for name, tensor in ours.items():
        assert torch.equal(tensor, base[name]) != name.endswith(("q_proj.weight", "v_proj.weight"))
        # The two libraries sum a product in different orders, which can tip a rounding.
        torch.testing.assert_close(tensor, theirs[name], rtol=2**-7, atol=1e-7)
        assert (tensor != theirs[name]).float().mean() < 1e-3


@pytest.mark.slow
def test_three_orbax_steps_are_averaged(tmp_path):
    import orbax.checkpoint as ocp

    script = example("average_steps")
    average = script["main"](tmp_path)
    restore = ocp.args.StandardRestore(
        {"params": average, "moments": script["OPTIMISER"].init(average)}
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        steps = [jax.device_get(manager.restore(n, args=restore)["params"]) for n in (10, 20, 30)]
    assert_same_tree(jax.device_get(average), jax.tree.map(lambda a, b, c: (a + b + c) / 3, *steps))


@pytest.mark.slow
def test_a_state_grows_its_vocabulary_loses_a_layer_and_resumes(tmp_path):
    script = example("resize_state")
    old, resized, resumed = jax.device_get(script["main"](tmp_path))
    was, now = old.optimiser[0], resized.optimiser[0]
    for before, after in [(old.params, resized.params), (was.mu, now.mu), (was.nu, now.nu)]:
        assert_same_tree(after["layers"], [before["layers"][n] for n in (0, 2, 3)])
        grown = np.pad(before["embedding"].astype(np.float64), [(0, 4), (0, 0)], "mean")
        assert_same_tree(after["embedding"], grown.astype(np.float32))
    assert (now.count, resumed.optimiser[0].count) == (50, 250)
    assert script["loss"](resumed.params) < script["loss"](resized.params) / 10


@pytest.mark.slow
def test_an_lstm_has_pytorchs_outputs():
    require("torch")
    assert example("port_lstm")["main"]() < 1e-6
