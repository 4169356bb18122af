import ast
import collections
import dataclasses
import functools
import gc
import json
import pathlib
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tree as dm_tree
from dm_env import specs
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.trees import (
    ALL_DTYPES,
    REAL,
    Keyless,
    Scaled,
    any_bits,
    assert_same_leaves,
    contents,
    mlp,
    prng_keys,
    real_trees,
    train_state,
    trees,
)


def assert_is_wire(wire):
    if type(wire) is np.ndarray:
        assert wire.dtype.isnative
        assert wire.dtype.kind in "biufc"
        assert wire.dtype.type.__module__ == "numpy"
        return
    assert type(wire) is tuple or (type(wire) is dict and all(type(key) is str for key in wire))
    for child in wire.values() if type(wire) is dict else wire:
        assert_is_wire(child)


def round_trip(codec, tree):
    return codec.decode(codec.encode(tree))


@settings(max_examples=100)
@given(trees(any_bits() | any_bits().map(jax.device_put) | prng_keys() | st.just("text")))
def test_round_trip_is_bit_for_bit(tree):
    codec = tk.Codec(tree)
    wire = codec.encode(tree)
    assert_is_wire(wire)
    dm_tree.assert_same_structure(wire, codec.spec)
    for array, spec in zip(dm_tree.flatten(wire), dm_tree.flatten(codec.spec)):
        assert (array.shape, array.dtype) == (spec.shape, spec.dtype)
    assert contents(codec.decode(wire)) == contents(tree)


@pytest.mark.parametrize("name", REAL)
def test_real_trees_round_trip(name):
    tree = real_trees()[name]
    assert_same_leaves(round_trip(tk.Codec(tree), tree), tree)


@settings(max_examples=5)
@given(st.tuples(*[any_bits([dtype], [(3,)]) for dtype in ALL_DTYPES], prng_keys()))
def test_leading_axes_and_jit(tree):
    codec = tk.Codec(jax.eval_shape(lambda: tree))
    batch = tk.stack([tk.stack([tree] * 2)] * 4)
    wire = codec.encode(batch)
    assert contents(codec.decode(wire)) == contents(jax.jit(codec.decode)(wire)) == contents(batch)


def test_the_wire_layout_is_the_stored_one():
    Pair = collections.namedtuple("Pair", "b a")
    tree = {
        "pair": Pair(np.array([-1, 2], jnp.int4), None),
        "list": ["text", np.array(1.5, jnp.bfloat16), Keyless([True], 0)],
        "record": Scaled({3: jax.random.key(7), 10: np.array([-2], jnp.float8_e4m3fn)}),
        "nothing": {"f": abs},
    }
    stored = json.loads((pathlib.Path(__file__).parent / "wire-v1.json").read_text())
    codec = tk.Codec(tree)
    written = jax.tree.map(lambda a: f"{a.dtype} {a.tolist()}", codec.encode(tree))
    assert json.loads(json.dumps(written)) == stored
    wire = jax.tree.map(
        lambda s: np.array(ast.literal_eval(s.split(" ", 1)[1]), s.split()[0]), stored
    )
    tree["list"][2].items[0] = np.array(True)
    assert contents(codec.decode(wire)) == contents(tree)


def test_arrays_that_need_no_change_are_not_copied():
    tree = {"a": np.ones(3), "b": np.ones(3, jnp.bfloat16)}
    back = round_trip(tk.Codec(tree), tree)
    assert back["a"] is tree["a"]
    assert np.shares_memory(back["b"], tree["b"])


def test_dm_env_specs_and_big_endian_arrays():
    codec = tk.Codec({"a": specs.DiscreteArray(3), "x": specs.BoundedArray((2,), "f4", 0, 9)})
    wire = codec.encode({"a": 2, "x": np.array([1, 2], ">f4")})
    assert contents(wire) == contents({"a": np.int32(2), "x": np.array([1, 2], np.float32)})
    assert_is_wire(tk.Codec(np.ones(2, ">i4")).encode(np.ones(2, ">i4")))


@pytest.mark.parametrize(
    ("like", "number", "expected"),
    [
        (0.0, 0.1, np.float32(0.1)),
        (0.0, 3, np.float32(3)),
        (0.0, float("-inf"), np.float32("-inf")),
        (np.float64(0), 0.1, np.float64(0.1)),
        (np.zeros((), jnp.bfloat16), 0.1, np.array(0.1, jnp.bfloat16)),
        (0, 2.0, np.int32(2)),
        (np.uint64(0), 2**64 - 1, np.uint64(2**64 - 1)),
        (False, True, np.True_),
        (0j, 1j, np.complex64(1j)),
        (0, 0.5, None),
        (0, 2**31, None),
        (0, float("nan"), None),
        (np.uint8(0), -1, None),
        (False, 2, None),
        (0.0, 1e39, None),
        (0.0, 2**24 + 1, None),
        (0.0, 10**400, None),
        (0.0, 1j, None),
        (np.zeros((), jnp.float8_e4m3fn), float("inf"), None),
    ],
)
def test_python_numbers(like, number, expected):
    codec = tk.Codec({"reward": like})
    if expected is None:
        with pytest.raises(tk.TreeError, match=r"reward: .* can't hold"):
            codec.encode({"reward": number})
    else:
        assert contents(round_trip(codec, {"reward": number})["reward"]) == contents(expected)


X = np.zeros(2, np.float32)


