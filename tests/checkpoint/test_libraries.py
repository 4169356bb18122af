"""Each format against its own library, in both directions."""

import asyncio
import json
import pickle
import shutil
import warnings
import zipfile

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training import train_state

from tests.checkpoint.support import (
    assert_identical,
    assert_same_tree,
    awkward_tree,
    field,
    ramp,
    refusal,
    write_safetensors,
    write_shards,
)
from tests.support import require
from treekit import checkpoint as ck
from treekit.checkpoint.formats import msgpack

pytestmark = pytest.mark.standard_promotion

FLAT = {"a.w": ramp(2, 3), "a.b": ramp(3, dtype=np.int8), "n": np.array(2**40 + 1), "e": ramp(0, 2)}
OPTIMISER = optax.adamw(0.1)


def state(fill):
    params = {"dense": {"kernel": jnp.full((2, 3), fill, jnp.bfloat16)}, "l": [jnp.full(2, fill)]}
    fresh = train_state.TrainState.create(apply_fn=abs, params=params, tx=OPTIMISER)
    return fresh.replace(step=int(fill))


def test_safetensors_both_ways(tmp_path):
    safetensors.numpy.save_file(FLAT, tmp_path / "theirs.safetensors")
    assert_identical(ck.load(tmp_path / "theirs.safetensors"), FLAT)
    ck.save(tmp_path / "ours.safetensors", {**FLAT, "t": FLAT["a.w"].T, "none": None})
    want = {**FLAT, "t": FLAT["a.w"].T.copy()}
    assert_identical(safetensors.numpy.load_file(tmp_path / "ours.safetensors"), want)


def test_safetensors_small_floats_agree_with_pytorch(tmp_path):
    torch = require("torch")
    import safetensors.torch

    names = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")
    tensors = {name: torch.arange(5.0).to(getattr(torch, name)) for name in names}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    loaded = ck.load(tmp_path / "theirs.safetensors")
    assert_identical(loaded, {name: ramp(5, dtype=name) for name in names})
    ck.save(tmp_path / "ours.safetensors", loaded)
    for name, tensor in safetensors.torch.load_file(tmp_path / "ours.safetensors").items():
        assert (tensor.dtype, tensor.float().tolist()) == (tensors[name].dtype, [0, 1, 2, 3, 4])


def test_safetensors_with_unaligned_data_and_a_packed_dtype(tmp_path):
    header = {"a": field(0, 1), "b": field(1, 9, [2], "F32"), "c": field(9, 12, [4], "F6_E2M3")}
    path = write_safetensors(
        tmp_path / "m.safetensors", header, b"\7" + ramp(2).tobytes() + bytes(3)
    )
    assert "c: " in refusal(ck.load, path)
    assert_identical(ck.load(path, skip="c"), {"a": np.array([7], np.uint8), "b": ramp(2)})


def test_safetensors_edited_by_a_script_that_passes_the_metadata_on(tmp_path):
    ck.save(tmp_path / "m.safetensors", {"layers": [ramp(1), ramp(2)], "step": 3})
    with safetensors.safe_open(tmp_path / "m.safetensors", "np") as file:
        metadata = file.metadata()
    tensors = {"layers.0": ramp(1), "layers.1": ramp(2), "new.w": ramp(3)}
    safetensors.numpy.save_file(tensors, tmp_path / "edited.safetensors", metadata)
    want = {"layers": [ramp(1), ramp(2)], "new": {"w": ramp(3)}}
    assert_identical(ck.load(tmp_path / "edited.safetensors"), want)


