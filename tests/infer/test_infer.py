"""`infer` on small models that are made to trap it, its result, and the command."""

import json
import math

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.infer.corpus import pairs
from tests.infer.grading import filled, first_guess
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry

BY_NAME = {pair.name: pair for pair in pairs()}


def weights(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def structs(tree):
    return {n: jax.ShapeDtypeStruct(getattr(x, "shape", x), np.float32) for n, x in tree.items()}


def doubted(port):
    return {name for doubt in port.doubts for name in doubt.names}


def assert_ports(source, port, target):
    tk.assert_same(ck.load(source, target, first_guess(port), cast=True), target)


def blocks(depth, **layers):
    return {f"h.{n}.{k.replace('__', '.')}": v for n in range(depth) for k, v in layers.items()}


def test_a_square_matrix_follows_the_others_of_its_kind():
    """GPT-2's `weight`s have their inputs first, which only those that aren't square show."""
    source = weights(
        blocks(2, up__weight=(4, 8), up__bias=(8,), mix__weight=(4, 4), mix__bias=(4,))
    )
    target = {name.replace("weight", "kernel"): x for name, x in source.items()}
    port = ck.infer(source, structs(target))
    assert port.doubts == []
    assert_ports(source, port, target)


def test_square_matrices_alone_are_in_doubt():
    source = weights(blocks(3, weight=(4, 4)))
    target = {name.replace("weight", "kernel"): x.T for name, x in source.items()}
    port = ck.infer(source, structs(target))
    [doubt] = port.doubts
    assert (doubt.names, len(doubt.options)) == (list(target), 2)
    assert_ports(source, port, target)


def _in_blocks(theirs, ours, names):
    return {f"{theirs}.{n}.{a}": f"{ours}.{n}.{b}" for n in range(2) for a, b in names.items()}


GATED = {"w1.weight": "w2.weight", "w3.weight": "w1.weight"}
TRAPS = {
    "numbers that skip": (_in_blocks("layers", "h", GATED), (6, 4), (0, 1)),
    "numbers that skip, in namesakes": (_in_blocks("h", "h", GATED), (6, 4), (0, 1)),
    "the outer convolution is made first": (
        _in_blocks("layers", "h", {f"conv{n}.weight": f"Conv_{2 - n}.kernel" for n in (1, 2)}),
        (4, 4, 3, 3),
        (2, 3, 1, 0),
    ),
    "the outer of two layers is made first": (
        {f"fc{n}.weight": f"Dense_{2 - n}.kernel" for n in (1, 2)},
        (6, 4),
        (1, 0),
    ),
    "three layers in another order": (
        {f"fc{n + 1}.weight": f"Dense_{(n + 1) % 3}.kernel" for n in range(3)},
        (6, 4),
        (1, 0),
    ),
    "a short list against linen's numbers": (
        {f"net.{2 * n}.weight": f"Dense_{k}.kernel" for n, k in enumerate([0, 2, 1, 3])},
        (6, 4),
        (1, 0),
    ),
    "Haiku's numbers against linen's": (
        {f"attn/linear{x}.w": f"Dense_{k}.kernel" for x, k in [("", 2), ("_1", 0), ("_2", 1)]},
        (6, 4),
        (0, 1),
    ),
    "linen's numbers in two classes": (
        _in_blocks(
            "layers", "h", {f"Dense_{n}.kernel": f"Mix_0.Dense_{2 - n}.kernel" for n in range(3)}
        ),
        (6, 4),
        (0, 1),
    ),
    "three convolutions": (
        _in_blocks(
            "layers", "h", {f"conv{n + 1}.weight": f"Conv_{2 - n}.kernel" for n in range(3)}
        ),
        (4, 8, 3, 3),
        (2, 3, 1, 0),
    ),
    "two norms": (
        _in_blocks("layers", "h", {f"ln_{n}.weight": f"LayerNorm_{2 - n}.scale" for n in (1, 2)}),
        (4,),
        (0,),
    ),
    "modules within a block": (
        _in_blocks("layers", "h", {f"ff{n}.up.weight": f"MLP_{2 - n}.up.kernel" for n in (1, 2)}),
        (6, 4),
        (1, 0),
    ),
    "branches": (
        {f"branch{n + 1}.up.weight": f"Tower_{(n + 1) % 3}.up.kernel" for n in range(3)},
        (6, 4),
        (1, 0),
    ),
    "a convolution with its outputs before its inputs": (
        _in_blocks("layers", "h", {"conv.weight": "conv.kernel"}),
        (4, 4, 3, 3),
        (2, 3, 0, 1),
    ),
    "a kernel with its outputs first": (
        _in_blocks("layers", "h", {"mix.kernel": "fc.kernel"}),
        (4, 4),
        (1, 0),
    ),
    "a table as a kernel": ({"tokens.weight": "Dense_0.kernel"}, (4, 4), (0, 1)),
    "a way up that is numbered by level": (
        {f"up.{n}.conv.weight": f"Up_{2 - n}.Conv_0.kernel" for n in range(3)},
        (4, 8, 3, 3),
        (2, 3, 1, 0),
    ),
    "a weight with its inputs first": (
        {f"net.{2 * n}.weight": f"stack.{n}.weight" for n in range(3)},
        (4, 4),
        (1, 0),
    ),
    "a bare matrix": (_in_blocks("layers", "h", {"mix": "mix"}), (4, 4), (1, 0)),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_names_that_only_seem_to_agree_are_in_doubt(trap):
    names, shape, order = TRAPS[trap]
    source = weights(dict.fromkeys(names, shape))
    target = {ours: source[theirs].transpose(order) for theirs, ours in names.items()}
    assert doubted(ck.infer(source, structs(target))) == set(target)

    def score(tree):
        return sum(abs(tree[name] - right).sum() for name, right in target.items())

    port = ck.infer(source, structs(target), score)
    assert port.doubts == []
    assert_ports(source, port, target)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("layers.{}.fc", "h.{}.mix"),
        ("layers.{}.fc", "Block_{}.Dense_0"),
        ("layers.{}.fc", "Residual_{}.Dense_0"),
        ("layers.{}.fc", "Dense_{}"),
        ("net.{}", "layers_{}"),
        ("net.fc{}", "fc{}"),
        ("h.0.experts.{}.up", "Block_0.Expert_{}.Dense_0"),
    ],
)
def test_numbers_that_plainly_correspond_are_no_doubt(theirs, ours):
    source = weights({f"{theirs.format(n)}.weight": (6, 4) for n in range(3)})
    target = {f"{ours.format(n)}.kernel": x.T for n, x in enumerate(source.values())}
    port = ck.infer(source, structs(target))
    assert port.doubts == []
    assert_ports(source, port, target)


