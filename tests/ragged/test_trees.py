import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.ragged.cases import assert_close, nested, normal, ragged
from tests.support import require
from treekit.ragged import Ragged, pack, unpack


class Observation(NamedTuple):
    pixels: Any
    touch: Any


@dataclasses.dataclass
class Episode:
    observation: Observation
    reward: Any
    seed: Any
    task: str = "reach"
    extras: Any = None

    def __post_init__(self):
        assert self.reward.ndim in (1, 2)


def episode(length, seed=0, **fields):
    observation = Observation(normal(seed, length + 1, 2, 2), np.arange(length + 1) % 2 == 0)
    return Episode(observation, normal(seed, length).astype(jnp.bfloat16), seed, **fields)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_episodes_round_trip(lengths):
    episodes = [episode(length, seed) for seed, length in enumerate(lengths)]
    batch = pack(iter(episodes))
    assert batch.observation.pixels.shape == (len(lengths), None, 2, 2)
    assert batch.reward.lengths.tolist() == lengths
    assert batch.seed.tolist() == list(range(len(lengths)))
    for after, before in zip(unpack(batch), episodes, strict=True):
        assert (type(after), type(after.observation), after.task) == (Episode, Observation, "reach")
        assert (after.reward.dtype, after.observation.touch.dtype) == (jnp.bfloat16, bool)
        np.testing.assert_equal(jax.device_get(tk.to_flat(after)), tk.to_flat(before))


def test_a_ragged_leaf_gains_a_level():
    trees = [{"points": ragged([2, 0, 1])}, {"points": ragged([5], capacity=5)}]
    batch = pack(trees, capacity=(4, 9))
    assert batch["points"].shape == (2, None, None, 3)
    assert batch["points"].values.values.shape == (9, 3)
    assert_close([tree["points"] for tree in unpack(batch)], [nested(t["points"]) for t in trees])


def test_bare_arrays_and_prng_keys():
    keys = jax.random.split(jax.random.key(0), 5)
    assert_close(unpack(pack([np.ones(2), np.ones(1)])), [np.ones(2), np.ones(1)])
    batch = pack([(keys[:2], keys[0]), (keys[2:], keys[1])])
    steps, key = unpack(batch)[1]
    assert (steps == keys[2:]).all()
    assert key == keys[1]
    assert batch[0].to_padded()[1, 2] == keys[4]
    draws = batch[0].with_capacity(9).map(jax.random.uniform)
    assert_close(draws[1], jax.vmap(jax.random.uniform)(keys[2:]))


def test_a_registry_of_optree():
    class Box:
        def __init__(self, content):
            self.content = content

    optree.register_pytree_node(
        Box, lambda box: ([box.content], None), lambda _, parts: Box(*parts), namespace="ragged"
    )
    for registry in "auto:ragged", "optree:ragged":
        batch = pack([Box(np.ones(2)), Box(np.ones(3))], registry=registry)
        assert [len(box.content) for box in unpack(batch, registry=registry)] == [2, 3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (episode(2, task="push"), "task: tree 0 has 'reach' here, and tree 1 has 'push'"),
        (episode(2, extras={"a": 1}), "extras: in tree 1"),
        (episode(2, seed=2**40), "seed: the int64 value 1099511627776 would overflow"),
        (dataclasses.replace(episode(2), seed=np.ones(2)), r"seed: .* tree 1 has float64\[2\]"),
        (dataclasses.replace(episode(2), reward=np.ones((2, 2))), "reward: .* different shapes"),
    ],
)
def test_trees_that_do_not_agree(other, message):
    with pytest.raises(tk.TreeError, match=message):
        pack([episode(1), other])


def test_torch_tensors_are_rows():
    torch = require("torch")
    rows = [torch.ones(2, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16)]
    batch = pack([{"x": row, "first": row[0]} for row in rows])
    assert batch["x"].dtype == Ragged.from_rows(rows).dtype == jnp.bfloat16
    assert (batch["x"].to_padded().tolist(), batch["first"].tolist()) == ([[1, 1], [0, 0]], [1, 0])
    with pytest.raises(tk.TreeError, match=r"^x: "):
        pack([{"x": torch.ones(2, device="meta")}])


def test_leaves_that_can_not_be_read_whole():
    class Measured(np.ndarray):
        pass

    measured, deleted = np.ones(2).view(Measured), jnp.ones(2)
    measured.unit = "m"
    deleted.delete()
    for leaf, message in (measured, "unit"), (deleted, "deleted"):
        with pytest.raises(tk.TreeError, match=f"^x: this .*{message}"):
            pack([{"x": leaf}])
        for build in (lambda x: Ragged.from_rows([x])), (lambda x: Ragged(x, [0, 1])):
            with pytest.raises(tk.TreeError, match=message):
                build(leaf)
    with pytest.raises(tk.TreeError, match=r"^x: this .*deleted"):
        unpack({"x": deleted})


def test_other_bad_input():
    with pytest.raises(tk.TreeError, match="no trees"):
        pack([])
    with pytest.raises(tk.TreeError, match=r"2 faults(.|\n)*observation\.pixels: a capacity of 6"):
        pack([episode(3)] * 2, capacity=6)
    with pytest.raises(tk.TreeError, match=r"b: .* does not have the 4 rows"):
        unpack({"a": ragged([1, 1, 1, 1]), "b": np.ones(3)})
    with pytest.raises(tk.TreeError, match="no array with rows"):
        unpack({"a": 1})


def test_it_survives_builtins_and_flat_names():
    batch = {"x": Ragged.from_rows([[np.ones((2, 3))], [np.ones((1, 3))] * 2])}
    builtins = tk.to_builtins(batch)
    assert set(builtins["x"]) == set(builtins["x"]["values"]) == {"values", "offsets"}
    like = {"x": Ragged.from_rows([[[0]]])}
    for back in tk.from_builtins(builtins, like=like), tk.from_flat(tk.to_flat(batch), like=like):
        assert_close(back["x"], nested(batch["x"]))


@pytest.mark.parametrize("name", ["batch.safetensors", "batch.npz", "batch.msgpack"])
def test_it_survives_a_checkpoint(tmp_path, name):
    batch = pack([episode(3), episode(0)])
    tk.checkpoint.save(tmp_path / name, batch)
    loaded = tk.checkpoint.load(tmp_path / name, like=pack([episode(1), episode(1)]))
    assert_close(loaded.reward, nested(batch.reward))
    assert_close(loaded.observation.pixels * 1, nested(batch.observation.pixels))


@pytest.mark.parametrize(
    "tree", [{"obs": np.ones(3)}, Observation(np.ones(2), np.ones(3)), episode(2), "obs"]
)
def test_one_tree_without_its_list_is_refused(tree):
    with pytest.raises(tk.TreeError, match=r"pack\(\[tree\]\)"):
        pack(tree)
