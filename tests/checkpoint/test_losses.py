"""Saving and loading keep what a tree holds, or say what they lose."""

import collections
import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx

import treekit as tk
from tests.checkpoint.support import (
    assert_identical,
    assert_same_tree,
    every_suffix,
    ramp,
    refusal,
)
from tests.support import require
from treekit import checkpoint as ck
from treekit.checkpoint import Rule

FLOATS = sorted(name for name in dir(ml_dtypes) if "float" in name)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Model:
    def __init__(self):
        self.w = jnp.ones(2)

    def __call__(self, x):
        return self.w * x


def test_a_callable_that_holds_weights_is_no_mere_function():
    for tree in (Model(), {"model": Model()}):
        assert "no registry opens this Model" in refusal(ck.save, "m.npz", tree)
    ck.save("m.npz", {"step": 1, "act": jax.nn.relu})
    like = {"step": 0, "act": jax.nn.relu, "model": Model()}
    assert "model: no registry opens this Model" in refusal(ck.load, "m.npz", like)
    assert ck.load("m.npz", like, keep="model") == {**like, "step": 1}


def test_an_nnx_model_is_stored_or_refused():
    model, other = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    if jax.tree.leaves(model) == [model]:  # Before Flax 0.11, a module is no pytree.
        assert "nnx.state(model)" in refusal(ck.save, "m.npz", model)
    else:
        ck.save("m.npz", model)
        assert_same_tree(nnx.state(ck.load("m.npz", other)), nnx.state(model))


@dataclasses.dataclass
class Averaged:
    w: np.ndarray

    def __post_init__(self):
        self.ema = np.zeros(2)


def test_an_attribute_that_is_no_field_is_refused():
    tree = Averaged(ramp(2))
    tree.ema += 1
    assert "ema: this attribute is no leaf" in refusal(ck.save, "m.npz", tree)
    assert "ChainMap" in refusal(ck.save, "m.npz", collections.ChainMap({"w": 1}, {"w": ramp(3)}))


class Metres(np.ndarray):
    pass


def test_an_array_subclass_is_refused():
    length = ramp(2).view(Metres)
    assert "x: this Metres" in refusal(ck.save, "m.npz", {"x": length})
    length.unit = "m"
    assert "x: this Metres has more than values (unit)" in refusal(ck.save, "n.npz", {"x": length})
    assert "x: `like` has a Metres" in refusal(ck.load, {"x": ramp(2)}, {"x": length})
    assert ck.load({"x": ramp(2)}, {"x": length}, keep="x")["x"] is length


def test_every_float_is_cast():
    tree = {name: np.ones(2, getattr(ml_dtypes, name)) for name in FLOATS}
    ck.convert(tree, "m.npz", dtype="float32")
    assert_identical(ck.load("m.npz"), dict.fromkeys(FLOATS, np.ones(2, np.float32)))
    rules = [Rule(name, dtype=name) for name in FLOATS]
    assert_identical(ck.load("m.npz", rules=rules), tree)


def test_underflow_is_told_for_every_tensor_in_two_warnings():
    tree = {f"t{n}": np.full(300_000, 1e-9, np.float32) for n in range(4)}
    like = jax.tree.map(np.float16, tree)
    for call in (
        lambda: ck.convert(tree, "m.npz", dtype="f16"),
        lambda: ck.load(tree, like, cast=True),
    ):
        with pytest.warns(tk.LossWarning, match="underflows in float16") as caught:
            call()
        assert [str(each.message).count("underflows") for each in caught] == [1, 3]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(tk.LossWarning):
            ck.convert({"t": tree["t0"]}, "m.npz", dtype="f16", overwrite=True)
    assert len(ck.open("m.npz")) == 4


def test_a_timestamp_is_not_rounded_in_silence():
    source, like = {"t": 1766000001.0}, {"t": jnp.float32(0)}
    assert "cast=True" in refusal(ck.load, source, like)
    with pytest.warns(tk.LossWarning, match="t: .*whole units"):
        ck.load(source, like, cast=True)


