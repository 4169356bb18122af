import collections
import dataclasses
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from dm_env import specs
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.debug.trees import (
    Custom,
    Elementwise,
    Hostile,
    Layer,
    Opaque,
    Picky,
    Plain,
    Point,
    Scaled,
    cyclic,
    nested,
    sharded,
)
from tests.support import require
from treekit._debug.diff.comparer import Comparer
from treekit._debug.tree import Tree
from treekit.ragged import Ragged


class Quantized(Opaque):
    shape, dtype = (2,), np.dtype(np.int8)


class Slotted:
    __slots__ = ("dtype", "shape", "x")

    def __init__(self, x):
        self.x, self.shape, self.dtype = x, x.shape, x.dtype


@dataclasses.dataclass
class Wrapped:
    x: np.ndarray
    shape = property(lambda self: self.x.shape)
    dtype = property(lambda self: self.x.dtype)


def found(a, b, **options):
    return [(str(difference.path), difference.kind) for difference in tk.diff(a, b, **options)]


def test_five_differences_are_all_named():
    a = {"layer": Layer(np.ones(2), heads=4), "n": np.int32(1), "old": 1, "seq": [1], "x": 1.0}
    b = {"layer": Layer(np.ones(3), heads=8), "n": np.int8(1), "seq": (1,), "x": 1.0}
    assert str(tk.diff(a, b)).splitlines() == [
        "5 differences, left vs right:",
        "  old: only on the left: 1",
        "  layer.heads: static 4 vs 8",
        "  seq: type list vs tuple",
        "  layer.w: shape [2] vs [3]",
        "  n: dtype int32 vs int8",
    ]
    assert [(d.left, d.right) for d in tk.diff(a, b)] == [
        (1, None),
        (4, 8),
        ((2,), (3,)),
        (np.int32, np.int8),
        (list, tuple),
    ]


def test_the_same_trees_give_a_falsy_diff():
    def build():
        model = eqx.nn.MLP(2, 2, 4, 2, key=jax.random.key(0))
        state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        return model, state, optax.adam(1e-3), (1, {5: 2, "hi": None}), Plain(np.ones(1))

    differences = tk.diff(build(), build())
    assert not differences
    assert str(differences) == "No differences."


def test_a_static_1_is_not_1_point_0_though_jit_thinks_so():
    times = jax.jit(lambda node: node.x * node.scale)
    first, second = Scaled(jnp.arange(2), 1), Scaled(jnp.arange(2), 1.0)
    times(first)
    assert times(second).dtype == np.int32
    assert "scale: static 1 vs 1.0" in str(tk.diff(first, second))


def test_the_largest_error_and_its_place_are_reported():
    a = np.zeros((300, 500), np.float32)
    b = a.copy()
    b[0, 1], b[250, 7], b[299, 0] = 0.25, -3, 1
    report = "3 of 150,000 differ, largest error 3 at [250,7]: 0.0 vs -3.0"
    assert report in str(tk.diff(a, jnp.asarray(b)))
    assert "at [7,250]" in str(tk.diff(a.T, b.T))


@settings(max_examples=200)
@given(*[st.floats(width=32)] * 2, st.sampled_from([0, 1e-3, 2]), st.sampled_from([0, 1e-3, 2]))
def test_tolerances_agree_with_numpy(a, b, rtol, atol):
    with np.errstate(all="ignore"):
        close = np.isclose(a, b, rtol, atol, equal_nan=True)
    assert bool(tk.diff(a, b, rtol, atol)) != close
    assert bool(tk.diff(np.float32([a]), np.float32([b]), rtol, atol)) != close


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64([2**62]), np.int64([2**62 + 1]), "error 1 "),
        (np.uint64([2**64 - 1]), np.uint64([2**64 - 2]), "error 1 "),
        (np.int64([-(2**63), 5]), np.int64([2**63 - 1, 6]), f"error {2**64 - 1} at [0]"),
        (np.uint8([0, 9]), np.uint8([255, 0]), "error 255 at [0]"),
        (10**30, 10**30 + 1, "off by 1"),
        pytest.param(10**5000, 10**5000 + 2, "off by 2", id="past the limit of str"),
    ],
)
def test_integers_compare_exactly_whatever_the_tolerance(a, b, error):
    assert error in str(tk.diff(a, b, rtol=0.5, atol=1000))


