"""What can't come back whole is refused, and ordinary trees are left in peace."""

import collections
import warnings

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.promise.cases import CASES
from tests.trees import REAL, real_trees


@pytest.mark.standard_promotion
@pytest.mark.parametrize("name", REAL)
def test_ordinary_trees_raise_no_warning(name):
    tree = real_trees()[name]
    tk.from_builtins(tk.to_builtins(tree), tree)
    tk.from_flat(tk.to_flat(tree), tree)
    tk.assert_same(tk.unstack(tk.stack([tree, tree]))[0], tree, ignore=("type", "weak_type"))


def test_one_array_in_two_places_is_no_tie():
    array = jnp.ones(2)
    assert tk.replace([array, array], {})[1] is array


def test_a_model_that_like_has_as_a_leaf_is_not_taken_for_a_function():
    with pytest.raises(tk.TreeError, match="model: missing"):
        tk.from_flat({}, {"model": CASES["callable object"](1)})
    like = {"f": CASES["closure"](1)}
    assert tk.from_flat({}, like) == like


def test_a_loop_hears_of_a_loss_once():
    layout = tk.Layout({"time": 0.0}, dtype="float32")
    with warnings.catch_warnings(record=True, action="default") as heard:
        for second in range(1, 60):
            layout.ravel({"time": 1766000000.0 + second})
    assert [str(each.message).split("\n")[0] for each in heard] == [
        "time: a float value loses whole units in float32."
    ]


def test_time_steps_stack_as_jit_takes_them():
    steps = [dm_env.transition(0.0, np.ones(2)), dm_env.termination(1.0, np.ones(2))]
    assert tk.stack(steps).step_type.tolist() == [1, 2]
    assert tk.stack(steps[:1] * 2).step_type.tolist() == [1, 1]
    with pytest.raises(tk.TreeError, match=r"(?s)step_type: .* give `like` an integer there"):
        tk.Codec(steps[0]).encode(steps[1])
    codec = tk.Codec(steps[0]._replace(step_type=0))
    assert codec.decode(codec.encode(steps[1])).step_type == dm_env.StepType.LAST


def test_a_codec_takes_numpy_numbers_where_like_has_pythons():
    codec = tk.Codec({"action": 0, "reward": 0.0})
    wire = codec.encode({"action": np.argmax([1, 5]), "reward": np.float64(0.1)})
    assert [(x.dtype, x) for x in wire.values()] == [(np.int32, 1), (np.float32, np.float32(0.1))]
    assert codec.encode({"action": np.arange(2), "reward": np.ones(2)})["action"].dtype == np.int32
    with pytest.raises(tk.TreeError, match="action: int32 can't hold"):
        codec.encode({"action": np.int64(2**40), "reward": 0.0})


def test_functions_with_one_code_and_other_globals_differ():
    first, second, third = (eval("lambda x: [x * s for _ in x]", {"s": s}) for s in (1, 1, 2))
    codec = tk.Codec({"f": first})
    codec.encode({"f": second})
    with pytest.raises(tk.TreeError, match="f: this is"):
        codec.encode({"f": third})


def test_an_ordered_dicts_attributes_are_kept_or_refused():
    def make(ema):
        node = collections.OrderedDict(w=jnp.ones(2))
        node.ema, node._metadata = np.full(2, ema), {"version": ema}  # as a state_dict has
        return {"a": node}

    with pytest.raises(tk.TreeError, match=r"^a\.ema: this attribute is no leaf"):
        tk.to_flat(make(1))
    vector, layout = tk.ravel(make(1))
    assert layout.unravel(vector)["a"].ema.tolist() == [1, 1]
    assert [d.path for d in tk.diff(make(1), make(2))] == [("a", "ema")]
    plain = make(1)
    del plain["a"].ema
    assert list(tk.to_flat(plain)) == ["a.w"]
    assert not tk.check(plain)
    assert [problem.path for problem in tk.check(make(1))] == [("a", "ema")]


def test_arrays_in_a_functions_attributes_count():
    def make(scale):
        def layer(x):
            return x

        layer.scale = np.full(2, scale)
        return {"layer": layer, "w": jnp.ones(2)}

    with pytest.raises(tk.TreeError, match=r"layer: .* other values"):
        tk.checkpoint.load(make(1), make(2))
    assert [d.path for d in tk.diff(make(1), make(2))] == [("layer",)]
    assert not tk.diff(make(1), make(1))


def test_a_codec_refuses_a_callable_with_arrays_in_its_slots():
    class Layer:
        __slots__ = ("w",)

        def __call__(self, x):
            return self.w * x

    layer = Layer()
    layer.w = np.ones(2)
    with pytest.raises(tk.TreeError, match="layer: no registry opens a Layer"):
        tk.Codec({"layer": layer})


def test_unstack_refuses_a_raggeds_rows_even_if_values_and_offsets_are_as_long():
    ragged = tk.ragged.Ragged.from_lengths(jnp.arange(3), [2, 1])
    with pytest.raises(tk.TreeError, match=r"(?s)^r: .*ragged\.unpack"):
        tk.unstack({"r": ragged})
    tk.assert_same(tk.unstack(tk.stack([{"r": ragged}] * 2))[1], {"r": ragged})


def test_keys_that_a_codec_decoded_go_through_the_other_calls():
    keys = jax.random.split(jax.random.key(0), 3)
    codec = tk.Codec({"key": keys[0]})
    batch = codec.decode(codec.encode({"key": keys}))
    assert not tk.check(batch)
    tk.assert_same(tk.unstack(batch)[1], {"key": keys[1]})
    buffer, layout = tk.ravel_bytes(batch)
    tk.assert_same(layout.unravel(buffer), {"key": keys})


def test_the_remedy_for_a_none_in_one_step_is_an_array():
    steps = [dm_env.restart(np.ones(2)), dm_env.transition(1.0, np.ones(2))]
    with pytest.raises(tk.TreeError, match=r"(?s)reward: .*zeros for None"):
        tk.stack(steps)


def test_stack_never_passes_another_librarys_array_on_without_its_new_axis():
    class Foreign:
        shape, dtype = (2,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            return np.ones(2, "float32")

    with pytest.raises(tk.TreeError, match=r"^a: stack takes NumPy and JAX arrays"):
        tk.stack([{"a": Foreign()}] * 2)
