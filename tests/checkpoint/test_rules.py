"""Rules against NumPy, their inverses, their faults, and rule files as people save them."""

import itertools
import pathlib
import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkpoint.support import assert_identical, ramp, refusal
from treekit import checkpoint as ck
from treekit.checkpoint import Rule, Rules
from treekit.checkpoint.rules.inverse import covers, may_clash, overlap
from treekit.checkpoint.rules.templates import Template
from treekit.checkpoint.storage.source import Source

RULE_FILE = pathlib.Path(__file__).parent / "fixtures" / "v1.toml"
QKV = {"s": ["q", "k", "v"]}


@pytest.fixture
def apply(tmp_path):
    def apply(tensors, rules, **options):
        ck.save(tmp_path / "in.safetensors", tensors, overwrite=True)
        return ck.load(tmp_path / "in.safetensors", rules=rules, **options)

    return apply


LAYERS = {f"h.{n}.w": ramp(2, 12) + 100 * n for n in range(12)}
CASES = {
    "rename": (
        {"fc1.weight": ramp(2), "other": ramp(1)},
        Rule("fc{n}.weight", "dense_{n}.kernel"),
        {"dense_1.kernel": ramp(2), "other": ramp(1)},
    ),
    "any number of segments": (
        {"w": ramp(1), "a.w": ramp(2), "a.b.w": ramp(3), "aw": ramp(4)},
        Rule("{**p}.w", "x.{**p}.k"),
        {"x.k": ramp(1), "x.a.k": ramp(2), "x.a.b.k": ramp(3), "aw": ramp(4)},
    ),
    "in place": ({"w": ramp(2, 3)}, Rule("w", rearrange="o i -> i o"), {"w": ramp(2, 3).T}),
    "unit axes": ({"w": ramp(1, 1)}, Rule("w", rearrange="1 () -> "), {"w": ramp()}),
    "stack in numeric order": (
        {**LAYERS, "h.final.w": ramp(1)},
        Rule("h.{n}.w", "h.w", stack="n"),
        {"h.w": np.stack(list(LAYERS.values())), "h.final.w": ramp(1)},
    ),
    "everything": (
        LAYERS,
        Rule(
            "h.{n}.w",
            "{s}.k",
            rearrange="i (s h d) -> s i h d",
            axes={"h": 2},
            split=QKV,
            stack="n",
        ),
        {
            f"{s}.k": np.stack([w[:, 4 * i : 4 * i + 4].reshape(2, 2, 2) for w in LAYERS.values()])
            for i, s in enumerate("qkv")
        },
    ),
    "unequal parts": (
        {"w": ramp(2, 7)},
        Rule("w", "{s}", rearrange="i o -> o i", split={"s": {"q": 4, "k": 2, "v": 1}}),
        {"q": ramp(2, 7).T[:4], "k": ramp(2, 7).T[4:6], "v": ramp(2, 7).T[6:]},
    ),
    "concat in the rule's order": (
        {"k_proj": ramp(2) + 2, "q_proj": ramp(2), "v_proj": ramp(2) + 4, "o_proj": ramp(1)},
        Rule("{s}_proj", "qkv", concat=QKV, rearrange="s d -> (s d)"),
        {"qkv": ramp(6), "o_proj": ramp(1)},
    ),
    "unstack and stack swap axes": (
        {"a.0": ramp(3, 2), "a.1": ramp(3, 2) + 6},
        Rule("a.{n}", "b.{m}", unstack="m", stack="n"),
        {f"b.{m}": ramp(2, 3, 2)[:, m] for m in range(3)},
    ),
    "copies": ({"e": ramp(2)}, Rule("e", ["e", "head"]), {"e": ramp(2), "head": ramp(2)}),
    "copies of parts": (
        {"e": ramp(2, 1)},
        Rule("e", ["a.{n}", "b.{n}"], unstack="n"),
        {f"{name}.{n}": ramp(1) + n for name in "ab" for n in range(2)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_and_its_inverse(apply, tmp_path, case):
    before, rule, after = CASES[case]
    after = {name: np.array(value) for name, value in after.items()}
    loaded = apply(before, [rule])
    assert_identical(loaded, after)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(loaded.values(), 2))
    ck.convert(tmp_path / "in.safetensors", tmp_path / "out.npz", [rule])
    assert_identical(ck.load(tmp_path / "out.npz"), after)
    assert_identical(ck.load(tmp_path / "out.npz", rules=Rules([rule]).inverse()), before)
    assert Rules([rule]).inverse().inverse() == Rules([rule])


def test_any_permutation_and_grouping_is_undone(apply):
    @hypothesis.given(
        st.permutations("abcd"),
        st.lists(st.integers(1, 3), min_size=4, max_size=4),
        st.integers(1, 3),
        st.booleans(),
    )
    def check(order, shape, layers, splits):
        sizes = dict(zip("abcd", shape))
        names = [f"p{n}" for n in range(sizes[order[0]])]
        rule = Rule(
            "x.{n}",
            "y.{s}" if splits else "y",
            rearrange="a b c d -> {} ({} {}) {}".format(*order),
            axes={order[1]: sizes[order[1]]},
            split={"s": names} if splits else None,
            stack="n",
        )
        before = {f"x.{n}": ramp(*shape) + 100 * n for n in range(layers)}
        moved = np.einsum(f"nabcd->n{''.join(order)}", np.stack(list(before.values())))
        moved = moved.reshape(layers, len(names), -1, sizes[order[3]])
        after = {f"y.{s}": moved[:, n] for n, s in enumerate(names)} if splits else {"y": moved}
        assert_identical(apply(before, [rule]), after)
        assert_identical(apply(after, Rules([rule]).inverse()), before)

    check()


def test_the_first_match_wins_and_segments_match_whole(apply):
    tensors = {"h.attn.bias": ramp(1), "h.attn.c_attn.bias": ramp(2), "h.mlp.bias": ramp(3)}
    rules = Rules([
        Rule("{**p}.attn.bias", drop=True),
        Rule("h.mlp.bias", "mlp.b"),
        Rule("h.{**p}", "{**p}"),
    ])  # fmt: skip
    after = apply(tensors, rules)
    assert_identical(after, {"attn.c_attn.bias": ramp(2), "mlp.b": ramp(3)})
    del tensors["h.attn.bias"]
    assert_identical(apply(after, rules.inverse(skip_drops=True)), tensors)
    assert "no wildcards" in refusal(apply, tensors, [Rule("*attn.bias", drop=True)])


def test_a_narrower_target_is_undone_first(apply):
    rules = Rules([Rule("a.{**p}", "{**p}"), Rule("b.w", "head.k")])
    before = {"a.x": ramp(1), "b.w": ramp(2)}
    assert_identical(apply(apply(before, rules), rules.inverse()), before)


def test_keys_numbers_and_strings_go_through_rules(apply):
    keys = jax.random.split(jax.random.key(0))
    rules = [Rule("k{n}", "keys", stack="n"), Rule("{x}", "new_{x}")]
    got = apply({"k0": keys[0], "k1": keys[1], "step": 3, "act": "relu"}, rules)
    assert_identical(got, {"keys": keys, "new_step": 3, "new_act": "relu"})
    assert "can't be cast" in refusal(apply, {"k": keys}, [Rule("k", dtype="uint32")])
    assert "needs an array" in refusal(apply, {"s": "x"}, [Rule("s", rearrange="-> 1")])


def test_containers_follow_a_rename(apply):
    tree = {"old": (ramp(1), None, {3: ramp(2)}), "gone": {"w": ramp(1), "n": None}, "l": [1, 2]}
    got = apply(tree, [Rule("old.{**p}", "new.{**p}"), Rule("gone.{**p}", drop=True)], skip="l.0")
    assert_identical(got, {"new": tree["old"], "l": {1: 2}})


def test_every_fault_is_reported_before_any_data_is_read(tmp_path, monkeypatch):
    names = "encoder.weight l.0.w l.2.w m.0.w n.0 n.00 q.w odd same.a same.b a_b_c rows"
    ck.save(tmp_path / "m.npz", {**dict.fromkeys(names.split(), ramp(2, 3)), "m.1.w": ramp(2)})
    rules = [
        Rule("encodr.weight", "e"),
        Rule("l.{n}.w", "l", stack="n"),
        Rule("m.{n}.w", "m", stack="n"),
        Rule("n.{n}", "n", stack="n"),
        Rule("{s}.w", "qkv", concat=QKV),
        Rule("odd", rearrange="a (b c) -> a b c", axes={"b": 2}),
        Rule("same.{x}", "same"),
        Rule("same.a", "never"),
        Rule("{x}_{y}", "{y}.{x}"),
        Rule("rows", "r.{s}", split=QKV),
    ]
    opened = ck.open(tmp_path / "m.npz")
    monkeypatch.setattr("treekit.checkpoint._api.open_source", lambda *arguments: opened)
    monkeypatch.delattr(Source, "open")
    message = refusal(ck.convert, tmp_path / "m.npz", tmp_path / "out.npz", rules)
    for expected in [
        "10 faults",
        "rule 1 ('encodr.weight') matches nothing. Did you mean 'encoder.weight'?",
        "missing l.1.w",
        "can't join m.0.w, float32[2,3], and m.1.w, float32[2]",
        "n.0 and n.00 both have the index 0",
        "missing k.w, v.w",
        "odd: rule 6",
        "both same.a (rule 7) and same.b (rule 7)",
        "rule 7 ('same.{x}') takes same.a",
        "ambiguous",
        "split needs a leading axis of 3",
    ]:
        assert expected in message
    assert not (tmp_path / "out.npz").exists()


def test_more_faults(apply):
    assert "(unchanged)" in refusal(apply, {"a": 1, "b": 2}, [Rule("a", "b")])
    assert "and more" in refusal(apply, {"a.99999999999": 1}, [Rule("a.{n}", "a", stack="n")])
    assert "250,000" in refusal(apply, {"a": np.zeros((10**9, 0))}, [Rule("a", "{n}", unstack="n")])
    sized = Rule("{s}", "w", concat={"s": {"q": 2, "k": 1}})
    assert "expects 2 rows in q" in refusal(apply, {"q": ramp(1), "k": ramp(2)}, [sized])
    tied = Rules([Rule("e", ["a", "b"])]).inverse()
    assert "no longer tied" in refusal(apply, {"a": ramp(2), "b": ramp(2) + 1}, tied)
    for name in "ab":  # Safetensors holds a tied weight under one of its names.
        assert_identical(apply({name: ramp(2)}, tied), apply({"a": ramp(2), "b": ramp(2)}, tied))
    assert "not a Rule" in refusal(apply, {"a": 1}, [{"source": "a"}])
    assert "limit" in refusal(apply, {"a": 1}, [Rule("a", "b." * 200)])


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([Rule("a", drop=True)], "skip_drops=True"),
        ([Rule("a", dtype="bfloat16")], "casts to bfloat16"),
        ([Rule("a", rearrange="h d o -> (h d) o")], "merges the axes (h d)"),
        ([Rule("a", rearrange="a ... -> a (...)")], "merges the axes (...)"),
        ([Rule("{a}.{b}", "{a}")], "forgets {b}"),
        ([Rule("{a}.{b}", "{a}{b}")], "run together"),
        ([Rule("{**a}.x.{**b}", "{**a}.{**b}")], "run together"),
        ([Rule("a.{n}", "x.{n}"), Rule("b.{m}", "x.{m}")], "ambiguous"),
        ([Rule("a.{n}", "x.{n}"), Rule("b.{m}", "{m}.y")], "ambiguous"),
    ],
)
def test_what_cannot_be_undone(rules, cause):
    assert cause in refusal(Rules(rules).inverse)


