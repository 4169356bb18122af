"""A training run's folder: which step it means, and what may be written into it."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.checkpoint.support import assert_identical, ramp, refusal
from treekit import checkpoint as ck
from treekit.checkpoint.formats.orbax import library

pytestmark = pytest.mark.standard_promotion


@pytest.mark.parametrize("step", ["{}", "checkpoint-{}/model.safetensors"])
def test_a_stray_file_does_not_beat_the_latest_step(tmp_path, step):
    for number in (2, 10):
        ck.save(tmp_path / step.format(number), {"step": number})
    for stray in ("export.safetensors", "metrics.npz"):
        ck.save(tmp_path / stray, {"step": -1})
        assert ck.load(tmp_path) == {"step": 10}


@pytest.mark.parametrize("name", ["model.safetensors", "2.npz"])
def test_a_model_file_beside_steps_is_refused(tmp_path, name):
    ck.save(tmp_path / name, {"step": -1})
    (tmp_path / "version_0").mkdir()
    (tmp_path / "version_0" / "log.txt").touch()
    assert ck.load(tmp_path) == {"step": -1}
    ck.save(tmp_path / "1", {"step": 1})
    message = refusal(ck.load, tmp_path)
    assert f"Name one: 1, {name}." in message


def test_an_empty_step_is_passed_over_but_not_a_damaged_one(tmp_path):
    ck.save(tmp_path / "1", {"step": 1})
    (tmp_path / "2").mkdir()
    (tmp_path / "3" / "default.orbax-checkpoint-tmp-0").mkdir(parents=True)
    assert ck.load(tmp_path) == {"step": 1}
    ck.save(tmp_path / "4", {"step": 4})
    (tmp_path / "4" / "_METADATA").unlink()
    assert "_METADATA file is missing" in refusal(ck.load, tmp_path)


def test_a_managers_step_is_overwritten_only_by_item(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["accuracy"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            tree = {"w": ramp(2) + 0.001}
            manager.save(step, args=ocp.args.StandardSave(tree), metrics={"accuracy": 1 / step})
    step, item = tmp_path / "1", tmp_path / "1" / "default"
    assert str(item) in refusal(ck.convert, step, step, overwrite=True)
    assert str(item) in refusal(ck.save, step, tree, overwrite=True)
    ck.convert(item, item, dtype="bfloat16", overwrite=True)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.best_step() == 1
        restored = manager.restore(1, args=ocp.args.StandardRestore({"w": ramp(2)}))
    np.testing.assert_array_equal(restored["w"], tree["w"].astype(jnp.bfloat16).astype("f4"))


def test_a_manager_restores_a_step_that_was_saved_as_an_item(tmp_path):
    ck.save(tmp_path / "7" / "default", {"w": ramp(2)})
    with ocp.CheckpointManager(tmp_path) as manager:
        restored = manager.restore(7, args=ocp.args.StandardRestore({"w": ramp(2) * 0}))
    np.testing.assert_array_equal(restored["w"], ramp(2))


@pytest.mark.parametrize("name", ["descriptor", "metrics"])
def test_an_item_may_have_the_name_of_orbaxs_bookkeeping(tmp_path, name):
    items = {"state": {"w": ramp(2)}, "other": {"x": ramp(3)}}
    arguments = ocp.args.Composite(**{k: ocp.args.StandardSave(v) for k, v in items.items()})
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(tmp_path / "1", arguments)
    # Old Orbax reserves these names, so the item gets its name afterwards.
    (tmp_path / "1" / "other").rename(tmp_path / "1" / name)
    record = tmp_path / "1" / "_CHECKPOINT_METADATA"
    record.write_text(record.read_text().replace('"other"', f'"{name}"'))
    assert_identical(ck.load(tmp_path), {"state": items["state"], name: items["other"]})


def test_a_manager_restores_an_item_named_metrics(tmp_path):
    items = {"state": {"w": ramp(2)}, "metrics": {"loss": 0.5}}
    ck.save(tmp_path / "1", items, format="orbax-step")
    ck.convert(tmp_path / "1", tmp_path / "2", format="orbax-step")
    assert_identical(ck.load(tmp_path), items)
    with ocp.CheckpointManager(tmp_path) as manager:
        restored = manager.restore(2)
    assert restored["metrics"] == items["metrics"]
    items["metrics"] = {"losses": ramp(2)}
    assert "only as JSON" in refusal(ck.save, tmp_path / "3", items, format="orbax-step")


def test_orbaxs_own_descriptor_is_no_item(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"step": 1}))
    (tmp_path / "1" / "descriptor").mkdir(exist_ok=True)
    (tmp_path / "1" / "descriptor" / "descriptor.pbtxt").touch()
    assert ck.load(tmp_path) == {"step": 1}


def test_freed_memory_is_returned_after_large_transfers_only(tmp_path, monkeypatch):
    calls, trim = [], library.malloc_trim or (lambda _: 0)
    monkeypatch.setattr(library, "malloc_trim", lambda pad: calls.append(trim(pad)))
    for name, size, expected in [("small", 10, 0), ("large", 1 << 20, 1)]:
        ck.save(tmp_path / name, {"w": ramp(size)})
        assert len(calls) == expected
        assert_identical(ck.load(tmp_path / name), {"w": ramp(size)})
        assert len(calls) == 2 * expected


def test_rules_may_have_the_name_of_a_lone_item_or_not(tmp_path):
    ck.save(tmp_path / "named" / "1", {"state": {"w": ramp(2)}}, format="orbax-step")
    with ocp.CheckpointManager(tmp_path / "unnamed") as manager:
        manager.save(1, args=ocp.args.Composite(state=ocp.args.StandardSave({"w": ramp(2)})))
    for run in ("named", "unnamed"):
        for name, like in {"w": {"w": ramp(1)}, "state.w": {"state": {"w": ramp(1)}}}.items():
            assert f'Rule("{name}", take=":1")' in refusal(ck.load, tmp_path / run, like)
            assert_identical(ck.load(tmp_path / run, like, ck.Rule(name, take=":1")), like)
    rename = ck.Rule("{**p}", "model.{**p}")
    assert ck.load(tmp_path / "unnamed", {"model": {"w": ramp(2)}}, rename)