def test_an_integer_is_not_the_float_that_it_rounds_to():
    assert found(np.int64([2**53 + 1]), np.float64([2**53]), ignore="dtype") == [("", "value")]
    assert not found(np.int64([2**53]), np.float64([2**53]), ignore="dtype")
    assert found(np.int64([-1]), np.uint64([2**64 - 1]), ignore="dtype") == [("", "value")]


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float16, jnp.int4, jnp.complex64, bool]
)
def test_every_dtype_compares(dtype):
    a, b = (jnp.asarray(np.array([1, x]).astype(dtype)) for x in (0, 1))
    assert not found(a, np.array(a))
    assert "1 of 2 differ" in str(tk.diff(a, b))


def test_nan_equals_nan_and_nothing_else():
    nan = np.float32([np.nan, 0.0, np.inf])
    assert not found(nan, np.float32([-np.nan, -0.0, np.inf]))
    assert "at [0]: nan vs 1.0" in str(tk.diff(nan, np.float32([1, 1e30, np.inf]), atol=1))


def test_a_cast_is_one_difference_and_a_cast_with_a_change_is_two():
    x = jnp.array([0.1, 0.2])
    assert found(x, x.astype(jnp.bfloat16)) == [("", "dtype")]
    assert found(x, (x + 1).astype(jnp.bfloat16)) == [("", "dtype"), ("", "value")]
    assert found(x, x.astype(jnp.bfloat16), ignore=["dtype"]) == [("", "value")]
    assert not found(x, x.astype(jnp.bfloat16), rtol=0.01, ignore=["dtype"])


def test_prng_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    assert not found(keys, jax.random.split(jax.random.key(0), 3))
    assert "1 of 3 keys differ, the first at [2]" in str(
        tk.diff(keys, jnp.stack([keys[0], keys[1], keys[0]]))
    )
    assert found(keys[0], keys[1]) == [("", "value")]
    assert found(jax.random.key(0), jax.random.key(0, impl="rbg")) == [("", "dtype")]
    assert ("", "dtype") in found(jax.random.key(0), jax.random.PRNGKey(0))


def test_static_fields_that_are_arrays_or_long():
    assert not found(Scaled(1, np.arange(3)), Scaled(1, np.arange(3)))
    report = str(tk.diff(Scaled(1, np.arange(3)), Scaled(1, np.array([0, 1, 5]))))
    assert "scale: static values: 1 of 3 differ, largest error 3 at [2]" in report
    report = str(tk.diff(Scaled(1, (*range(99), "old")), Scaled(1, (*range(99), "new"))))
    assert "'old') vs …" in report
    assert found(Custom(1, "a"), Custom(1, "b")) == [("data", "static")]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array(["a", "b"]), np.array(["a", "c"])),
        (np.array([{}, [1]], object), np.array([{}, [2]], object)),
        (np.array([1, "NaT"], "M8[s]"), np.array([2, "NaT"], "M8[s]")),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
        (np.ones(2, ">f4"), np.zeros(2, "<f4")),
        (scipy.sparse.csr_array(np.eye(2)), scipy.sparse.csr_array(2 * np.eye(2))),
        (Opaque(np.ones(2)), Opaque(np.zeros(2))),
        (Quantized(np.ones(2)), Quantized(np.zeros(2))),
        (Slotted(np.ones(2)), Slotted(np.zeros(2))),
        (Wrapped(np.ones(2)), Wrapped(np.zeros(2))),
        (Wrapped(np.ones(2)), np.zeros(2)),
        (specs.DiscreteArray(2), specs.DiscreteArray(5)),
        (specs.BoundedArray((2,), "f4", 0, 1), specs.BoundedArray((2,), "f4", 0, [1, 2])),
        (specs.StringArray((), str), specs.StringArray((), bytes)),
        ("a", "b"),
        (jax.nn.relu, jnp.tanh),
        (lambda x: x, lambda x: -x),
    ],
)
def test_other_leaves(a, b):
    assert found([a], [b]) == [("0", "value")]
    assert not found([a], [a if callable(a) else pickle.loads(pickle.dumps(a))])


def test_torch_tensors_have_values():
    torch = require("torch")
    for dtype in (torch.float32, torch.bfloat16):
        ones = torch.ones(2, dtype=dtype, requires_grad=True)
        assert found(ones, ones * 2) == [("", "value")]
        assert not found(ones, ones * 1)
    assert not found(ones, jnp.ones(2, jnp.bfloat16))