# The source's shapes, and the target's tensors that only seem to follow from them.
UNSEEN = {
    "a parameter that is no layer's weight": (
        {"mix_weight": (4, 4), "head.weight": (7, 4)},
        {"Dense_0.kernel": (4, 4)},
        {"head.kernel": (4, 7)},
    ),
    "mirrored matrices that cross": (
        blocks(2, fc1__weight=(4, 8), fc2__weight=(8, 4), mix__weight=(4, 4)),
        blocks(2, Dense_0__kernel=(4, 8), Dense_1__kernel=(8, 4), mix__kernel=(4, 4)),
        {},
    ),
    "heads before the inputs": (
        {"attn.v.weight": (8, 8), "head.weight": (7, 8)},
        {"attn.value.kernel": (2, 4, 8)},
        {"head.kernel": (8, 7)},
    ),
    "a flattened map as wide as a convolution": (
        {"conv1.weight": (64, 3, 3, 3), "conv2.weight": (16, 64, 3, 3), "fc.weight": (7, 64)},
        {"Dense_0.kernel": (64, 7)},
        {"Conv_0.kernel": (3, 3, 3, 64), "Conv_1.kernel": (3, 3, 64, 16)},
    ),
    "a recurrent cell's gates": (
        {"cell.weight_ih": (12, 5), "cell.weight_hh": (12, 4)},
        {"gru.w_i": (5, 12), "gru.w_h": (4, 12)},
        {},
    ),
    "a fusion that neither model names": (
        {"mlp.fc1.weight": (24, 4), "mlp.fc2.weight": (4, 12)},
        {"Dense_0.kernel": (4, 24)},
        {"Dense_1.kernel": (12, 4)},
    ),
    "a stack as deep as it is wide": (blocks(4, norm__weight=(4,)), {"norm.scale": (4, 4)}, {}),
}


