import collections
import dataclasses
import itertools
import pickle
import types

import attrs
import jax
import numpy as np
import optree
import pytest
import tree as dm_tree
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.trees import REAL, Keyed, Keyless, Scaled, mlp, real_trees, record_class, trees

distinct_leaves = st.builds(object)


def leaves(tree, registry="auto"):
    return [node for node in tk.walk(tree, registry) if node.is_leaf]


def nested(depth):
    tree = 0
    for _ in range(depth):
        tree = [tree]
    return tree


def assert_agrees_with_jax(tree, registry):
    expected, treedef = jax.tree_util.tree_flatten_with_path(tree)
    found = leaves(tree, registry)
    assert [(n.key_path, id(n.value)) for n in found] == [(p, id(v)) for p, v in expected]
    assert len(list(tk.walk(tree, registry))) == treedef.num_nodes


@given(trees(distinct_leaves))
def test_jax_registry_gives_jax_leaves_and_keys(tree):
    try:
        jax.tree.leaves(tree)
    except (ValueError, TypeError):
        with pytest.raises(tk.TreeError, match="sort together"):
            leaves(tree, "jax")
    else:
        assert_agrees_with_jax(tree, "jax")


@given(trees(distinct_leaves, only_jax=True))
def test_auto_opens_what_jax_opens(tree):
    assert_agrees_with_jax(tree, "auto")


@given(trees(distinct_leaves))
def test_optree_registry_gives_optree_leaves(tree):
    found = leaves(tree, "optree")
    assert [id(node.value) for node in found] == list(map(id, optree.tree_leaves(tree)))
    assert len(list(tk.walk(tree, "optree"))) == optree.tree_structure(tree).num_nodes


@given(trees(distinct_leaves))
def test_dm_tree_registry_gives_dm_tree_leaves_and_paths(tree):
    try:
        expected = dm_tree.flatten_with_path(tree)
    except TypeError:
        with pytest.raises(tk.TreeError, match="sort together"):
            leaves(tree, "dm-tree")
    else:
        found = [(node.path, id(node.value)) for node in leaves(tree, "dm-tree")]
        assert found == [(path, id(value)) for path, value in expected]


@pytest.mark.parametrize("name", REAL)
def test_real_trees(name):
    tree = real_trees()[name]
    assert_agrees_with_jax(tree, "jax")
    assert_agrees_with_jax(tree, "auto")
    assert [id(n.value) for n in leaves(tree, "optree")] == list(map(id, optree.tree_leaves(tree)))
    assert len(leaves(tree, "dm-tree")) == len(dm_tree.flatten(tree))


def test_where_the_libraries_disagree():
    def values(tree, registry):
        return [node.value for node in leaves(tree, registry)]

    registries = ["jax", "dm-tree", "optree", "auto"]
    ordered = collections.OrderedDict(b=1, a=2)
    assert [values(ordered, r) for r in registries] == [[1, 2], [2, 1], [1, 2], [1, 2]]
    assert [values(None, r) for r in registries] == [[], [None], [], []]
    node = Scaled(1)
    assert [values(node, r) for r in registries] == [[1], [node], [node], [1]]
    node = record_class("attrs", ("a",))(1)
    assert [values(node, r) for r in registries] == [[node], [1], [node], [1]]


def test_a_numpy_number_and_a_tuple_as_keys_of_one_dict():
    tree = {np.int64(1): 5, (1, 2): 6}
    assert tk.to_flat(tree) == {"1": 5, "(1, 2)": 6}
    assert tk.from_flat(tk.to_flat(tree), tree) == tree
    with pytest.raises(tk.TreeError, match="keys that sort together"):
        tk.to_flat(tree, registry="jax")


def test_mixed_keys_walk_in_optree_order():
    tree = (1, 2, {"hi": 3, 5: 2})
    assert [(str(n.path), n.type, n.registry) for n in tk.walk(tree)] == [
        ("", tuple, "jax"),
        ("0", int, None),
        ("1", int, None),
        ("2", dict, "optree"),
        ("2.5", int, None),
        ("2.hi", int, None),
    ]
    for registry in ("jax", "dm-tree"):
        with pytest.raises(tk.TreeError, match=r"2: .* int, str") as caught:
            list(tk.walk(tree, registry))
        assert caught.value.path == (2,)


def test_optree_namespaces():
    class Pair:
        def __init__(self, left, right):
            self.left, self.right = left, right

    optree.register_pytree_node(
        Pair,
        lambda pair: ((pair.left, pair.right), "meta", ("left", "right")),
        lambda _, children: Pair(*children),
        namespace="treekit-tests",
    )
    tree = [Pair(1, Scaled(2))]
    assert [n.value for n in leaves(tree)] == tree
    assert [n.value for n in leaves(tree, "optree:treekit-tests")] == [1, Scaled(2)]
    assert tk.to_flat(tree, registry="auto:treekit-tests") == {"0.left": 1, "0.right.x": 2}
    _, pair, *_ = tk.walk(tree, "auto:treekit-tests")
    assert (pair.kind, pair.data, pair.registry) == ("record", "meta", "optree")
    assert tk.replace(tree, {"0.left": 5}, registry="auto:treekit-tests")[0].left == 5


