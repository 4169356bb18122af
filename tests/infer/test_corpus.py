"""The corpus, and the promise that no wrong tensor goes without a doubt."""

import collections
import random
import re

import pytest

from tests.infer.corpus import Model, Pair, pairs
from tests.infer.grading import grade

pytestmark = pytest.mark.any_jax

FAMILIES = collections.defaultdict(list)
for each in pairs():
    FAMILIES["twins" if each.alike else each.name.split(":")[0]].append(each)
BY_NAME = {pair.name: pair for pair in pairs()}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_shapes_are_right_or_in_doubt(family):
    step = 3 if family in ("mobilenet", "resnet50") else 1  # The benchmark has them all.
    grades = {pair.name: grade(pair, "shapes") for pair in FAMILIES[family][::step]}
    assert {name: each.silent for name, each in grades.items() if each.silent} == {}
    assert max(len(each.port.doubts) for each in grades.values()) <= 8
    # BigCode fuses its projections head by head, and no name says so.
    wrong = {name for name, each in grades.items() if each.wrong and "bigcode" not in name}
    # Nor does any name say where the odd norms of these come.
    assert wrong <= {"bert:haiku>linen", "convnext:torchvision>linen", "convnext:linen>torchvision"}


@pytest.mark.parametrize("evidence", ["distance", "all or nothing", "values"])
@pytest.mark.parametrize("name", ["gpt:bigcode>haiku", "gpt:nnx>bigcode", "gpt:bigcode>equinox"])
def test_more_evidence_mends_a_wrong_guess(name, evidence):
    assert grade(BY_NAME[name], "shapes").wrong
    assert not grade(BY_NAME[name], evidence).wrong


@pytest.mark.slow
def test_values_settle_everything():
    for pair in [pair for pair in pairs() if not pair.alike][::9]:
        found = grade(pair, "values")
        assert not found.wrong, pair.name
        assert [d for d in found.port.doubts if "do without" not in d.question] == [], pair.name


def disguised(model, seed):
    """The same model with some of its modules' words replaced by nonsense, and sorted."""
    rng = random.Random(seed)
    known = {"params", "batch_stats", "state", "mean_ema", "var_ema"}
    modules = {
        name: re.fullmatch(r"(.*?)(\.[^.]+(?:\.value)?)?", name).groups("") for name in model.leaves
    }
    words = {word for module, _ in modules.values() for word in re.findall(r"[^\W\d]+", module)}
    new = {
        word: "".join(rng.choices("jmxyz", k=6)) if rng.random() < 0.6 else word
        for word in sorted(words - known)
    }
    names = {
        name: re.sub(r"[^\W\d]+", lambda found: new.get(found[0], found[0]), module) + leaf
        for name, (module, leaf) in modules.items()
    }
    return Model(dict(sorted((names[name], leaf) for name, leaf in model.leaves.items())))


@pytest.mark.parametrize("seed", range(24))
def test_names_that_mean_nothing_give_doubts_and_not_wrong_guesses(seed):
    pair = random.Random(seed).choice([p for p in pairs() if not p.alike and "net" not in p.name])
    pair = Pair(*pair[:4], disguised(pair.target, seed))
    found = grade(pair, "shapes")
    assert found.silent == set(), pair.name
    assert len(found.port.doubts) <= 8
    assert not grade(pair, "values").wrong, pair.name


def renumbered(model, seed):
    """The same linen model, had each block made its layers in another order."""
    rng = random.Random(seed)
    made = re.compile(r"(?<=\.)([A-Z][A-Za-z]*)_([0-9]+)(?=\.)")

    def labels(name):
        """Each of linen's numbers inside a block, with the module that it is in."""
        path = "." + name.partition(".")[2]
        found = (m for m in made.finditer(path) if re.search("[0-9]", path[: m.start()]))
        return [(path[: m.start()] + m[1], int(m[2])) for m in found if "Block" not in m[1]]

    counts = collections.defaultdict(int)
    for name in model.leaves:
        for module, number in labels(name):
            counts[module] = max(counts[module], number + 1)
    orders = {}

    def renamed(name):
        collection, result = name.partition(".")[0], name
        for module, number in reversed(labels(name)):
            # A batch norm is made beside its convolution.
            kind = (module.rpartition(".")[2].replace("BatchNorm", "Conv"), counts[module])
            order = orders.setdefault(kind, rng.sample(range(kind[1]), kind[1]))
            start = collection + module
            result = result.replace(f"{start}_{number}.", f"{start}_{order[number]}.")
        return result

    return Model(dict(sorted((renamed(name), leaf) for name, leaf in model.leaves.items())))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["gpt:gpt2>linen", "translator:torch>linen"])
def test_layers_that_linen_made_in_another_order_are_in_doubt(name, seed):
    pair = BY_NAME[name]
    found = grade(Pair(*pair[:4], renumbered(pair.target, seed + 4)), "shapes")
    assert found.wrong
    assert found.silent == set()