def test_torch_tensors_in_like_come_back_as_tensors():
    torch = require("torch")
    tree = {
        "a": torch.arange(3.0),
        "half": torch.ones(2, 1, dtype=torch.bfloat16),
        "count": torch.tensor(7),
        "p": torch.nn.Parameter(torch.ones(2)),
    }
    ck.save("m.safetensors", tree)
    for source in ("m.safetensors", tree):
        got = ck.load(source, tree)
        torch.testing.assert_close(got, tree, rtol=0, atol=0)
        assert type(got["p"]) is torch.nn.Parameter
    assert got["a"] is tree["a"]
    assert ck.load("m.safetensors", tree, keep="a")["a"] is tree["a"]
    assert np.shares_memory(ck.load(tree)["a"], tree["a"].numpy())
    meta = {**tree, "a": torch.empty(3, device="meta")}
    torch.testing.assert_close(ck.load("m.safetensors", meta), tree)
    assert "only its shape" in refusal(ck.load, "m.safetensors", meta, keep="a")
    assert "state_dict()" in refusal(ck.load, torch.nn.Linear(1, 1))
    assert "to_dense()" in refusal(ck.save, "s.npz", {"a": tree["a"].to_sparse()})


def test_a_tuple_in_keep_or_skip_is_a_path_or_patterns_as_in_select():
    like = {"head": {"w": 0, "b": 0}, "body": 0}
    source = {"head": {"w": 1, "b": 1}, "body": 1}
    assert ck.load(source, like, keep=("head", "w")) == {"head": {"w": 0, "b": 1}, "body": 1}
    assert ck.load(source, like, keep=("head", "body")) == like
    assert ck.load(source, skip=("head", "w")) == {"head": {"b": 1}, "body": 1}
    source, like = {**source, "w": 1}, {**like, "w": 0}
    assert "fits both" in refusal(ck.load, source, like, keep=("head", "w"))
    assert "fits both" in refusal(ck.load, source, skip=("head", "w"))
    assert "fits both" in refusal(ck.save, "m.npz", source, skip=("head", "w"))
    assert ck.load(source, like, keep=["head", "w"]) == {**like, "body": 1}


def test_a_class_in_keep_picks_its_instances():
    old, new = (nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2))
    source = jax.tree.map(lambda x: x + 5, nnx.state(old))
    got = ck.load(source, nnx.state(new), keep=nnx.BatchStat)
    assert [float(x[0]) for x in jax.tree.leaves(got)] == [5, 0, 6, 1]  # bias, mean, scale, var


def normalised(*fields, inside=None, affine=True):
    """A model with a BatchNorm in each field, and a state whose statistics say whose they are."""
    cls = type("Net", (eqx.Module,), {"__annotations__": dict.fromkeys(fields, eqx.nn.BatchNorm)})
    options = {} if eqx.__version__.startswith("0.11.") else {"mode": "ema"}
    options["channelwise_affine"] = affine

    def make():
        net = cls(*(eqx.nn.BatchNorm(2, "batch", **options) for _ in fields))
        return {inside: net} if inside else net

    model, state = eqx.nn.make_with_state(make)()
    return model, state


def statistics(net, state, field):
    layer = getattr(net, field)
    return state.get(getattr(layer, "ema_state_index", None) or layer.state_index)


def trained(*fields, **options):
    model, state = normalised(*fields, **options)
    leaves, treedef = jax.tree.flatten(state)
    return model, treedef.unflatten([x if x.dtype == bool else x + n for n, x in enumerate(leaves)])


@every_suffix
def test_equinox_statistics_follow_their_layers(suffix):
    old = trained("a", "b", "c")
    ck.save(f"m{suffix}", {"run": old})
    new = ck.load(f"m{suffix}", normalised("c", "a", "b"), at="run")
    for field in "abc":
        assert_identical(statistics(*new, field), statistics(*old, field))


