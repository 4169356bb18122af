"""`load` with `like`: names, casts, kinds of leaf and devices."""

import math
import pickle
import sys
import warnings

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, serialization
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treekit as tk
from tests.checkpoint.support import (
    FORMATS,
    assert_identical,
    awkward_tree,
    field,
    ramp,
    refusal,
    write_safetensors,
)
from tests.support import JAX_VERSION, run_code
from treekit import checkpoint as ck


@pytest.fixture
def through(tmp_path):
    def through(tree, like=None, **options):
        ck.save(tmp_path / "m.safetensors", tree, overwrite=True)
        return ck.load(tmp_path / "m.safetensors", like, **options)

    return through


def test_open_is_a_mapping_of_shapes_dtypes_and_reads(tmp_path):
    key = jax.random.key(0)
    ck.save(tmp_path / "m.npz", {"a": {"value": ramp(2, 3)}, "key": key, "n": 3, "s": "x"})
    opened = ck.open(tmp_path / "m.npz")
    assert list(opened) == ["a.value", "key", "n", "s"]
    assert (opened["a"].shape, opened["a", "value"].dtype) == ((2, 3), np.float32)
    assert (opened["key"].shape, opened["key"].dtype) == ((), key.dtype)
    assert_identical([entry.read() for entry in opened.values()], [ramp(2, 3), key, 3, "x"])
    assert "absent" not in opened


def test_every_gap_and_mismatch_is_in_one_error(through):
    saved = {"kernal": ramp(2), "shape": ramp(2), "key": ramp(2), "wide": ramp(2), "text": "x"}
    like = {"kernel": ramp(2), "shape": ramp(3), "key": jax.random.key(0), "text": 1}
    message = refusal(through, saved, {**like, "wide": ramp(2, dtype=jnp.bfloat16)})
    for expected in [
        "6 faults",
        "kernel: missing",
        "Did you mean 'kernal'?",
        "kernal: unexpected",
        "shape: the file has float32[2], but `like` has float32[3]",
        "key: the file has float32[2]",
        "text: the file has str",
        "wide: the file has float32, and `like` the narrower bfloat16",
    ]:
        assert expected in message


def test_a_faulty_rule_is_not_blamed_twice(through):
    rule = ck.Rule("w", "k", rearrange="a b -> b a")
    assert "missing" not in refusal(through, {"w": ramp(2)}, {"k": ramp(2)}, rules=[rule])


def test_keep_and_skip(through):
    saved = {"body": ramp(2), "head": {"w": ramp(9)}, "opt": [ramp(1), ramp(1)]}
    like = {"body": ramp(2) * 0, "head": {"w": ramp(3), "b": ramp(1)}, "act": abs}
    loaded = through(saved, like, keep="head", skip=["opt.*"])
    assert loaded["head"]["w"] is like["head"]["w"]
    assert_identical(loaded, {**like, "body": ramp(2)})
    message = refusal(through, saved, like, keep=["head", "haed"], skip=["opt", "otp"])
    assert "keep='haed' picks nothing. Did you mean 'head'?" in message
    assert "skip='otp' picks nothing. Did you mean 'opt'?" in message
    assert "body: missing" in refusal(through, saved, like, keep="head", skip=["opt", "body"])
    assert "Pass like=" in refusal(through, saved, keep="head")
    abstract = {"w": jax.ShapeDtypeStruct((2,), np.float32)}
    assert "only its shape" in refusal(through, {}, abstract, keep="w")


def test_skip_takes_names_from_before_the_rules_or_after(through):
    rules = [ck.Rule("a", "x"), ck.Rule("b", "y")]
    assert through({"a": 1, "b": 2, "c": 3}, rules=rules, skip=["a", "y"]) == {"c": 3}


def test_each_leaf_has_the_kind_that_like_has(through):
    like = [jnp.zeros((), jnp.int32), np.zeros((), np.int8), np.float32(0), 0, 0.0, False]
    for one in (1, np.array(1), jnp.ones(())):
        want = [jnp.ones((), jnp.int32), np.ones((), np.int8), np.float32(1), 1, 1.0, True]
        assert_identical(through([one] * 6, like), want)
    structs = [jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((), np.int64)]
    assert_identical(through([1, 2**40], structs), [jnp.ones(()), np.array(2**40)])
    assert through(["gelu", 2**100], ["relu", 0]) == ["gelu", 2**100]


