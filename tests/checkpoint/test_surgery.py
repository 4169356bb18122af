"""Ranges, arithmetic, pad, take, compute, stacking and passes, against NumPy and einops."""

import copy
import dataclasses
import functools
import pathlib
import pickle
import re
import tomllib

import einops
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.checkpoint.support import assert_identical, ramp, refusal
from treekit import checkpoint as ck
from treekit.checkpoint import Rule, Rules
from treekit.checkpoint.model import lazy as _lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.rules.apply import apply_rules

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
AB = {"a": "a", "b": "b"}


def apply(tensors, *rules, **options):
    rules = rules[0] if isinstance(rules[0], Rules) else rules
    return ck.load(watched(tensors), rules=rules, **options)


def watched(tensors, reads=None):
    """A checkpoint that lists the size of each read; or, given None for that, allows any."""

    def lazy(array):
        def get():
            if reads is not None:
                reads.append(array.size)
            return array

        class Counted(_lazy.Derived):
            def narrow(self, window):
                return lazy(array[window])

        return Counted(array.shape, array.dtype, get)

    return Checkpoint({name: Entry(lazy(np.asarray(x))) for name, x in tensors.items()})


def early_refusal(tensors, *rules):
    reads = []
    message = refusal(ck.load, watched(tensors, reads), rules=rules)
    assert not reads
    return message


def layers(indices, form="h.{}.w"):
    return {form.format(n): ramp(2) + n for n in indices}


def rule_from_file(tmp_path, text):
    (tmp_path / "r.toml").write_text(text)
    return Rules.from_file(tmp_path / "r.toml")


# Indices


def test_a_middle_layer_is_removed_and_the_gap_closed():
    rules = Rules([
        Rule("h.3.{**p}", drop=True),
        Rule("h.{n}.{**p}", "h.{n-1}.{**p}", range={"n": [4, 12]}),
    ])  # fmt: skip
    after = apply({**layers(range(13)), "h.final.w": ramp(1)}, rules)
    kept = {f"h.{new}.w": ramp(2) + old for new, old in enumerate([0, 1, 2, *range(4, 12)])}
    assert_identical(after, {**kept, **layers([12]), "h.final.w": ramp(1)})
    back = apply(after, rules.inverse(skip_drops=True))
    assert_identical(back, {**layers({*range(13)} - {3}), "h.final.w": ramp(1)})


@pytest.mark.parametrize(
    ("index", "function"),
    [
        ("n+1", lambda n: n + 1),
        ("2*n", lambda n: 2 * n),
        ("n * 3 + 2", lambda n: 3 * n + 2),
        ("1+n", lambda n: n + 1),
        ("11-n", lambda n: 11 - n),
    ],
)
def test_index_arithmetic_and_its_inverse(index, function):
    rules = Rules([Rule("h.{n}.w", f"Dense_{{{index}}}")])
    after = apply(layers(range(12)), rules)
    assert_identical(after, {f"Dense_{function(n)}": ramp(2) + n for n in range(12)})
    assert_identical(apply(after, rules.inverse()), layers(range(12)))


def test_targets_that_differ_only_in_their_numbers_are_undone():
    before = {**layers(range(3), "s.mu.a.{}"), **layers(range(4), "s.mu.b.{}"), "s.mu.c": ramp(1)}
    for targets, bounds in [(("2*n", "2*n+1"), None), (("n", "n+3"), {"n": [0, 3]})]:
        rules = Rules([
            Rule("{**o}.a.{n}", f"{{**o}}.h.{{{targets[0]}}}", range=bounds),
            Rule("{**o}.b.{n}", f"{{**o}}.h.{{{targets[1]}}}", range={"n": [0, 4]}),
            Rule("{**o}.c", "{**o}.h.8"),
        ])  # fmt: skip
        assert_identical(apply(apply(before, rules), rules.inverse()), before)
    clash = [Rule("a.{n}", "h.{n}", range={"n": [0, 4]}), Rule("b.{n}", "h.{n+3}")]
    assert "ambiguous" in refusal(Rules(clash).inverse)


def test_a_range_picks_among_the_numbers_in_a_name():
    rule = Rule("{**o}.{n}.{**p}", "{**o}.{n-1}.{**p}", range={"n": [4, 9]})
    assert list(apply({"opt.0.mu.5.mlp.1.w": 1.0}, rule)) == ["opt.0.mu.4.mlp.1.w"]
    assert "ambiguous" in early_refusal({"a.5.b.6.w": 1.0}, rule)


