import collections
import dataclasses
import enum
import gc
import json
import pickle
import weakref

import jax
import numpy as np
import pytest
import tree as dm_tree
from flax import serialization, struct
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.support import run_code
from tests.trees import (
    REAL,
    Keyed,
    Keyless,
    Scaled,
    assert_same_leaves,
    contents,
    mlp,
    real_trees,
    trees,
)

distinct_leaves = st.builds(object)


def blank(tree):
    return tk.from_flat(dict.fromkeys(tk.to_flat(tree), 0), tree)


@given(trees(distinct_leaves), st.sampled_from(["dict", "namedtuple"]))
def test_builtins_round_trip_through_dm_tree(tree, records):
    data = tk.to_builtins(tree, records)
    seen = {id(leaf) for leaf in dm_tree.flatten(data) if leaf is not None}
    assert seen == set(map(id, tk.to_flat(tree).values()))
    data = dm_tree.map_structure(lambda leaf: leaf, data)
    assert contents(tk.from_builtins(data, like=blank(tree))) == contents(tree)


@given(trees(st.integers()))
def test_builtins_round_trip_as_other_tools_hand_them_back(tree):
    def mangle(data):
        if hasattr(data, "_asdict"):
            data = data._asdict()
        if isinstance(data, dict):
            return {key: mangle(data[key]) for key in reversed(data)}
        return list(map(mangle, data)) if isinstance(data, tuple) else data

    data = json.loads(json.dumps(mangle(tk.to_builtins(tree))))
    assert contents(tk.from_builtins(data, like=blank(tree))) == contents(tree)


@given(trees(distinct_leaves), st.sampled_from([".", "/"]))
def test_flat_round_trip(tree, sep):
    flat = dict(reversed(tk.to_flat(tree, sep).items()))
    assert contents(tk.from_flat(flat, blank(tree), sep)) == contents(tree)
    assert contents(tk.from_flat(tk.select(tree, "**"), blank(tree), sep)) == contents(tree)


@pytest.mark.parametrize("name", REAL)
def test_real_trees_round_trip(name):
    tree = real_trees()[name]
    for records in ("dict", "namedtuple"):
        data = tk.to_builtins(tree, records)
        assert sum(x is not None for x in dm_tree.flatten(data)) == len(jax.tree.leaves(tree))
        assert_same_leaves(tk.from_builtins(data, tree), tree)
    assert_same_leaves(tk.from_flat(tk.to_flat(tree), tree), tree)


def test_what_flax_exports_is_accepted():
    state = real_trees()["train_state"]
    assert_same_leaves(tk.from_builtins(serialization.to_state_dict(state), state), state)
    state = real_trees()["nnx_state"]
    assert_same_leaves(tk.from_builtins(state.to_pure_dict(), state), state)
    assert_same_leaves(tk.from_flat(tk.to_flat(state.to_pure_dict()), state), state)


def test_what_each_kind_becomes():
    Pair = collections.namedtuple("Pair", "b a")
    tree = [{2: 0, 1: 0}, {1: 0, "a": 0}, Keyless([1], 0), Pair([1], None), Keyed(1, 2)]
    expected = ({1: 0, 2: 0}, {"1": 0, "a": 0}, (1,), Pair((1,), None), {"second": 2, "first": 1})
    assert contents(tk.to_builtins(tree)) == contents(expected)


def test_a_namedtuple_is_matched_by_field_and_a_tuple_is_refused():
    like = collections.namedtuple("Step", "obs reward")(0, 0)
    recreated = collections.namedtuple("Step", "reward obs")(1, 2)
    assert tk.from_builtins(recreated, like) == (2, 1)
    with pytest.raises(tk.TreeError, match="obs: missing"):
        tk.from_builtins((1, 2), like)


def test_record_namedtuples_have_one_class_and_pickle_across_processes():
    first, second = tk.to_builtins([Scaled(1), Scaled(Scaled(2))], "namedtuple")
    assert type(first) is type(second) is type(pickle.loads(pickle.dumps(first)))
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
    assert run_code(code, pickle.dumps(second).hex()).strip() == "Scaled(x=Scaled(x=2))"
    private = dataclasses.make_dataclass("Private", ["_x"])(1)
    assert tk.to_builtins(private, "namedtuple") == {"_x": 1}


def test_missing_and_unexpected_leaves_are_one_error():
    like = {"a": 0, "b": {"c": 0, "d": 0}, "e": None, "f": 0, "g": 0}
    data = {"a": 1, "x": [1, 2], "e": 5, "f": None, "g": {"h": 1}, "empty": {}}
    for convert, given_data in ((tk.from_builtins, data), (tk.from_flat, tk.to_flat(data))):
        with pytest.raises(tk.TreeError) as caught:
            convert(given_data, like)
        lines = [line.split(": ")[:2] for line in str(caught.value).splitlines() if line[0] != " "]
        assert sorted(line[0] for line in lines if line[-1] == "missing.") == [
            "b.c",
            "b.d",
            "f",
            "g",
        ]
        assert {line[0] for line in lines if line[-1] == "unexpected"} == {"x.0", "x.1", "e", "g.h"}
        assert caught.value.path == ("b", "c")


