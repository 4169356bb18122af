"""What 0.2.0 stored of a `Fused` keeps opening. `make_stored.py` wrote it."""

import collections
import pathlib
import pickle

import equinox as eqx
import jax
import numpy as np
import pytest

import treekit as tk
from tests.fuse.make_stored import params, state
from tests.fuse.support import unfused
from tests.support import require
from tests.trees import contents

STORED = pathlib.Path(__file__).parent / "stored"
PLAIN = state(lambda tree: tree)
Layer = collections.namedtuple("Layer", "weight rate bias")


def objects():
    return pickle.loads((STORED / "objects.pickle").read_bytes())


def assert_is_the_state(found):
    assert jax.tree.structure(found) == jax.tree.structure(state(tk.fuse))
    assert contents(jax.device_put(unfused(found))) == contents(jax.device_put(PLAIN))


def test_a_fused():
    tree = jax.device_get(params()) | {"activation": abs, "rate": 0.5}
    fused = objects()["fused"]
    assert contents(fused.unfuse()) == contents(tree)
    assert jax.tree.structure(fused) == jax.tree.structure(tk.fuse(tree))


@pytest.mark.parametrize("copy", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_codec_and_layouts_go_both_ways(copy):
    stored = objects()
    codec, wire = copy(stored["codec"])
    assert_is_the_state(codec.decode(wire))
    assert contents(codec.encode(state(tk.fuse))) == contents(wire)
    batch = codec.decode(jax.tree.map(lambda x: np.stack([x, x]), wire))
    assert batch["params"]["a"]["kernel"].shape == (2, 2, 2)
    for layout, flat in map(copy, (stored["layout"], stored["byte layout"])):
        assert_is_the_state(layout.unravel(flat))
        np.testing.assert_array_equal(layout.ravel(state(tk.fuse)), flat)


def test_an_old_layout_has_no_names_to_fill_by():
    with pytest.raises(tk.TreeError, match="knows only its buffers"):
        objects()["layout"][0].full({"params.a.bias": 0}, 1)


@pytest.mark.parametrize("suffix", ["", ".eqx"])
def test_buffers_that_orbax_and_equinox_stored(suffix):
    if not suffix:
        require("orbax.checkpoint")
    like = state(tk.fuse, start=50)
    for each in (like, jax.eval_shape(lambda: like)):
        assert_is_the_state(tk.checkpoint.load(STORED / f"state{suffix}", each))
    loaded = tk.checkpoint.load(STORED / f"params{suffix}", like["params"])
    assert contents(loaded.unfuse()) == contents(PLAIN["params"])
    with pytest.raises(tk.TreeError):
        tk.checkpoint.load(STORED / f"params{suffix}", like["optimiser"].trace)


def test_treekit_s_own_checkpoint():
    assert_is_the_state(tk.checkpoint.load(STORED / "state.safetensors", state(tk.fuse, start=50)))


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize("dtypes", [("f4", "f2"), ("i4", "u1"), ("f4", "i4")])
def test_an_eqx_file_of_leaves_that_shared_no_buffer(tmp_path, dtypes, cast):
    """0.2.0 showed Equinox such leaves in a dict, and so in the order of their names."""
    tree = Layer(np.full(2, 1, dtypes[0]), 0.5, np.full(2, 2, dtypes[1]))
    like = tk.fuse(Layer(tree.weight * 0, 0.0, tree.bias * 0))
    for stored in (tree._asdict(), tree):
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", stored)
        loaded = tk.checkpoint.load(tmp_path / "model.eqx", like, cast=cast)
        assert contents(loaded.unfuse()) == contents(tree)