def test_a_list_of_layers_stays_a_list():
    rules = [Rule("h.1", drop=True), Rule("h.{n}", "h.{n-1}", range={"n": range(2, 9)})]
    assert ck.load({"h": [0, 1, 2, 3]}, rules=rules) == {"h": [0, 2, 3]}


# Stacking


@pytest.mark.parametrize(
    ("axis", "spelled"),
    [(None, "neab"), (1, "aneb"), (-1, "abne"), (-2, "aneb"), ([2, 0], "eanb"), ([0, -1], "nabe")],
)
def test_stacking_on_two_axes(axis, spelled):
    whole = ramp(2, 3, 4, 5)
    before = {f"h.{n}.e{e}": whole[n, e] for n in range(2) for e in range(3)}
    rules = Rules([Rule("h.{n}.e{e}", "w", stack=["n", "e"], axis=axis)])
    after = apply(before, rules)
    assert_identical(after, {"w": np.einsum(f"neab->{spelled}", whole)})
    assert_identical(apply(after, rules.inverse()), before)


def test_a_stack_starts_where_its_range_does():
    rules = Rules([Rule("h.{n}.w", "rest", stack="n", range={"n": [1, 99]})])
    after = apply(layers(range(4)), rules)
    assert_identical(after, {**layers([0]), "rest": np.stack([*layers([1, 2, 3]).values()])})
    assert_identical(apply(after, rules.inverse()), layers(range(4)))


def test_keys_stack_on_any_axis_and_can_be_cut():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    rule = Rule("{n}", "k", stack="n", axis=-1, take="1:")
    assert_identical(ck.load([keys[0], keys[1]], rules=rule), {"k": keys[:, 1:].T})


# take and pad


@pytest.mark.parametrize(
    ("text", "index"),
    [
        (":3, ::2", np.s_[:3, ::2]),
        ("-2:", np.s_[-2:]),
        ("..., 1", np.s_[..., 1]),
        ("0, ::-1, -1", np.s_[0, ::-1, -1]),
        (" 3 : 0 : -2 ", np.s_[3:0:-2]),
    ],
)
def test_take_is_numpys_indexing(text, index):
    assert_identical(apply({"w": ramp(4, 5, 6)}, Rule("w", take=text)), {"w": ramp(4, 5, 6)[index]})


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
def test_pad_is_numpys_pad(dtype):
    w, widths = ramp(3, 2, 2, dtype=dtype), [(0, 2), (0, 0), (0, 1)]
    for fill, options in [
        (None, {}),
        (-1.5, {"constant_values": -1.5}),
        ("mean", {"mode": "mean"}),
    ]:
        want = np.pad(w.astype(np.complex128), widths, **options)
        want = (want if dtype is np.complex64 else want.real).astype(dtype)
        assert_identical(apply({"w": w}, Rule("w", pad=[5, -1, 3], fill=fill)), {"w": want})


def test_a_mean_of_many_narrow_floats_is_accurate():
    got = apply({"w": np.ones((5000, 2), jnp.bfloat16)}, Rule("w", pad=[5001], fill="mean"))
    assert_identical(got, {"w": np.ones((5001, 2), jnp.bfloat16)})


# compute


def expressions(depth=3):
    atoms = st.sampled_from(["a", "b", "a", "b", "2", "0.5", "1e1"])
    if not depth:
        return atoms
    inner = expressions(depth - 1)
    binary = st.tuples(inner, st.sampled_from("+-*/"), inner).map(" ".join)
    wrapped = st.tuples(st.sampled_from(["({})", "-{}", "(a * {}).T", "a @ b * {}"]), inner)
    return atoms | binary | wrapped.map(lambda pair: pair[0].format(pair[1]))


@hypothesis.settings(max_examples=150)
@hypothesis.given(expressions())
def test_an_expression_means_what_it_means_in_python(text):
    text = f"a - b + {text}"
    values = dict(zip("ab", np.random.default_rng(0).uniform(1, 2, (2, 3, 3))))
    try:
        with np.errstate(all="raise"):
            want = eval(text, {}, values)
    except (FloatingPointError, ZeroDivisionError):
        assert "compute" in refusal(apply, values, Rule(AB, "c", compute=text))
    else:
        np.testing.assert_allclose(apply(values, Rule(AB, "c", compute=text))["c"], want, 1e-9)


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (4, 3, 2)), ((5, 2, 3), (3, 1))]
)
def test_matrix_products_have_numpys_shapes(shapes):
    a, b = (ramp(*shape) for shape in shapes)
    assert_identical(apply({"a": a, "b": b}, Rule(AB, compute="a @ b")), {"a": np.asarray(a @ b)})