def test_weak_types_and_python_numbers():
    assert found(jnp.asarray(1.0), jnp.float32(1)) == [("", "weak_type")]
    assert found(1, 1.0) == found(True, 1) == found(0.1, jnp.float32(0.1)) == [("", "type")]
    assert found(1, 2.0) == found(1.0, np.float32(2)) == [("", "type"), ("", "value")]
    assert not found(0.5, jax.eval_shape(lambda: 0.5))
    assert found(0, jax.ShapeDtypeStruct((), np.float32)) == [("", "dtype"), ("", "weak_type")]


@pytest.mark.cpu
def test_shardings():
    x = jnp.ones((4, 4))
    assert "sharding P(data) over data=2,model=2 vs cpu:0" in str(tk.diff(sharded(x, "data"), x))
    assert found(sharded(x, "data"), sharded(x, "model")) == [("", "sharding")]
    assert not found(sharded(x, "data"), sharded(x, "data", None))
    assert not found(sharded(x, "data"), np.asarray(x))
    assert not found(x, jax.device_put(x, jax.devices("cpu")[0]))
    assert found(x, jax.device_put(x, jax.devices("cpu")[1])) == [("", "sharding")]


def test_what_has_no_values_has_none_to_differ_in():
    tree = {"a": Scaled(jnp.ones(2)), "k": jax.random.key(0), "p": Point(jnp.ones(1), None)}
    assert not found(tree, jax.eval_shape(lambda: tree))
    assert not found(tree, jax.tree.structure(tree))
    other = jax.tree.structure({**tree, "a": Scaled(1, 2)})
    assert [kind for _, kind in found(jax.tree.structure(tree), other)] == ["static"]

    @jax.jit
    def traced(inside):
        assert not found(inside, tree)
        assert found(jax.random.wrap_key_data(inside["a"].x.astype("u4")), tree["k"]) == []
        assert found(inside["a"].x[:1], tree["a"].x) == [("", "shape")]

    traced(tree)


def test_a_deleted_array_is_not_taken_for_the_same():
    x = jnp.ones(2)
    x.delete()
    assert "deleted" in str(tk.diff(x, jnp.ones(2)))
    assert not found(x, jnp.ones(2), ignore="value")


def test_a_missing_subtree_or_stretch_is_one_line():
    big = {str(i): np.ones(1) for i in range(1000)}
    assert str(tk.diff({"big": big}, {})).splitlines()[1:] == [
        "  big: only on the left: dict of 1,000 leaves"
    ]
    assert str(tk.diff([], [np.ones(1)] * 1000)).splitlines()[1:] == [
        "  0 … 999: only on the right: 1,000 × float64[1]"
    ]
    assert found(big, None) == found(big, list(big.values())) == [("", "type")]


def test_rename_hints():
    w, v = np.ones(3), np.zeros(3)
    assert "'kernel' renamed to 'weight'" in str(tk.diff({"kernel": w}, {"weight": w}))
    assert "'encoder' renamed to 'encodr'" in str(tk.diff({"encoder": w}, {"encodr": v}))
    assert "0 renamed to '0'" in str(tk.diff({0: w}, {"0": w}))
    assert "renamed" not in str(tk.diff({"kernel": w}, {"bias": v}))
    old, new = ({f"{prefix}layer{i}": w for i in range(500)} for prefix in ("", "model."))
    assert "'layer77' renamed to 'model.layer77'" in str(tk.diff(old, new))


def test_keys_and_their_order():
    assert found({1: 0}, {1.0: 0}) == [("1", "only_left"), ("1.0", "only_right")]
    assert not found({"a": 1, "b": 2}, {"b": 2, "a": 1})
    ab, ba = collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)
    assert "key order ['a', 'b'] vs ['b', 'a']" in str(tk.diff(ab, ba))


def test_ignoring_types_compares_by_name():
    assert found(Point(1, 2), {"x": 1, "y": 3}) == [("", "type"), ("y", "value")]
    assert found(Point(1, 2), {"x": 1, "y": 3}, ignore=("type",)) == [("y", "value")]
    assert found("a", 1, ignore="type") == [("", "value")]


