import contextlib
import enum
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.trees import PLAIN_DTYPES, Scaled, any_bits, contents, mlp, real_trees, trees


def names(tree, where):
    return [str(path) for path in tk.select(tree, where)]


@given(trees(st.builds(object)))
def test_get_finds_each_leaf_by_path_and_by_name(tree):
    for node in tk.walk(tree):
        if node.is_leaf:
            assert tk.get(tree, node.path) is tk.get(tree, str(node.path)) is node.value


@given(trees(st.integers()), st.data())
def test_replace_changes_one_place_and_not_the_original(tree, data):
    before = contents(tree)
    node = data.draw(st.sampled_from(list(tk.walk(tree))))
    changed = tk.replace(tree, {node.path: "new"})
    assert tk.get(changed, node.path) == "new"
    assert contents(tree) == before == contents(tk.replace(changed, {node.path: node.value}))


def test_a_name_that_fits_two_nodes_is_an_error():
    tree = {"a.b": 1, "a": {"b": 2}, "n": {0: 3, "0": 4}}
    with pytest.raises(tk.TreeError, match=r"\('a', 'b'\) and \('a.b',\)"):
        tk.get(tree, "a.b")
    with pytest.raises(tk.TreeError, match="fits"):
        tk.replace(tree, {"n.0": 0})
    assert [tk.get(tree, p) for p in [("a.b",), ("a", "b"), ("n", 0), ("n", "0")]] == [1, 2, 3, 4]


def test_bad_paths_are_reported_together():
    with pytest.raises(tk.TreeError) as caught:
        tk.replace({"kernel": 1, "s": Scaled(1)}, {"kernal": 0, "kernel.x": 0, "s.scale": 2})
    assert caught.match("Did you mean 'kernel'")
    assert caught.match("kernel is a leaf")
    assert caught.match("'scale' is a static field")
    with pytest.raises(tk.TreeError, match=r"a\.0: lies inside"):
        tk.replace({"a": [1]}, {"a": 0, "a.0": 1})
    with pytest.raises(tk.TreeError, match="given twice"):
        tk.replace({"a": [1]}, {("a", 0): 0, "a.0": 1})


def test_an_nnx_variable_answers_to_its_own_name():
    state = real_trees()["nnx_state"]
    variable = state["layers"][0]["kernel"]
    leaf = jax.tree.leaves(variable)[0]
    assert tk.get(state, "layers.0.kernel") is tk.get(state, "layers.0.kernel.value") is leaf
    assert tk.get(state, tk.Path(("layers", 0, "kernel"))) is variable
    assert names(state, "**.kernel") == ["layers.0.kernel.value"]
    for new in (leaf * 0, jax.tree.map(jnp.zeros_like, variable)):
        changed = tk.replace(state, {"layers.0.kernel": new})
        assert jax.tree.structure(changed) == jax.tree.structure(state)
        assert not tk.get(changed, "layers.0.kernel").any()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("h.*.attn.bias", ["h.0.attn.bias"]),
        ("**.attn.bias", ["h.0.attn.bias"]),
        ("**.*attn.bias", ["h.0.attn.bias", "h.0.c_attn.bias"]),
        ("**.bias", ["bias", "h.0.attn.bias", "h.0.c_attn.bias"]),
        ("*.*.*.bias", ["h.0.attn.bias", "h.0.c_attn.bias"]),
        ("h", ["h.0.attn.bias", "h.0.c_attn.bias"]),
        ("w[0]", ["w[0]"]),
        (["bias", "w*"], ["bias", "w[0]"]),
        ([], []),
    ],
)
def test_patterns_fit_nested_and_flat_trees_alike(where, expected):
    tree = {"bias": 0, "h": [{"attn": {"bias": 1}, "c_attn": {"bias": 2}}], "w[0]": 3}
    assert names(tree, where) == names(tk.to_flat(tree), where) == expected


