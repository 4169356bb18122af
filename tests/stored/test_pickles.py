"""Pickles of every version keep loading, and new ones name no private class but their own."""

import pathlib
import pickle
import pickletools

import numpy as np
import pytest

import treekit as tk
from tests.stored import pickled
from tests.support import JAX_VERSION, run_code
from tests.trees import contents

pytestmark = pytest.mark.standard_promotion
FILES = sorted(pathlib.Path(__file__).parent.glob("v*.pickle"))


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def load(request):
    stored = pickle.loads(request.param.read_bytes())
    return lambda name: pickle.loads(stored[name])


def test_layouts_are_as_if_made_today(load):
    fresh = pickled.objects()
    for name in ("layout", "picked", "bytes", "numpy"):
        layout = load(name)
        assert layout == fresh[name] == pickle.loads(pickle.dumps(layout))
        vector, rest = (np.arange(layout.size) % 2).astype(layout.dtype), pickled.tree()
        trees = [each.unravel(vector, rest=rest) for each in (layout, fresh[name])]
        assert contents(trees[0]) == contents(trees[1])


def test_a_codec_is_as_if_made_today(load, request):
    if "v1" in request.node.name and JAX_VERSION != (0, 4, 34):
        pytest.skip("version 1 holds a treedef, which only the JAX that wrote it can read")
    tree = pickled.tree(abs)
    codec, fresh = load("codec"), tk.Codec(tree)
    assert contents(codec.encode(tree)) == contents(fresh.encode(tree))
    assert contents(codec.decode(fresh.encode(tree))) == contents(fresh.decode(fresh.encode(tree)))


def test_the_smaller_things_load(load):
    assert (load("record").weights, str(load("path"))) == (1, "a.0")
    assert [(d.path, d.kind, d.right) for d in load("differences")] == [(("a",), "value", 2)]
    assert str(load("differences")[0]) == str(pickled.objects()["differences"][0])
    assert [problem.path for problem in load("problems")] == [("a",)]
    assert [row.tolist() for row in load("ragged").to_rows()] == [[0], [1, 2]]
    ported = tk.checkpoint.load({"fc.0.weight": np.ones((3, 2))}, rules=load("rules"))
    assert tk.get(ported, "dense.0.kernel").shape == (2, 3)


def test_an_old_pickle_loads_before_treekit_is_imported():
    code = "import pickle, sys; print(pickle.loads(pickle.load(open(sys.argv[1], 'rb'))['bytes']))"
    assert run_code(code, FILES[0]).strip() == "Layout(2 leaves as uint8[14])"


@pytest.mark.parametrize("name", ["layout", "codec"])
def test_a_pickle_has_a_version_and_names_one_module(name):
    thing = pickled.objects()[name]
    texts = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(thing))}
    assert {text for text in texts if text.startswith("treekit")} == {type(thing).__module__}
    with pytest.raises(tk.TreeError, match="Upgrade treekit"):
        object.__new__(type(thing)).__setstate__(thing.__getstate__() | {"version": 99})
