import collections
import gc
import os
import pty
import re
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
from flax import nnx
from rich.cells import cell_len

import treekit as tk
from tests.debug.trees import (
    Custom,
    Elementwise,
    Hostile,
    Layer,
    Mutable,
    Opaque,
    Picky,
    Plain,
    Scaled,
    cyclic,
    nested,
    sharded,
)
from tests.support import python_environment, require
from treekit._core.compat import enable_x64
from treekit._debug.describe import stats
from treekit.ragged import Ragged


def picture(tree, **options):
    text = str(tk.describe(tree, **options))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(line.isprintable() for line in text.splitlines())
    return text


def words(tree, **options):
    """The picture on one line, without its guides and its totals."""
    text = re.sub(r" +[\d.]+[KMGT]? +[\d.]+ [kMGT]?B$", "", picture(tree, **options), flags=re.M)
    return " ".join(re.sub("[│├└─]", " ", text).split())


@pytest.mark.cpu
def test_the_picture():
    layers = [Layer(jnp.zeros((100, 30), jnp.bfloat16)) for _ in range(48)]
    assert picture({"layers": layers, "step": np.int32(0), "none": None}).splitlines() == [
        "dict                                           144K   288 kB",
        "├─ layers.0 … 47: list of 48 × Layer heads=4   144K   288 kB",
        "│  ├─ w: bfloat16[100,30]                        3K     6 kB",
        "│  └─ activation: function relu",
        "├─ none: None",
        "└─ step: int32[] numpy                            1      4 B",
        "49 arrays, 144,001 elements, 288 kB, on cpu:0",
    ]


@pytest.mark.parametrize(
    "odd",
    [
        Layer(np.ones(3)),
        Layer(np.ones(2, np.float32)),
        Layer(np.ones(2), heads=8),
        Layer(np.ones(2), heads=4.0),
        Layer(np.ones(2), jnp.tanh),
        Scaled(np.ones(2)),
    ],
)
def test_an_odd_child_breaks_a_run(odd):
    layers = [Layer(np.ones(2))] * 5 + [odd] + [Layer(np.ones(2))] * 6
    assert re.findall(r"^[├└]─ (.*?):", picture(layers), re.M) == ["0 … 4", "5", "6 … 11"]


def test_a_static_field_that_differs_past_what_is_shown_breaks_a_run():
    a, b = (Scaled(np.ones(2), ("x" * 50, n, "x" * 50)) for n in (1, 2))
    assert "…" not in re.findall(r"^[├└]─ (.*?):", picture([a, b]), re.M)[0]


def test_numbered_names_and_alternating_layers_fold():
    flax_style = {f"Dense_{i}": {"kernel": np.ones(2)} for i in range(12)}
    assert "Dense_0 … Dense_11: 12 × dict" in picture(flax_style)
    text = picture([Layer(np.ones(2)), Scaled(np.ones(2))] * 24)
    assert "0, 2 … 46: 24 × Layer" in text
    assert "1, 3 … 47: 24 × Scaled" in text
    assert "0 … 9999: 10,000 × int 0 to 9999" in picture(list(range(10_000)))


def test_depth():
    tree = {"a": {"b": {"c": np.float32([1, np.nan, 3])}}}
    assert words(tree, depth=1, stats=True).startswith(
        "dict 1 NaN a: dict … 1 child [1, 3] mean 2 norm 3.16 1 NaN 1 array"
    )
    assert len(picture(tree, depth=0).splitlines()) == 2
    for depth in (-1, 1.5, "2"):
        with pytest.raises(tk.TreeError, match="depth is"):
            tk.describe(tree, depth=depth)


@pytest.mark.cpu
def test_shardings():
    x = jnp.ones((4, 4))
    text = words({"a": sharded(x, "data", "model"), "b": sharded(x), "c": x})
    assert "a: float32[4,4] P(data,model) over data=2,model=2" in text
    assert "b: float32[4,4] replicated over data=2,model=2" in text
    assert "c: float32[4,4] on cpu:0" in text