@pytest.mark.parametrize(
    ("value", "kind", "keys"),
    [
        (None, "none", ()),
        ((), "sequence", ()),
        ({}, "mapping", ()),
        (collections.defaultdict(int, b=1, a=2), "mapping", ("a", "b")),
        (types.MappingProxyType({"a": 1}), "mapping", ("a",)),
        (collections.deque([1]), "sequence", (0,)),
        (record_class("namedtuple", ("b", "a"))(1, 2), "namedtuple", ("b", "a")),
        (record_class("chex", ("b", "a"))(b=1, a=2), "record", ("a", "b")),
        (Keyed(1, 2), "record", ("second", "first")),
        (Keyless([1, 2], 0), "custom", (0, 1)),
        ("text", "leaf", ()),
        (jax.sharding.PartitionSpec("x", None), "leaf", ()),
        (dataclasses.make_dataclass("Spec", ["shape", "dtype"])((), int), "leaf", ()),
        (Scaled, "leaf", ()),
    ],
)
def test_kinds(value, kind, keys):
    node = next(tk.walk(value))
    assert (node.kind, node.keys, node.is_leaf) == (kind, keys, kind == "leaf")
    assert len(node.children) == len(keys)


def test_unsorted_defaultdict_has_each_child_under_its_own_key():
    assert tk.to_flat(collections.defaultdict(int, b="b", a="a")) == {"a": "a", "b": "b"}


def test_static_fields_have_names():
    @dataclasses.dataclass
    class Reordered:
        first: int
        x: int
        second: int

    jax.tree_util.register_dataclass(Reordered, ["x"], ["second", "first"])
    node = next(tk.walk(Reordered(1, 2, 3)))
    assert (node.data, node.static) == ((3, 1), {"first": 1, "second": 3})
    assert next(tk.walk(mlp().layers[0])).static == {
        "in_features": 2,
        "out_features": 4,
        "use_bias": True,
    }
    assert [n.static for n in tk.walk([Scaled((), 1), Scaled((), 2)]) if n.static] == [
        {"scale": 1},
        {"scale": 2},
    ]
    assert next(tk.walk(Keyless([1], "tag"))).static == {}


@given(trees(distinct_leaves, only_jax=True))
def test_a_treedef_walks_as_its_tree_does(tree):
    def outline(root):
        return [n.is_leaf or (n.type, len(n.keys), repr(n.data)[:9]) for n in tk.walk(root)]

    assert outline(jax.tree.structure(tree)) == outline(tree)


def test_treedefs_have_the_names_that_can_be_known():
    tree = {"a": [Scaled(1, scale=3), None], "m": mlp()}
    from_treedef = list(tk.walk(jax.tree.structure(tree)))
    assert [(n.path, n.kind, n.static) for n in from_treedef] == [
        (n.path, n.kind, n.static) for n in tk.walk(tree)
    ]
    assert all(node.value is None for node in from_treedef)
    spec = optree.tree_structure({"a": (1, None), 5: 2})
    assert [node.path for node in leaves(spec)] == spec.paths()


def test_walk_is_lazy_and_takes_is_leaf():
    cyclic = [1, 2]
    cyclic.append(cyclic)
    assert len(list(itertools.islice(tk.walk(cyclic), 3))) == 3
    nodes = tk.walk({"a": (1, 2), "b": None}, is_leaf=lambda x: not isinstance(x, dict))
    assert [node.value for node in nodes if node.is_leaf] == [(1, 2), None]


def test_a_class_may_be_registered_after_it_was_seen():
    class Late:
        pass

    assert next(tk.walk(Late())).is_leaf
    jax.tree_util.register_pytree_node(Late, lambda _: ((), None), lambda *_: Late())
    assert not next(tk.walk(Late())).is_leaf


OPERATIONS = [
    lambda tree: list(tk.walk(tree)),
    tk.to_builtins,
    tk.to_flat,
    tk.Codec,
    tk.ravel,
    lambda tree: tk.select(tree, "**"),
    lambda tree: tk.replace(tree, {}),
    lambda tree: tk.stack([tree]),
    lambda tree: tk.from_builtins(tree, tree),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_cycle_names_both_ends(operation):
    inner = Keyed(1, [])
    inner.second.append(inner)
    with pytest.raises(tk.TreeError, match=r"top\.second\.0: a cycle.* top\.") as caught:
        operation({"top": inner})
    assert caught.value.path == ("top", "second", 0)
    inner.second = inner
    with pytest.raises(tk.TreeError, match="cycle"):
        operation(inner)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_nesting_limit(operation):
    operation(nested(500))
    for depth in (501, 100_000):
        with pytest.raises(tk.TreeError, match="more than 500 levels"):
            operation(nested(depth))


def test_an_object_met_twice_is_rebuilt_as_two():
    shared = [1]
    rebuilt = tk.replace([shared, shared], {})
    assert rebuilt == [[1], [1]]
    assert rebuilt[0] is not rebuilt[1]


def test_paths_are_equal_for_attributes_and_keys():
    @attrs.define
    class Box:
        w: int

    assert leaves(Box(1))[0].path == leaves({"w": 1})[0].path == ("w",)


def test_errors_pickle_and_keep_text_as_text():
    with pytest.raises(tk.TreeError) as caught:
        tk.get({"\x1b[31m": np.ones(1)}, "\x1b[32m")
    assert "\x1b" not in str(caught.value)
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (str(twin), twin.path) == (str(caught.value), ("\x1b[32m",))


def test_an_unknown_registry_is_refused_at_the_call():
    with pytest.raises(tk.TreeError, match="Did you mean 'dm-tree'"):
        tk.walk([], "dmtree")
