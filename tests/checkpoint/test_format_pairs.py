"""Whatever treekit writes, that format's own library restores into the user's tree."""

import dataclasses
import functools
import itertools
import pathlib
import types

import equinox as eqx
import flax.linen as nn
import flax.serialization
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx
from flax.training import train_state
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.checkpoint.support import assert_identical, ramp, refusal
from tests.support import require
from treekit import checkpoint as ck

pytestmark = pytest.mark.standard_promotion

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1, 0, 9)))
LINEN = nn.Sequential([nn.Dense(3), nn.LayerNorm()])


def linen_state(seed):
    params = LINEN.init(jax.random.key(seed), jnp.ones(2))["params"]
    state = train_state.TrainState.create(apply_fn=abs, params=params, tx=OPTIMISER)
    for _ in range(seed):
        state = state.apply_gradients(grads=params)
    return state


def nnx_state(seed):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    return nnx.state(nnx.Sequential(*layers))


def equinox_model(seed):
    mlp = eqx.nn.MLP(2, 1, 3, 1, use_final_bias=False, key=jax.random.key(seed))
    return eqx.filter(mlp, eqx.is_array)


MAKERS = {"linen": linen_state, "nnx": nnx_state, "equinox": equinox_model}


@functools.cache
def trained(kind):
    return MAKERS[kind](2)


@functools.cache
def fresh(kind):
    return MAKERS[kind](0)


def named(tree):
    """What a hand-written converter puts in a flat file."""
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    names = (".".join(str(key).strip(".[]'") for key in path) for path, _ in pairs)
    return {name: np.asarray(leaf) for name, (_, leaf) in zip(names, pairs)}


def from_named(arrays, like):
    assert set(arrays) == set(named(like))
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in named(like)])


def for_flax(tree):
    """Flax's msgpack takes NNX state as a pure dict, and an Equinox model as its leaves."""
    if isinstance(tree, nnx.State):
        return nnx.to_pure_dict(tree)
    return named(tree) if isinstance(tree, eqx.Module) else tree