def test_shards_by_index_by_folder_and_through_a_hub_cache(tmp_path):
    index = write_shards(tmp_path / "model", [{"a": ramp(2)}, {"b": ramp(3), "c": ramp(1)}])
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(index.parent.iterdir()):
        (snapshot / file.name).symlink_to(shutil.copy(file, tmp_path / f"blob{number}"))
    (tmp_path / "link.json").symlink_to(index)
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b",", b",\r\n"))
    for path in (index, index.parent, snapshot, tmp_path / "link.json"):
        assert_identical(ck.load(path), {"a": ramp(2), "b": ramp(3), "c": ramp(1)})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_from_numpy(tmp_path, save):
    big = ramp(700, 600)
    arrays = {**FLAT, "half": ramp(3, dtype=jnp.bfloat16), "text": np.array("relu")}
    save(tmp_path / "m.npz", **arrays, fortran=big.T, swapped=big.astype(">f4"))
    want = {**arrays, "fortran": big.T.copy(), "swapped": big}
    assert_identical(ck.load(tmp_path / "m.npz"), want)
    ck.convert(tmp_path / "m.npz", tmp_path / "m.safetensors")
    assert_identical(ck.load(tmp_path / "m.safetensors"), want)


def test_npz_float8_takes_its_dtype_from_like(tmp_path):
    tree = {"a": ramp(3, dtype=jnp.float8_e4m3fn), "b": ramp(3, dtype=jnp.float8_e5m2)}
    np.savez(tmp_path / "m.npz", **tree)
    assert_identical(ck.load(tmp_path / "m.npz", like=tree), tree)


def test_npz_for_numpy_and_rezipped(tmp_path):
    tree = {**FLAT, "file": ramp(1), "half": ramp(3, dtype=jnp.bfloat16), "none": None}
    ck.save(tmp_path / "m.npz", tree)
    with np.load(tmp_path / "m.npz") as archive:
        got = {**archive, "half": archive["half"].view(jnp.bfloat16), "none": None}
    assert_identical(got, tree)
    with (
        zipfile.ZipFile(tmp_path / "m.npz") as old,
        zipfile.ZipFile(tmp_path / "small.npz", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        assert old.testzip() is None
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_identical(ck.load(tmp_path / "small.npz"), tree)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_in_numpy_files_never_run(tmp_path):
    trap = np.array([Trap(tmp_path / "ran")], object)
    np.savez(tmp_path / "m.npz", w=ramp(2), trap=trap, none=None)
    message = refusal(ck.load, tmp_path / "m.npz")
    assert all(part in message for part in ("trap: ", "none: ", "pickled", "m.npz"))
    assert "pickled" in refusal(ck.open(tmp_path / "m.npz")["trap"].read)
    assert_identical(ck.load(tmp_path / "m.npz", skip=["trap", "none"]), {"w": ramp(2)})
    with (tmp_path / "m.eqx").open("wb") as file:
        np.save(file, trap)
    assert "pickled" in refusal(ck.load, tmp_path / "m.eqx")
    assert not (tmp_path / "ran").exists()


def test_msgpack_both_ways(tmp_path):
    path = tmp_path / "m.msgpack"
    path.write_bytes(flax.serialization.to_bytes(state(3.0)))
    assert_same_tree(ck.load(path, like=state(0.0)), state(3.0))
    ck.save(path, state(5.0), overwrite=True)
    restored = flax.serialization.from_bytes(state(0.0), path.read_bytes())
    assert_same_tree(restored, jax.device_get(state(5.0)))


def test_msgpack_values_of_every_kind(tmp_path):
    tree = {"i": [-1, -200, 2**63, 70000], "f": 0.1, "c": 1j, "s": "x" * 300, "b": b"y", "n": None}
    tree |= {"many": {str(n): True for n in range(20)}, "ints": {1: ramp(70000)}, "tiny": ramp(0)}
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    assert_identical(ck.load(tmp_path / "m.msgpack"), tree)
    ck.save(tmp_path / "all.msgpack", awkward_tree())
    seen = flax.serialization.msgpack_restore((tmp_path / "all.msgpack").read_bytes())
    assert seen["numbers"] == {"0": True, "1": 3, "2": 0.1, "3": 1j, "4": None}
    assert_identical(seen["dotted"]["name"], awkward_tree()["dotted.name"])


def test_msgpack_chunks_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 700_001)
    monkeypatch.setattr(msgpack, "CHUNK_BYTES", 700_001)
    tree = {"big": ramp(600, 1000), "small": ramp(2)}
    (tmp_path / "theirs.msgpack").write_bytes(flax.serialization.to_bytes(dict(tree)))
    assert_identical(ck.load(tmp_path / "theirs.msgpack"), tree)
    ck.convert(tmp_path / "theirs.msgpack", tmp_path / "ours.msgpack")
    ours = (tmp_path / "ours.msgpack").read_bytes()
    assert b"__msgpack_chunked_array__" in ours
    assert_identical(flax.serialization.msgpack_restore(ours), tree)


def test_msgpack_wrong_shapes_are_not_restored_silently(tmp_path):
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes({"w": ramp(2, 3)}))
    assert "float32[2,3]" in refusal(ck.load, tmp_path / "m.msgpack", {"w": ramp(3, 2)})


