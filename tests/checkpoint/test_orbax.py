"""Orbax's steps and items, and its arrays read in windows or while they change."""

import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from tests.checkpoint.support import (
    assert_identical,
    assert_same_tree,
    awkward_tree,
    ramp,
    refusal,
)
from tests.support import run_code
from treekit import checkpoint as ck
from treekit._cli import main as command

pytestmark = pytest.mark.standard_promotion

IS_OLD = ocp.__version__.startswith("0.11.")
LAYOUTS = [{}, {"use_ocdbt": False}, {"use_zarr3": True}, {"use_zarr3": True, "use_ocdbt": False}]
STATE = {"params": {"w": jnp.arange(2.0)}, "opt": optax.adam(0.1).init(jnp.ones(2))}
CONFIG = {"rate": 0.1, "names": ["a"], "schedule": None}


def orbax_save(path, tree, chunk_bytes=None, **layout):
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout))
    saver.save(path, ocp.args.PyTreeSave(tree, options), force=True)


def blank(tree):
    return jax.tree.map(jnp.zeros_like, tree)


@pytest.mark.filterwarnings("ignore:.*harding info")  # Orbax says so of any key item.
def test_a_converted_step_has_the_items_and_metrics_of_its_source(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["accuracy"])
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(STATE),
        counters=ocp.args.StandardSave({"epoch": 2}),
        config=ocp.args.JsonSave(CONFIG),
        rng=ocp.args.JaxRandomKeySave(jax.random.key(4)),
        old_rng=ocp.args.JaxRandomKeySave(jax.random.PRNGKey(5)),
        seen=ocp.args.ArraySave(ramp(3)),
    )
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        manager.save(3, args=items, metrics={"accuracy": 0.5}, custom_metadata={"seed": [1]})
    ck.convert(tmp_path / "run/3", tmp_path / "run2/3", format="orbax-step")

    with ocp.CheckpointManager(tmp_path / "run2", options=options) as manager:
        assert manager.best_step() == 3
        got = manager.restore(
            3,
            args=ocp.args.Composite(
                state=ocp.args.StandardRestore(blank(STATE)),
                counters=ocp.args.StandardRestore({"epoch": 0}),
                config=ocp.args.JsonRestore(),
                rng=ocp.args.JaxRandomKeyRestore(),
                old_rng=ocp.args.JaxRandomKeyRestore(),
                seen=ocp.args.ArrayRestore(),
            ),
        )
        assert manager.metadata(3).custom_metadata["seed"] == [1]
    assert_same_tree(got.state, STATE)
    assert (got.counters, got.config) == ({"epoch": 2}, CONFIG)
    assert got.rng == jax.random.key(4)
    np.testing.assert_array_equal(got.old_rng, jax.random.PRNGKey(5))
    np.testing.assert_array_equal(got.seen, ramp(3))
    assert_identical(ck.load(tmp_path / "run2"), ck.load(tmp_path / "run"))
    assert ck.open(tmp_path / "run2").extra == ck.open(tmp_path / "run").extra