def test_a_loaded_state_does_not_recompile_its_step(through):
    traces = []
    step = jax.jit(lambda state: traces.append(0) or state)
    like = {"count": jnp.asarray(0), "scale": jnp.full((2, 2), 1.0), "w": jnp.ones(2)}
    step(like)
    loaded = through({"count": 7, "scale": ramp(2, 2), "w": ramp(2)}, like)
    assert_identical(step(loaded)["scale"], jnp.asarray(ramp(2, 2)))
    assert len(traces) == 1
    elsewhere = jax.device_put(jnp.ones(2), jax.devices("cpu")[1])
    assert (loaded["w"] + elsewhere).devices() == {jax.devices("cpu")[1]}


def test_keys_and_their_bare_data(through):
    key, legacy = jax.random.key(5), jax.random.PRNGKey(5)
    assert_identical(through([key, legacy], [legacy * 0, jax.random.key(0)]), [legacy, key])
    other = jax.random.key(0, impl="unsafe_rbg")
    assert "key<rbg>" in refusal(through, [jax.random.key(0, impl="rbg")], [other])


@pytest.mark.parametrize(
    ("value", "dtype", "cast", "cause"),
    [
        (np.int64(2**31), np.int32, True, "overflow int32"),
        (np.int8(-1), np.uint8, True, "overflow uint8"),
        (np.int32(2**24 + 1), np.float32, True, "does not survive"),
        (np.float32(0.5), np.int32, True, "does not survive"),
        (np.float32(np.nan), np.int32, True, "does not survive"),
        (np.float32(0.1), jnp.bfloat16, False, "cast=True"),
        (np.float32(1e5), np.float16, True, "overflow float16"),
        (np.float32(-500), jnp.float8_e4m3fn, True, "overflow float8_e4m3fn"),
        (np.float32(np.inf), jnp.float8_e4m3fn, True, "does not survive"),
        (np.complex128(1e300j), np.complex64, True, "overflow complex64"),
        (np.complex64(1j), np.float32, True, "the file has complex64"),
    ],
)
def test_a_cast_that_would_lose_something(through, value, dtype, cast, cause):
    saved = np.array([0, value, 1], value.dtype)
    message = refusal(
        through, {"a": saved, "b": saved}, dict.fromkeys("ab", np.zeros(3, dtype)), cast=cast
    )
    assert "2 faults" in message
    assert cause in message


def test_an_overflow_beside_nan_and_infinity(through):
    saved = np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)
    assert_identical(through(saved, np.zeros(4, "f2"), cast=True), saved.astype("f2"))
    saved[3] = 1e9
    assert "overflow" in refusal(through, saved, np.zeros(4, "f2"), cast=True)


DTYPES = [*map(np.dtype, "?bBilLefd"), np.dtype(jnp.bfloat16), np.dtype(jnp.float8_e5m2)]


def test_a_cast_needs_no_asking_exactly_when_it_changes_no_value(through):
    numbers = st.sampled_from(
        [0, 1, -1, 0.5, 0.1, 257, 2**24 + 1, 2**53 + 1, 2**63 - 1, 1e30, math.inf]
    )

    @hypothesis.settings(max_examples=200)
    @hypothesis.given(
        st.lists(numbers, min_size=1, max_size=3), st.sampled_from(DTYPES), st.sampled_from(DTYPES)
    )
    def check(values, source, target):
        with warnings.catch_warnings(action="ignore"):
            saved = np.array([np.array(value).astype(source) for value in values])
            wide = saved.astype("f8") if source.kind == "V" or "8_" in source.name else saved
            want = wide.astype(target)
        if want.tolist() == saved.tolist():
            assert_identical(through(saved, np.zeros_like(want)), want)
        else:
            refusal(through, saved, np.zeros_like(want))

    check()


def test_converts_dtype_casts_floats_only(tmp_path):
    tree = {"w": ramp(3) / 3, "n": np.array(257), "key": jax.random.key(0), "rate": 0.1}
    ck.save(tmp_path / "a.npz", tree)
    ck.convert(tmp_path / "a.npz", tmp_path / "b.npz", dtype=jnp.bfloat16)
    assert_identical(ck.load(tmp_path / "b.npz"), {**tree, "w": tree["w"].astype(jnp.bfloat16)})
    assert "floats only" in refusal(ck.convert, tmp_path / "a.npz", tmp_path / "c", dtype="int8")


class Tied(nnx.Module):
    def __init__(self, fill, tied):
        self.embed = nnx.Param(jnp.full(2, fill, jnp.float32))
        self.head = self.embed if tied else nnx.Param(jnp.full(2, fill + 1, jnp.float32))