def test_no_array_is_read_without_stats():
    tree = {"w": Picky(jnp.ones((2, 3))), "key": jax.random.key(0)}
    assert "x: float32[2,3]" in words(jax.eval_shape(lambda: tree), stats=True)
    assert "key: *" in words(jax.tree.structure(tree), stats=True)
    assert "key: *" in words(optree.tree_structure(tree))
    seen = []
    closed_over = sharded(jnp.ones(4), "data")
    jax.jit(lambda tree: seen.append(words([tree, closed_over], stats=True)))(tree)
    assert "x: float32[2,3] traced" in seen[0]
    assert "all 1" in seen[0]
    jax.jit(lambda tree: tree, donate_argnums=0)(tree)
    assert "x: float32[2,3] (deleted)" in words(tree, stats=True)

    class Unreadable:
        shape, dtype = (10**6, 10**6), np.dtype(np.float32)

        def __array__(self, *args, **kwargs):
            raise AssertionError

    assert "1,000,000,000,000 elements, 4 TB" in picture([Unreadable()])


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray, lambda x: sharded(x, "data")])
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (
            [1, 2, np.nan, np.inf, -np.inf, 6],
            np.float32,
            "[1, 6] mean 3 norm 6.4 1 NaN at [2] 2 inf",
        ),
        ([1, 2, np.nan, 6], jnp.bfloat16, "[1, 6] mean 3 norm 6.4 1 NaN at [2]"),
        ([1, 2, np.nan, 6], jnp.float8_e4m3fn, "[1, 6] mean 3 norm 6.4 1 NaN at [2]"),
        ([1] * 1000, jnp.bfloat16, "all 1 norm 31.6"),
        ([3e38, 3e38, 3e38, 1e38], np.float32, "[1e+38, 3e+38] mean 2.5e+38 norm 5.29e+38"),
        ([3e-30, -4e-30], np.float32, "[-4e-30, 3e-30] mean -5e-31 norm 5e-30"),
        ([[0, 0, 0], [0, 0, np.nan]] * 2, np.float32, "all 0 2 NaN, first at [1,2]"),
        ([np.nan, np.nan], np.float32, "2 NaN, first at [0]"),
        ([2**31 - 1, 2**31 - 3], np.int32, "[2147483645, 2147483647] mean 2.15e+09 norm 3.04e+09"),
        ([2**32 - 1, 1], np.uint32, "[1, 4294967295] mean 2.15e+09 norm 4.29e+09"),
        ([True, False, False, False], bool, "[0, 1] mean 0.25 norm 1"),
        ([3 + 4j, 1], np.complex64, "[1, 5] mean 3 norm 5.1"),
    ],
)
def test_stats(place, values, dtype, expected):
    assert f" {expected} 1 array" in words(place(np.array(values, dtype)), stats=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.int32, np.uint8, bool])
@pytest.mark.parametrize("shape", [(4097,), (901, 601), (2, 540_001)])
def test_stats_of_large_arrays_agree_with_float64(dtype, shape):
    values = np.random.default_rng(0).uniform(0, 200, shape).round()
    is_float = jnp.issubdtype(dtype, jnp.floating)
    for scale in (1, 1e30, -1e-30) if is_float else (1,):
        array = (values * scale).astype(dtype)
        x = array.astype(float)
        expected = x.size, x.min(), x.max(), x.mean(), np.sqrt((x * x).sum())
        for given in (array, array.T, np.flip(array)):
            assert stats.measure(given)()[:5] == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, jnp.bfloat16])
def test_a_mean_survives_terms_that_cancel(dtype):
    array = np.tile([2**30, 1, -(2**30), 1], 2000).astype(dtype)
    assert " mean 0.5 " in words(array, stats=True)
    assert " mean 0.5 " in words(np.append(array, np.nan).astype("f4"), stats=True)


def test_small_arrays_on_one_device_are_not_compiled_for(monkeypatch):
    monkeypatch.delattr(stats, "_reduce")
    assert "all 1 norm 1.02e+03" in words(jax.device_put(np.ones(2**20, "f4")), stats=True)


def test_stats_keep_64_bits():
    with enable_x64(True):
        tree = [sharded(np.array(pair), "data") for pair in ([2**62, 2**62 + 1], [1e308, 1.5e308])]
    assert re.search(rf"{2**62 + 1}\] mean .* mean 1.25e\+308", words(tree, stats=True))


def test_stats_of_what_has_none():
    tree = [np.ones((0, 2)), jax.random.key(0), np.array(["a"]), np.zeros(1, jax.dtypes.float0)]
    assert picture(tree, stats=True) == picture(tree)


def test_sharded_arrays_are_reduced_where_they_are(monkeypatch):
    monkeypatch.delattr(stats, "read")
    tree = [sharded(jnp.arange(8.0), "data"), sharded(jnp.ones(4))]
    assert re.search(r"\[0, 7\] mean 3.5 .* all 1", words(tree, stats=True))


def test_a_run_pools_its_stats_but_a_layer_with_a_nan_stands_out():
    layers = [{"w": np.full(2, float(i))} for i in range(9)]
    layers[4]["w"][0] = np.nan
    text = words(layers, stats=True)
    assert "0 … 3: 4 × dict w: float64[2] numpy [0, 3] mean 1.5 norm 2.65 4: dict 1 NaN" in text


