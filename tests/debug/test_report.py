"""What `diff` says of a model with many layers, and of pairs that only JAX tells apart."""

import collections
import dataclasses
import math
import pickle
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import treekit as tk
from tests.debug.trees import Custom, Layer, Opaque, Scaled, cyclic
from tests.support import require

X = np.ones(2, np.float32)


def lines(a, b, **options):
    return [line.strip() for line in str(tk.diff(a, b, **options)).splitlines()[1:]]


def found(a, b, **options):
    return [(str(difference.path), difference.kind) for difference in tk.diff(a, b, **options)]


def model(layers=27, names=("w",), leaf=lambda n: X):
    return {f"layer_{n}": {name: leaf(n) for name in names} for n in range(layers)}


def test_structure_comes_first_and_like_differences_share_a_line():
    a = {**model(names="bw"), "z": [X]}
    b = {**model(names="bw", leaf=lambda n: X.astype(np.float16)), "z": (X,)}
    assert lines(a, b) == [
        "z: type list vs tuple",
        "{layer_0 … layer_26}.{b, w}: dtype float32 vs float16 (54 times)",
    ]
    differences = tk.diff(a, b)
    assert len(differences) == len({d.path for d in differences}) == 55
    assert str(differences).startswith("55 differences")


def test_a_folded_line_names_only_the_layers_that_differ():
    b = model(leaf=lambda n: X[:1] if n in (2, 3, 4, 5, 20) else X)
    assert lines(model(), b) == ["{layer_2 … layer_5, layer_20}.w: shape [2] vs [1] (5 times)"]


def test_layer_2_comes_before_layer_10():
    b = model(12, leaf=lambda n: X + n)
    assert [line.split(".")[0] for line in lines(model(12), b)] == [
        f"layer_{n}" for n in range(1, 12)
    ]
    flat = [{f"h.{n}.{name}": n * k for n, name in ((10, "a"), (2, "b"))} for k in (1, 2)]
    assert [line.split(":")[0] for line in lines(*flat)] == ["h.2.b", "h.10.a"]


def test_many_errors_fold_to_the_worst_and_a_nan_stays_apart():
    b = model(48, leaf=lambda n: X * {7: np.nan, 30: 1000}.get(n, max(n - 1, 1)))
    first, second = lines(model(48), b)
    assert first.startswith("{layer_3 … layer_6, layer_8 … layer_47}.w: values differ in 44 leaves")
    assert "most in layer_30.w: 2 of 2 differ, largest error 999" in first
    assert second.startswith("layer_7.w: values")


def test_a_cast_of_a_whole_model_is_one_line_but_each_missing_name_is_given():
    names = [f"{a}{b}_projection" for a in "abcdef" for b in "abcdef"]
    a = model(3, names)
    (line,) = lines(a, jax.tree.map(np.float16, a))
    assert line.endswith("and 105 more: dtype float32 vs float16 (108 times)")
    assert lines(a, model(3, ())) == [
        f"{{layer_0 … layer_2}}.{name}: only on the left: 3 × float32[2]" for name in names
    ]


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.float32([1, 2, 3]), np.float32([1.5, 0, 3]), 2.0),
        (jnp.ones(2, jnp.bfloat16), jnp.zeros(2, jnp.bfloat16), 1.0),
        (np.int64([2**62]), np.int64([-(2**62) - 1]), 2**63 + 1),
        (np.array([True]), np.array([False]), 1),
        (np.complex64([3 + 4j]), np.complex64([0]), 5.0),
        (np.longdouble([1]), np.longdouble([3]), 2.0),
        (1.0, 1.25, 0.25),
        (10**30, 10**30 + 1, 1),
        (np.float32([1, 5]), np.float32([np.nan, 1]), math.inf),
        (complex(math.nan, 1), complex(math.nan, 3), 2.0),
        (np.complex64([complex(1, math.inf)]), np.complex64([complex(3, math.inf)]), 2.0),
        (complex(math.nan, 1), complex(1, math.nan), math.inf),
        ("a", "b", None),
        (np.array(["a"]), np.array(["b"]), None),
        (X, X[:1], None),
    ],
)
def test_the_error(a, b, error):
    (difference,) = tk.diff(a, b)
    assert (difference.error, type(difference.error)) == (error, type(error))
    assert pickle.loads(pickle.dumps(difference)).error == error
    assert not tk.diff(a, pickle.loads(pickle.dumps(a)))