@pytest.mark.parametrize(
    "compute",
    [
        "w + 2 * (b @ a)",
        lambda w, a, b: w + 2 * (b @ a),
        lambda w, a, b: np.add(w, 2 * np.dot(b, a), out=w),
        lambda w, a, b: w + 2 * jnp.einsum("or,ri->oi", b, a),
    ],
)
def test_a_lora_is_merged_in_float32_and_rounded_once(compute):
    random = np.random.default_rng(0)
    w, a, b = (random.normal(size=s).astype(jnp.bfloat16) for s in [(6, 5), (2, 5), (6, 2)])
    tree = {"base": {"q.weight": w, "k.weight": w, "step": 3}, "lora": {"q.A": a, "q.B": b}}
    rules = [
        Rule(
            {"w": "base.{p}.weight", "a": "lora.{p}.A", "b": "lora.{p}.B"},
            "{p}.weight",
            compute=compute,
        ),
        Rule("base.{**p}", "{**p}"),
    ]
    wide = [x.astype(np.float32) for x in (w, a, b)]
    want = (wide[0] + 2 * (wide[2] @ wide[1])).astype(jnp.bfloat16)
    assert_identical(ck.load(tree, rules=rules), {"q.weight": want, "k.weight": w, "step": 3})
    assert_identical(w.astype(np.float32), wide[0])


def test_the_result_has_the_first_sources_dtype_or_the_rules():
    values = {"a": np.array([3, 100], np.int8), "b": np.float16(0.1)}
    want = values["a"].astype(np.float32) * np.float32(values["b"])
    assert_identical(apply(values, Rule(AB, compute="a * b", dtype="float32")), {"a": want})
    swapped = Rule({"b": "b", "a": "a"}, compute="a * b")
    assert_identical(apply(values, swapped), {"b": want.astype(np.float16)})
    assert_identical(ck.load({"a": 15, "b": 15}, rules=Rule(AB, compute="(a + b) / 2")), {"a": 15})


def test_a_large_average_is_the_same_in_blocks(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 700, 1001)).astype(np.float32)
    ck.save(tmp_path / "a.npz", {"w": a})
    tree = {"a": ck.open(tmp_path / "a.npz"), "b": {"w": b.astype(np.float16)}}
    rule = Rule({"a": "a.w", "b": "b.w"}, "w", compute="(a + b) / 2")
    assert_identical(ck.load(tree, rules=rule), {"w": (a + tree["b"]["w"].astype(np.float32)) / 2})


def test_masks_survive_an_average():
    mask = np.array([np.finfo(np.float32).min, -np.inf, np.nan, 0], np.float32)
    got = apply({"a": mask, "b": mask}, Rule(AB, compute="(a + b) / 2"))
    np.testing.assert_array_equal(got["a"], mask)


@pytest.mark.parametrize(
    ("a", "compute", "cause"),
    [
        (np.float16([60000]), "a + b", "would overflow float16"),
        (np.float32([3e38]), "a + b", "would overflow float32"),
        (np.float32([3e38]), lambda a, b: a + b, "would overflow float32"),
        (np.float32([[3e30]]), "a @ b", "would overflow float32"),
        (np.float32([3e38]), lambda a, b: jnp.add(a, b), "overflowed"),
        (np.float64([1e308]), "a + b", "overflow"),
        (np.float32([0]), "a / b", "invalid"),
        (np.float32([1]), "a / (a - b)", "divide by zero"),
        (np.int32([1]), "(a + b) / 3", "does not survive"),
        (np.int8([100]), "a + b", "would overflow int8"),
        (np.int64([2**53 + 1]), "a + b", "too large"),
        (np.int64([2**30 + 1]), "a * b", "too large"),
    ],
)
def test_compute_refuses_to_lose_a_value(a, compute, cause):
    message = refusal(apply, {"a": a, "b": a}, Rule(AB, compute=compute))
    assert re.match(r"a: rule 1 \(.*\): compute: ", message)
    assert cause in message


def test_what_is_too_small_for_float32_is_kept_or_told():
    values = {"a": np.float32([1e30]), "b": np.float32([1e-30])}
    got = apply(values, Rule(AB, compute="a * 1e-50 + b * b * a"))
    np.testing.assert_allclose(got["a"], 1e-20, rtol=1e-6)
    with pytest.raises(tk.TreeError, match=r"a: rule 1 .*compute: .*underflows in float32"):
        apply(values, Rule(AB, compute="b / a"))


