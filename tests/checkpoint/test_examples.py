"""The published models of docs/examples, downloaded by name, and the migration."""

import runpy

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from huggingface_hub import hf_hub_download

from tests.checkpoint.support import assert_identical
from tests.support import EXAMPLES, require
from treekit import checkpoint as ck

pytestmark = pytest.mark.standard_promotion


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_gpt2_has_pytorchs_logits():
    require("torch")
    require("transformers")
    assert example("port_gpt2")["main"]() < 1e-3


def test_resnet_has_pytorchs_logits():
    require("torch")
    assert example("port_resnet")["main"]() < 1e-4


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("name", "dropped", "count"),
    [("port_gpt2", ".attn.bias", 76), ("port_resnet", ".num_batches_tracked", 102)],
)
def test_the_inverse_rules_give_back_every_bit(tmp_path, name, dropped, count):
    script = example(name)
    weights = hf_hub_download(script["MODEL"], "model.safetensors")
    ported, back = tmp_path / "ported.msgpack", tmp_path / "back.safetensors"
    model = script["port"](weights)
    ck.save(ported, nnx.state(model) if isinstance(model, nnx.Module) else model)
    ck.convert(ported, back, ck.Rules.from_file(script["RULES"]).inverse(skip_drops=True))
    with safetensors.safe_open(weights, "np") as old, safetensors.safe_open(back, "np") as new:
        names = {name for name in old.keys() if not name.endswith(dropped)}  # noqa: SIM118
        assert (set(new.keys()), len(names)) == (names, count)
        for name in names:
            assert_identical(new.get_tensor(name), old.get_tensor(name))
    ported.unlink()
    back.unlink()


def test_training_resumes_after_a_migration():
    old, migrated, resumed, losses = example("migrate_state")["main"]()
    was, now = old.optimiser[0], migrated.optimiser[0]
    for before, after in [(old.model, migrated.model), (was.mu, now.mu), (was.nu, now.nu)]:
        arrays = (
            [x for x in jax.tree.leaves(t) if not callable(x)]
            for t in (after.encoder, before.backbone)
        )
        assert_identical(*arrays)
    assert_identical([migrated.key, migrated.step, now.count], [old.key, old.step, was.count])
    assert migrated.model.head.weight.shape == (3, 16)
    assert not np.any(now.nu.head.weight)
    assert int(resumed.step) == 200
    assert losses[-1] < losses[0] / 5