@pytest.mark.parametrize("ignore", [["type"], ["type", "value"]])
def test_ignoring_types_hides_no_missing_leaf(ignore):
    assert found({"b": np.ones(3)}, {"b": None}, ignore=ignore) == [("b", "only_left")]
    assert found({}, np.ones(3), ignore=ignore) == [("", "only_right")]
    assert found({"w": [1.0]}, {"w": np.float32([7])}, ignore=ignore) == [
        ("w", "only_right"),
        ("w.0", "only_left"),
    ]
    assert found(1, [1], ignore=ignore) == [("", "only_left"), ("0", "only_right")]


def test_ignoring_shapes_still_compares_as_many_elements():
    key, ignore = jax.random.key(0), ["dtype", "shape"]
    assert found(key, jax.random.PRNGKey(1), ignore=ignore) == [("", "value")]
    assert not found(key, jax.random.PRNGKey(0), ignore=ignore)
    assert found(key, jax.random.key(1)[None], ignore=ignore) == [("", "value")]
    assert found(np.ones(3), np.zeros((1, 3)), ignore=ignore) == [("", "value")]
    assert not found(np.ones(3), np.ones((1, 3)), ignore=ignore)
    assert not found(np.ones(3), np.ones(4), ignore=ignore)


def test_a_plain_spec_has_no_value_and_a_bounded_one_has():
    assert not found(specs.Array((2,), "f4", name="x"), np.ones(2, "f4"))
    assert not found(specs.DiscreteArray(2), jax.ShapeDtypeStruct((), "i4"))
    assert found(specs.DiscreteArray(2), np.int32(1)) == [("", "value")]
    assert "value of x: values: 2 of 2" in str(tk.diff(Slotted(np.ones(2)), Slotted(np.zeros(2))))


def test_flax_modules_differ_by_their_fields_and_not_their_ids():
    assert not found(*(linen.Sequential([linen.Dense(3)]) for _ in range(2)))
    assert found(linen.Dense(3), linen.Dense(4)) == [("features", "value")]


def test_two_classes_of_one_name():
    a, b = (collections.namedtuple("State", "x")(1) for _ in range(2))
    assert "type State vs another class named State" in str(tk.diff(a, b))


def test_ragged_spare_capacity_is_ignored():
    def ragged(values, lengths=(2, 1)):
        return Ragged.from_lengths(jnp.array(values, np.float32), list(lengths))

    clean = ragged([1, 2, 3])
    assert not found(clean, ragged([1, 2, 3, np.nan, 7]))
    assert found({"r": clean}, {"r": ragged([1, 2, 4, 0])}) == [("r.values", "value")]
    assert found(clean, ragged([1, 2, 3, 4], (2, 2))) == [("offsets", "value")]
    assert found(clean, jax.eval_shape(lambda: ragged([1, 2, 3, 4]))) == [("values", "shape")]

    deep = Ragged.from_lengths(ragged([1, 2, 3]), [2])
    assert not found(deep, Ragged.from_lengths(ragged([1, 2, 3, 8, 9], (2, 1, 2)), [2]))
    assert found(deep, Ragged.from_lengths(ragged([1, 2, 4]), [2])) == [("values.values", "value")]

    def stacked(spare, used):
        return tk.stack([ragged([1, 2, spare], (1, 1)), ragged([1, 2, used])])

    assert not found(stacked(0, 3), stacked(9, 3))
    assert found(stacked(0, 3), stacked(0, 4)) == [("values", "value")]


def test_hostile_objects_never_stop_a_report():
    def build(n):
        key = "k" * 10**6 + "\x1b[2J"
        return {key: n, "keys": {Hostile(): 1}, "s": Scaled(Hostile(), Elementwise(n))}

    report = str(tk.diff(build(1), build(2)))
    assert "s.scale: static" in report
    assert "\\x1b[2J: value 1 vs 2" in report
    assert len(report) < 1000


def test_cycles_and_depth():
    assert not found(cyclic(), cyclic())
    assert "a.1: type a cycle back to <root> vs int 2" in str(tk.diff(cyclic(), {"a": [1.0, 2]}))
    assert len(tk.diff(nested(500), nested(500, leaf=2.0))[0].path) == 500
    with pytest.raises(tk.TreeError, match="500 levels"):
        tk.diff(nested(501), nested(501))


def test_no_constructor_runs_and_no_array_is_kept():
    tree = Picky(np.ones(2))
    array = weakref.ref(tree.x)
    gc.disable()
    try:
        assert found(tree, Picky(np.ones(3))) == [("x", "shape")]
        del tree
        assert array() is None
    finally:
        gc.enable()