segments = st.sampled_from(["a", "b", "ab", "{%s}", "a{%s}", "{%s}b", "{**%s}"])
template_texts = st.lists(segments, min_size=1, max_size=3).map(
    lambda parts: ".".join(part.replace("%s", f"v{n}") for n, part in enumerate(parts))
)
NAMES = [
    ".".join(parts)
    for count in range(1, 5)
    for parts in itertools.product(["a", "b", "ab", "c", "acb"], repeat=count)
]


@hypothesis.settings(max_examples=150)
@hypothesis.given(template_texts, template_texts)
def test_templates_compare_as_the_names_that_they_match_do(first, second):
    one, other = Template(first, {}), Template(second, {})
    ones, others = ({name for name in NAMES if t.match(name) is not None} for t in (one, other))
    assert overlap(one, other) == bool(ones & others)
    assert overlap(one, other) <= ((0, 1) in may_clash([one, other]))
    assert covers(one, other) <= (others <= ones)
    assert all(one.fill(one.match(name)) == name for name in ones)


@pytest.mark.parametrize("text", ["h.{n}.q%d.w", "h%d.{**p}", "h.{n}.q%d.{x}", "{**p}.h{n}_q%d"])
def test_an_inverse_compares_no_targets_that_are_spelled_apart(text):
    assert list(may_clash([Template(text % k, {}) for k in range(200)])) == []