def test_equinox_statistics_follow_through_a_conversion_and_a_renamed_parent():
    old = trained("a", "b", inside="old")
    ck.convert(old, "m.npz", Rule("0.old.{**p}", "0.new.{**p}"), dtype="float64")
    model, state = ck.load("m.npz", normalised("b", "a", inside="new"))
    for field in "ab":
        assert_identical(
            statistics(model["new"], state, field), statistics(old[0]["old"], old[1], field)
        )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("renames", [{"a": "stem", "b": "head"}, {"a": "b", "b": "a"}, {"a": "x"}])
def test_equinox_statistics_follow_renamed_layers(renames, order):
    old = trained("a", "b")
    ck.save("m.safetensors", old)
    names = {"a": "a", "b": "b"} | renames
    like = normalised(*list(names.values())[::order])
    rules = [Rule(f"0.{was}.{{**p}}", f"0.{now}.{{**p}}") for was, now in renames.items()]
    new = ck.load("m.safetensors", like, rules)
    for was, now in names.items():
        assert_identical(statistics(*new, now), statistics(*old, was))


def test_equinox_statistics_follow_rules_that_name_each_weight_in_two_passes():
    old = trained("a", "b")
    fields = ("weight", "bias", "axis_name", "inference")
    first = [Rule(f"0.{x}.{p}", f"{x}_{p}") for x in "ab" for p in fields]
    rules = ck.Rules(first).then([Rule("a_{p}", "0.y.{p}"), Rule("b_{p}", "0.x.{p}")])
    new = ck.load(old, normalised("x", "y"), rules)
    for was, now in ["ay", "bx"]:
        assert_identical(statistics(*new, now), statistics(*old, was))


def test_equinox_statistics_follow_a_layer_without_weights():
    old = trained("a1", "a2", affine=False)
    like = normalised("b2", "b1", affine=False)
    rule = Rule("0.a{i}.{**p}", "0.b{i}.{**p}")
    new = ck.load(
        {"0": {**vars(old[0]), "a3": {"w": 1}}, "1": old[1]},
        {"0": {**vars(like[0]), "b3": {"w": 0}}, "1": like[1]},
        rule,
    )
    for i in "12":
        assert_identical(statistics(like[0], new["1"], f"b{i}"), statistics(*old, f"a{i}"))


def test_a_replaced_layer_does_not_inherit_statistics():
    old, like = trained("a", "b"), normalised("a", "x")
    message = refusal(ck.load, old, like, keep="0.x", skip="0.b")
    assert "has statistics of" in message
    model, state = ck.load(old, like, keep=["0.x", "1.2", "1.3"], skip="0.b")
    assert_identical(statistics(model, state, "a"), statistics(*old, "a"))
    assert_identical(statistics(model, state, "x"), statistics(*like, "x"))


@pytest.mark.standard_promotion
def test_a_fused_state_saves_and_loads_under_its_leaves_names():
    params = {"a": {"w": jnp.arange(6.0).reshape(2, 3)}, "b": jnp.ones(2)}
    plain, fused = ((p, optax.adam(1.0).init(p)) for p in (params, tk.fuse(params)))
    ck.save("fused.npz", fused)
    assert_same_tree(ck.load("fused.npz", plain), plain)
    for like in (jax.tree.map(jnp.zeros_like, fused), jax.eval_shape(lambda: fused)):
        assert_same_tree(ck.load(plain, like), fused)
    zeros = jax.tree.map(jnp.zeros_like, fused[0])
    assert_same_tree(ck.load(params, zeros, keep="b").unfuse(), {**params, "b": jnp.zeros(2)})


