"""Trees as sources, subtrees, and the errors that say which rule or `at=` would work."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from tests.checkpoint.support import (
    assert_identical,
    assert_same_tree,
    awkward_tree,
    every_suffix,
    ramp,
    refusal,
)
from tests.support import require
from treekit import checkpoint as ck
from treekit.checkpoint import Rule, Rules

PARAMS = {"dense": {"kernel": ramp(2, 3), "bias": ramp(3)}, "blocks": [ramp(1), (ramp(2), None)]}
TRANSPOSE = Rule("w", "kernel", rearrange="o i -> i o")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_tree_loads_and_converts_as_its_file_would():
    assert_identical(ck.load(awkward_tree()), awkward_tree())
    ck.convert(awkward_tree(), "m.npz")
    assert_identical(ck.load("m.npz"), awkward_tree())


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_only_what_changes_is_copied(make):
    source = {"w": make(ramp(2, 3)), "b": make(ramp(3))}
    rules = [TRANSPOSE, Rule("b", ["bias", "twin"])]
    like = {"kernel": make(ramp(3, 2)), "bias": make(ramp(3)), "twin": make(ramp(3))}
    for got in (ck.load(source, like, rules), ck.load(source, rules=rules)):
        assert got["bias"] is source["b"]
        assert not np.shares_memory(got["twin"], source["b"])
        assert not np.shares_memory(got["kernel"], source["w"])
        assert_identical(np.array(got["kernel"]), ramp(2, 3).T)


def test_a_jax_array_never_shares_memory_that_can_be_written_to():
    memory = np.zeros(4096 + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:4096].view(np.float32)
    got = ck.load([aligned], [jnp.ones(1024)])
    memory[:] = 1
    assert not got[0].any()


def test_an_unchanged_array_still_goes_where_like_has_it():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    sharded = jax.device_put(ramp(8), sharding)
    assert ck.load([jnp.zeros(8)], [sharded])[0].sharding == sharding
    assert (
        ck.load([sharded], [jax.ShapeDtypeStruct((8,), "float32", sharding=sharding)])[0] is sharded
    )
    assert len(ck.load([sharded], [jnp.zeros(8)])[0].devices()) == 1
    assert ck.load([jnp.float32(1)], [jnp.asarray(2.0)])[0].weak_type


def test_a_state_dict_goes_to_nnx_and_back():
    torch = require("torch")
    layer = torch.nn.Linear(3, 2).to(torch.bfloat16)
    rules = Rules([Rule("weight", "kernel", rearrange="o i -> i o")])
    like = nnx.state(nnx.Linear(3, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    state = ck.load(layer.state_dict(), like, rules)
    ck.convert(state, "m.safetensors", rules.inverse().then(Rule("bias", "bias")))
    from safetensors.torch import load_file

    torch.testing.assert_close(load_file("m.safetensors"), dict(layer.state_dict()), rtol=0, atol=0)


def test_an_opened_checkpoint_in_a_tree_is_a_lazy_subtree():
    @dataclasses.dataclass
    class Pair:
        flat: object
        nested: object

    safetensors.numpy.save_file({"a.w": ramp(2)}, "flat.safetensors", {"format": "pt"})
    ck.save("nested.npz", PARAMS)
    flat, nested = ck.open("flat.safetensors"), ck.open("nested.npz")
    tree = {"both": Pair(flat, nested), "one": nested["dense.bias"], "step": 3}
    want = {"both": {"flat": {"a.w": ramp(2)}, "nested": PARAMS}, "one": ramp(3), "step": 3}
    assert_identical(ck.load(tree), want)
    assert_identical(ck.load(nested), PARAMS)
    ck.save("all.safetensors", tree)
    assert_identical(ck.load("all.safetensors"), want)
    assert ck.open("all.safetensors").extra["format"] == "pt"
    assert "harm the source" in refusal(ck.convert, tree, "nested.npz", overwrite=True)
    assert "a.w" in refusal(ck.load, {"x": flat, "x.a": {"w": 1}})
    ck.save("nested.npz", {"other": 1}, overwrite=True)
    assert_identical(ck.load(tree, at="both.flat"), {"a.w": ramp(2)})


def test_what_is_no_source():
    assert "comes first" in refusal(ck.load, PARAMS, "m.npz")
    assert "a path or a tree" in refusal(ck.load, None)
    assert "has no values" in refusal(ck.load, {"a": jax.ShapeDtypeStruct((), "float32")})


@every_suffix
def test_at_gives_a_subtree(suffix):
    ck.save(f"m{suffix}", {"state": {"params": PARAMS, "params_ema": 1, "none": None}, "step": 3})
    assert_identical(ck.load(f"m{suffix}", at="state.params"), PARAMS)
    assert_same_tree(ck.load(f"m{suffix}", PARAMS, at=("state", "params")), PARAMS)
    assert_identical(ck.load(f"m{suffix}", at="state.params.blocks.1"), (ramp(2), None))
    assert ck.load(f"m{suffix}", at="step") == 3
    assert ck.load(f"m{suffix}", at="state.none") is None
    assert set(ck.open(f"m{suffix}", at="state.params.dense")) == {"kernel", "bias"}
    assert "Did you mean 'state.params'" in refusal(ck.open, f"m{suffix}", at="state.parms")


def test_at_goes_through_dotted_keys_and_nnx_variables():
    ck.save("m.npz", {"a.b.w": 1, "a": {"b.x": 2}, "a.c": {"d": (3,)}, "v": {"value": ramp(1)}})
    assert ck.load("m.npz", at="a.b") == {"w": 1, "x": 2}
    assert ck.load("m.npz", at="a.c") == {"d": (3,)}
    assert_identical(ck.load("m.npz", ramp(1), at="v"), ramp(1))
    assert "not a name" in refusal(ck.open, "m.npz", at=3)


def test_convert_takes_at_then_skip_then_rules():
    ck.save("m.npz", {"params": {"w": ramp(2, 3), "head": ramp(1), "old": 1}, "step": 3})
    rules = [TRANSPOSE, Rule("old", "new")]
    ck.convert("m.npz", "out.npz", rules, at="params", skip=["head", "new"])
    assert_identical(ck.load("out.npz"), {"kernel": ramp(2, 3).T})
    assert "picks nothing" in refusal(ck.convert, "m.npz", "no.npz", skip="head")


def test_params_alone_from_a_whole_state_is_one_fault():
    params = jax.tree.map(jnp.asarray, PARAMS)
    ck.save("m.npz", {"state": {"params": params, "opt": optax.adam(1.0).init(params), "step": 1}})
    for at in (None, "state"):
        cause, remedy = refusal(ck.load, "m.npz", params, at=at).split("\n")
        assert "all differ by a prefix" in cause
        assert re.findall('at="(.*?)"', remedy) == [
            f"state.{n}" for n in ("params", "opt.0.mu", "opt.0.nu")
        ]


def test_a_prefix_is_one_fault_beside_text_too():
    tree = {"a": ramp(1), "b": ramp(2), "name": "run"}
    assert refusal(ck.load, tree, {"model": tree}).endswith('Use Rule("{**p}", "model.{**p}").')


def test_a_path_in_a_tree_is_to_be_opened(tmp_path):
    assert "tk.checkpoint.open(path)" in refusal(ck.load, {"base": tmp_path / "m.npz"})


@pytest.mark.parametrize("rules", [None, Rules([Rule("{**p}", "{**p}")])])
@pytest.mark.parametrize(
    ("source", "like"),
    [
        (PARAMS, {"params": PARAMS}),
        ({"model": PARAMS}, {"params": {"net": PARAMS}}),
        ({"kernal": ramp(2)}, {"kernel": ramp(2)}),
        *[
            ({"w": ramp(*have)}, {"w": ramp(*want)})
            for have, want in [
                ((2, 3), (3, 2)),
                ((4, 3, 5, 5), (5, 5, 3, 4)),
                ((1, 3, 3), (3, 3, 1)),
                ((), (1,)),
                ((8, 8), (8, 2, 4)),
                ((2, 1, 6, 5), (4, 15)),
                ((5, 2), (8, 2)),
                ((5, 2), (4, 3)),
            ]
        ],
    ],
)
def test_a_rule_that_an_error_suggests_works(source, like, rules):
    message = refusal(ck.load, source, like, rules)
    suggested = eval(
        re.search(r"(rules\.then\()?Rule\(.*\)", message)[0], {"Rule": Rule, "rules": rules}
    )
    assert jax.tree.structure(ck.load(source, like, suggested)) == jax.tree.structure(like)


def test_no_rule_is_suggested_where_none_would_work():
    assert "rule" not in refusal(ck.load, {"w": "text"}, {"w": ramp(2)})


def test_many_unmatched_names_point_to_infer():
    source, like = ({f"{stem}{n}": ramp(2) for n in range(4)} for stem in ("fc", "Dense_"))
    assert "infer(source, like)" in refusal(ck.load, source, like)
    assert "infer" not in refusal(ck.load, {"a": 1}, {"b": 1})