def test_a_part_with_a_dot_may_clash_at_another_depth():
    dotted = Template("{s}.w.{n}", {"s": ("a.b", "c")})
    assert list(may_clash([dotted, Template("a.b.{**p}", {})])) == [(0, 1)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": 3}, "source is 3"),
        ({"source": "a.{n"}, "braces"),
        ({"source": "a{**p}"}, "stand alone"),
        ({"source": "a", "target": "{n}"}, "which its source lacks"),
        ({"source": "{**p}", "target": "{p}"}, "which its source lacks"),
        ({"source": "a", "target": "b", "drop": True}, "drops its tensors, yet has target"),
        ({"source": "a", "drop": "false"}, "true or false"),
        ({"source": "a", "stack": "n"}, "its source has no {n}"),
        ({"source": "a.{n}", "stack": "n"}, "{n} becomes an axis"),
        ({"source": "a", "target": "b", "split": QKV}, "its target has no {s}"),
        ({"source": "a", "target": "{s}", "split": {"s": ["q", "q"]}}, "split is"),
        ({"source": "a", "target": "{s}", "split": {"s": {"q": 0}}}, "split is"),
        ({"source": "a", "axes": {"h": 2}}, "no rearrange"),
        ({"source": "a", "rearrange": "o i"}, "einops pattern"),
        ({"source": "a", "dtype": "bfloat"}, "Did you mean 'bfloat16'"),
    ],
)
def test_a_malformed_rule(options, cause):
    assert cause in refusal(Rule, **options)