def test_an_average_keeps_the_containers_of_its_first_source():
    rule = Rule({"a": "a.{**p}", "b": "b.{**p}"}, "{**p}", compute="(a + b) / 2")
    got = ck.load({"a": (1.0, [2.0], None), "b": (3.0, [4.0], None)}, rules=rule)
    assert_identical(got, (2.0, [3.0], None))


@pytest.mark.parametrize(
    ("index", "kept"), [("i-2", [2, 3, 4]), ("2*i-3", [2, 3, 4]), ("2-i", [0, 1, 2])]
)
def test_the_rule_that_an_index_below_zero_suggests_works(index, kept):
    tree, rule = {"h": list(range(5))}, Rule("h.{i}", f"g{{{index}}}")
    keys = re.search("source = .*", refusal(ck.load, tree, rules=rule))[0]
    suggested = Rule(**tomllib.loads(f"rule = {{ {keys} }}")["rule"])
    assert list(ck.load(tree, rules=[suggested, rule]).values()) == kept


def test_compute_with_the_other_steps():
    tensors = {**layers(range(2), "a.{}"), **layers(range(2), "b.{}")}
    rule = Rule(
        {"a": "a.{n}", "b": "b.{n}"}, "{s}", compute="a + b", split={"s": ["x", "y"]}, stack="n"
    )
    assert_identical(apply(tensors, rule), {"x": ramp(2) * 2, "y": ramp(2) * 2 + 2})


def test_a_source_with_no_partner():
    merge = Rule({"w": "{p}.w", "a": "l.{p}.a", "b": "l.{p}.b"}, compute="w + a + b")
    whole = dict.fromkeys(["q.w", "l.q.a", "l.q.b"], ramp(1))
    message = early_refusal({**whole, "k.w": ramp(1)}, merge)
    assert "k.w: rule 1" in message
    assert "no partner for compute: missing l.k.a, l.k.b" in message
    suggested = Rule(**tomllib.loads(re.search(r"source = .*\"", message)[0].replace(", ", "\n")))
    assert apply({**whole, "k.w": ramp(1)}, merge, suggested).keys() == {"q.w", "k.w"}
    for present, absent in [("k.w l.k.a", "l.k.b"), ("l.k.a l.k.b", "k.w")]:
        tensors = {**whole, **dict.fromkeys(present.split(), ramp(1))}
        assert f"missing {absent}" in early_refusal(tensors, merge, Rule("{**p}"))
    assert "q.w needs l.q.a" in early_refusal({"q.w": ramp(1)}, merge, Rule("{**p}"))


# Mistakes


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (Rule(AB, compute="a @ b"), r"compute: a @ b can't combine \[2, 3\] and \[4\] \(a is a,"),
        (Rule(AB, compute="2 * a.T + b"), r"compute: \(2 \* a.T\) \+ b can't combine \[3, 2\]"),
        (Rule(AB, compute=lambda a, b: a + b), "compute: its function raised ValueError"),
        (Rule(AB, compute=lambda x: x), "compute: its function raised TypeError"),
        (Rule(AB, compute=lambda a, b: None), "other than an array"),
        (Rule({"a": "a", "z": "z"}, compute="a + z"), "compute gives float32, which can't hold z"),
        (Rule("a", pad=[1, 5]), r'pad \[1, 5\] would shrink.*\n.*take = ":1" and pad = \[-1, 5\]'),
        (Rule("a", pad=[2, 3, 4]), r"pad \[2, 3, 4\] is for 3 axes"),
        (Rule("a", pad=[10**12]), "past the limit"),
        (Rule("a", pad=[3], fill=1e39), "float32 can't hold pad's fill"),
        (Rule("h.0", pad=[3], fill=0.5), "int32 can't hold pad's fill"),
        (Rule("h.0", pad=[3], fill="mean"), "needs some floats"),
        (Rule("a", take=":3"), "take ':3' runs past the end"),
        (Rule("a", take="2"), "take '2' runs past the end"),
        (Rule("a", take="1:1"), "leaves nothing"),
        (Rule("a", take=":, :, :"), "is for 3 axes"),
        (Rule("h.{n}", "h.{n-1}"), "target 'h.{n-1}' gives the index -1 for n=0.*below zero"),
        (Rule("h.{n}", "h", stack="n", axis=2), "stack needs room for axis = 2"),
        (Rule("a", "{i}.{j}.{k}", unstack=["i", "j", "k"]), "unstack needs 3 leading axes"),
        (Rule("a", "a{n}", unstack="n", range={"n": [0, 1]}), "range has 1 for n"),
        (Rule("a", rearrange="x y -> x"), "rearrange: .* reduce or repeat"),
        (Rule("a", rearrange="x y -> y x", axes={"z": 2}), "axes has z"),
    ],
)
def test_a_mistake_names_its_rule_key_and_tensor_before_any_read(rule, cause):
    tensors = {"a": ramp(2, 3), "b": ramp(4), "h.0": ramp(2, dtype=np.int32), "z": np.array(1j)}
    assert re.match(rf"(a|h\.0): rule 1 \(.*{cause}", early_refusal(tensors, rule))