@pytest.mark.parametrize("case", UNSEEN)
def test_what_only_a_convention_suggests_is_in_doubt(case):
    source, unsure, sure = UNSEEN[case]
    port = ck.infer(structs(source), structs(unsure | sure))
    assert (doubted(port), port.missing) == (set(unsure), [])


def test_a_score_finds_one_order_for_every_attention():
    source, target = {}, {}
    for seed, module in enumerate(["enc.{}.attn", "dec.{}.attn", "dec.{}.cross_attn"] * 2):
        module = module.format(seed // 3)
        for number, (part, x) in enumerate(weights(dict.fromkeys("kvqo", (6, 4)), seed).items()):
            source[f"{module}.{part}.weight"] = x
            target[f"{module}.Dense_{number}.kernel"] = x.T
    port = ck.infer(source, structs(target), lambda x: bool(tk.diff(jax.device_get(x), target)))
    assert port.doubts == []
    assert_ports(source, port, target)


def test_like_layers_go_with_their_neighbours():
    source = weights(
        {
            f"{x}.{k}.weight": s
            for x, n in [("a", 3), ("b", 5)]
            for k, s in enumerate([(4, n), (4, 4)])
        }
    )
    target = {
        f"{ours}.{k}.kernel": source[f"{theirs}.{k}.weight"].T
        for theirs, ours in ["ay", "bx"]
        for k in (0, 1)
    }
    assert_ports(source, ck.infer(source, structs(target)), target)


def test_an_lstms_gates_are_found_by_their_letters():
    source = weights({"weight_ih": (20, 5), "weight_hh": (20, 5), "head.weight": (3, 5)})
    target = {"head.kernel": source["head.weight"].T}
    for side in "ih":
        parts = np.split(source[f"weight_{side}h"].T, 4, axis=1)
        target |= {f"cell.{side}{gate}.kernel": part for gate, part in zip("ifgo", parts)}
    assert_ports(source, ck.infer(source, structs(target)), target)


def test_the_same_model_needs_no_rules(tmp_path):
    model = BY_NAME["gpt:opt>equinox"].target
    port = ck.infer(model.shapes(), model.shapes())
    assert (len(port.rules), port.doubts, port.missing, port.unused) == (0, [], [], [])
    (tmp_path / "rules.toml").write_text(str(port))
    assert ck.Rules.from_file(tmp_path / "rules.toml") == port.rules


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("resnet18:timm>linen", "gpt:opt>linen"),
        ("vit:transformers>linen", "llama:llama>scanned"),
        ("llama:llama>nnx", "gpt:opt>haiku"),
        ("cnn:torch>linen", "vit:transformers>nnx"),
    ],
)
def test_unrelated_models_give_no_confident_port(source, target):
    source, like = BY_NAME[source].source.shapes(), BY_NAME[target].target.shapes()
    port = ck.infer(source, like)
    assert port.missing
    assert port.unused
    assert set(like) - set(port.missing) <= doubted(port)
    assert 0 < len(port.doubts) <= 8


def test_dropping_a_weight_is_a_doubt_and_dropping_a_buffer_is_not():
    like = structs({"fc.kernel": (3, 4)})
    source = weights({"fc.weight": (4, 3), "attn.bias": (1, 1, 5, 5), "rotary.inv_freq": (2,)})
    source["position_ids"] = np.arange(5)
    port = ck.infer(source, like)
    assert (port.doubts, sorted(port.unused)) == ([], sorted(set(source) - {"fc.weight"}))
    [doubt] = ck.infer(source | weights({"pooler.weight": (7, 7)}), like).doubts
    assert "pooler.weight" in doubt.question