def test_a_dtype_by_any_of_its_names():
    spellings = ["float16", "F16", "fp16", np.float16, jnp.float16, np.dtype("float16")]
    assert {Rule("a", dtype=dtype).dtype for dtype in spellings} == {"float16"}


def test_a_version_1_rule_file_opens_for_good():
    assert list(Rules.from_file(RULE_FILE)) == [
        Rule("h.{n}.mask", drop=True),
        Rule(
            "h.{n}.w",
            "{s}.k",
            rearrange="i (s h d) -> s i h d",
            axes={"h": 2},
            split=QKV,
            stack="n",
        ),
        Rule("{s}.b", "h.{n}.b", unstack="n", concat={"s": {"q": 2, "k": 1}}, dtype="bfloat16"),
        Rule("embed.{**p}", ["embed.{**p}", "head.{**p}"]),
    ]


def test_a_rule_file_from_windows(tmp_path, monkeypatch):
    text = "# é\n" + RULE_FILE.read_text()
    (tmp_path / "r.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Rules.from_file("~/r.toml") == Rules.from_file(RULE_FILE)
    (tmp_path / "r.toml").write_bytes(text.encode("utf-16"))
    assert "not UTF-8" in refusal(Rules.from_file, tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            '[[rule]]\nsource = "a"\ntraget = "b"\n[[rule]]\ntarget = "c"',
            r"rule 1 \('a'\): unknown key 'traget'. Did you mean 'target'(.|\n)*rule 2: it has no",
        ),
        ('[[rules]]\nsource = "a"', "unknown key 'rules'"),
        ('[rule]\nsource = "a"', r"\[\[rule\]\]"),
        ("[[rule]]\nsource = a", "line 2"),
        ("# nothing", "no rules"),
        ('[[rule]]\nsource = "a"\ntarget = ""', "target is empty"),
    ],
)
def test_a_faulty_rule_file(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    message = refusal(Rules.from_file, tmp_path / "r.toml")
    assert "r.toml" in message
    assert re.search(cause, message)


def test_stacks_from_one_list_of_layers_must_be_equally_deep(apply):
    depths = {"encoder": 3, "decoder": 2}
    model = {f"{e}.{n}.{p}": ramp(2) for e in depths for n in range(depths[e]) for p in "wb"}
    rule = Rule("{e}.{n}.{**p}", "{e}.{**p}", stack="n")
    assert {name: len(x) for name, x in apply(model, [rule]).items()} == {
        f"{e}.{p}": depths[e] for e in depths for p in "wb"
    }
    del model["encoder.2.b"]
    message = refusal(apply, model, [rule])
    assert "missing encoder.2.b" in message
    assert "decoder" not in message
    own = Rule("encoder.{n}.b", "encoder.b", stack="n")
    assert apply(model, [own, rule])["encoder.b"].shape == (2, 2)


def test_a_rules_dtype_wins_over_converts(tmp_path):
    values = ramp(2) + np.float32(0.001)
    ck.save(tmp_path / "a.npz", dict.fromkeys("abc", values))
    rules = [Rule("a", ["x", "y"], dtype="float32"), Rule("b", "z")]
    ck.convert(tmp_path / "a.npz", tmp_path / "b.npz", rules, dtype="float16")
    half = values.astype(np.float16)
    assert_identical(ck.load(tmp_path / "b.npz"), {"x": values, "y": values, "z": half, "c": half})