def test_a_missing_expert():
    tensors = {f"{n}.{e}.{p}": 1.0 for n in range(2) for e in range(3) for p in "wb"}
    rule = Rule("{n}.{e}.{p}", "{p}", stack=["n", "e"])
    assert "missing 1.2.w" in early_refusal({k: 1.0 for k in tensors if k != "1.2.w"}, rule)
    assert "depth of 2" in early_refusal({k: 1.0 for k in tensors if "2.w" not in k}, rule)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[
            ({"source": AB, "compute": text}, cause)
            for text, cause in [
                ("__import__('os').getcwd()", "unexpected '(' at column 11"),
                ("a.sum() + b", "unexpected '.sum'"),
                ("a ** b", "unexpected '**'"),
                ("a[0] + b", "unexpected '['"),
                ("a b", "unexpected 'b'"),
                ("a + b)", "unexpected ')'"),
                ("(a + b", "never closed"),
                ("a + b +", "ends too soon"),
                ("", "ends too soon"),
                ("a + b * 1e999", "overflows"),
                ("a + b + c", "uses c"),
                ("a", "never uses the source b"),
                ("a" + "+b" * 1000, "limit of 2,000 characters"),
            ]
        ],
        ({"source": AB}, 'compute = "a + b"'),
        ({"source": "a", "compute": "2 * a"}, 'source = { w = "a" }'),
        ({"source": {"a": "{p}", "b": "b"}, "compute": "a + b"}, "different placeholders"),
        ({"source": {}, "compute": "1"}, "source is {}"),
        ({"source": "h.{n}", "range": {"m": [0, 2]}}, "no index {m}"),
        ({"source": "{**n}", "range": {"n": [0, 2]}}, "no index {n}"),
        ({"source": "h.{n}", "range": {"n": [2, 2]}}, "range is"),
        ({"source": "h.{n}", "range": {"n": [-1, 2]}}, "range is"),
        ({"source": "h.{n}", "target": "{n/2}"}, "divides an index"),
        ({"source": "{n}.{m}", "target": "{n+m}"}, "braces"),
        ({"source": "a", "pad": 5}, "pad is 5"),
        ({"source": "a", "pad": [-2]}, "pad is"),
        ({"source": "a", "fill": 0}, "no pad"),
        ({"source": "a", "pad": [3], "fill": "max"}, "fill is"),
        ({"source": "a", "take": "::0"}, "take is"),
        ({"source": "a", "take": "[0, 1]"}, "take is"),
        ({"source": "a", "axis": 1}, "no stack or unstack"),
        ({"source": "{n}", "target": "a", "stack": "n", "axis": [0, 1]}, "its own position"),
    ],
)
def test_a_malformed_rule(options, cause):
    assert cause in refusal(Rule, **options)


def test_deep_brackets_need_no_deep_recursion():
    text = "(" * 990 + "a" + ")" * 990 + "+b"
    assert_identical(
        apply({"a": ramp(2), "b": ramp(2)}, Rule(AB, compute=text)), {"a": 2 * ramp(2)}
    )


@pytest.mark.parametrize(
    "rule", [Rule("a", pad=[3]), Rule("a", take=":1"), Rule(AB, compute="a + b")], ids=repr
)
def test_a_lossy_rule_has_no_inverse(rule):
    rules = Rules([Rule("x", "y")]).then(rule)
    assert re.match("pass 2, rule 1 .* undone: (pad|take|compute)", refusal(rules.inverse))


# Passes, and strict