def test_dropping_a_tied_weight_is_no_doubt_if_it_is_the_same_array():
    table, like = np.ones((9, 4), np.float32), structs({"embed.embedding": (9, 4)})
    port = ck.infer({"wte.weight": table, "lm_head.weight": table}, like)
    assert (port.doubts, port.unused) == ([], ["lm_head.weight"])
    assert ck.infer({"wte.weight": table, "lm_head.weight": table + 0}, like).doubts


def test_two_copies_of_a_model_are_told_apart_or_in_doubt():
    own = weights({"body.fc.weight": (4, 3), "body.out.weight": (2, 4)})
    average = weights({f"ema.{name}": x.shape for name, x in own.items()}, seed=1)
    target = {name.replace("weight", "kernel"): x.T for name, x in own.items()}
    port = ck.infer(own | average, structs(target))
    assert_ports(own | average, port, target)
    assert doubted(port) == set()
    both = {f"model.{name}": x for name, x in own.items()} | average
    assert doubted(ck.infer(both, structs(target))) == set(target)


def test_which_layers_a_shallower_model_takes_is_a_doubt():
    source = weights(blocks(4, fc__weight=(5, 3)))
    like = structs({f"Block_{n}.Dense_0.kernel": (3, 5) for n in range(2)})
    port = ck.infer(source, like)
    assert port.unused == ["h.2.fc.weight", "h.3.fc.weight"]
    assert doubted(port) == set(like)


def test_a_block_that_lacks_its_first_norm():
    source = weights(blocks(3, attn_norm__weight=(4,), mlp_norm__weight=(4,)))
    del source["h.0.attn_norm.weight"]
    target = {"Block_0.Norm_0.scale": source["h.0.mlp_norm.weight"]}
    for n in (1, 2):
        for k, name in enumerate(["attn", "mlp"]):
            target[f"Block_{n}.Norm_{k}.scale"] = source[f"h.{n}.{name}_norm.weight"]
    assert_ports(source, ck.infer(source, structs(target)), target)


def test_blocks_that_are_numbered_backwards_are_in_doubt():
    widths = [3, 5, 5, 7]
    source = weights({f"up.{n}.fc.weight": (width, 2) for n, width in enumerate(widths)})
    target = {f"Stage_{3 - n}.fc.kernel": source[f"up.{n}.fc.weight"].T for n in range(4)}
    assert doubted(ck.infer(source, structs(target))) == {f"Stage_{n}.fc.kernel" for n in (1, 2)}


@pytest.mark.parametrize("name", ["mobilenet:torchvision>timm", "convnext:linen>timm"])
def test_stages_are_renumbered_once_and_not_for_each_layer(name):
    pair = BY_NAME[name]
    assert len(ck.infer(pair.source.shapes(), pair.target.shapes()).rules) < 30


def test_the_number_of_rules_does_not_grow_with_depth():
    def count(depth):
        source = structs(blocks(depth, ln_1__weight=(4,), ln_2__weight=(4,), fc__weight=(6, 4)))
        like = {f"RMSNorm_{k}.scale": (4,) for k in range(2 * depth)}
        like |= {f"Dense_{n}.kernel": (4, 6) for n in range(depth)}
        return len(ck.infer(source, structs(like)).rules)

    assert count(4) == count(700) == 3


@pytest.mark.parametrize("name", ["vit:timm>linen", "llama:phi3>second_axis", "resnet18:timm>nnx"])
def test_the_printed_port_is_its_rule_file_and_has_an_inverse(name, tmp_path):
    source, like = filled(BY_NAME[name].source), BY_NAME[name].target.shapes()
    port = ck.infer(source, like)
    (tmp_path / "rules.toml").write_text(str(port))
    assert ck.Rules.from_file(tmp_path / "rules.toml") == port.rules
    kept = {name: x for name, x in source.items() if name not in port.unused}
    there = ck.load(source, like, first_guess(port))
    tk.assert_same(ck.load(there, kept, first_guess(port).inverse(skip_drops=True)), kept)