@pytest.mark.parametrize(
    ("skip", "left_over"),
    [
        ("**.rngs", ["extra", "net.layer.heads", "net.layer.w"]),
        (["**.rngs", "extra", "**.heads"], ["net.layer.w"]),
        (["net", "**.count"], []),
        ([tk.Path(("net", "layer")), "extra.c*"], ["net.rngs.key"]),
        (("net", "layer"), ["extra", "net.rngs.key"]),
        (Layer, ["extra", "net.rngs.key"]),
        (lambda node: node.is_leaf, ["net.layer.heads"]),
        ("nothing", ["extra", "net.layer.heads", "net.layer.w", "net.rngs.key"]),
    ],
)
def test_skip(skip, left_over):
    a = {"net": {"layer": Layer(X), "rngs": {"key": 1}}}
    b = {"net": {"layer": Layer(2 * X, heads=8), "rngs": {"key": 2}}, "extra": {"count": 0}}
    assert [path for path, _ in found(a, b, skip=skip)] == left_over
    assert [path for path, _ in found(b, a, skip=skip)] == left_over


def test_skip_on_a_real_model():
    def build(seed):
        rngs = nnx.Rngs(params=0, dropout=seed)
        return nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))

    with pytest.raises(AssertionError, match="rngs"):
        tk.assert_same(build(1), build(2))
    tk.assert_same(build(1), build(2), skip="**.rngs")
    tk.assert_same(build(1), build(2), skip=nnx.RngState)
    tk.assert_same(cyclic(), cyclic(), skip="a.0")
    with pytest.raises(tk.TreeError, match="pattern"):
        tk.diff(1, 2, skip=3)


def test_what_is_skipped_is_not_read():
    class Unreadable:
        shape, dtype = (2,), X.dtype

        def __array__(self, *args, **kwargs):
            raise AssertionError

    assert not tk.diff({"big": Unreadable()}, {"big": X}, skip="big")


def train_state(apply_fn=None, tx=optax.sgd(0.1)):  # noqa: B008
    return TrainState.create(apply_fn=apply_fn or linen.Dense(2).apply, params={"w": X}, tx=tx)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (train_state, "apply_fn: static is a fresh Dense.apply"),
        (lambda: train_state(abs, optax.sgd(0.1)), "tx: static is a fresh init_fn"),
        (lambda: Scaled(X, lambda x: x), "scale: static is a fresh <lambda>"),
        (lambda: Scaled(X, float("nan")), "scale: static holds NaN"),
        (lambda: Scaled(X, np.ones(2)), "scale: static holds an array"),
        (lambda: [Custom(X, (1, Opaque(2)))], "0.data: static is a fresh Opaque"),
        (lambda: collections.defaultdict(lambda: 0, a=X), "default_factory: static is a fresh"),
        (lambda: [{Opaque(1): X}], "0: static is a fresh Opaque"),
        (lambda: train_state(abs), None),
        (lambda: Scaled(X, linen.Dense(2)), None),
        (lambda: [Opaque(1), lambda x: x], None),
    ],
)
def test_the_report_says_when_jax_will_refuse_a_pair_that_is_the_same(make, words):
    a, b = make(), make()
    differences = tk.diff(a, b)
    assert list(differences) == []
    if words is None:
        assert str(differences) == "No differences."
        jax.tree.map(lambda *_: 0, a, b)
        return
    assert str(differences).startswith("No differences, but JAX will refuse the pair")
    assert words in str(differences)
    assert "JAX will also refuse" in str(tk.diff([a, 1], [b, 2]))
    assert str(tk.diff(a, b, ignore="static")) == "No differences."
    with pytest.raises(ValueError, match=r"(?i)mismatch|metadata|ambiguous|equality"):
        jax.tree.map(lambda *_: 0, a, b)


def test_a_function_differs_by_what_it_closes_over_or_reads():
    (line,) = lines(train_state(abs, optax.adam(0.25)), train_state(abs, optax.adam(0.125)))
    assert line == "tx: static update_fn closes over step_size: -0.25 vs -0.125"
    code = (lambda x: x * RATE).__code__  # noqa: F821
    a, b = (types.FunctionType(code, {"RATE": rate}) for rate in (1, 2))
    assert lines([a], [b]) == ["0: value <lambda> reads the global RATE: 1 vs 2"]


@dataclasses.dataclass
class Averaged:
    w: object

    def __post_init__(self):
        self.ema, self.updates = np.zeros(2), 0
        self.alias, self.lock, self._id = self.w, threading.Lock(), id(self)


jax.tree_util.register_dataclass(Averaged, data_fields=["w"], meta_fields=[])


def test_an_attribute_that_flattening_drops_is_compared():
    a, b = Averaged(X), Averaged(X.copy())
    assert not tk.diff(a, b)
    b.ema, b.updates = b.ema + 1e-6, 1
    assert found([a], [b]) == [("0.ema", "value"), ("0.updates", "value")]
    assert not found(a, b, atol=1e-3, skip="updates")
    a.history, b.history = [a, X], [b, X]
    assert len(found(a, b)) == 2
    del a.history
    assert found(a, Averaged(2 * X)) == [("w", "value")]


