"""What is saved comes back, in every format, with `like` and without."""

import collections
import dataclasses
import enum
import itertools
import json
import pathlib
import shutil

import equinox as eqx
import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import treekit as tk
from tests.checkpoint.support import (
    FORMATS,
    assert_identical,
    assert_same_tree,
    awkward_tree,
    convertible_suffix,
    every_suffix,
    ramp,
    refusal,
)
from treekit import checkpoint as ck
from treekit.checkpoint.model import metadata

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


@every_suffix
def test_everything_that_a_format_lacks_comes_back(tmp_path, suffix):
    path, tree = tmp_path / f"m{suffix}", awkward_tree()
    ck.save(path, tree)
    assert_identical(ck.load(path), tree)
    assert_identical(ck.load(path, like=tree), tree)


@every_suffix
def test_version_1_opens_for_good(suffix):
    assert_identical(ck.load(FIXTURES / f"v1{suffix}"), awkward_tree())


def test_the_shards_of_version_1_open_for_good():
    assert_identical(ck.load(FIXTURES / "v1-shards"), awkward_tree())


@every_suffix
def test_a_newer_version_is_refused(tmp_path, suffix, monkeypatch):
    path = tmp_path / f"m{suffix}"
    with monkeypatch.context() as future:
        future.setattr(metadata, "VERSION", 2)
        ck.save(path, {"w": ramp(2)})
    message = refusal(ck.open, path)
    assert all(part in message for part in (str(path), "version 2", "Upgrade treekit"))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMATS, list(FORMATS)[:4])))
def test_converting_loses_nothing(tmp_path, first, second):
    target = tmp_path / f"m{FORMATS[second]}"
    ck.convert(FIXTURES / f"v1{FORMATS[first]}", target)
    assert_identical(ck.load(target), awkward_tree())


@every_suffix
def test_every_dtype_keeps_every_bit(tmp_path, suffix):
    exotic = [name for name in ml_dtypes.__all__ if name.startswith(("float8", "bfloat"))]
    plain = "u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16 M8[s] m8[ms] S4 V2"
    noise = np.random.default_rng(0).integers(0, 256, 96, np.uint8)
    tree = {name: noise.view(getattr(ml_dtypes, name)) for name in exotic}
    tree |= {name: noise.view(name).reshape(2, -1) for name in plain.split()}
    tree |= {"uint4": ramp(3, dtype=jnp.uint4), "text": np.array(["é", "abc"]), "bool": noise > 9}
    tree |= {"scalar": np.array(1 + 1j), "none": np.zeros((2, 0), np.complex128)}
    ck.save(tmp_path / f"m{suffix}", tree)
    assert_identical(ck.load(tmp_path / f"m{suffix}"), tree)


@every_suffix
def test_strided_and_big_endian_arrays_are_not_scrambled(tmp_path, suffix):
    big = ramp(700, 600)
    tree = {
        "transposed": big.T,
        "long rows": ramp(300_000, 2).T,
        "reversed": big[::-3, ::2],
        "broadcast": np.broadcast_to(ramp(3), (4, 3)),
        "swapped": big.astype(">f4"),
    }
    ck.save(tmp_path / f"m{suffix}", tree)
    loaded = ck.load(tmp_path / f"m{suffix}")
    assert_identical(loaded, {k: np.array(v, np.float32, order="C") for k, v in tree.items()})
    assert all(array.flags.writeable for array in loaded.values())


@every_suffix
@pytest.mark.parametrize(
    "tree",
    [ramp(2), 3, "text", None, {}, (), [ramp(1), None], {"a": None}, {"": {"": 1}}],
    ids=repr,
)
def test_any_root(tmp_path, suffix, tree):
    ck.save(tmp_path / f"m{suffix}", tree)
    assert_identical(ck.load(tmp_path / f"m{suffix}"), tree)


@every_suffix
def test_awkward_names_and_keys(tmp_path, suffix):
    names = [
        "file",
        "allow_pickle",
        "a/b",
        "/a",
        "../up",
        "é ü",
        "w",
        "w.absmax",
        "d",
        "x.",
        "treekit",
    ]
    tree = {name: ramp(n + 1) for n, name in enumerate(names)}
    tree["keys"] = {(1, "x"): 1, 0.5: 2, None: 3, False: 4, b"k": 5, -1: 6}
    tree["a/~text"] = "kept"
    ck.save(tmp_path / f"m{suffix}", tree)
    assert_identical(ck.load(tmp_path / f"m{suffix}"), tree)