@given(
    st.lists(st.sampled_from(["a", "b", "ab", "*", "**", "a*", "*a*b"]), min_size=1, max_size=4),
    st.lists(st.sampled_from(["a", "b", "ab", "aab", "ba"]), min_size=1, max_size=4),
)
def test_patterns_agree_with_a_regular_expression(pattern, name):
    parts = ["(?:[^/]+/)*" if s == "**" else s.replace("*", "[^/]*") + "/" for s in pattern]
    expected = re.match("".join(parts), "/".join(name) + "/") is not None
    with contextlib.nullcontext() if expected else pytest.raises(tk.TreeError, match="no leaf"):
        assert tk.select({".".join(name): 0}, ".".join(pattern))


def test_predicates_and_paths_select():
    model = mlp()
    assert len(tk.select(model, tk.is_inexact_array)) == 4
    assert names(model, lambda node: node.static.get("out_features") == 1) == [
        "layers.1.weight",
        "layers.1.bias",
    ]
    assert names(model, ("layers", 0, "bias")) == ["layers.0.bias"]
    assert names({"a": {"b": 1, "c": 2}}, tk.Path(("a", "b"))) == ["a.b"]
    assert names({"a": {"b": 1, "c": 2}}, ("a", "b")) == ["a.b"]
    assert names({"a": 1, "b": 2, "c": 3}, ("a", "b")) == ["a", "b"]
    with pytest.raises(tk.TreeError, match="both as one path and as 2 patterns"):
        tk.select({"a": {"b": 1}, "b": 2}, ("a", "b"))
    with pytest.raises(tk.TreeError, match="not a pattern"):
        tk.select(model, {"layers": True})


@given(
    trees(any_bits(PLAIN_DTYPES)).map(lambda tree: [tree, np.zeros(2)]), st.sampled_from([0, -1])
)
def test_unstack_undoes_stack(tree, axis):
    other = tk.from_flat({name: np.zeros_like(x) for name, x in tk.to_flat(tree).items()}, tree)
    assert contents(tk.unstack(tk.stack([tree, other], axis), axis)) == contents([tree, other])


def test_stack_keeps_functions_keys_and_each_kind_of_array():
    tree = {"model": mlp(), "key": jax.random.key(1), "big": np.array(2**40), "n": 2}
    stacked = tk.stack([tree, tree | {"n": 0.5}, tree])
    assert stacked["model"].layers[0].weight.shape == (3, 4, 2)
    assert stacked["model"].activation is tree["model"].activation
    assert stacked["big"].tolist() == [2**40] * 3
    assert stacked["n"].tolist() == [2, 0.5, 2]
    assert contents(tk.unstack(stacked)[1]["key"]) == contents(tree["key"])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Scaled(1, 1), Scaled(1, 1.0), "scale: in tree 1, this static field is 1.0"),
        ({"a": 1}, {"b": 1}, "(?s)b: in tree 1, unexpected.*a: in tree 1, missing"),
        ([np.ones(2)], [np.ones(3)], r"0: in tree 1, float64\[3\]"),
        ([jnp.ones(2)], [jnp.ones(2, int)], r"int32\[2\] can't be stacked as float32"),
        ([np.int32(1)], [0.5], "0.5 can't be stacked as int32"),
        ([1], [2**40], "can't be stacked as int32"),
        (["a"], ["b"], "this is 'b'"),
        ([1], (1,), "this is a tuple"),
    ],
)
def test_stack_refuses_trees_that_differ(first, second, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.stack([first, second])


def test_unstack_refuses_unequal_lengths():
    with pytest.raises(tk.TreeError, match="b: axis 0 has length 3"):
        tk.unstack({"a": np.ones(2), "b": np.ones(3)})
    with pytest.raises(tk.TreeError, match="no axis 0"):
        tk.unstack({"a": np.ones(2), "b": np.float32(1)})
    with pytest.raises(tk.TreeError, match="no trees"):
        tk.stack([])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tree: tk.replace(tree, [("a", 1)]), "Pass a dict"),
        (lambda tree: tk.replace(tree, {"**.a": 1}), "use select or update"),
        (lambda tree: tk.update(tree, abs, "a"), "fn is 'a'"),
        (lambda tree: tk.to_flat(tree, sep=None), "sep is None"),
        (lambda tree: tk.from_flat(tree, tree, sep=1), "sep is 1"),
        (lambda tree: tk.stack({0: tree, 1: tree}), "trees is a dict"),
        (lambda tree: tk.stack(3), "trees is an int"),
        (lambda tree: tk.stack([tree], axis=None), "axis is None"),
        (lambda tree: tk.unstack(tree, axis=0.0), "axis is 0.0"),
    ],
)
def test_an_argument_of_the_wrong_kind(call, message):
    with pytest.raises(tk.TreeError, match=message):
        call({"a": np.ones(2)})