def test_a_step_of_one_item_stays_one(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(3, args=ocp.args.StandardSave(STATE))
    ck.convert(tmp_path / "run", tmp_path / "run/4", format="orbax-step")
    ck.save(tmp_path / "run/5", {"default": STATE}, format="orbax-step")
    for step in (4, 5):
        with ocp.CheckpointManager(tmp_path / "run") as manager:
            assert_same_tree(
                manager.restore(step, args=ocp.args.StandardRestore(blank(STATE))), STATE
            )
    assert list(ck.open(tmp_path / "run/4")) == list(ck.open(tmp_path / "run/3"))


@pytest.mark.skipif(IS_OLD, reason="this Orbax has only the older interface")
def test_the_newer_checkpointer_restores_a_step(tmp_path):
    from orbax.checkpoint import v1

    ck.save(tmp_path / "3", {"state": STATE, "config": CONFIG}, format="orbax-step")
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.latest.step == 3
        got = checkpointer.load_checkpointables(3, {"state": blank(STATE), "config": None})
        assert_same_tree(checkpointer.load(3, blank(STATE)), STATE)
        checkpointer.save_checkpointables(4, {"state": STATE, "config": CONFIG})
    assert_same_tree(got["state"], STATE)
    assert got["config"] == CONFIG
    ck.convert(tmp_path / "4", tmp_path / "5", format="orbax-step")
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        got = checkpointer.load_checkpointables(5, {"state": blank(STATE), "config": None})
    assert_same_tree(got["state"], STATE)
    assert got["config"] == CONFIG


def test_any_tree_with_names_at_its_top_comes_back_from_a_step(tmp_path):
    tree = {**awkward_tree(), "json": {"shape": (2, 3), "by": {1: "a", None: True}}, "none": None}
    tree["dotted"] = {"name": tree.pop("dotted.name")}
    ck.save(tmp_path / "1", tree, format="orbax-step")
    assert_identical(ck.load(tmp_path / "1"), tree)
    stored = json.loads((tmp_path / "1/json/metadata").read_text())
    assert stored == {"shape": [2, 3], "by": {"1": "a", "None": True}}
    ck.save(tmp_path / "2", {"w": ramp(2)}, format="orbax-step")
    assert_identical(ck.load(tmp_path / "2"), {"w": ramp(2)})


@pytest.mark.parametrize(
    "tree", [[ramp(2)], ramp(2), {}, {"a/b": 1}, {"": 1}, {3: 1}, {"_METADATA": 1}], ids=repr
)
def test_a_step_needs_names_that_can_be_folders(tmp_path, tree):
    assert '{"default": tree}' in refusal(ck.save, tmp_path / "1", tree, format="orbax-step")
    assert not list(tmp_path.iterdir())


def test_a_step_replaces_a_step_but_nothing_else_in_it(tmp_path):
    ck.save(tmp_path / "1", {"state": STATE, "config": CONFIG}, "orbax-step")
    assert "already exists" in refusal(ck.save, tmp_path / "1", {"a": 1, "b": 2}, "orbax-step")
    ck.save(tmp_path / "1", {"rng": jax.random.key(0), "w": ramp(2)}, "orbax-step", overwrite=True)
    ck.save(tmp_path / "1", {"a": 1, "b": 2}, "orbax-step", overwrite=True)
    assert ck.load(tmp_path / "1") == {"a": 1, "b": 2}
    (tmp_path / "1" / "notes.txt").touch()
    assert "notes.txt" in refusal(ck.save, tmp_path / "1", {"a": 1}, "orbax-step", overwrite=True)


def test_numpy_scalars_keep_their_dtypes(tmp_path):
    tree = {"best": np.float32(1.5), "n": np.int8(3), "rate": 0.1}
    ocp.PyTreeCheckpointer().save(tmp_path / "a", tree)
    want = {"best": np.array(1.5, np.float32), "n": np.array(3, np.int8), "rate": 0.1}
    for target in ("b", "b.safetensors", "b.npz", "b.msgpack"):
        ck.convert(tmp_path / "a", tmp_path / target)
        assert_identical(ck.load(tmp_path / target), want)


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_a_folder_that_is_saved_again_between_two_reads(tmp_path, layout):
    orbax_save(tmp_path / "m", {"a": ramp(2), "b": ramp(2)}, **layout)
    opened = ck.open(tmp_path / "m")
    opened["a"].read()
    orbax_save(tmp_path / "m", {"a": ramp(2) + 1, "b": ramp(2) + 1}, **layout)
    assert "changed after it was opened" in refusal(opened["b"].read)


@pytest.mark.parametrize(("rows", "chunk"), [(4099, 4099), (2 * 4099, 4099), (8192, 4096)])
def test_an_axis_with_a_large_prime_factor_is_not_cut_into_tiny_chunks(tmp_path, rows, chunk):
    ck.save(tmp_path / "a", {"w": np.zeros((rows, 1024), np.float32)})
    stored = ocp.PyTreeCheckpointer().metadata(tmp_path / "a")
    assert getattr(stored, "item_metadata", stored)["w"].storage.chunk_shape == (chunk, 1024)


def test_a_window_reads_only_the_chunks_that_it_touches(tmp_path):
    whole = ramp(8, 6)
    orbax_save(tmp_path / "m", {"w": whole}, 48, use_ocdbt=False)
    data = ck.open(tmp_path / "m")["w"].data
    window = data.window((slice(1, 7), slice(2, 6))).window((slice(1, 5), slice(1, 3)))
    assert_identical(window.read(), whole[2:6, 3:5])
    max((tmp_path / "m" / "w").iterdir()).unlink()
    assert_identical(data.window((slice(0, 2), slice(0, 2))).read(), whole[:2, :2])
    assert "damaged" in refusal(data.read)


@pytest.mark.slow
def test_a_refused_checkpoint_prints_nothing_else(tmp_path):
    tree = {f"{kind}{n}": ramp(9) if kind == "w" else "text" for kind in "ws" for n in range(40)}
    for name in ("arrays", "strings", "chunks"):
        orbax_save(tmp_path / name, tree, use_ocdbt=False)
    (tmp_path / "arrays/w0/.zarray").write_text("{")
    (tmp_path / "strings/_strings.json").write_text("{}")
    (tmp_path / "chunks/w0/0").write_text("?")
    code = """
        import gc, os, resource, signal, sys, time, numpy as np, treekit as tk
        os.dup2(1, 2)
        for path in sys.argv[1:]:
            try:
                tk.checkpoint.load(path)
            except tk.TreeError:
                print("refused")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            tk.checkpoint.save(path + "-full", [*np.random.rand(50, 20_000), 1, "text"])
        except tk.TreeError:
            print("refused")
        time.sleep(0.3)
        gc.collect()
    """
    assert run_code(code, *tmp_path.iterdir()).split() == ["refused"] * 4
    assert len(list(tmp_path.iterdir())) == 3


def test_a_steps_only_item_may_be_named_or_not(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(state=ocp.args.StandardSave(STATE)))
    ck.save(tmp_path / "2", {"state": STATE}, format="orbax-step")
    for step in (tmp_path / "1", tmp_path / "2"):
        assert_same_tree(ck.load(step, blank(STATE)), STATE)
        assert_same_tree(ck.load(step, {"state": blank(STATE)}), {"state": STATE})
        for at in ("state.params", "params"):
            assert list(ck.open(step, at=at)) == ["w"]


def test_the_command_says_when_it_merges_items(tmp_path, capsys):
    ck.save(tmp_path / "1", {"state": STATE, "config": CONFIG}, format="orbax-step")
    assert command(["convert", str(tmp_path / "1"), str(tmp_path / "2")]) == 0
    assert "config, state are merged" in capsys.readouterr().err
    for option in (["--format", "orbax-step"], ["--at", "state"]):
        assert command(["convert", str(tmp_path / "1"), str(tmp_path / option[1]), *option]) == 0
        assert not capsys.readouterr().err


def test_a_step_may_list_a_descriptor_that_it_lacks(tmp_path):
    ck.save(tmp_path / "1", {"state": {"w": ramp(2)}, "config": CONFIG}, "orbax-step")
    file = tmp_path / "1/_CHECKPOINT_METADATA"
    step = json.loads(file.read_text())
    step["item_handlers"]["descriptor"] = "orbax.checkpoint.ProtoCheckpointHandler"
    file.write_text(json.dumps(step))
    assert_identical(ck.load(tmp_path), {"state": {"w": ramp(2)}, "config": CONFIG})
    shutil.rmtree(tmp_path / "1/config")
    assert "'config' is missing" in refusal(ck.load, tmp_path)


def test_orbax_still_writes_through_the_private_method_that_treekit_overrides(
    tmp_path, monkeypatch
):
    async def full_disk(*arguments, **options):
        calls.append(arguments)
        raise ValueError("no space")

    calls = []
    monkeypatch.setattr(ocp.type_handlers.NumpyHandler, "_open_and_write", full_disk)
    assert "no space" in refusal(ck.save, tmp_path / "m", [ramp(1), ramp(2), ramp(3)])
    assert len(calls) == 3


def test_a_stored_step_keeps_opening():
    path = pathlib.Path(__file__).parent / "fixtures" / "v1-step"
    assert_identical(ck.load(path), {"state": {"w": ramp(2)}, "config": {"shape": (2, 3), 1: None}})
    assert ck.open(path).extra == {"by": "test"}