def orbax_write(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def orbax_read(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def step_write(path, tree):
    with ocp.CheckpointManager(path.parent) as manager:
        manager.save(int(path.name), args=ocp.args.StandardSave(tree))


def step_read(path, like):
    with ocp.CheckpointManager(path.parent) as manager:
        return manager.restore(int(path.name), args=ocp.args.StandardRestore(like))


def torch_write(path, tree):
    torch = require("torch")
    torch.save({name: torch.from_numpy(array.copy()) for name, array in named(tree).items()}, path)


def npz_read(path, like):
    with np.load(path) as archive:
        return from_named(dict(archive), like)


# For each format: a file name, and how its own library writes and reads a tree.
LIBRARIES = {
    "safetensors": (
        "m.safetensors",
        lambda path, tree: safetensors.numpy.save_file(named(tree), path),
        lambda path, like: from_named(safetensors.numpy.load_file(path), like),
    ),
    "npz": ("m.npz", lambda path, tree: np.savez(path, **named(tree)), npz_read),
    "msgpack": (
        "m.msgpack",
        lambda path, tree: path.write_bytes(flax.serialization.to_bytes(for_flax(tree))),
        lambda path, like: flax.serialization.from_bytes(like, path.read_bytes()),
    ),
    "orbax": ("m", orbax_write, orbax_read),
    "orbax-step": ("3", step_write, step_read),
    "eqx": ("m.eqx", eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves),
    "torch": ("m.pt", torch_write, None),
}
TARGETS = [name for name, (_, _, read) in LIBRARIES.items() if read]


def assert_restored(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert_identical(np.asarray(jnp.asarray(one)), np.asarray(jnp.asarray(other)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "source"), list(itertools.product(MAKERS, LIBRARIES)))
def test_every_format_to_every_other(tmp_path, kind, source):
    name, write, _ = LIBRARIES[source]
    (tmp_path / "source").mkdir()
    write(tmp_path / "source" / name, trained(kind))
    for target in TARGETS:
        file, _, read = LIBRARIES[target]
        want, like = trained(kind), fresh(kind)
        if target == "msgpack" and (kind, source) != ("equinox", "eqx"):
            want, like = for_flax(want), for_flax(like)
        elif target == "msgpack":  # The source has no names, and a flat dict has another order.
            want, like = jax.tree.leaves(want), jax.tree.leaves(like)
        opened = ck.open(tmp_path / "source" / name)
        if target == "orbax-step" and source != target:
            opened = opened if source == "eqx" else {"default": opened}
            whole = {"default": like}
        else:
            whole = like
        ck.convert(opened, tmp_path / target / file, format=target, like=whole)
        assert_restored(read(tmp_path / target / file, like), want)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAKERS)
def test_what_treekit_saved_needs_no_like(tmp_path, kind):
    want, like = trained(kind), fresh(kind)
    targets = ["orbax", "safetensors", "npz"] + ["msgpack"] * (kind == "linen")
    for source in ("safetensors", "npz", "msgpack", "orbax", "eqx"):
        path = tmp_path / LIBRARIES[source][0]
        ck.save(path, want)
        if source in (*targets, "eqx"):
            assert_restored(LIBRARIES[source][2](path, like), want)
        for target in targets:
            file, _, read = LIBRARIES[target]
            ck.convert(path, tmp_path / source / file)
            assert_restored(read(tmp_path / source / file, like), want)


@pytest.mark.parametrize(("source", "target"), [("orbax", "msgpack"), ("msgpack", "orbax")])
def test_without_like_flax_and_orbax_get_the_containers_that_the_other_stored(
    tmp_path, source, target
):
    (name, write, read_source), (file, _, read) = LIBRARIES[source], LIBRARIES[target]
    write(tmp_path / name, trained("linen"))
    ck.convert(tmp_path / name, tmp_path / "between.safetensors")
    for path in (name, "between.safetensors"):
        ck.convert(tmp_path / path, tmp_path / file, overwrite=True)
        assert_identical(ck.load(tmp_path / file), ck.load(tmp_path / name))
    ck.convert(tmp_path / file, tmp_path / "back" / name)
    assert_restored(read_source(tmp_path / "back" / name, fresh("linen")), trained("linen"))
    ck.convert(tmp_path / name, tmp_path / "params" / file, at="params")
    restored = read(tmp_path / "params" / file, fresh("linen").params)
    assert_restored(restored, trained("linen").params)


@pytest.mark.parametrize("source", ["msgpack", "orbax"])
@pytest.mark.parametrize("target", ["msgpack", "orbax"])
def test_dotted_keys_stay_as_their_library_had_them(tmp_path, source, target):
    def tree(name):
        inner = {"layers.0": {"w": ramp(2)}, "layers.1": ramp(3), "layers": {"n": ramp(1)}}
        return {name: inner, "a.b": ramp(1)}

    (name, write, _), (file, _, read) = LIBRARIES[source], LIBRARIES[target]
    write(tmp_path / name, tree("old"))
    ck.convert(tmp_path / name, tmp_path / "between.npz")
    for path in (name, "between.npz"):
        ck.convert(tmp_path / path, tmp_path / "out" / file, overwrite=True)
        assert_restored(read(tmp_path / "out" / file, tree("old")), tree("old"))
    ck.convert(tmp_path / name, tmp_path / "renamed" / file, ck.Rule("old.{**p}", "new.{**p}"))
    assert_restored(read(tmp_path / "renamed" / file, tree("new")), tree("new"))
    assert_identical(ck.load(tmp_path / "renamed" / file), tree("new"))


def test_like_must_have_the_sources_names_and_shapes(tmp_path):
    source = {"a": ramp(2), "b": ramp(3)}
    message = refusal(ck.convert, source, tmp_path / "m", like={"a": ramp(4), "c": ramp(3)})
    assert all(
        part in message for part in ("a: the source has float32[2]", "c: missing", "b: unexp")
    )
    assert "keep=" not in message


def test_like_says_which_arrays_are_keys(tmp_path):
    key = jax.random.key(3)
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes([jax.random.key_data(key)]))
    ck.convert(tmp_path / "m.msgpack", tmp_path / "m", like=jax.eval_shape(lambda: (key,)))
    assert_identical(ck.load(tmp_path / "m"), (key,))


@dataclasses.dataclass
class Config:
    rate: float
    table: object = None


class Configured(eqx.Module):
    first: jax.Array
    config: Config
    last: jax.Array


def test_equinox_skips_a_plain_dataclass(tmp_path):
    model = Configured(jnp.ones(()), Config(0.5), jnp.full((), 2.0))
    like = Configured(jnp.zeros(()), Config(0.25), jnp.zeros(()))
    ck.save(tmp_path / "ours.eqx", model)
    eqx.tree_serialise_leaves(tmp_path / "theirs.eqx", model)
    for got in (
        eqx.tree_deserialise_leaves(tmp_path / "ours.eqx", like),
        ck.load(tmp_path / "theirs.eqx", like),
    ):
        assert (got.first, got.config.rate, got.last) == (1, 0.25, 2)
    assert ck.load(tmp_path / "ours.eqx", like).config.rate == 0.5
    like = dataclasses.replace(like, config=Config(0.25, ramp(2)))
    message = refusal(ck.load, tmp_path / "theirs.eqx", like)
    assert "config.table: Equinox can't see this array" in message
    assert ck.load(tmp_path / "theirs.eqx", like, keep="config.table").last == 2
    like = dataclasses.replace(like, config=types.SimpleNamespace(inner=[ramp(2)]))
    assert "config" in refusal(ck.load, tmp_path / "theirs.eqx", like)


@pytest.mark.parametrize("format", TARGETS)
def test_a_lone_surrogate_is_kept_in_a_value_and_refused_in_a_name(tmp_path, format):
    path = tmp_path / LIBRARIES[format][0]
    for end in (ramp(2), None):
        tree = {"a": {"b\ud800": end, "c": ramp(1)}}
        assert "lone surrogate" in refusal(ck.save, path, tree, format)
    ck.save(path, {"a": {"text": "\ud800", "w": ramp(2)}}, format)
    assert ck.load(path)["a"]["text"] == "\ud800"


def test_a_stored_file_still_knows_which_keys_flax_kept_whole(tmp_path):
    path = pathlib.Path(__file__).parent / "fixtures" / "v1-from-flax.safetensors"
    ck.convert(path, tmp_path / "m")
    assert_identical(ocp.PyTreeCheckpointer().restore(tmp_path / "m"), {"a.b": {"0": ramp(2)}})


FLAX_TREES = st.recursive(
    st.sampled_from([ramp(2), 3, None, "text", {}]),
    lambda inner: st.dictionaries(st.sampled_from(["a", "b", "0", "1", "a.b", "b.0.a"]), inner),
    max_leaves=8,
).filter(lambda tree: isinstance(tree, dict) and tree)


@given(FLAX_TREES)
def test_flax_gets_back_the_nesting_that_it_wrote(tmp_path_factory, tree):
    nodes = {tuple(p[:n]) for p in flax.traverse_util.flatten_dict(tree, True) for n in range(9)}
    assume(len({".".join(node) for node in nodes}) == len(nodes))  # No two have one name.
    folder = tmp_path_factory.mktemp("flax")
    (folder / "a.msgpack").write_bytes(flax.serialization.to_bytes({**tree, "extra": 1}))
    ck.convert(folder / "a.msgpack", folder / "b.npz")
    ck.convert(folder / "b.npz", folder / "c.msgpack", skip="extra")
    assert_identical(flax.serialization.msgpack_restore((folder / "c.msgpack").read_bytes()), tree)
