"""Doubts that stay open until they are answered, and rules that `infer` is given."""

import collections
import copy
import pickle
import re

import numpy as np
import pytest

import treekit as tk
from tests.infer.test_infer import blocks, doubted, structs, undecided, weights
from tests.support import ROOT
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint import Rule, Rules

pytestmark = pytest.mark.any_jax

CARRIERS = {
    "as they are": lambda rules: rules,
    "rebuilt": Rules,
    "then": lambda rules: rules.then(Rule("{**p}")),
    "after another pass": lambda rules: Rules([Rule("{**p}")]).then(rules),
    "inverted twice": lambda rules: rules.inverse().inverse(),
    "a slice": lambda rules: rules[:],
    "a list": lambda rules: [*rules],
    "a list of the inverse": lambda rules: [*rules.inverse()],
    "pickled": lambda rules: pickle.loads(pickle.dumps(rules)),
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("way", CARRIERS)
def test_rules_with_an_open_doubt_do_not_load(way, tmp_path):
    source, target, _ = undecided(1)
    rules = CARRIERS[way](ck.infer(source, structs(target)).rules)
    (tmp_path / "r.toml").write_text(Rules(rules).to_toml())
    for each in (rules, tmp_path / "r.toml"):
        with pytest.raises(tk.TreeError, match=r"(?s)open doubt.*x\.kernel.*port\.answer"):
            ck.load(source, target, each)
        with pytest.raises(tk.TreeError, match="open doubt"):
            ck.convert(source, tmp_path / "out.npz", each)
    assert not (tmp_path / "out.npz").exists()


def test_a_doubt_is_open_even_where_there_is_no_rule(tmp_path):
    source = weights({"a.weight": (4, 3), "lost.weight": (4, 4)})
    port = ck.infer(source, structs(source), lambda tree: 1.0)
    assert (len(port.rules), len(port.doubts)) == (0, 1)
    assert "tk.diff_runs(" in str(port)
    (tmp_path / "r.toml").write_text(str(port))
    for rules in (port.rules, tmp_path / "r.toml"):
        with pytest.raises(tk.TreeError, match="score stays high"):
            ck.load(source, source, rules)
    tk.assert_same(ck.load(source, source, port.answer([0]).rules), source)


def test_deleting_a_marked_line_answers_its_doubt(tmp_path):
    source, target, _ = undecided(2)
    port, file = ck.infer(source, structs(target)), tmp_path / "r.toml"
    for text in (str(port), port.rules.to_toml()):
        for left in (2, 1):
            file.write_text(text)
            with pytest.raises(tk.TreeError) as caught:
                ck.load(source, target, file)
            assert len(caught.value.faults) == left
            text = re.sub("(?m)^.*Delete this line.*\n", "", text, count=1)
        file.write_text(text)
        assert Rules.from_file(file) == port.answer([0, 0]).rules != port.rules


def test_the_stored_file_with_a_doubt_opens_and_does_not_load():
    rules = Rules.from_file(ROOT / "tests/checkpoint/fixtures/v3.toml")
    assert [rule.target for rule in rules] == ["x.kernel", "y.kernel"]
    with pytest.raises(tk.TreeError, match="Which layer is which"):
        ck.load(weights({"j.weight": (2, 3), "m.weight": (2, 3)}), rules=rules)


def test_each_answer_gives_its_option():
    source, target, wrong = undecided(2)
    port = pickle.loads(pickle.dumps(ck.infer(source, structs(target))))
    for answers, count in [([0, 0], 4), ([1, 0], 2), (np.array([0, 1]), 2), ((1, 1), 0)]:
        answered = port.answer(answers)
        assert answered.doubts == []
        assert wrong(ck.load(source, target, answered.rules)) == count
        assert answered.answer([]) == answered
    assert len(port.doubts) == 2


def test_options_count_from_the_one_that_a_score_chose():
    source, target, wrong = undecided(1)
    port = ck.infer(source, structs(target), lambda tree: 10 + wrong(tree))
    assert wrong(ck.load(source, target, port.answer([0, 0]).rules)) == 0
    assert wrong(ck.load(source, target, port.answer([0, 1]).rules)) == 2
    assert (port.answer([0, 0]).score, port.answer([0, 1]).score) == (10, None)


def test_questions_that_share_a_doubt_are_answered_together():
    source, target, _ = undecided(12)
    port = ck.infer(source, structs(target))
    answered = port.answer([tuple(range(1, len(doubt.options))) for doubt in port.doubts])
    tk.assert_same(ck.load(source, target, answered.rules), target)


@pytest.mark.parametrize("answers", [[], [0, 0], [6], [-1], [0.5], ["1"], 0, [(1, 2)]], ids=str)
def test_bad_answers(answers):
    source = weights(dict.fromkeys(["j.weight", "m.weight", "z.weight"], (2, 3)))
    port = ck.infer(source, structs(dict.fromkeys(["x.kernel", "y.kernel", "yy.kernel"], (3, 2))))
    with pytest.raises(tk.TreeError, match=r"an option for each|no option|contradict"):
        port.answer(answers)


def test_the_command_takes_answers_and_rules(tmp_path, monkeypatch, capsys):
    source, target, _ = undecided(2)
    monkeypatch.chdir(tmp_path)
    ck.save("source.npz", source)
    ck.save("right.npz", target)
    ck.save("fresh.npz", weights({name: x.shape for name, x in target.items()}, 1))
    hint = Rule("j.weight", "y.kernel", rearrange="o i -> i o")
    (tmp_path / "hint.toml").write_text(Rules([hint]).to_toml())
    for flags, statuses in [
        ([], (1, 2)),
        (["--answer", "0,1"], (0, 1)),
        (["--answer", "1, 1"], (0, 0)),
        (["--rules", "hint.toml", "--answer", "1"], (0, 0)),
    ]:
        status = main(["infer", "source.npz", "fresh.npz", *flags])
        (tmp_path / "r.toml").write_text(capsys.readouterr().out)
        assert (status, main(["diff", "source.npz", "right.npz", "--rules", "r.toml"])) == statuses
        capsys.readouterr()
    assert main(["infer", "source.npz", "fresh.npz", "--answer", "gate"]) == 2


def densenet(spell):
    """DenseNet-121 as torchvision names it, narrowed, and its tensors as a linen model has them."""
    layers, width = [("conv0", (8, 3, 7, 7)), ("norm0", (8,))], 8
    for block, depth in enumerate([6, 12, 24, 16], 1):
        for layer in range(1, depth + 1):
            shapes = [(width,), (16, width, 1, 1), (16,), (4, 16, 3, 3)]
            names = [f"denseblock{block}.denselayer{layer}.{x}" for x in ("norm1", "conv1")]
            layers += zip(names + [name[:-1] + "2" for name in names], shapes)
            width += 4
        if block < 4:
            layers += [(f"transition{block}.norm", (width,))]
            layers += [(f"transition{block}.conv", (width // 2, width, 1, 1))]
            width //= 2
    layers.append(("norm5", (width,)))
    rng, source, target = np.random.default_rng(0), {}, {}
    for (name, shape), module in zip(layers, spell([name for name, _ in layers])):
        roles = {"weight": "params.{}.kernel"}
        if len(shape) == 1:
            roles = {"weight": "params.{}.scale", "bias": "params.{}.bias"}
            roles |= {f"running_{x}": f"batch_stats.{{}}.{x}" for x in ("mean", "var")}
        for role, text in roles.items():
            x = source[f"features.{name}.{role}"] = rng.random(shape, np.float32)
            target[text.format(module)] = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
        if len(shape) == 1:
            source[f"features.{name}.num_batches_tracked"] = np.zeros((), np.int64)
    source |= weights({"classifier.weight": (10, width), "classifier.bias": (10,)})
    target["params.Dense_0.kernel"] = source["classifier.weight"].T
    target["params.Dense_0.bias"] = source["classifier.bias"]
    return source, dict(sorted(target.items()))


def in_modules(names):
    kinds = {"denseblock": "DenseBlock", "denselayer": "DenseLayer", "transition": "Transition"}
    kinds |= {"norm": "BatchNorm", "conv": "Conv"}
    for name in names:
        name = {"norm0": "norm1", "conv0": "conv1", "norm5": "norm2"}.get(name, name)
        yield re.sub(r"([a-z]+)(\d*)", lambda m: f"{kinds[m[1]]}_{int(m[2] or 1) - 1}", name)


def straight_through(names):
    counts = collections.Counter()
    for name in names:
        kind = "Conv" if "conv" in name else "BatchNorm"
        yield f"{kind}_{counts[kind]}"
        counts[kind] += 1


def dense_layers(source, target, **steps):
    """Two rules for each block, where linen numbers them straight through."""
    for block, start in enumerate([1, 14, 39, 88], 1):
        for k in (1, 2):
            name = f"features.denseblock{block}.denselayer{{n}}.{source.replace('#', str(k))}"
            yield Rule(name, target.replace("#", f"{{2*n{start + k - 3:+}}}"), **steps)


THEIRS, OURS = "features.denseblock{b}.denselayer{n}", "DenseBlock_{b-1}.DenseLayer_{n-1}"
DENSENET_HINTS = {
    "the norms' scales": (
        in_modules,
        [
            Rule(f"{THEIRS}.norm{{k}}.weight", f"params.{OURS}.BatchNorm_{{k-1}}.scale"),
            Rule("features.norm5.weight", "params.BatchNorm_1.scale"),
        ],
    ),
    "modules": (
        in_modules,
        [
            Rule(f"{THEIRS}.norm{{k}}.{{p}}", f"{OURS}.BatchNorm_{{k-1}}.{{p}}"),
            Rule(f"{THEIRS}.conv{{k}}.{{p}}", f"{OURS}.Conv_{{k-1}}.{{p}}"),
        ],
    ),
    "weights, numbered straight through": (
        straight_through,
        [
            *dense_layers("norm#.weight", "params.BatchNorm_#.scale"),
            *dense_layers("conv#.weight", "params.Conv_#.kernel", rearrange="o i h w -> h w i o"),
            Rule("features.norm5.weight", "params.BatchNorm_120.scale"),
        ],
    ),
    "modules, numbered straight through": (
        straight_through,
        [
            *dense_layers("norm#.{p}", "BatchNorm_#.{p}"),
            *dense_layers("conv#.{p}", "Conv_#.{p}"),
            Rule("features.norm5.{p}", "BatchNorm_120.{p}"),
        ],
    ),
}


@pytest.mark.parametrize("case", DENSENET_HINTS)
def test_a_few_hints_settle_a_densenet(case):
    spell, hints = DENSENET_HINTS[case]
    source, target = densenet(spell)
    assert len(target) == 606
    port = ck.infer(source, structs(target), rules=hints)
    assert (port.doubts, port.missing) == ([], [])
    assert set(port.unused) == {name for name in source if name.endswith("num_batches_tracked")}
    assert list(port.rules)[: len(hints)] == hints
    tk.assert_same(ck.load(source, target, port.rules), target)


def gated():
    shapes = {f"{x}__weight": (6, 4) for x in ("gate", "up")} | {
        "gate__bias": (6,),
        "up__bias": (6,),
    }
    source = weights(blocks(2, **shapes))
    names = {"up": "Dense_0", "gate": "Dense_1", "weight": "kernel", "h": "Block"}
    return source, {
        re.sub("[a-z]+", lambda m: names.get(m[0], m[0]), k): x.T for k, x in source.items()
    }


@pytest.mark.parametrize("evidence", ["shapes only", "shapes", "values", "score"])
def test_a_hint_for_one_weight_settles_its_bias_and_the_other_layer(evidence):
    source, target = gated()
    assert ck.infer(source, structs(target)).doubts
    port = ck.infer(
        structs(source) if evidence == "shapes only" else source,
        target if evidence == "values" else structs(target),
        (lambda tree: sum(abs(tree[k] - x).sum() for k, x in target.items()))
        if evidence == "score"
        else None,
        rules=Rule("h.{n}.gate.weight", "Block.{n}.Dense_1.kernel", rearrange="o i -> i o"),
    )
    assert port.doubts == port.missing == port.unused == []
    tk.assert_same(ck.load(source, target, port.rules), target)


def test_hints_stand_against_the_names_and_may_compute_stack_or_drop():
    source = weights({"a.weight": (4, 3), "b.weight": (4, 3), "x": (5,), "y": (5,), "old": (7, 7)})
    source |= weights(blocks(2, w=(2,)), 1) | weights({"fc.weight": (2, 9)})
    hints = [
        Rule("a.weight", "b.weight"),
        Rule({"x": "x", "y": "y"}, "sum", compute="x + y"),
        Rule("h.{n}.w", "stack", stack="n"),
        Rule("old", drop=True),
    ]
    target = {"b.weight": source["a.weight"], "c.weight": source["b.weight"]}
    target |= {"sum": source["x"] + source["y"], "fc.kernel": source["fc.weight"].T}
    target["stack"] = np.stack([source["h.0.w"], source["h.1.w"]])
    with pytest.raises(tk.TreeError, match="both"):
        ck.infer(source, structs(target), rules=hints)
    port = ck.infer(source, structs(target), rules=[*hints, Rule("b.weight", "other.weight")])
    assert (port.doubts, port.missing, port.unused) == ([], [], ["old"])
    tk.assert_same(ck.load(source, target, port.rules), target)


def test_a_hint_that_forgets_to_transpose_leaves_a_square_matrix_in_doubt():
    source = weights({"up.weight": (6, 4), "mix.weight": (4, 4)})
    target = {name.replace("weight", "kernel"): x.T for name, x in source.items()}
    port = ck.infer(source, structs(target), rules=Rule("{x}.weight", "{x}.kernel"))
    assert doubted(port) == {"mix.kernel"}
    tk.assert_same(ck.load(source, target, port.answer([0]).rules), target)


def test_a_hint_that_reorders_a_weight_leaves_its_bias_in_doubt():
    source = weights({"fc.weight": (4, 3), "fc.bias": (4,)})
    hint = Rule("fc.weight", "fc.kernel", rearrange="(a b) i -> i (b a)", axes={"a": 2})
    port = ck.infer(source, structs({"fc.kernel": (3, 4), "fc.bias": (4,)}), rules=hint)
    assert doubted(port) == {"fc.bias"}


def test_bad_hints():
    source, target = gated()
    for hint, message in [
        (Rule("absent", "x"), "matches nothing"),
        (Rule("h.0.up.bias", "Block.0.Dense_0.kernel"), r"make it float32\[6\]"),
        (ck.infer(source, structs(target)).rules, "open doubt"),
    ]:
        with pytest.raises(tk.TreeError, match=message):
            ck.infer(source, structs(target), rules=hint)


def test_a_transposed_convolution_is_ported_and_goes_back():
    source = weights({"upconv.weight": (4, 6, 3, 2), "upconv.bias": (6,)})
    kernel = source["upconv.weight"].transpose(2, 3, 0, 1)[::-1, ::-1]
    target = {"ConvTranspose_0.kernel": kernel, "ConvTranspose_0.bias": source["upconv.bias"]}
    rules = ck.infer(source, target).rules
    tk.assert_same(ck.load(source, target, rules), target)
    tk.assert_same(ck.load(target, source, rules.inverse()), source)