def test_dotted_names_nest_for_flax_and_orbax(tmp_path):
    safetensors.numpy.save_file({"a.w": ramp(2), "a.0.b": ramp(3)}, tmp_path / "m.safetensors")
    want = {"a": {"w": ramp(2), "0": {"b": ramp(3)}}}
    for name in ("m.msgpack", "orbax"):
        ck.convert(tmp_path / "m.safetensors", tmp_path / name)
        assert_identical(ck.load(tmp_path / name), want)
    assert_identical(
        flax.serialization.msgpack_restore((tmp_path / "m.msgpack").read_bytes()), want
    )
    assert_identical(ocp.PyTreeCheckpointer().restore(tmp_path / "orbax"), want)


def equinox_model(seed):
    mlp = eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(seed))
    return mlp, eqx.nn.Dropout(seed / 10), jnp.full(2, seed, jnp.bfloat16), ramp(2) + seed, seed


def test_eqx_both_ways(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "theirs.eqx", equinox_model(1))
    assert_same_tree(ck.load(tmp_path / "theirs.eqx", equinox_model(0)), equinox_model(1))
    assert list(ck.open(tmp_path / "theirs.eqx"))[:2] == ["0", "1"]
    ck.save(tmp_path / "ours.eqx", equinox_model(2))
    restored = eqx.tree_deserialise_leaves(tmp_path / "ours.eqx", equinox_model(0))
    assert_same_tree(restored, equinox_model(2))


def test_eqx_after_a_line_of_hyperparameters(tmp_path):
    with (tmp_path / "m.eqx").open("wb") as file:
        file.write(b'{"width": 4}\n')
        eqx.tree_serialise_leaves(file, equinox_model(1))
    assert_same_tree(ck.load(tmp_path / "m.eqx", equinox_model(0)), equinox_model(1))


def test_eqx_renamed_fields_and_trailing_records(tmp_path):
    ck.save(tmp_path / "ours.eqx", {"a": ramp(2), "b": ramp(2) + 5})
    renamed = {"z": ramp(2), "b": ramp(2)}
    assert "z: missing" in refusal(ck.load, tmp_path / "ours.eqx", renamed)
    loaded = ck.load(tmp_path / "ours.eqx", renamed, [ck.Rule("a", "z")])
    assert_identical(loaded, {"z": ramp(2), "b": ramp(2) + 5})

    theirs = tmp_path / "theirs.eqx"
    eqx.tree_serialise_leaves(theirs, [ramp(2), ramp(3)])
    assert "has 2 records, but `like` has 1" in refusal(ck.load, theirs, [ramp(2) * 0])
    assert_identical(ck.load(theirs, [ramp(2) * 0], skip="1"), [ramp(2)])
    assert_identical(ck.load(theirs, [ramp(2) * 0, ramp(7)], keep="1"), [ramp(2), ramp(7)])


def orbax_save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def test_orbax_both_ways(tmp_path):
    orbax_save(tmp_path / "theirs", state(3.0))
    assert_same_tree(ck.load(tmp_path / "theirs", like=state(0.0)), state(3.0))
    ck.save(tmp_path / "ours", state(5.0))
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_tree(checkpointer.restore(tmp_path / "ours", state(0.0)), state(5.0))


