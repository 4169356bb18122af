"""One of two processes of jax.distributed: `python -m ... ADDRESS INDEX FOLDER [URL OPTIONS]`.

It prints the name of each scenario that it gets through.
"""

import contextlib
import json
import os
import pathlib
import sys
import traceback
import warnings

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treekit as tk
from treekit import checkpoint as ck

ADDRESS, INDEX, FOLDER = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
# After the imports: once one process reaches a collective, gloo waits only 30 s for the other.
jax.distributed.initialize(ADDRESS, 2, INDEX, coordinator_bind_address=ADDRESS)

WEIGHT = np.random.default_rng(0).random((512, 512), np.float32)
ROWS = Mesh(np.array(jax.devices()), ("x",))
GRID = Mesh(np.array(jax.devices()).reshape(2, 2).T, ("a", "b"))
KEYS = np.arange(8, dtype=np.uint32).reshape(4, 2)


def spread(array, mesh, *axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def state(scale=1, mesh=ROWS, axes=("x",)):
    return {
        "w": spread(WEIGHT * scale, mesh, *axes),
        "b": spread(WEIGHT[0] * scale, mesh),
        "keys": jax.random.wrap_key_data(spread(KEYS * scale, mesh, axes[0])),
        "seed": jax.random.key(scale),
        "host": np.arange(3) * scale,
        "step": 7 * scale,
        "name": f"run {scale}",
    }


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, one in got.items():
        other = want[name]
        if not isinstance(other, jax.Array):
            np.testing.assert_array_equal(one, other)
            continue
        if jax.dtypes.issubdtype(other.dtype, jax.dtypes.prng_key):
            assert one.dtype == other.dtype
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        assert one.sharding.is_equivalent_to(other.sharding, other.ndim)
        for ours, theirs in zip(one.addressable_shards, other.addressable_shards, strict=True):
            np.testing.assert_array_equal(ours.data, theirs.data)


def bytes_read():
    [metric] = tensorstore.experimental_collect_matching_metrics(
        "/tensorstore/kvstore/file/bytes_read", include_zero_metrics=True
    )
    return metric["values"][0]["value"]


def round_trips():
    ck.save(FOLDER / "m", state())
    before = bytes_read()
    assert_same(ck.load(FOLDER / "m", state(0)), state())
    assert 0.3 < (bytes_read() - before) / WEIGHT.nbytes < 0.6
    assert_same(ck.load(FOLDER / "m", state(0, GRID, ("a", "b"))), state(1, GRID, ("a", "b")))
    assert len(list((FOLDER / "m").glob("ocdbt.process_*"))) == 2
    with pytest.raises(tk.TreeError, match="w: parts of this array are on other hosts"):
        ck.save(FOLDER / f"{INDEX}.safetensors", {"w": state()["w"]})


def orbax_agrees():
    arrays = {name: state()[name] for name in ("w", "b", "step")}
    ck.save(FOLDER / "run/1", {"state": arrays, "config": {"rate": 0.1}}, format="orbax-step")
    with ocp.CheckpointManager(FOLDER / "run") as manager:
        like = {name: state(0)[name] for name in arrays}
        items = {"state": ocp.args.StandardRestore(like), "config": ocp.args.JsonRestore()}
        got = manager.restore(1, args=ocp.args.Composite(**items))
        assert_same(got.state, arrays)
        assert got.config == {"rate": 0.1}
        manager.save(2, args=ocp.args.Composite(state=ocp.args.StandardSave(arrays)))
    assert_same(ck.load(FOLDER / "run", like), arrays)


@contextlib.contextmanager
def failing_in(index, owner=None, name="", match="No space left"):
    """The block fails in every process, having been made to in one."""

    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if owner and index == INDEX:
            patch.setattr(owner, name, full_disk)
        with pytest.raises(tk.TreeError, match=match) as caught:
            yield
    assert index == INDEX or f"process {index} failed" in str(caught.value)
    sync_global_devices("cleaned up")


def failures():
    listing = sorted(os.listdir(FOLDER))
    sync_global_devices("listed")
    for index in (0, 1):
        with failing_in(index, match="odd: .*can't be stored"):
            ck.save(
                FOLDER / "m", {**state(2), "odd": object() if index == INDEX else 0}, overwrite=True
            )
        for format in ("orbax", "orbax-step"):
            with failing_in(index, ocp.type_handlers.ArrayHandler, "serialize"):
                ck.save(FOLDER / "m", {"item": state(2)}, format, overwrite=True)
    for owner, name in [
        (ocp.type_handlers.NumpyHandler, "serialize"),
        (ocp.Checkpointer, "_save_step_metadata"),
        (ocp.PyTreeCheckpointHandler, "finalize"),
        (os, "fsync"),
    ]:
        with failing_in(0, owner, name):
            ck.save(FOLDER / "m", state(2), overwrite=True)
    with pytest.raises(tk.TreeError, match="different targets, names, shapes or dtypes"):
        ck.save(FOLDER / "m", {"w": np.ones(1 + INDEX)}, overwrite=True)
    with pytest.raises(tk.TreeError, match="already exists"):
        ck.save(FOLDER / "m", state(2))
    with failing_in(1, match="no such file"):
        ck.load(FOLDER / ("absent" if INDEX else "m"), state(0))
    assert_same(ck.load(FOLDER / "m", state(0)), state())
    assert sorted(os.listdir(FOLDER)) == listing


def values_that_differ():
    ck.save(FOLDER / f"{INDEX}.npz", {"w": np.ones(2)})
    for tree in ({"same": 1}, {"opened": ck.open(FOLDER / f"{INDEX}.npz")}):
        for position in (INDEX, np.array([0.5, INDEX]), jax.numpy.array(INDEX)):
            with pytest.raises(tk.TreeError, match="position: this differs between processes"):
                ck.save(FOLDER / "own", {**tree, "position": position})
    assert not (FOLDER / "own").exists()


def remote():
    url, options = sys.argv[4], {"storage_options": json.loads(sys.argv[5])}
    with failing_in(1, ck.storage.bucket, "upload_file"):
        ck.save(f"{url}/m", state(2), **options)
    ck.save(f"{url}/m", state(), **options)
    with pytest.raises(tk.TreeError, match="new step"):
        ck.save(f"{url}/m", state(3), overwrite=True, **options)
    assert_same(ck.load(f"{url}/m", state(0), **options), state())
    ck.save(f"{url}/1", {"state": state(), "config": {}}, "orbax-step", **options)
    assert_same(ck.load(url, state(0), at="state", **options), state())


def death():
    if INDEX:
        ocp.type_handlers.ArrayHandler.serialize = lambda *_: os._exit(0)
    with pytest.raises(tk.TreeError, match="can't be reached"):
        ck.save(FOLDER / "m", state(2), overwrite=True)


warnings.filterwarnings("error", module="treekit|__main__")
local = [round_trips, orbax_agrees, failures, values_that_differ, death]
try:
    for scenario in [remote] if sys.argv[4:] else local:
        sync_global_devices(scenario.__name__)  # The other may still be looking at the folder.
        scenario()
        print(scenario.__name__, flush=True)
except BaseException:
    traceback.print_exc()
    os._exit(1)  # At a normal exit, JAX would wait for the other process.
if not sys.argv[4:]:
    os._exit(0)