def test_shapes_alone_are_stacked_by_eval_shape():
    shapes = [{"x": jax.ShapeDtypeStruct((2,), np.float32)}] * 3
    with pytest.raises(tk.TreeError, match=r"(?s)^x: .*jax.eval_shape\(tk.stack, trees\)"):
        tk.stack(shapes)
    assert jax.eval_shape(tk.stack, shapes)["x"].shape == (3, 2)


def test_stack_names_an_array_that_is_on_different_devices():
    apart = [{"x": jax.device_put(np.ones(2), device)} for device in jax.devices("cpu")[:2]]
    with pytest.raises(tk.TreeError, match=r"^x: .* different devices"):
        tk.stack(apart)
    assert tk.stack([apart[1], {"x": jnp.ones(2)}])["x"].devices() == {jax.devices("cpu")[1]}


Colour = enum.Enum("Colour", ["RED"])
AWKWARD_KEYS = [
    0,
    "0",
    1,
    "1",
    1.5,
    "1.5",
    5,
    5.0,
    True,
    "a",
    "b",
    "a.b",
    "",
    None,
    "None",
    -1,
    "01",
]
awkward_trees = st.recursive(
    st.builds(object),
    lambda children: (
        st.lists(children, max_size=2)
        | st.builds(
            lambda items, width: items | {f"filler{i}": i for i in range(width)},
            st.dictionaries(st.sampled_from(AWKWARD_KEYS), children, max_size=4),
            st.sampled_from([0, 70]),
        )
    ),
    max_leaves=6,
)


@given(awkward_trees)
def test_a_name_finds_its_one_node_or_is_refused_in_narrow_and_wide_dicts(tree):
    nodes = [node for node in tk.walk([tree]) if "filler" not in str(node.path)][1:]
    for node in nodes:
        assert tk.get([tree], node.path) is node.value
    for name in {str(node.path) + end for node in nodes for end in ("", ".0", ".5")}:
        meant = [node for node in nodes if str(node.path) == name]
        if len(meant) == 1:
            assert tk.get([tree], name) is meant[0].value
            assert tk.get(tk.replace([tree], {name: "new"}), meant[0].path) == "new"
        else:
            with pytest.raises(tk.TreeError, match="fits" if meant else "no child|is a leaf"):
                tk.get([tree], name)


@pytest.mark.parametrize("width", [0, 70])
@pytest.mark.parametrize("key", [Colour.RED, (1, 2), b"x"])
def test_a_name_that_another_kind_of_key_has_too_is_refused_at_any_width(key, width):
    tree = {str(key): "text", key: "other"} | {f"filler{i}": i for i in range(width)}
    with pytest.raises(tk.TreeError, match="fits"):
        tk.get(tree, str(key))
    assert (tk.get(tree, (str(key),)), tk.get(tree, (key,))) == ("text", "other")


@pytest.mark.parametrize("key", [str, int, "layer{}.w".format])
def test_get_takes_work_for_the_path_and_not_the_tree(key):
    def calls(width):
        tree, events = {"a": {key(i): [Scaled(i)] for i in range(width)}}, []
        name = f"a.{key(7)}.0.x"
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert tk.get(tree, name) == 7
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(100) >= min(calls(10_000), calls(10_000))  # a collection may add callbacks


def test_changing_the_result_of_replace_leaves_the_original_alone():
    tree = {"models": [real_trees()["nnx_state"]], "log": {"losses": []}, "step": 0}
    new = tk.replace(tree, {"step": 1})
    new["log"]["losses"].append(0.5)
    assert tree["log"] == {"losses": []}
    kernel = tree["models"][0]["layers"][0]["kernel"]
    assert new["models"][0]["layers"][0]["kernel"] is not kernel