class Measured(np.ndarray):
    pass


def measured(unit):
    array = X.view(Measured)
    array.unit = unit
    return array


def test_the_unit_of_an_array_subclass():
    assert lines([measured("m")], [measured("s")]) == ["0.unit: attribute 'm' vs 's'"]
    assert found(measured("m"), X) == [("unit", "static")]
    assert not found(measured("m"), measured("m"))
    for target in ("jit", "reverb"):
        assert "not unit" in tk.check([measured("m")], target)[0].message


def test_an_array_that_a_chain_map_shadows():
    a, b = (collections.ChainMap({"w": X}, {"w": n * X}) for n in (1, 2))
    assert found(a, b) == [("maps.1.w", "value")]
    assert found(a, collections.ChainMap({"w": 2 * X}, {"w": X})) == [("w", "value")]
    assert not tk.diff(a, collections.ChainMap({"w": X}, {"w": X.copy()}))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_odd_torch_tensors():
    torch = require("torch")
    z = torch.tensor([1 + 2j])
    assert not found(z.conj(), np.complex64([1 - 2j]))
    assert found(z.conj(), z) == [("", "value")]
    for make in (
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    ):
        with pytest.raises(tk.TreeError, match=r"^a\.0: this .*tensor") as caught:
            tk.diff({"a": [make()]}, {"a": [make()]})
        assert caught.value.path == ("a", 0)
        assert not found([make()], [make()], ignore="value")
        assert len(found({"old": make()}, {"new": make()})) == 2
        assert len(tk.check([make()])) == len(tk.check([make()], "reverb")) == 1


def test_a_lone_surrogate_in_a_key_can_be_printed():
    a, b = ({f"\ud800{n}": Scaled("\udfff" * k, "\ud800" * k) for n in range(5)} for k in (1, 2))
    reports = tk.diff(a, b), tk.diff(a, {}), tk.describe(a), *tk.check(a)
    for text in (*map(str, reports), *map(repr, reports), tk.describe(a)._repr_html_()):
        assert b"\\ud800" in text.encode()


def test_torch_modules_differ_by_their_first_tensor():
    torch = require("torch")
    a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    (line,) = lines(a, b)
    assert "['weight']: values: 4 of 4 differ" in line
    b.load_state_dict(a.state_dict())
    assert not tk.diff(a, b)


def test_a_fused_goes_by_its_leaves_names():
    params = jax.tree.map(jnp.asarray, model(6, "bw"))
    fused, changed = tk.fuse(params), tk.fuse(tk.replace(params, {"layer_3.w": 2 * jnp.asarray(X)}))
    assert found({"p": fused}, {"p": changed}) == [("p.layer_3.w", "value")]
    assert not found(fused, changed, skip="layer_3")
    assert found(fused, params) == [("", "type")]
    assert "layer_0 … layer_5: 6 × dict" in str(tk.describe(optax.adam(0.1).init(fused)))
    assert str(tk.diff(fused, jax.eval_shape(lambda: fused))) == "No differences."
    assert str(tk.diff(jax.tree.structure(fused), fused)) == "No differences."
    assert found(tk.fuse([X, X]), tk.fuse((X, X))) == [("", "static")]
    assert not found(fused, tk.fuse(params, where="**.w"))
    assert tk.check(tk.fuse(Layer(X))) == []
    jax.jit(lambda fused: fused, donate_argnums=0)(changed)
    assert "the right array was deleted" in str(tk.diff(fused, changed))


def test_with_types_ignored_an_nnx_variable_compares_with_a_bare_array():
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    bare = {name: tk.get(state, name) for name in ("kernel", "bias")}
    assert found(state, bare, ignore="type") == []
    bare["bias"] += 1
    assert found(state, bare, ignore="type") == [("bias", "value")]
    (difference,) = tk.diff(bare, state, ignore="type")
    assert difference.left is bare["bias"]


def test_namespaces_compare_by_what_they_hold():
    one, same, other = ([types.SimpleNamespace(w=X * n)] for n in (1, 1, 2))
    assert (found(one, same), found(one, other)) == ([], [("0", "value")])


@pytest.mark.parametrize("size", [1, 2**14, 2**14 + 1, 2**20 + 1])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_one_changed_element_is_found_at_any_size(size, dtype, place):
    a, same, b = (np.full(size, np.nan, dtype) for _ in range(3))
    b[-1] = 0
    assert (found(place(a), place(same)), found(place(a), place(b))) == ([], [("", "value")])