def test_orbax_restores_what_went_through_another_format_and_a_rename(tmp_path):
    ck.save(tmp_path / "m.npz", {"old": state(5.0)})
    ck.convert(tmp_path / "m.npz", tmp_path / "new", [ck.Rule("old.{**p}", "new.{**p}")])
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "new", {"new": state(0.0)})
    assert_same_tree(restored, {"new": state(5.0)})


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_orbax_storage_layouts(tmp_path, options):
    tree = {"w": ramp(2, 3), "zeros": np.zeros(3), "l": [1, 0.5], "s": "text", "none": None}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "m", tree)
    assert_identical(ck.load(tmp_path / "m"), tree)
    ck.save(tmp_path / "m", {"w": 1}, overwrite=True)
    assert ck.load(tmp_path / "m") == {"w": 1}


def test_orbax_typed_keys(tmp_path):
    key = jax.random.split(jax.random.key(3))
    knows_keys = not ocp.__version__.startswith("0.11.")  # Old Orbax saves only a key's data.
    orbax_save(tmp_path / "m", {"key": key if knows_keys else jax.random.key_data(key)})
    assert_identical(ck.load(tmp_path / "m", {"key": key[::-1]}), {"key": key})
    if knows_keys:
        assert_identical(ck.load(tmp_path / "m"), {"key": key})
        ck.save(tmp_path / "ours", {"key": key})
        with ocp.StandardCheckpointer() as checkpointer:
            restored = checkpointer.restore(tmp_path / "ours", {"key": key[::-1]})
        assert_identical(restored, {"key": key})


def test_orbax_names_that_collide_are_refused(tmp_path):
    orbax_save(tmp_path / "m", {"a_b": ramp(2), "a": {"b": ramp(2)}})
    metadata = tmp_path / "m" / "_METADATA"
    metadata.write_text(metadata.read_text().replace("a_b", "a.b"))
    assert "duplicate name 'a.b'" in refusal(ck.open, tmp_path / "m")


@pytest.mark.parametrize("prefix", [None, "checkpoint"])
def test_orbax_run_step_and_item(tmp_path, monkeypatch, prefix):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix, best_fn=lambda m: m["loss"])
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"step": step}), metrics={"loss": 1.0})
    start = f"{prefix}_" if prefix else ""
    unfinished = tmp_path / "run" / f"{start}11.orbax-checkpoint-tmp-0"
    shutil.copytree(tmp_path / "run" / f"{start}9", unfinished)
    (tmp_path / "run" / "logs").mkdir()
    monkeypatch.chdir(tmp_path)
    for path, step in [("run", 10), (f"run/{start}9", 9), (f"./run/{start}9/default/", 9)]:
        assert ck.load(path) == {"step": step}
    assert "never finished" in refusal(ck.open, unfinished)


def test_orbax_step_of_several_items(tmp_path):
    items = ocp.args.Composite(
        state=ocp.args.StandardSave({"w": ramp(2)}),
        config=ocp.args.JsonSave({"rate": 0.1, "names": ["a"]}),
        rng=ocp.args.JaxRandomKeySave(jax.random.key(4)),
        count=ocp.args.ArraySave(ramp(3)),
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=items)
    want = {"state": {"w": ramp(2)}, "config": {"rate": 0.1, "names": ["a"]}}
    want |= {"rng": jax.random.key(4), "count": ramp(3)}
    assert_identical(ck.load(tmp_path / "run"), want)
    for item, value in want.items():
        assert_identical(ck.load(tmp_path / "run" / "0" / item), value)
    shutil.rmtree(tmp_path / "run" / "0" / "state")
    assert "item 'state' is missing" in refusal(ck.load, tmp_path / "run")


def test_orbax_newer_interface_both_ways(tmp_path):
    if ocp.__version__.startswith("0.11."):
        pytest.skip("this Orbax has only the older interface")
    from orbax.checkpoint import v1

    v1.save(tmp_path / "theirs", {"w": ramp(2), "n": 1})
    assert_identical(ck.load(tmp_path / "theirs"), {"w": ramp(2), "n": 1})
    ck.save(tmp_path / "ours", {"w": ramp(2), "n": 1})
    assert_identical(v1.load(tmp_path / "ours"), {"w": ramp(2), "n": 1})


def test_orbax_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        ck.save(tmp_path / "a", {"w": ramp(2)})
        ck.convert(tmp_path / "a", tmp_path / "b")
        return ck.load(tmp_path / "b")

    assert_identical(asyncio.run(cell()), {"w": ramp(2)})