def test_functions_strings_and_leafless_nodes_come_from_like():
    like = {"model": mlp(), "name": "run", "empty": ({}, None)}
    arrays = {path: np.zeros(7) for path in tk.select(like, tk.is_inexact_array)}
    tree = tk.from_flat(arrays, like)
    assert (tree["name"], tree["empty"]) == ("run", ({}, None))
    assert tree["model"].activation is like["model"].activation
    assert tree["model"].layers[0].weight.shape == (7,)


def test_two_keys_with_one_name_are_an_error():
    clashing = {"a/b": 1, "a": {"b": 2}}
    for convert in (tk.to_flat, lambda tree, sep: tk.from_flat({"a/b": 1}, tree, sep)):
        with pytest.raises(tk.TreeError, match=r"\('a', 'b'\) and \('a/b',\)"):
            convert(clashing, "/")
    assert tk.to_flat(clashing) == {"a.b": 2, "a/b": 1}
    for convert in (tk.to_builtins, tk.Codec, lambda tree: tk.from_builtins(tree, {"k": [0]})):
        with pytest.raises(tk.TreeError, match=r"k.*0 and '0' would both be named"):
            convert({"k": {0: 1, "0": 2}})


def outcome(call, *arguments, **options):
    try:
        return contents(call(*arguments, **options))
    except tk.TreeError as error:
        return str(error)


@given(trees(st.integers()), trees(st.integers(), max_leaves=3), st.data())
def test_one_pass_agrees_with_the_way_by_structure(tree, other, data):
    place = data.draw(st.sampled_from(list(tk.walk(tree)))).path
    altered = tk.replace(tree, {place: other})
    for call, *arguments in (
        (tk.to_flat, tree),
        (tk.to_builtins, tree),
        (tk.to_builtins, tree, "namedtuple"),
        (tk.from_flat, tk.to_flat(altered), tree),
        (tk.from_builtins, tk.to_builtins(altered), tree),
        (tk.from_builtins, altered, tree),
    ):
        # Only the default registry takes one pass, and this one opens the same classes.
        assert outcome(call, *arguments) == outcome(call, *arguments, registry="auto:none")


def test_a_class_that_was_converted_before_is_checked_again():
    @jax.tree_util.register_static
    class Tag: ...

    for scale in (1, 1.0, True, (1,), (True,), ((1,),), ((1.0,),), Tag(), 1):
        for back in (tk.from_flat({"x": 2}, Scaled(1, scale)), tk.mask(Scaled(1, scale), "x")):
            assert repr(back.scale) == repr(scale)
    assert list(tk.to_flat(Scaled(1, np.ones(2)))) == ["x", "scale"]
    late = Scaled(1)
    object.__setattr__(late, "seen", 5)
    for convert in (tk.to_flat, tk.to_builtins):
        with pytest.raises(tk.TreeError, match=r"^1\.seen: "):
            convert([Scaled(1), late])


def test_no_static_array_is_kept_alive():
    array = np.ones(2)
    alive = weakref.ref(array)
    tk.from_flat(tk.to_flat(Scaled(1, array)), Scaled(1, array))
    del array
    gc.collect()
    assert alive() is None


def test_a_static_counter_is_exported_and_like_must_have_the_same():
    @struct.dataclass
    class State:
        w: object
        step: object = struct.field(pytree_node=False)

    for export, restore in ((tk.to_flat, tk.from_flat), (tk.to_builtins, tk.from_builtins)):
        assert export(State(1, 500)) == {"w": 1, "step": 500}
        assert restore(export(State(1, 500)), State(2, 500)) == State(1, 500)
        for saved, like in ((500, 0), (0, 500)):
            with pytest.raises(tk.TreeError, match=r"^step: this is static"):
                restore(export(State(1, saved)), State(2, like))
        assert restore({"w": 1}, State(2, 7)) == State(1, 7)
        assert restore(export(State(1, 0.1)), State(2, 0.2)) == State(1, 0.2)
    assert tk.checkpoint.load(tk.to_flat(State(1, 500)), State(2, 500)).step == 500


@pytest.mark.parametrize("registry", ["auto", "jax"])
def test_a_string_enum_key_is_found_by_its_value(registry):
    key = enum.Enum("Key", {"OBS": "obs"}, type=str).OBS
    assert tk.from_builtins({"obs": 1}, {key: 0}, registry=registry) == {key: 1}


@pytest.mark.parametrize("has_attribute", [False, True])
def test_a_static_array_with_no_field_s_name_is_exported_and_checked(has_attribute):
    class Lookup:
        def __init__(self, table, children):
            self._table, self.x = table, children[0] if has_attribute else list(children)

    jax.tree_util.register_pytree_node(Lookup, lambda n: (jax.tree.leaves(n.x), n._table), Lookup)
    tree, same, other = (Lookup(np.arange(n, 3), [x]) for n, x in [(0, 1), (0, 2), (1, 2)])
    for export, inverse in [(tk.to_flat, tk.from_flat), (tk.to_builtins, tk.from_builtins)]:
        for restore in (inverse, tk.checkpoint.load):
            assert restore(export(tree), same).x == tree.x
            with pytest.raises(tk.TreeError, match=r"static_0: .* other values"):
                restore(export(tree), other)