@pytest.mark.standard_promotion
def test_nnx_variables_answer_to_their_own_names(through):
    like = nnx.state(Tied(0, False))
    plain = {"embed": ramp(2), "head": ramp(2) + 5}
    loaded = through(plain, like)
    assert_identical(jax.tree.leaves(loaded), [jnp.asarray(x) for x in plain.values()])
    assert_identical(through(loaded, jax.tree.map(np.zeros_like, plain)), plain)
    renamed = through(loaded, rules=[ck.Rule("embed", "a"), ck.Rule("head", "b")])
    assert_identical(renamed, {"a": ramp(2), "b": ramp(2) + 5})


@pytest.mark.skipif(JAX_VERSION < (0, 7), reason="NNX modules were not pytrees yet")
def test_a_frozen_module_met_twice_is_no_tie(through):
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    assert eqx.tree_equal(through([layer, layer], [layer, layer]), [layer, layer])


def sharded(array, *axes):
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("x", "y"))
    return jax.device_put(array, NamedSharding(mesh, P(*axes)))


def test_each_leaf_goes_onto_its_sharding(through):
    keys = jax.random.split(jax.random.key(0), 4)
    like = {"w": sharded(ramp(4, 2) * 0, "y"), "keys": sharded(keys[::-1], "x")}
    like["one"] = jax.device_put(ramp(2), jax.devices("cpu")[3])
    saved = {"w": sharded(ramp(4, 2), "x", "y"), "keys": keys, "one": sharded(ramp(2), "x")}
    structs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
    )
    for loaded in (through(saved, like), through(saved, structs)):
        assert_identical(loaded, saved)
        for name, leaf in like.items():
            assert loaded[name].sharding.is_equivalent_to(leaf.sharding, leaf.ndim)
    uneven = jax.ShapeDtypeStruct((3,), np.float32, sharding=saved["one"].sharding)
    assert "does not divide" in refusal(through, ramp(3), uneven)


@pytest.mark.skipif(JAX_VERSION < (0, 8), reason="explicit meshes came later")
@pytest.mark.cpu
def test_a_like_from_eval_shape_under_an_explicit_mesh(through):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        like = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=P("x")))
        assert through(ramp(8), like).sharding == NamedSharding(mesh, P("x"))


@pytest.mark.cpu
def test_from_four_devices_to_one_and_back(tmp_path):
    tree = {"w": sharded(ramp(4, 2), "x", "y")}
    for suffix in FORMATS.values():
        ck.save(tmp_path / f"four{suffix}", tree)
    ocp.PyTreeCheckpointer().save(tmp_path / "four_by_orbax", tree)
    code = """
        import pathlib, sys
        import jax, orbax.checkpoint as ocp
        from treekit import checkpoint as ck

        assert jax.device_count() == 1
        for path in list(pathlib.Path(sys.argv[1]).iterdir()):
            tree = ck.load(path, {"w": jax.numpy.zeros((4, 2))})
            ck.save(path.with_name(f"one_{path.name}"), tree)
        ocp.PyTreeCheckpointer().save(path.with_name("one_by_orbax"), tree)
    """
    run_code(code, tmp_path, devices=1)
    paths = list(tmp_path.glob("one_*"))
    assert len(paths) == 7
    for path in paths:
        loaded = ck.load(path, tree)
        assert_identical(loaded, tree)
        assert loaded["w"].sharding == tree["w"].sharding


def test_a_registry_is_passed_on(tmp_path):
    ck.save(tmp_path / "m.npz", {"a": (1, 2)}, registry="optree")
    assert ck.load(tmp_path / "m.npz", {"a": (0, 0)}, registry="dm-tree") == {"a": (1, 2)}
    with pytest.raises(tk.TreeError, match="registry"):
        ck.load(tmp_path / "m.npz", {"a": (0, 0)}, registry="jaks")


def test_a_length_of_none_in_like_takes_any(tmp_path):
    try:
        like = {"w": jax.ShapeDtypeStruct((None, 3), np.float32)}
    except ValueError:
        pytest.skip("this JAX refuses such a struct itself")
    assert_identical(ck.load({"w": ramp(2, 3)}, like), {"w": jnp.asarray(ramp(2, 3))})
    ck.convert({"w": ramp(2, 3)}, tmp_path / "m.npz", like=like)
    for wrong in (ramp(2, 4), ramp(3)):
        assert "`like` has float32[None,3]" in refusal(ck.load, {"w": wrong}, like)
        assert "[None,3]" in refusal(ck.convert, {"w": wrong}, tmp_path / "n.npz", like=like)