arrays = hnp.arrays(
    st.sampled_from([np.float32, np.float64, np.int8, np.uint64, np.bool_, np.complex128]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
leaves = arrays | st.integers() | st.floats() | st.booleans() | st.text(max_size=4) | st.none()
keys = st.text("ab.0 /", max_size=3) | st.integers(0, 3)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=8,
)


@every_suffix
def test_any_tree_comes_back_or_has_two_leaves_of_one_name(tmp_path, suffix):
    @hypothesis.settings(max_examples=60 if suffix else 25)
    @hypothesis.given(trees)
    @hypothesis.example({"": 0})
    @hypothesis.example({"": np.ones(2), "a": [1, {"": "b"}]})
    def check(tree):
        names = [str(node.path) for node in tk.walk(tree) if node.is_leaf]
        path = tmp_path / f"m{suffix}"
        if len(set(names)) < len(names):
            assert "both be named" in refusal(ck.save, path, tree, overwrite=True)
            return
        ck.save(path, tree, overwrite=True)
        assert_identical(ck.load(path), tree)

    check()


@every_suffix
def test_a_dotted_key_never_hides_a_nested_one(tmp_path, suffix):
    message = refusal(ck.save, tmp_path / f"m{suffix}", {"a.b": ramp(1), "a": {"b": ramp(2)}})
    assert "both be named 'a.b'" in message
    assert not list(tmp_path.iterdir())


class Mode(enum.Enum):
    TRAIN = "train"
    TEST = "test"


@dataclasses.dataclass
class Plain:
    mode: Mode
    scale: np.float32


@every_suffix
@pytest.mark.standard_promotion
def test_models_and_optimisers(tmp_path, suffix):
    def build(seed):
        model = eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(seed))
        state = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
        ragged = tk.ragged.Ragged.from_rows([ramp(seed + 1), ramp(2 - seed)])
        return model, state, ragged, jax.random.key(seed, impl="rbg")

    ck.save(tmp_path / f"m{suffix}", [build(1), Plain(Mode.TEST, np.float32(2))])
    loaded, plain = ck.load(tmp_path / f"m{suffix}", [build(0), Plain(Mode.TRAIN, np.float32(0))])
    assert_same_tree(loaded, build(1))
    assert [len(row) for row in loaded[2].to_rows()] == [2, 1]
    assert plain == Plain(Mode.TEST, 2)
    assert type(plain.scale) is np.float32


def test_classes_become_builtins_without_like(tmp_path):
    Pair = collections.namedtuple("Pair", "a b")
    ck.save(tmp_path / "m.npz", {"pair": Pair(1, abs), "plain": Plain(Mode.TEST, 2.0)})
    want = {"pair": {"a": 1, "b": None}, "plain": {"mode": "test", "scale": 2.0}}
    assert_identical(ck.load(tmp_path / "m.npz"), want)


def test_metadata_past_a_zip_comments_size(tmp_path):
    tree = {f"{'long' * 20}{n}": n for n in range(900)}
    ck.save(tmp_path / "m.npz", tree)
    assert_identical(ck.load(tmp_path / "m.npz"), tree)


def test_what_cannot_be_saved_is_named_at_once(tmp_path):
    deleted = jnp.ones(2)
    deleted.delete()
    tree = {
        "thing": object(),
        "objects": np.array([None]),
        "shape": jax.ShapeDtypeStruct((2,), np.float32),
        "masked": np.ma.array([1.0], mask=[True]),
        "deleted": deleted,
    }
    message = refusal(ck.save, tmp_path / "m.npz", tree)
    assert all(f"\n{name}: " in message for name in tree)
    assert "tracer" in refusal(jax.jit(lambda x: ck.save(tmp_path / "m.npz", {"x": x})), 1.0)
    assert "structured" in refusal(ck.save, tmp_path / "m.npz", {"x": np.zeros(1, "i4,f4")})
    assert "reserves" in refusal(ck.save, tmp_path / "m.safetensors", {"__metadata__": 1})
    assert "one place" in refusal(ck.save, tmp_path / "m", {"a": ramp(1), "a/": ramp(1)})
    assert "np.load would" in refusal(ck.save, tmp_path / "m.npz", {"a": 1, "a.npy": 2})
    assert not list(tmp_path.iterdir())


@every_suffix
def test_nesting_works_up_to_the_limit(tmp_path, suffix):
    tree = ramp(1)
    for _ in range(100):
        tree = {"a": tree}
    ck.save(tmp_path / f"m{suffix}", tree)
    assert_identical(ck.load(tmp_path / f"m{suffix}"), tree)
    assert "limit of 100" in refusal(ck.save, tmp_path / f"n{suffix}", {"a": tree})


@convertible_suffix
def test_other_tools_metadata_and_flat_names_survive_a_detour(tmp_path, suffix):
    import safetensors.numpy

    tensors = {"h.0.w": ramp(2), "h.1.w": ramp(3)}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors", metadata={"format": "pt"})
    ck.convert(tmp_path / "a.safetensors", tmp_path / f"b{suffix}")
    ck.convert(tmp_path / f"b{suffix}", tmp_path / "c.safetensors")
    assert_identical(ck.load(tmp_path / "c.safetensors"), tensors)
    with safetensors.safe_open(tmp_path / "c.safetensors", "np") as file:
        assert file.metadata()["format"] == "pt"
        assert json.loads(file.metadata()["treekit"])["version"] == 1


@every_suffix
def test_the_format_is_told_from_the_contents(tmp_path, suffix):
    copy = shutil.copy if suffix else shutil.copytree
    for name in ("blob", "wrong.bin", "WRONG.NPZ", "wrong.safetensors"):
        copy(FIXTURES / f"v1{suffix}", tmp_path / name)
        assert "half" in ck.open(tmp_path / name)


def test_the_targets_suffix_picks_the_format(tmp_path):
    tree = {"w": ramp(2)}
    ck.save(tmp_path / "M.NPZ", tree)
    with np.load(tmp_path / "M.NPZ") as archive:
        assert list(archive) == ["w"]
    assert "Did you mean '.safetensors'" in refusal(ck.save, tmp_path / "m.safetensor", tree)
    assert "read only" in refusal(ck.save, tmp_path / "m.gguf", tree)
    assert "Did you mean 'orbax'" in refusal(ck.save, tmp_path / "m", tree, format="orbx")
    assert "like=model" in refusal(ck.convert, tmp_path / "M.NPZ", tmp_path / "m.eqx")
    ck.save(tmp_path / "new" / "model-1.5", tree, format="msgpack")
    assert ck.open(tmp_path / "new" / "model-1.5").format == "msgpack"