@dataclasses.dataclass
class Config:
    rate: float = dataclasses.field(compare=False)


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("like", "tree", "message"),
    [
        (Scaled(X, 1), Scaled(X, 2), "scale: this static field is 2, but"),
        (Scaled(X, 1), Scaled(X, 1.0), "scale: this static field is 1.0"),
        (Scaled(X, (1,)), Scaled(X, (True,)), "scale: "),
        (Scaled(X, np.ones(2)), Scaled(X, np.zeros(2)), "scale: "),
        (Scaled(X, optax.adam(1e-3)), Scaled(X, optax.sgd(1e-3)), "scale: "),
        (Scaled(X, optax.adam(1e-3)), Scaled(X, optax.adam(1e-2)), "scale: "),
        (Scaled(X, Config(0.1)), Scaled(X, Config(0.9)), "scale: "),
        (Scaled(X, frozenset({1})), Scaled(X, frozenset({1.0})), "scale: "),
        ([X, jax.jit(times(1))], [X, jax.jit(times(1), static_argnums=0)], "1: "),
        (Keyless([X], "a"), Keyless([X], "b"), "static data of this Keyless is 'b'"),
        ([X, times(1)], [X, times(2)], "1: this is <function"),
        ([X, functools.partial(max, 1)], [X, functools.partial(max, 2)], "1: "),
        ([X, "a"], [X, "b"], "1: this is 'b'"),
        ([X, None], [X, X], r"1: this is float32\[2\], but .* None"),
        ([X, X], [X, None], "1: "),
        ([X], (X,), "this is a tuple"),
        ({1: X}, {True: X}, "1: missing"),
        ({"a": X}, {"a": X, "b": X}, "b: unexpected"),
        ([X], [X.astype(np.float64)], "0: the dtype is float64"),
        ([X], [np.zeros(3, np.float32)], r"0: the shape is \(3,\)"),
        ([X], [1.0], r"0: the shape is \(\)"),
        ([X], [[1.0, 2.0]], "0: this is a list"),
        ([X], [np.ma.array(X, mask=[1, 0])], "mask"),
        ([X, X, X], [X, X[None], X], r"1: the shape is \(1, 2\)"),
        ([X.astype(jnp.bfloat16)], [X.astype(np.uint16)], "uint16"),
    ],
)
def test_encode_refuses_what_differs(like, tree, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.Codec(like).encode(tree)


def test_an_equinox_static_field_is_compared_strictly():
    class Module(eqx.Module):
        x: np.ndarray
        option: object = eqx.field(static=True)

    tk.Codec(Module(X, times(1))).encode(Module(X, times(1)))
    with pytest.raises(tk.TreeError, match="option: "):
        tk.Codec(Module(X, 1)).encode(Module(X, 1.0))


@pytest.mark.standard_promotion
def test_equal_static_data_agrees():
    tk.Codec(train_state()).encode(train_state())
    for make in (lambda: np.ones(2), lambda: float("nan"), lambda: {"a": [1]}, lambda: times(2)):
        assert tk.Codec(Scaled(X, make())).encode(Scaled(X, make())) == {"x": X}
    tk.Codec([X, jax.jit(times(2))]).encode([X, jax.jit(times(2))])
    ordered = tk.Codec(collections.OrderedDict(a=X, b=X + 1))
    assert ordered.encode(collections.OrderedDict(b=X + 1, a=X))["a"] is X


def test_static_data_that_is_mutated_later():
    like = Scaled(X, [1])
    codec = tk.Codec(like)
    wire = codec.encode(like)
    like.scale.append(2)
    with pytest.raises(tk.TreeError, match=r"scale: this static field is \[1, 2\]"):
        codec.encode(like)
    codec.decode(wire).scale.append(3)
    assert codec.decode(wire).scale == [1]


def test_static_keeps_leaves_in_the_codec():
    dropout = eqx.nn.Dropout(0.1)
    codec = tk.Codec(dropout, static="**.inference")
    assert list(codec.spec) == ["p"]
    assert round_trip(codec, dropout).inference is False
    with pytest.raises(tk.TreeError, match="inference: this is True"):
        codec.encode(eqx.nn.inference_mode(dropout))
    with pytest.raises(tk.TreeError, match="picks no leaf"):
        tk.Codec(dropout, static="infrence")


def test_leaves_that_cannot_travel_are_refused_when_planning():
    class Opaque:
        pass

    with pytest.raises(tk.TreeError, match=r"(?s)a: no registry opens.*b: the dtype <U1"):
        tk.Codec({"a": Opaque(), "b": np.array(["x"])})
    with pytest.raises(tk.TreeError, match="outside jit"):
        jax.jit(tk.Codec(X).encode)(X)


def test_decode_matches_by_name_and_checks():
    codec = tk.Codec({"a": X, "b": [X]})
    swapped = collections.namedtuple("Sample", "b a")([X + 1], X)
    assert contents(codec.decode(swapped)) == contents({"a": X, "b": [X + 1]})
    for wire, message in [
        ({"a": X}, r"b\.0: missing"),
        ({"a": X, "b": (X,), "c": X}, "c: unexpected"),
        ({"a": X.astype(int), "b": (X,)}, r"a: this is int64\[2\]"),
        ({"a": X[:1], "b": (X,)}, "a: the shape"),
    ]:
        with pytest.raises(tk.TreeError, match=message):
            codec.decode(wire)


def test_a_codec_holds_no_array_of_its_example():
    tree = dataclasses.make_dataclass("Step", ["x"])(np.ones(3))
    array = weakref.ref(tree.x)
    codec = tk.Codec(tree)
    codec.encode(tree)
    del tree
    gc.collect()
    assert array() is None


def test_a_codec_pickles():
    layers = mlp().layers
    assert_same_leaves(round_trip(pickle.loads(pickle.dumps(tk.Codec(layers))), layers), layers)