@every_suffix
def test_save_leaves_out_what_skip_picks(suffix):
    tree = {"w": ramp(2), "cache": {"k": ramp(3), "lock": object()}, "pair": (Model(), 1)}
    ck.save(f"m{suffix}", tree, skip=["**.cache", "pair.0"])
    assert_identical(ck.load(f"m{suffix}"), {"w": ramp(2), "pair": (None, 1)})
    assert "cache.k: missing" in refusal(ck.load, f"m{suffix}", tree)
    assert ck.load(f"m{suffix}", tree, keep=["cache", "pair.0"])["cache"]["k"] is tree["cache"]["k"]


def test_skip_in_save_takes_any_selector_and_must_pick_something():
    state = nnx.state(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    ck.save("m.npz", state, skip=nnx.BatchStat)
    assert set(ck.open("m.npz")) == {"bias.value", "scale.value"}
    ck.save("n.npz", {"old": ck.open("m.npz"), "step": 1}, skip="old.bias")
    assert set(ck.open("n.npz")) == {"old.scale.value", "step"}
    assert "Did you mean 'mean'" in refusal(ck.save, "o.npz", state, skip="maen")


@pytest.mark.parametrize("scale", ["fc.weight_scale_inv", "fc.weight_scale", "fc.scale"])
def test_float8_codes_are_not_cast_without_their_scale(scale):
    codes = np.array([448], jnp.float8_e4m3fn)
    ck.save("m.safetensors", {"fc.weight": codes, scale: np.float32([0.25])})
    wide, rename = {"fc.weight": ramp(1)}, Rule("fc.weight", "kernel")
    for message in (
        refusal(ck.load, "m.safetensors", ramp(1), at="fc.weight"),
        refusal(ck.convert, "m.safetensors", "n.npz", dtype="float32", at="fc.weight"),
        refusal(ck.convert, "m.safetensors", "n.npz", dtype="float32"),
        refusal(ck.convert, "m.safetensors", "n.npz", rename, "bfloat16", skip=scale),
        refusal(ck.load, "m.safetensors", wide),
        refusal(ck.load, "m.safetensors", wide, skip=scale),
        refusal(ck.load, "m.safetensors", {"kernel": ramp(1)}, [rename, Rule(scale, drop=True)]),
        refusal(ck.load, {"fc.weight": np.int8([3]), scale: 0.25}, wide, skip=scale),
    ):
        assert "dequantize()" in message
        assert scale in message
    scaled = Rule({"w": "fc.weight", "s": scale}, "fc.weight", compute="w * s")
    assert ck.load("m.safetensors", wide, scaled)["fc.weight"] == 112
    assert ck.load("m.safetensors", {**wide, scale: ramp(1)})["fc.weight"] == 448
    bare = Rule("fc.weight", dtype="float32")
    assert ck.load("m.safetensors", wide, bare, skip=scale)["fc.weight"] == 448


def test_a_python_float_loads_into_the_float32_that_eval_shape_makes_of_it(tmp_path):
    like = jax.eval_shape(lambda: {"rate": 0.1})
    ck.save(tmp_path / "state.npz", {"rate": 0.1})
    assert ck.load(tmp_path / "state.npz", like)["rate"] == np.float32(0.1)
    for lossy in (1766000001.0, 1e-60, np.float64(0.1)):
        assert "cast=True" in refusal(ck.load, {"rate": lossy}, like)


def test_an_array_that_a_function_reads_from_its_globals_is_checked(tmp_path):
    scope = {"TABLE": np.arange(3), "size": np.ones(1)}
    exec("def look(i): return TABLE[i]\ndef embed(x): return look(x.size)", scope)
    tree, path = {"embed": scope["embed"], "w": np.ones(1)}, tmp_path / "m.npz"
    ck.save(path, tree)
    scope["size"] = np.zeros(1)  # which only shares an attribute's name
    assert ck.load(path, tree)["embed"] is scope["embed"]
    scope["TABLE"] = -np.arange(3)
    with pytest.raises(tk.TreeError, match=r"embed: .* other values"):
        ck.load(path, tree)
    assert ck.load(path, tree, keep="embed")["w"] == 1