def test_assert_same_carries_the_diff():
    tk.assert_same([1.0], [1.001], rtol=0.01)
    with pytest.raises(AssertionError, match=r"0: value 1\.0 vs 1\.001") as caught:
        tk.assert_same([1.0], [1.001])
    assert list(caught.value.diff) == [tk.Difference(tk.Path((0,)), "value", 1.0, 1.001)]
    assert str(pickle.loads(pickle.dumps(caught.value)).diff) == str(caught.value)


def test_bad_options():
    with pytest.raises(tk.TreeError, match="Did you mean 'dtype'"):
        tk.diff(1, 1, ignore=["dtypes"])
    for tolerance in (-1, float("nan"), "1e-3", None):
        with pytest.raises(tk.TreeError, match="rtol is"):
            tk.diff(1, 1, rtol=tolerance)


# A recipe is `(kind, children)`. `build` makes it a tree, with a change at one place if asked.
recipes = st.recursive(
    st.tuples(st.sampled_from(["array", "number", "text"]), st.just(())),
    lambda inner: (
        st.tuples(st.sampled_from(["dict", "list"]), st.lists(inner, max_size=3))
        | st.tuples(st.sampled_from(["scaled", "plain"]), st.tuples(inner))
        | st.tuples(st.just("point"), st.tuples(inner, inner))
    ),
    max_leaves=8,
)
LEAVES = {
    "array": {
        None: lambda: jnp.full((2, 2), 0.1, np.float32),
        "value": lambda: jnp.array([[0.1, 0.1], [0.1, np.nan]]),
        "shape": lambda: jnp.full((2, 3), 0.1, np.float32),
        "dtype": lambda: jnp.full((2, 2), 0.1, np.float16),
        "weak_type": lambda: jnp.full((2, 2), 0.1),
        "sharding": lambda: sharded(jnp.full((2, 2), 0.1, np.float32), "data"),
        "type": lambda: None,
    },
    "number": {None: lambda: 3, "value": lambda: 4, "type": lambda: 3.0},
    "text": {None: lambda: "a", "value": lambda: "b", "type": lambda: ["a"]},
}
NODE_CHANGES = {
    "dict": ["type", "only_right"],
    "list": ["type", "only_right"],
    "scaled": ["static"],
    "plain": ["type"],
    "point": ["type"],
}


def keys_of(kind, children):
    named = {"dict": "abc", "point": "xy", "list": range(3)}.get(kind, "x")
    return named[: len(children)]


def places(recipe, path=()):
    kind, children = recipe
    changes = NODE_CHANGES.get(kind) or [change for change in LEAVES[kind] if change]
    yield from ((path, change) for change in changes)
    for key, child in zip(keys_of(kind, children), children):
        yield from places(child, (*path, key))


def build(recipe, where=None, change=None, path=()):
    kind, below = recipe
    here = change if path == where else None
    if kind in LEAVES:
        return LEAVES[kind][here]()
    items = {k: build(c, where, change, (*path, k)) for k, c in zip(keys_of(kind, below), below)}
    if here == "only_right":
        items["z"] = {"deep": [1, 2]}
    if kind == "list":
        return (tuple if here == "type" else list)(items.values())
    if kind == "scaled":
        return Scaled(items["x"], 1.0 if here else 1)
    if here == "type":
        return collections.OrderedDict(items)
    return {"dict": dict, "plain": Plain, "point": Point}[kind](**items)


@settings(max_examples=300)
@given(recipes, st.data())
def test_any_single_change_gives_exactly_that_difference(recipe, data):
    where, change = data.draw(st.sampled_from(list(places(recipe))))
    before, after = build(recipe), build(recipe, where, change)
    assert not tk.diff(before, build(recipe))
    if change == "static":
        where = (*where, "scale")
    elif change == "only_right":
        node = tk.get(before, where)
        where = (*where, "z" if isinstance(node, dict) else len(node))
    assert [(d.path, d.kind) for d in tk.diff(before, after)] == [(where, change)]
    assert tk.diff(before, after) == Comparer(Tree.of(before), Tree.of(after)).run()
    mirrored = change.replace("right", "left")
    assert [(d.path, d.kind) for d in tk.diff(after, before)] == [(where, mirrored)]