@pytest.mark.parametrize("scale", [1e20, 1e3, 1e-20, 0])
@pytest.mark.parametrize("depth", [None, 1])
def test_a_layer_of_another_scale_leaves_its_run(scale, depth):
    rng = np.random.default_rng(0)
    layers = [{"w": rng.normal(0, 1 + i, 16).astype("f4"), "b": np.ones(4)} for i in range(12)]
    assert re.findall(r"^[├└]─ (.*?):", picture(layers, stats=True), re.M) == ["0 … 11"]
    layers[5]["w"] *= scale
    text = picture(layers, stats=True, depth=depth)
    assert re.findall(r"^[├└]─ (.*?):", text, re.M) == ["0 … 4", "5", "6 … 11"]


def test_the_first_nan_is_found_past_a_chunk_and_under_a_mask():
    x = np.zeros((300, 5000), np.float32)
    x[0, 0], x[250, 7], x[299, 0] = np.inf, np.nan, np.nan
    assert "2 NaN, first at [250,7] 1 inf" in words(x, stats=True)
    assert "first at [0,299]" in words(x.T, stats=True)
    assert "1 NaN at [2]" in words(np.ma.array([np.nan, 1, np.nan], mask=[1, 0, 0]), stats=True)
    values = jnp.array([[1.0, 1], [1, np.nan], [np.nan, 1], [np.nan, 1]])
    for array in (values, sharded(values, "data")):
        assert "1 NaN at [1,1]" in words(Ragged.from_lengths(array, [1, 1]), stats=True)
    assert "float32[] 1 NaN 1 array" in words(sharded(jnp.float32(np.nan)), stats=True).replace(
        " replicated over data=2,model=2", ""
    )


def test_many_dotted_names_nest_and_a_few_stay_as_they_are():
    flat = {f"model.layers.{n}.{name}": np.ones(2) for n in range(30) for name in "wb"}
    text = words({**flat, "model.head": 1, "model.head.w": 2})
    assert "dict (nested at the dots) model: dict head: int 1 head.w: int 2" in text
    assert "layers.0 … 29: dict of 30 × dict b: float64[2] numpy w: float64[2]" in text
    assert "0.5: int 1" in words({"0.5": 1, "0.1": 2})


@pytest.mark.slow
def test_torch_models():
    torch = require("torch")
    nn = torch.nn
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(12))
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "h": blocks, "head": nn.Linear(4, 9)})
    assert "h.0 … 11: dict of 12 × dict 0: dict weight: float32[4,4]" in words(model.state_dict())
    model["head"].weight = model["embed"].weight
    text = words({"model": model}, stats=True)
    assert "h.0 … 11: ModuleList of 12 × Sequential 0: Linear weight: float32[4,4] [" in text
    assert "weight: float32[9,4] (same object as embed.weight)" in text
    assert f"{sum(p.numel() for p in model.parameters())} elements" in text
    assert "weight: float32[None]" in words(nn.LazyLinear(2), stats=True)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_odd_torch_tensors():
    torch = require("torch")
    rows = [torch.ones(2, 3), torch.ones(5, 3)]
    for layout in (torch.jagged, torch.strided):
        text = words(torch.nested.nested_tensor(rows, layout=layout), stats=True)
        assert ("float32[2,None,3]" if layout == torch.jagged else "float32[2,None,") in text
        assert "21 elements, 84 B" in text
    odd = [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.tensor([3 + 4j]).conj()]
    assert "complex64[1] = 5 3 arrays, 7 elements" in words(odd, stats=True)


def test_ragged_has_its_ragged_shape_and_no_spare_capacity_in_its_stats():
    values = jnp.array([[1.0], [2.0], [6.0], [np.nan]])
    for array in (values, sharded(values, "data")):
        text = words({"r": Ragged.from_lengths(array, [2, 1])}, stats=True)
        assert "r: Ragged float32[2,None,1] capacity=4" in text
        assert "[1, 6] mean 3 norm 6.4 1 array" in text
    deep = Ragged.from_lengths(Ragged.from_lengths(values, [2, 1]), [1])
    assert "Ragged float32[1,None,None,1] capacity=4 [1, 2]" in words(deep, stats=True)
    assert "Ragged float32[1,None,None,1]" in words(jax.eval_shape(lambda: deep), stats=True)
    assert "offsets: bool True" in words(jax.tree.map(lambda _: True, deep))