def test_flaxs_older_run_folder(tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint_{step}").write_bytes(flax.serialization.to_bytes({"step": step}))
    assert ck.load(tmp_path) == {"step": 10}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_torch_tied_weights_views_and_bfloat16(tmp_path, zipped):
    torch = require("torch")
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    half = weight.detach().bfloat16()
    tensors = {"a.w": weight, "tied": weight, "view": weight.detach().T[1:], "half": half.T}
    saved = {"model": tensors, "epoch": 3, "state": {0: torch.tensor(2**40 + 1)}}
    torch.save(saved, tmp_path / "m.ckpt", _use_new_zipfile_serialization=zipped)
    arrays = {"a.w": ramp(2, 3), "tied": ramp(2, 3), "view": ramp(2, 3).T[1:]}
    arrays["half"] = ramp(2, 3, dtype=jnp.bfloat16).T
    want = {"model": arrays, "epoch": 3, "state": {0: np.array(2**40 + 1)}}
    loaded = ck.load(tmp_path / "m.ckpt")
    assert_identical(loaded, want)
    assert not np.shares_memory(loaded["model"]["a.w"], loaded["model"]["tied"])
    ck.convert(tmp_path / "m.ckpt", tmp_path / "m.safetensors")
    ck.save(tmp_path / "m.npz", saved)
    for name in ("m.safetensors", "m.npz"):
        assert_identical(ck.load(tmp_path / name), want)


def test_torch_shards_and_sparse_tensors(tmp_path):
    torch = require("torch")
    torch.save({"a": torch.ones(2)}, tmp_path / "p-1.bin")
    torch.save({"b": torch.ones(2).to("meta")}, tmp_path / "p-2.bin")
    index = {"weight_map": {"a": "p-1.bin", "b": "p-2.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert "no NumPy form" in refusal(ck.load, tmp_path)
    assert_identical(ck.load(tmp_path, skip="b"), {"a": np.ones(2, np.float32)})


def test_torch_pickles_never_run(tmp_path, monkeypatch):
    torch = require("torch")
    torch.save({"w": Trap(tmp_path / "ran")}, tmp_path / "m.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol=2))
    assert "could run code" in refusal(ck.open, tmp_path / "m.pt")
    assert "bare.pt" in refusal(ck.open, tmp_path / "bare.pt")
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    assert "torch>=2.10" in refusal(ck.open, tmp_path / "m.pt")


def test_torchscript_is_named_without_advice_to_run_it(tmp_path):
    torch = require("torch")
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated TorchScript.
        torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path / "m.pt")
    message = refusal(ck.open, tmp_path / "m.pt")
    assert "TorchScript program" in message
    assert "weights_only" not in message


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_npz_bytes_that_are_no_nibbles_are_refused(tmp_path, dtype):
    every = {"w": np.arange(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1).astype(dtype)}
    np.savez(tmp_path / "good.npz", **every)
    assert_identical(ck.load(tmp_path / "good.npz", every), every)
    np.savez(tmp_path / "bad.npz", w=np.full(16, 1.5, jnp.float8_e4m3fn))
    assert f"0x3c is no {np.dtype(dtype)}" in refusal(ck.load, tmp_path / "bad.npz", every)


def test_eqx_from_equinox_with_rules(tmp_path):
    path, tree = tmp_path / "m.eqx", {"a": ramp(2, 3), "b": ramp(2)}
    eqx.tree_serialise_leaves(path, tree)
    turned = {**tree, "a": tree["a"].T}
    assert_identical(ck.load(path, turned, ck.Rule("0", rearrange="o i -> i o")), turned)
    assert_identical(ck.load(path, tree, [ck.Rule("0", "a"), ck.Rule("1", "b")]), tree)
    for rule in (ck.Rule("0", "a"), ck.Rule("old", "a")):
        assert refusal(ck.load, path, tree, rule).count("rules see only positions") == 1


def test_swapped_arguments_are_named():
    assert "save(path, tree)" in refusal(ck.save, {"w": ramp(2)}, "m.npz")
    assert "load(path, like)" in refusal(ck.load, [ramp(2)], "m.npz")