@pytest.mark.parametrize(
    ("left", "right", "tolerance", "differs"),
    [
        (-1.7e308, 1.7e308, {"rtol": 1.5}, True),
        (-1.7e308, 1.7e308, {"rtol": 2.5}, False),
        (-1e308, 1e308, {"rtol": 0.5, "atol": 1.4e308}, True),
        (0j, 1.7e308 + 1.7e308j, {"rtol": 0.9}, True),
        (1.6e308 + 1.7e308j, 1.7e308 + 1.7e308j, {"rtol": 0.1}, False),
        (np.inf, 1.7e308, {"rtol": 9}, True),
        (2**53 + 1, 2.0**53, {"atol": 0.5}, True),
        (2**53 + 1, 2.0**53, {"atol": 1}, False),
        (2**63 - 1, 2.0**63, {}, True),
        (0.0, -(2**63), {"rtol": 1}, False),
    ],
)
def test_a_tolerance_holds_at_the_ends_of_a_range(left, right, tolerance, differs):
    for make in (list, np.array):
        found = tk.diff(make([left]), make([right]), ignore=["type", "dtype"], **tolerance)
        assert bool(found) == differs


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(3,), (5000,), (301, 501), (2, 140_001)])
@pytest.mark.parametrize("odd", [1.5, np.nan, np.inf, 1e-40, 6e4])
def test_counts_and_errors_agree_with_float64(dtype, shape, odd):
    rng = np.random.default_rng(0)
    b = rng.standard_normal(shape).astype(dtype)
    a = (b * rng.choice([1, 1.01, 1.25], shape)).astype(dtype)  # the last is a tolerance's edge
    a.flat[-1], b.flat[-1] = odd, 0
    x, y = a.astype(float), b.astype(float)
    for rtol, atol in [(0, 0), (0.25, 0), (0.005, 1e-3)]:
        is_wrong = ~np.isclose(x, y, rtol, atol)
        errors = np.nan_to_num(abs(x - y)[is_wrong], nan=np.inf, posinf=np.inf)
        differences = tk.diff([a, a.T, a.T.copy(), b.copy()], [b, b.T, b.T, b], rtol, atol)
        assert len(differences) == 3 * is_wrong.any()
        for difference in differences:
            assert f" {is_wrong.sum():,} of " in str(difference)
            assert difference.error == errors.max()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_the_widest_gap_between_integers_is_found_past_a_block(dtype):
    a, limits = np.zeros(3_000_001, dtype), np.iinfo(dtype)
    b = a.copy()
    a[-2], b[-2], b[7] = limits.min, limits.max, 1
    assert f"2 of 3,000,001 differ, largest error {2**limits.bits - 1} at [2999999]" in str(
        tk.diff(a, b)
    )


@pytest.mark.parametrize(
    ("odd", "kind"),
    [
        (np.float32([1, np.nan]), "value"),
        (np.float32([1, 2]), "value"),
        (np.ones(2, np.float32).view(np.int32), "dtype"),
        (np.ones((1, 2), np.float32), "shape"),
        (np.ma.array(np.ones(2, np.float32), mask=[0, 1]), "value"),
        ([1.0, 1.0], "type"),
    ],
)
def test_one_odd_leaf_in_a_thousand(odd, kind):
    a, b = ([np.full(2, x, np.float32) for _ in range(1000)] for x in (1, 1.001))
    b[777] = odd
    assert found(a, b, rtol=0.01)[0] == ("777", kind)
    assert {path for path, _ in found(a, b, rtol=0.01)} == {"777"}


@pytest.mark.parametrize("tolerance", [{"rtol": 0.01}, {"atol": 0.01}])
@pytest.mark.parametrize("shared", [-np.inf, np.nan, 0])
@pytest.mark.parametrize("odd", [np.inf, 1.5])
def test_one_difference_shows_among_masked_logits(tolerance, shared, odd):
    left = np.resize(np.float32([1, shared]), 5000)
    right = left * np.float32(1.001)
    assert not tk.diff(left, right, **tolerance)
    for index in 10, 11:
        changed = np.where(np.arange(5000) == index, np.float32(odd), right)
        for pair in (left, changed), (changed, left):
            report = str(tk.diff(*pair, **tolerance))
            assert "1 of 5,000 differ" in report
            assert f"at [{index}]" in report