def test_marks():
    record, frozen = Mutable(np.ones(1)), Scaled(np.ones(1))
    tree = {"a": record, "b": record, "c": frozen, "d": frozen, "e": Plain(1), "f": {5: 2, "x": 3}}
    text = words({**tree, "g": Opaque([np.ones(1)]), "h": cyclic()})
    assert re.findall(r"(\w+): \w+ \((.*?)\)", text) == [
        ("b", "same object as a"),
        ("e", "JAX won't open this"),
        ("f", "JAX can't sort these keys"),
        ("g", "holds arrays, but JAX won't open it"),
        ("1", "back to h"),
    ]


def test_of_many_static_fields_those_at_their_defaults_are_counted():
    text = words(eqx.nn.MultiheadAttention(2, 8, use_key_bias=True, key=jax.random.key(0)), depth=0)
    assert "num_heads=2" in text
    assert "use_key_bias=True +3 at default" in text


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no set_mesh and no Ref")
@pytest.mark.cpu
def test_refs_and_stats_under_a_mesh_of_other_devices():
    elsewhere, key = jax.device_put((np.ones(2**20), jax.random.key(0)), jax.devices("cpu")[1])
    ref = jax.new_ref(jnp.arange(3))
    assert "[0, 2] mean 1" in words(ref, stats=True)
    assert [difference.kind for difference in tk.diff(ref, jax.new_ref(jnp.ones(3, "i4")))] == [
        "value"
    ]
    assert tk.check(ref) == []
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        explicit = jax.device_put(np.arange(4), jax.P("data"))
        assert re.search(r"all 1 .* \[0, 3\] mean 1.5", words([elsewhere, explicit], stats=True))
        jax.jit(lambda x: words([x, elsewhere], stats=True) and x)(explicit)
        assert len(tk.diff(key, jax.random.key(1), ignore="sharding")) == 1


def test_real_models():
    text = words(eqx.nn.MLP(4, 2, 8, 20, key=jax.random.key(0)))
    assert "1 … 19: 19 × Linear in_features=8 out_features=8 use_bias=True" in text
    text = words(nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
    assert re.search(r"kernel: \w+ float32\[2,3\] 2 arrays", text)
    assert "Custom data='tag' x: int 1" in words(Custom(1, "tag"))


def test_users_text_stays_text_and_never_stops_the_picture():
    evil = type("\x1b[2J<script>", (collections.OrderedDict,), {})
    tree = {
        "[bold]a[/bold]": evil(),
        "\x1b]0;title\x07\n\u202e": "\x1b[31m",
        "k" * 10**6: Scaled(Hostile(), Elementwise(1)),
        "宽" * 100: np.ones((1,) * 30),
        "": {Hostile(): 10**5000},
    }
    text = picture(tree, stats=True)
    assert "[bold]a[/bold]: \\x1b[2J<script>" in text
    assert "\\x1b]0;title\\x07\\n\\u202e" in text
    assert len(text) < 2000


def test_a_deep_tree_keeps_to_80_columns():
    assert len(picture(nested(500, leaf=np.ones(1))).splitlines()) == 502


def test_the_picture_keeps_no_array():
    tree = [np.ones(2)]
    array = weakref.ref(tree[0])
    gc.disable()
    try:
        description = tk.describe(tree, stats=True)
        del tree
        assert array() is None
    finally:
        gc.enable()
    assert "float64[2]" in repr(description)


@pytest.mark.slow
@pytest.mark.any_jax
def test_colour_on_a_terminal_only():
    code = """
import os, sys, treekit as tk
picture = tk.describe({"a": 1})
print(picture, flush=True)
os.environ["NO_COLOR"] = "1"
print(picture, flush=True)
del os.environ["NO_COLOR"]
sys.stdout = sys.stderr
print(picture)
"""
    reader, writer = pty.openpty()
    environment = python_environment(TERM="xterm", NO_COLOR="", FORCE_COLOR="1")
    done = subprocess.run(
        [sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    assert done.returncode == 0, done.stderr
    shown = os.read(reader, 4096).decode().splitlines()
    os.close(writer)
    os.close(reader)
    assert "\x1b[" in shown[1]
    assert [re.sub(r"\x1b\[[\d;]*m", "", line) for line in shown[:2]] == shown[2:]
    assert done.stderr.decode().splitlines()[-2:] == shown[2:] == ["dict", "└─ a: int 1"]


def test_keys_with_two_numbers_fold_along_the_longer_and_are_in_numeric_order():
    def labels(blocks, convolutions):
        keys = [f"b{n}_c{m}" for n in range(blocks) for m in range(convolutions)]
        rows = str(tk.describe({key: [0] for key in keys}, depth=1)).splitlines()[1:]
        return [row[3:].partition(":")[0] for row in rows]

    assert labels(12, 2) == ["b0_c0 … b11_c0", "b0_c1 … b11_c1"]
    assert labels(11, 12) == [f"b{n}_c0 … b{n}_c11" for n in range(11)]