def test_passes_run_in_turn_and_are_undone_in_reverse():
    first, second = Rule("m.{**p}", "{**p}"), Rule("h.{n}.w", "w", stack="n")
    rules = Rules([first]).then([second])
    before = layers(range(2), "m.h.{}.w")
    after = apply(before, rules)
    assert_identical(after, {"w": np.stack([*before.values()])})
    assert_identical(apply(after, rules.inverse()), before)
    assert list(rules) == [first, second]
    assert Rules(rules) == rules[:] == copy.deepcopy(rules) == pickle.loads(pickle.dumps(rules))
    assert rules != Rules([first, second])
    assert Rules().then(rules).then(None) == rules == eval(repr(rules))
    assert "pass 2, rule 1 ('h.{n}.w') matches nothing" in refusal(apply, {"m.x": 1}, rules)
    message = refusal(ck.load, {"x": 1}, {"w": 1}, rules)
    assert message.startswith("pass 1, rule 1")
    assert "missing" not in message


def test_strict_rules_refuse_a_name_that_none_matches():
    tensors, rules = {**layers(range(30)), "a": 1}, Rules([Rule("a", "b")], strict=True)
    assert "h.{0 … 29}.w" in refusal(apply, tensors, rules)
    assert list(apply(tensors, rules, skip="h")) == ["b"]
    assert "strict" in refusal(apply, {"b": 1, "c": 1}, rules.inverse())
    assert "strict" in refusal(apply, {"a": 1}, Rules(strict=True))
    assert list(apply({"a": 1, "c": 2}, Rules([Rule("c", drop=True)]).then(rules))) == ["b"]


def test_a_rules_dtype_wins_over_converts_from_any_pass(tmp_path):
    rules = Rules([Rule("a", dtype="float32")]).then(Rule("{x}", "new_{x}"))
    ck.convert({"a": ramp(2), "b": ramp(2)}, tmp_path / "m.npz", rules, "float16")
    assert [e.dtype for e in ck.open(tmp_path / "m.npz").values()] == [np.float32, np.float16]


# Files


def test_a_version_2_rule_file_opens_for_good():
    base = {
        "wte": ramp(4, 4),
        **{f"h.{n}.weight": ramp(2, 2) + n for n in range(3)},
        **{f"moe.{n}.{e}": ramp(2, 3, 4)[n, e] for n in range(2) for e in range(3)},
    }
    tree = {"base": base, "lora": {"h.2.A": ramp(1, 2), "h.2.B": ramp(2, 1)}}
    want = {
        "wte": np.pad(ramp(4, 4)[:3, ::2], [(0, 2), (0, 0)], "mean"),
        "h.0.weight": ramp(2, 2),
        "h.1.weight": ramp(2, 2) + 2 + 2 * ramp(2, 1) @ ramp(1, 2),
        "moe": ramp(2, 3, 4).transpose(2, 0, 1),
    }
    assert_identical(ck.load(tree, rules=FIXTURES / "v2.toml"), want)
    base["other"] = 1
    assert "pass 2, no rule matches" in refusal(ck.load, tree, rules=FIXTURES / "v2.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('strict = "yes"\n[[rule]]\nsource = "a"', "strict is 'yes'"),
        ('[[rule]]\nsource = "a"\nstrict = true', "top of the file"),
        ('[[pass]]\n[[rule]]\nsource = "a"', "[[pass.rule]]"),
        ('[[pass.rule]]\nsource = "a"', "line [[pass]]"),
        ('[[pass]]\n[[pass.rules]]\nsource = "a"', "pass 1, unknown key 'rules'"),
        ('[[pass]]\n[[pass.rule]]\nsource = "a"\npad = 1', "pass 1, rule 1 ('a'): pad is 1"),
        ("strict = true", "no rules"),
        (f"[[rule]]\nsource = 'a'\npad = [{'9' * 5000}]", "not valid TOML"),
    ],
    ids=lambda text: text[:40],
)
def test_a_faulty_rule_file(tmp_path, text, cause):
    assert cause in refusal(rule_from_file, tmp_path, text)


texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="{}"), max_size=6)
part_names = st.lists(texts, min_size=1, max_size=3, unique=True)
any_parts = part_names | st.dictionaries(texts, st.integers(1, 9), min_size=1, max_size=3)
any_rule = st.one_of(
    st.builds(Rule, texts | part_names, st.none() | texts | part_names),
    st.builds(
        Rule, st.just("h.{n}"), drop=st.just(True), range=st.sampled_from([{}, {"n": (1, 3)}])
    ),
    st.builds(Rule, st.just("{s}"), st.just("w"), concat=st.fixed_dictionaries({"s": any_parts})),
    st.builds(
        Rule,
        st.permutations([("a", "x.{n}.{e}"), ("é", "y.{n}.{e}")]).map(dict),
        st.just("z.{s}.{m+1}"),
        unstack=st.sampled_from(["m", ["m"]]),
        compute=st.sampled_from(["a + é", "a @\té.T\n"]),
        rearrange=st.just("(a b) -> a b"),
        axes=st.none() | st.just({"b": 2}),
        take=st.none() | st.just(":2, ..."),
        pad=st.lists(st.integers(-1, 9), min_size=1, max_size=3),
        fill=st.none() | st.just("mean") | st.floats() | st.integers() | st.booleans(),
        dtype=st.none() | st.just(jnp.bfloat16),
        split=st.fixed_dictionaries({"s": any_parts}),
        stack=st.just(["n", "e"]),
        axis=st.none() | st.integers(-2, 2),
    ),
)
any_pass = st.builds(Rules, st.lists(any_rule, max_size=3), st.booleans())


def test_rules_go_to_toml_and_back(tmp_path):
    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.lists(any_pass, min_size=1, max_size=3))
    def check(passes):
        rules = functools.reduce(Rules.then, passes)
        again = rule_from_file(tmp_path, rules.to_toml())
        assert (again, repr(again), hash(again)) == (rules, repr(rules), hash(rules))

    check()


def test_what_a_file_cannot_hold():
    function = Rules([Rule("x"), Rule(AB, compute=lambda a, b: a)])
    assert re.match("rule 2 .* Python function", refusal(function.to_toml))
    assert "Unicode" in refusal(Rules([Rule("\ud800")]).to_toml)


def test_order_matters_to_equality_where_it_matters_to_the_result():
    assert Rule(AB, compute="a + b") != Rule({"b": "b", "a": "a"}, compute="a + b")
    split = Rule("w", "{s}", split={"s": {"q": 1, "k": 2}})
    assert split != dataclasses.replace(split, split={"s": {"k": 2, "q": 1}})


# Properties of any rule