def test_a_name_cannot_break_out_of_a_comment(tmp_path):
    name = 'x\n[[rule]]\nsource = "a"\x1b[2J'
    port = ck.infer(weights({name: (3,), "a": (2,)}), structs({"a": (2,), f"{name}!": (5,)}))
    assert "\x1b" not in str(port)
    (tmp_path / "rules.toml").write_text(str(port))
    assert ck.Rules.from_file(tmp_path / "rules.toml") == port.rules


def test_shapes_read_no_tensor():
    def refuse():
        raise AssertionError("read")

    pair = BY_NAME["gpt:opt>nnx"]
    entries = {
        name: Entry(lazy.Derived(x.shape, x.dtype, refuse))
        for name, x in pair.source.shapes().items()
    }
    assert not ck.infer(Checkpoint(entries), pair.target.shapes()).missing


def test_unrelated_values_are_ignored():
    pair = BY_NAME["llama:llama>equinox"]
    source, shapes = filled(pair.source), pair.target.shapes()
    fresh = type(shapes)(weights({name: x.shape for name, x in shapes.items()}))
    assert ck.infer(source, fresh) == ck.infer(source, shapes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", ["gpt:bigcode>haiku", "gpt:opt>nnx", "resnet18:timm>flat"])
def test_values_cope_with_rounding_and_with_zeros(name, dtype):
    pair = BY_NAME[name]
    source, target = filled(pair.source, constants=True), filled(pair.target, dtype, constants=True)
    port = ck.infer(source, target)
    assert port.doubts == []
    # The same rules are right for weights whose biases aren't zero.
    assert_ports(filled(pair.source), port, filled(pair.target))


def test_values_cannot_tell_two_tensors_of_ones_apart():
    source = weights({"fc.weight": (4, 3)}) | {f"{x}.weight": np.ones(4, np.float32) for x in "ab"}
    target = {
        "y.scale": source["a.weight"],
        "z.scale": source["b.weight"],
        "w": source["fc.weight"],
    }
    port = ck.infer(source, target)
    assert_ports(source, port, target)
    assert doubted(port) == {"y.scale", "z.scale"}


def test_a_tensor_whose_values_differ_is_a_doubt():
    source = weights({"a.weight": (4, 3), "b.weight": (5, 4), "norm.weight": (5,)})
    target = {"a.kernel": source["a.weight"].T, "b.kernel": source["b.weight"].T}
    port = ck.infer(source, target | {"norm.scale": source["norm.weight"] - 1})
    assert doubted(port) == {"norm.scale"}


@st.composite
def rearranged(draw):
    """A source, and its tensors under other names: permuted, shuffled, cut, joined or stacked."""
    source, target = {}, {}
    names = iter(draw(st.permutations([a + b for a in "jmxz" for b in "jmxyzlnr"])))
    for seed in range(draw(st.integers(1, 3))):
        shape = tuple(draw(st.lists(st.sampled_from([3, 4, 8]), min_size=2, max_size=3)))
        [x] = weights({"": shape}, seed).values()
        kind = draw(st.sampled_from(["permute", "shuffle", "cut", "stack"]))
        axis = draw(st.integers(0, x.ndim - 1))
        if kind == "permute":
            ours, theirs = [x], [x.transpose(draw(st.permutations(range(x.ndim))))]
        elif kind == "shuffle":
            x = weights({"": (5, 24)}, seed)[""]
            ours, theirs = [x], [x.reshape(5, 3, 2, 4).swapaxes(2, 3).reshape(5, 24).T]
        else:
            parts = [x, x + 10, x + 20][: draw(st.integers(2, 3))]
            whole = np.concatenate(parts, axis) if kind == "cut" else np.stack(parts, axis % 2)
            ours, theirs = draw(st.permutations([[whole], parts]))
        source |= {next(names): each for each in ours}
        target |= {next(names): each for each in theirs}
    return source, target | {"anchor": source.setdefault("start", np.arange(7, dtype=np.float32))}


@hypothesis.settings(max_examples=30)
@hypothesis.given(rearranged())
def test_values_find_any_rearrangement_whatever_the_names(models):
    source, target = models
    port = ck.infer(source, target)
    assert port.doubts == port.missing == port.unused == []
    assert_ports(source, port, target)


def undecided(count):
    """Pairs of layers, each pair of its own size, that the target has the other way round."""
    source = weights({f"{x}{'z' * n}.weight": (2, 3 + n) for n in range(count) for x in "jm"})
    names = {"j": "y", "m": "x"}
    target = {f"{names[k[0]]}{k[1:-7]}.kernel": x.T for k, x in source.items()}

    def wrong(tree):
        return sum(not np.array_equal(tree[name], x) for name, x in target.items())

    return source, target, wrong


def test_a_score_that_is_all_or_nothing():
    source, target, wrong = undecided(4)
    assert len(ck.infer(source, structs(target)).doubts) == 4
    port = ck.infer(source, structs(target), lambda tree: math.nan if wrong(tree) else 0.0)
    assert (port.doubts, port.score) == ([], 0)
    assert_ports(source, port, target)


def test_the_search_keeps_to_its_budget_and_its_doubts_stay_few():
    source, target, wrong = undecided(12)
    calls = []
    port = ck.infer(source, structs(target), lambda tree: calls.append(0) or min(1, wrong(tree)))
    assert 150 < len(calls) <= 200
    assert (len(port.doubts), doubted(port)) == (8, set(target))
    assert_ports(source, ck.infer(source, structs(target), wrong), target)


def test_a_doubt_that_the_score_cannot_see_stays():
    source, target, _ = undecided(2)

    def score(tree):
        return np.abs(tree["x.kernel"] - target["x.kernel"]).max()

    assert doubted(ck.infer(source, structs(target), score)) == {"xz.kernel", "yz.kernel"}


def test_a_score_settles_a_tie():
    source = weights({"wte.weight": (9, 4)})
    target = {"embed.embedding": source["wte.weight"], "head.kernel": source["wte.weight"].T}
    assert doubted(ck.infer(source, structs(target))) == {"head.kernel"}
    port = ck.infer(
        source, structs(target), lambda tree: len(tk.diff(jax.device_get(tree), target))
    )
    assert port.doubts == []
    assert_ports(source, port, target)


def test_bad_arguments():
    source = weights({"w": (2, 3)})
    for arguments, message in [
        ((source, source, 3), "not a function"),
        ((source, source, lambda tree: tree), "not one number"),
        ((structs(source), source, lambda tree: 0), "only shapes"),
        ((source, None), "expected a path or a tree"),
        (("absent.npz", source), "no such file"),
        (({"{w}": source["w"]}, source), "brace"),
    ]:
        with pytest.raises(tk.TreeError, match=message):
            ck.infer(*arguments)
    with pytest.raises(ZeroDivisionError):
        ck.infer(source, source, lambda tree: 1 / 0)


def test_odd_leaves():
    source = {"step": 3, "name": "a", "key": jax.random.key(1), "empty": np.zeros((0, 2), "f4")}
    source |= weights({"fc.weight": (3, 2), "t": ()})
    like = {
        "new": source | {"step": 0, "key": jax.random.key(2), "fc.weight": np.zeros((3, 2), "f4")}
    }
    for score in (None, lambda tree: 0.0):
        port = ck.infer(source, like, score)
        tk.assert_same(ck.load(source, like, first_guess(port)), {"new": source})
    assert ck.infer({}, {}).missing == []
    assert ck.infer({}, {"a": np.ones(2)}).missing == ["a"]
    assert len(ck.infer(np.ones((2, 3)), {"a": np.zeros((3, 2))}).rules) == 1


@pytest.mark.parametrize("shape", [(0, 2), (2, 0), (0, 1, 2)])
def test_empty_tensors_are_ported(shape):
    source = weights({"qkv.weight": shape, "conv.weight": (4, 2, 3, 3)})
    target = {"qkv.kernel": source["qkv.weight"].T}
    target["conv.kernel"] = source["conv.weight"].transpose(2, 3, 1, 0)
    assert_ports(source, ck.infer(source, structs(target)), target)


def test_the_command(tmp_path, capsys):
    source = weights({"fc1.weight": (4, 3), "fc2.weight": (4, 3)})
    same = {"b.kernel": source["fc1.weight"].T, "a.kernel": source["fc2.weight"].T}
    for name, tree in {
        "source": source,
        "same": same,
        "fresh": weights(dict.fromkeys(same, (3, 4)), 1),
    }.items():
        ck.save(tmp_path / f"{name}.npz", tree)
    source, same, fresh, rules = (
        str(tmp_path / x) for x in ("source.npz", "same.npz", "fresh.npz", "r.toml")
    )

    assert main(["infer", source, same]) == 0
    (tmp_path / "r.toml").write_text(capsys.readouterr().out)
    assert main(["diff", source, same, "--rules", rules]) == 0
    capsys.readouterr()

    assert main(["infer", source, fresh, "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["doubts"][0]["names"] == ["a.kernel", "b.kernel"]
    assert printed["missing"] == printed["unused"] == []
    assert printed["rules"].startswith("doubt_1 = ")
    assert main(["infer", source, str(tmp_path / "absent.npz")]) == 2


def test_two_fusions_into_stacked_layers_that_are_named_alike():
    source = weights(blocks(2, qkv__weight=(12, 4), gate_up__weight=(10, 4)))
    target = {}
    for fused, parts in {"qkv": "qkv", "gate_up": ["gate", "up"]}.items():
        stacked = np.stack([source[f"h.{n}.{fused}.weight"].T for n in range(2)])
        target |= {f"h.{x}.kernel": y for x, y in zip(parts, np.split(stacked, len(parts), 2))}
    assert_ports(source, ck.infer(source, target), target)


def test_quantised_weights_are_weights():
    source = {"fc.weight": np.arange(12, dtype=np.int8).reshape(4, 3)}
    target = {"Dense_0.kernel": source["fc.weight"].T}
    assert_ports(source, ck.infer(source, target), target)
    assert ck.infer(source, {}).doubts


@pytest.mark.parametrize(
    "fuse",
    [
        lambda parts: np.concatenate(parts, -1),
        lambda parts: np.stack(parts),
        lambda parts: np.stack([x.reshape(*x.shape[:-1], 2, 4) for x in parts], -3),
        lambda parts: np.concatenate([x.reshape(*x.shape[:-1], 2, 4) for x in parts], -1),
    ],
)
def test_the_shapes_that_fused_projections_have(fuse):
    apart = weights({f"{x}.{k}": s for x in "qkv" for k, s in [("weight", (8, 6)), ("bias", (8,))]})
    fused = {
        "qkv.kernel": fuse([apart[f"{x}.weight"].T for x in "qkv"]),
        "qkv.bias": fuse([apart[f"{x}.bias"] for x in "qkv"]),
    }
    for source, target in [(apart, fused), (fused, apart)]:
        port = ck.infer(source, structs(target))
        assert_ports(source, port, target)
        assert doubted(port) == set(target)


def test_a_list_in_which_only_some_items_are_stacks():
    source, target = weights({"stem.weight": (4, 3)}), {}
    target["net.0.fc.kernel"] = source["stem.weight"].T
    for stage, width in [(1, 4), (2, 8)]:  # Two norms of one stage are the size of the next's one.
        shapes = {"norm.scale": (width,), "fc.kernel": (width, 5)}
        for name, x in weights({k: (2, *shape) for k, shape in shapes.items()}, stage).items():
            target[f"net.{stage}.{name}"] = x
            source |= {f"stage{stage}.{n}.{name}": x[n] for n in range(2)}
    assert_ports(source, ck.infer(source, structs(target)), target)


def test_a_score_may_donate_the_model():
    random = np.random.default_rng(0)
    source = {f"{name}.weight": random.random((4, 3), np.float32) for name in "ab"}
    like = {f"{name}.kernel": jnp.zeros((3, 4)) for name in "xy"}

    def score(model):
        distance = sum(
            float(np.abs(np.asarray(model[f"{new}.kernel"]) - source[f"{old}.weight"].T).max())
            for old, new in ("bx", "ay")
        )
        for leaf in model.values():
            leaf.delete()
        return distance

    port = ck.infer(source, like, score)
    assert (port.doubts, port.score) == ([], 0)