def test_an_opened_checkpoint_is_a_like(tmp_path):
    ck.save(tmp_path / "m.npz", awkward_tree())
    opened = ck.open(tmp_path / "m.npz")
    ck.convert(dict(opened), tmp_path / "n.msgpack", like=opened)
    assert_identical(ck.load(tmp_path / "n.msgpack"), awkward_tree())
    np.savez(tmp_path / "flat.npz", **{"a.w": ramp(2)})
    flat = ck.open(tmp_path / "flat.npz")
    for like in (flat, dict(flat)):
        assert_identical(ck.load({"a": {"w": ramp(2)}}, like), {"a.w": jnp.asarray(ramp(2))})
    message = refusal(ck.convert, {"a.w": ramp(3)}, tmp_path / "o.npz", like=flat)
    assert "a.w: the source has float32[3], but `like` has float32[2]" in message


def test_a_plain_load_visits_few_files(tmp_path):
    ck.save(tmp_path / "m.safetensors", {"w": ramp(2)})
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        ck.load(tmp_path / "m.safetensors")
    finally:
        sys.setprofile(None)
    own = sorted(
        file.rpartition("/treekit/")[2]
        for file in files
        if "/treekit/" in file and "site-packages" not in file and "/tests/" not in file
    )
    assert not [file for file in own if "rules/" in file or "orbax" in file]
    assert 5 < len([file for file in own if file.startswith("checkpoint")]) <= 15, own


def test_arrays_that_go_to_jax_together_keep_their_own_kinds(through):
    committed = jax.device_put(ramp(3), jax.devices("cpu")[-1])
    like = [jnp.zeros(2), committed, jnp.asarray(1.5), ramp(2), jnp.zeros(1 << 20), jnp.ones(1)] * 2
    saved = [np.asarray(leaf) + np.float32(number) for number, leaf in enumerate(like)]
    for got, own, want in zip(through(saved, like), like, saved, strict=True):
        assert type(got) is type(own)
        assert np.array_equal(got, want)
        if isinstance(own, jax.Array):
            assert (got.sharding, got.weak_type) == (own.sharding, own.weak_type)


def test_more_files_than_stay_open(tmp_path):
    trees = {f"f{n}": {"a": ramp(2) + n, "b": ramp(3) - n} for n in range(40)}
    for name, tree in trees.items():
        safetensors.numpy.save_file(tree, tmp_path / name)
    by_key = {key: {name: ck.open(tmp_path / name)[key] for name in trees} for key in "ab"}
    assert_identical(ck.load(by_key), {k: {n: trees[n][k] for n in trees} for k in "ab"})


def test_a_file_that_changes_between_two_reads_of_one_load(tmp_path):
    ck.save(path := tmp_path / "m.safetensors", {"a": ramp(2), "b": ramp(2), "c": ramp(2)})

    def overwrite(b):
        if np.array_equal(b, ramp(2)):  # And not on a stand-in.
            with path.open("ab") as file:
                file.write(b"more")
        return b

    rule = ck.Rule({"b": "b"}, compute=lambda b: overwrite(np.asarray(b)))
    assert "changed after it was opened" in refusal(ck.load, path, rules=rule)


def test_a_header_s_fields_in_any_order(tmp_path):
    usual, odd = field(0, 2), dict(reversed(field(2, 5).items()))
    path = write_safetensors(tmp_path / "m.safetensors", {"b": odd, "a": usual}, bytes(range(5)))
    assert_identical(ck.load(path), {"a": np.uint8([0, 1]), "b": np.uint8([2, 3, 4])})


@pytest.mark.parametrize("format", ["safetensors", "orbax-step"])
def test_names_that_the_metadata_uses_for_containers(tmp_path, format):
    for tree in ({"list": [1, 2]}, {"dict": [["a", "leaf"]]}, {"tuple": {"list": (1, [2])}}):
        ck.save(tmp_path / "1", tree, format, overwrite=True)
        assert_identical(ck.load(tmp_path / "1"), tree)


def test_flax_reads_an_array_that_came_from_a_pickle(tmp_path):
    ck.save(tmp_path / "m.msgpack", pickle.loads(pickle.dumps({"w": ramp(2)})))
    restored = serialization.msgpack_restore((tmp_path / "m.msgpack").read_bytes())
    assert_identical(restored, {"w": ramp(2)})


@pytest.mark.parametrize("depth", [150, 450])
def test_empty_containers_nested_too_deep_are_refused_before_writing(tmp_path, depth):
    deep = []
    for _ in range(depth):
        deep = [deep]
    assert "the tree is too large" in refusal(ck.save, tmp_path / "m.npz", {"a": deep, "b": 1})