@st.composite
def invertible(draw):
    """Tensors, a rule that stacks, rearranges and renumbers them, and einops' result."""
    sizes = dict(zip("abcd", draw(st.lists(st.integers(1, 4), min_size=4, max_size=4))))

    def side():
        names, cut = draw(st.permutations("abcd")), sorted(draw(st.sets(st.integers(1, 3))))
        return [names[start:stop] for start, stop in zip([0, *cut], [*cut, 4])]

    left, right = side(), side()
    pattern = " -> ".join(" ".join(f"({' '.join(axis)})" for axis in s) for s in (left, right))
    shape = [int(np.prod([sizes[name] for name in axis])) for axis in left]
    start, depth, scale = draw(st.integers(0, 11)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    axis = draw(st.integers(-1 - len(right), len(right)))
    whole = ramp(2, depth, *shape)
    before = {f"b{m}.h.{start + n}": whole[m, n] for m in range(2) for n in range(depth)}
    rule = Rule(
        "b{m}.h.{n}",
        f"block_{{{scale}*m+1}}",
        range={"n": [start, start + depth]},
        rearrange=pattern,
        axes=sizes,
        stack="n",
        axis=axis,
    )
    after = {
        f"block_{scale * m + 1}": np.stack(
            [einops.rearrange(x, pattern, **sizes) for x in whole[m]], axis
        )
        for m in range(2)
    }
    return before, Rules([rule]), after


@hypothesis.settings(max_examples=100)
@hypothesis.given(invertible())
def test_a_rule_and_then_its_inverse_change_nothing(case):
    before, rules, after = case
    assert_identical(apply(before, rules), after)
    assert_identical(apply(before, rules.then(rules.inverse())), before)
    assert rules.inverse().inverse() == rules


@hypothesis.settings(max_examples=200)
@hypothesis.given(invertible(), st.data())
def test_a_window_of_a_result_is_that_part_of_it(case, data):
    before, rules, _ = case
    last = [
        rules.inverse(),
        Rule("{**p}", take="::-2, ..."),
        Rule("{**p}", pad=[300, 300], fill=data.draw(st.sampled_from([7, "mean"]))),
        Rule("{**p}", dtype="float64"),
        Rule({"a": "block_1"}, compute="a * a - 1"),
        None,
    ]
    result = apply_rules(watched(before), rules.then(data.draw(st.sampled_from(last)))).result
    lazy = next(iter(result.values())).data
    bounds = (st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in lazy.shape)
    window = tuple(slice(*sorted(data.draw(ends))) for ends in bounds)
    assert_identical(lazy.window(window).read(), np.array(lazy.read()[window]))


HEADS = {"rearrange": "(s h d) i -> s i h d", "axes": {"h": 4}, "split": {"s": ["q", "k"]}}


@pytest.mark.parametrize(
    ("rule", "name", "axis", "share"),
    [
        (Rule("h.{n}", "w", rearrange="o i -> i o", stack="n"), "w", 2, 1 / 2),
        (Rule("h.{n}", "w", stack="n", axis=1, dtype="float16"), "w", 1, 1 / 2),
        (Rule("h.{n}", "{s}", stack="n", **HEADS), "k", 2, 1 / 4),
        (Rule("h.0", pad=[32]), "h.0", 1, 1 / 4),
        (Rule("h.0", take="8:"), "h.0", 0, 1 / 8),
        (Rule({"a": "h.0", "b": "h.1"}, compute="(a + b) / 2"), "h.0", 0, 1 / 2),
        (Rule(["h.0", "h.1"]), "h.0", 0, 1),
    ],
)
def test_half_of_a_result_reads_only_its_share(rule, name, axis, share):
    reads = []
    source = watched({"h.0": ramp(16, 6), "h.1": ramp(16, 6)}, reads)
    lazy = apply_rules(source, Rules([rule])).result[name].data
    lazy.window([slice(None)] * axis + [slice(lazy.shape[axis] // 2)]).read()
    assert 0 < sum(reads) <= share * 2 * 16 * 6


def test_a_partner_that_is_left_over_is_told_to_be_dropped():
    tensors = dict.fromkeys(["a.w", "b.w", "a.step", "b.step"], ramp(1))
    keep = Rule("a.step", "step")
    mean = Rule({"a": "a.{p}", "b": "b.{p}"}, "{p}", compute="(a + b) / 2")
    assert "drop what is left over" in early_refusal(tensors, keep, mean)
    assert apply(tensors, keep, Rule("b.step", drop=True), mean).keys() == {"w", "step"}


@pytest.mark.parametrize(
    ("skip", "rules", "expected"),
    [
        ("opt", None, {"model": {"w": 1.0, "b": None}}),
        (("opt", 1), None, {"model": {"w": 1.0, "b": None}, "opt": ({},)}),
        (["opt", "model.w"], None, {"model": {"b": None}}),
        ("gone", Rule("opt.{**p}", "gone.{**p}"), {"model": {"w": 1.0, "b": None}}),
    ],
)
def test_a_skipped_part_takes_its_empty_containers_with_it(tmp_path, skip, rules, expected):
    tree = {"model": {"w": 1.0, "b": None}, "opt": ({}, {"count": 3, "mask": None})}
    assert ck.load(tree, rules=rules, skip=skip) == expected
    ck.convert(tree, tmp_path / "out.msgpack", rules, skip=skip)
    assert ck.load(tmp_path / "out.msgpack") == expected


def test_a_skip_that_still_has_the_prefix_of_at():
    tree = {"parameters": {"w": 1.0, "b": 2.0}}
    assert "Did you mean 'w'?" in refusal(ck.load, tree, at="parameters", skip="parameters.w")


def suggestion(message):
    return eval(re.search(r"with a rule, (Rule\(.*\))", message)[1])


def test_heads_of_another_size_are_regrouped_and_never_cut():
    tensors, like = {"w": ramp(3, 2, 8)}, {"w": ramp(3, 4, 4)}
    rule = suggestion(refusal(ck.load, tensors, like))
    assert_identical(ck.load(tensors, like, rule), like)


@pytest.mark.parametrize(("have", "want"), [((2, 6), (3, 4)), ((9, 4), (4, 11))])
def test_no_cut_is_suggested_for_values_that_have_only_moved(have, want):
    assert "take=" not in refusal(ck.load, {"w": ramp(*have)}, {"w": ramp(*want)})


def test_the_rule_that_convert_suggests_for_like_works(tmp_path):
    tensors, like, path = {"w": ramp(2, 3)}, {"w": ramp(2, 3).T}, tmp_path / "out.npz"
    ck.convert(tensors, path, suggestion(refusal(ck.convert, tensors, path, like=like)), like=like)
    assert_identical(ck.load(path), like)
