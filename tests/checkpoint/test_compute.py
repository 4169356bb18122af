"""What a rule's `compute` rounds to, and what it refuses; and reversals and transposes."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from treekit import checkpoint as ck
from treekit.checkpoint import Rule, Rules

AB = {"a": "a", "b": "b"}
BF16 = jnp.bfloat16


def computed(a, b, compute, like=None, **keys):
    like = None if like is None else {"a": like}
    return ck.load({"a": a, "b": b}, like, Rule(AB, compute=compute, **keys))["a"]


@pytest.mark.parametrize("compute", ["a + b", lambda a, b: a + b])
def test_a_result_is_rounded_once_to_the_dtype_that_comes_out(compute, tmp_path):
    a, b = np.ones(2, BF16), np.full(2, 0.003, np.float32)
    tk.assert_same(computed(a, b, compute), a)
    tk.assert_same(computed(a, b, compute, np.zeros(2, np.float32)), 1 + b)
    tk.assert_same(computed(a, b, compute, np.zeros(2)), 1 + b.astype(np.float64))
    tk.assert_same(computed(a, b, compute, np.zeros(2), dtype="bfloat16"), np.ones(2))
    ck.convert({"a": a, "b": b}, tmp_path / "w.npz", Rule(AB, compute=compute), dtype="float32")
    tk.assert_same(ck.load(tmp_path / "w.npz"), {"a": 1 + b})


def test_later_steps_and_passes_do_not_round_it():
    w, d = np.ones((1, 2), BF16), np.full((1, 2), 0.003, np.float32)
    source = {"w.0": w, "w.1": w, "d.0": d, "e": d.T}
    first = Rules([Rule({"w": "w.0", "d": "d.0"}, compute="w + d", rearrange="a b -> b a")])
    stacked = first.then([Rule("w.1", rearrange="a b -> b a"), Rule("e", drop=True)])
    stacked = stacked.then(Rule("w.{n}", "w", stack="n"))
    got = ck.load(source, {"w": np.zeros((2, 2, 1), np.float32)}, stacked)
    tk.assert_same(got, {"w": np.stack([1 + d.T, 1 + 0 * d.T])})
    tk.assert_same(ck.load(source, rules=first.then(Rule("w.0", dtype="float32")))["w.0"], 1 + d.T)
    twice = ck.load(source, rules=first.then(Rule({"w": "w.0", "e": "e"}, compute="w + e")))
    tk.assert_same(twice["w.0"], np.full((2, 1), 1.006, BF16))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8])
@pytest.mark.parametrize("compute", ["a * b", lambda a, b: a * b])
def test_a_scaled_weight_is_never_as_narrow_as_it_was_stored(dtype, compute):
    a, b = np.full(2, 96, dtype), np.full(1, 0.0014, np.float32)
    tk.assert_same(computed(a, b, compute), np.float32([96, 96]) * b)
    named = computed(a, b, compute, dtype="float8_e4m3fn")
    tk.assert_same(named, np.full(2, 0.140625, jnp.float8_e4m3fn))


def test_a_function_gets_integers_as_they_are_stored():
    a, b = np.uint8([0x21, 0xF3]), np.uint8([0, 0x3C])
    tk.assert_same(computed(a, b, lambda a, b: (a & 15) | (b & 0xF0)), np.uint8([1, 0x33]))
    tk.assert_same(computed(a, b, lambda a, b: b.view(np.float16) * 2), np.float16([2]))
    table = np.linspace(0, 7.5, 16)
    tk.assert_same(computed(a, b, lambda a, b: table[a >> 4] + b), np.float32([1, 67.5]))
    big = np.int64([2**60 + 1])
    tk.assert_same(computed(big, big + 2, lambda a, b: a | b), big + 2)


MEANS = ["(a + b) / 2", "0.3 * a + 0.7 * b", "a + (b - a) / 2", lambda a, b: (a + b) / 2]


@pytest.mark.parametrize("compute", MEANS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        (100, 200),
        (np.int32(100), np.int32(200)),
        (np.int64([2**60 + 1]), np.int64([2**60 + 3])),
        (np.uint32([4_000_000_000, 2]), np.uint32([2, 4_000_000_000])),
        (np.uint8([200]), np.uint8([100])),
        (np.array([True]), np.array([False])),
    ],
)
def test_integers_are_averaged_only_if_they_are_equal(a, b, compute):
    with pytest.raises(tk.TreeError, match=r"(?s)^a: .*differ.*give this rule a dtype"):
        computed(a, b, compute)
    with pytest.raises(tk.TreeError, match="differ"):
        computed(a, b, compute, np.zeros(np.shape(a)))
    tk.assert_same(computed(a, a, compute), a)


def test_a_dtype_asks_for_arithmetic_on_integers():
    a, b = np.int32([100]), np.int32([201])
    with pytest.raises(tk.TreeError, match="differ"):
        computed(a, b, "a + b")
    tk.assert_same(computed(a, a, "a + b"), 2 * a)
    tk.assert_same(computed(a, b, "a + b", dtype="int32"), a + b)
    tk.assert_same(computed(a, b, "(a + b) / 2", dtype="float32"), np.float32([150.5]))


@pytest.mark.parametrize(
    ("a", "b", "compute", "shape"),
    [
        ((3, 1), (3,), "(a + b) / 2", None),
        ((4, 1, 3), (4, 4, 3), "a + b", None),
        ((3, 2), (2,), "a - b", None),
        ((3, 1), (3,), "a * b", None),
        ((2, 1, 3, 3), (4, 3, 3), "a @ b", None),
        ((3, 2), (), "a + b - 1", (3, 2)),
        ((1,), (3, 2), "a - b", (3, 2)),
        ((3, 2), (2,), "a * b", (3, 2)),
        ((3, 1), (3, 2), "a / b", (3, 2)),
        ((3, 3), (4, 3, 3), "a @ b", (4, 3, 3)),
    ],
)
def test_only_a_product_broadcasts_and_only_into_its_larger_operand(a, b, compute, shape):
    if shape:
        assert computed(np.ones(a), np.ones(b), compute).shape == shape
    else:
        with pytest.raises(tk.TreeError, match="can't combine"):
            computed(np.ones(a), np.ones(b), compute)


def test_a_few_tiny_values_may_round_to_zero_but_not_a_whole_tensor():
    a, zeros = np.float16([1, 6e-8]), np.zeros(2, np.float16)
    tk.assert_same(computed(a, zeros, "(a + b) / 4"), np.float16([0.25, 0]))
    with pytest.raises(tk.TreeError, match="underflows in float16"):
        computed(a, zeros, "(a + b) * 1e-9")
    with pytest.warns(tk.LossWarning, match="underflows in float16"):
        computed(a, zeros, "(a + b) * 1e-9", dtype="float16")


@hypothesis.given(
    st.sampled_from(
        [None, "a b c -> c a b", "a ... -> ... a", "a b c -> (a b) 1 c", "(a x) b c -> x (b a) c"]
    ),
    st.lists(st.sampled_from([":", "::-1"]), max_size=3),
    st.integers(0, 4),
)
def test_a_reversal_is_undone_or_refused(pattern, items, dots):
    take = ", ".join([*items[:dots], "...", *items[dots:]] if dots < 4 else items) or ":"
    axes = {"a": 2} if "(" in (pattern or "") else None
    rules = Rules([Rule("w", "v", rearrange=pattern, axes=axes, take=take)])
    source = {"w": np.arange(2 * (1 + ("x" in (pattern or ""))) * 12).reshape(-1, 3, 4)}
    try:
        inverse = rules.inverse()
    except tk.TreeError as error:
        assert "pass of its own" in error.faults[0].remedy  # noqa: PT017
        assert "x" in pattern or "..." in pattern
        inverse = (
            Rules([dataclasses.replace(rules[0], take=None)]).then(Rule("v", take=take)).inverse()
        )
    tk.assert_same(ck.load(ck.load(source, rules=rules), rules=inverse), source)


def test_a_reversal_between_a_concat_and_a_stack_is_undone():
    source = {f"{n}.{s}": np.arange(6).reshape(2, 3) + n + ord(s) for n in (0, 1) for s in "kv"}
    keys = {"concat": {"s": ["k", "v"]}, "rearrange": "s o i -> i (s o)", "stack": "n"}
    rules = Rules([Rule("{n}.{s}", "kv", take="::-1", **keys)])
    tk.assert_same(ck.load(ck.load(source, rules=rules), source, rules.inverse()), source)


def test_a_key_that_the_inverse_does_not_know_is_refused(monkeypatch):
    monkeypatch.setattr(Rule, "negate", True, raising=False)
    monkeypatch.setattr("treekit.checkpoint.rules.rule.KEYS", ("source", "drop", "negate"))
    with pytest.raises(tk.TreeError, match="can't be undone: it has negate"):
        Rules([Rule("w")]).inverse()


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 1, 0)])
def test_a_large_transpose_is_the_same_in_memory_and_streamed(order, tmp_path):
    w = np.arange(3 * 701 * 333, dtype=np.int32).reshape(3, 701, 333)
    rule = Rule("w", rearrange=f"a b c -> {' '.join('abc'[axis] for axis in order)}")
    ck.convert({"w": w}, tmp_path / "w.safetensors", rule)
    for got in (ck.load({"w": w}, rules=rule), ck.load(tmp_path / "w.safetensors")):
        np.testing.assert_array_equal(got["w"], w.transpose(order))


def test_a_counter_is_not_averaged_with_one_that_was_stored_as_a_float():
    with pytest.raises(tk.TreeError, match="differ: 100 and 200"):
        computed(np.int32(100), np.float32(200), "(a + b) / 2")
    assert computed(np.int32(100), np.float32(100), "(a + b) / 2") == 100
    assert computed(np.int8([3]), np.float32([0.5]), "a * b") == 1.5


@pytest.mark.parametrize(
    ("codes", "function", "expected"),
    [
        (np.uint8([3, 200]), lambda q: q - 128, [-125, 72]),
        (np.int8([100, -1]), lambda q: q * 2, [200, -2]),
        (np.int8([-128, 1]), lambda q: -q, [128, -1]),
        (np.uint8([0x21]), lambda q: (np.concatenate([q & 15, q >> 4]) - 8) * 0.5, [-3.5, -3]),
        (np.uint32([3, 9]), lambda q: q - 8, [-5, 1]),
        (np.uint8([3, 9]), lambda q: np.where(q > 7, q, 0) - 8, [-8, 1]),
        (np.uint8([3, 9]), lambda q: np.pad(q, (1, 0)) - 8, [-8, -5, 1]),
        (np.uint8([3, 200]), lambda q: np.einsum("i,i->i", q, q), [9, 40000]),
        (np.int8([[100, 100]]), lambda q: q.dot(q.T) + np.tensordot(q, q), [[40000]]),
        (np.int8([0x1F, 0x07]), lambda q: (q << 4) >> 4, [-1, 7]),
        (np.uint8([3, 200]), lambda q: ~q, [252, 55]),
        (np.uint8([3, 200]), lambda q: q.view(np.int8), [3, -56]),
        (np.uint8([3, 200]), lambda q: np.asarray(q) - 128, [-125, 72]),
        (np.uint8([3, 200]), lambda q: jnp.subtract(q, 128) / 2, [-62.5, 36]),
        (np.int8([[100, 100]]), lambda q: jnp.dot(q, q.T), [[20000]]),
        (np.int64([2**40]), lambda q: jnp.asarray(q) // 2**20, [2**20]),
        (np.uint32([2**31]), lambda q: jnp.asarray(q) >> 28, [8]),
        (np.int8([0x1F]), lambda q: (jnp.asarray(q).astype(np.int8) << 4) >> 4, [-1]),
        (np.uint8([0x21]), lambda q: (jnp.asarray(q).astype(np.int32) & 15) - 8, [-7]),
        (np.int8([0x1F, 0x07]), lambda q: jnp.left_shift(q, 4) >> 4, [-1, 7]),
        (np.uint8([0x21]), lambda q: (jnp.asarray(q) << 4) | (q >> 4), [0x12]),
        (np.uint8([3, 200]), lambda q: jnp.invert(q), [252, 55]),
        (np.uint8([3, 200]), lambda q: jnp.where(~(q < 7), q, -1), [-1, 200]),
    ],
)
def test_a_function_s_arithmetic_on_integers_does_not_wrap(codes, function, expected):
    rule = Rule({"q": "w"}, compute=function, dtype="float32")
    assert ck.load({"w": codes}, rules=rule)["w"].tolist() == expected


def test_codes_packed_in_int32_times_a_scale_are_floats():
    def unpack(a, b):
        return (((a >> np.int32([0, 28])) & 15) - 8) * b

    tk.assert_same(computed(np.int32([-15]), np.float16([0.5]), unpack), np.float32([-3.5, 3.5]))


def test_integers_that_outgrow_their_dtype_are_refused():
    def in_place(q):
        q *= 2
        return q

    for function in (lambda q: q * 2, in_place):
        with pytest.raises(tk.TreeError, match="int8"):
            ck.load({"w": np.int8([100])}, rules=Rule({"q": "w"}, compute=function))


@pytest.mark.parametrize("plain", [np.asarray, jnp.asarray])
def test_a_wrap_among_operations_on_bits_is_refused(plain):
    rule = Rule({"q": "w"}, compute=lambda q: (plain(q << 1) & 15) - 8, dtype="float32")
    with pytest.raises(tk.TreeError, match=r"wrap around.*astype"):
        ck.load({"w": np.uint8([0x21])}, rules=rule)


@pytest.mark.standard_promotion
def test_noise_beside_integers_is_what_its_seed_gives():
    def dithered(q):
        return jnp.asarray(q) + jax.random.randint(jax.random.key(0), q.shape, 0, 9)

    tree = {"q": np.arange(6, dtype=np.int8)}
    rule = ck.Rule({"q": "q"}, "w", compute=dithered, dtype="float32")
    np.testing.assert_array_equal(ck.load(tree, None, [rule])["w"], dithered(tree["q"]))
