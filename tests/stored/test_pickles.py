"""Pickles of every version keep loading, and new ones name no private class but their own."""

import pathlib
import pickle
import pickletools

import numpy as np
import pytest

import treekit as tk
from tests.stored import classes, pickled
from tests.support import JAX_VERSION, run_code
from tests.trees import contents

pytestmark = pytest.mark.standard_promotion
FOLDER = pathlib.Path(__file__).parent
FILES = sorted(FOLDER.glob("v*.pickle"))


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


def test_a_byte_buffer_of_0_2_0_still_means_its_tree(load):
    buffer = np.fromfile(FOLDER / "bytes-0.2.0.bin", np.uint8)
    assert contents(load("bytes").unravel(buffer)) == contents(pickled.keyed_tree())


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


@pytest.fixture
def old():
    stored = pickle.loads((FOLDER / "classes-0.2.0.pickle").read_bytes())
    return lambda name: pickle.loads(stored[name])


def test_every_public_class_loads(old):
    assert (old("error").path, str(old("loss warning"))) == (("a",), "a: lost.")
    assert isinstance(old("recompile warning"), tk.RecompileWarning)
    assert [[each.path for each in old(name)] for name in ("diff", "check")] == [[("a",)]] * 2
    source = {"a.qk": np.float32([[1], [2]])}
    assert tk.checkpoint.load(source, rules=[old("rule")])["a.k"] == 2
    assert tk.checkpoint.load(source, rules=old("passes"))["b"] == 2
    theirs = {"fc.weight": np.ones((3, 2)), "fc.bias": np.ones(3)}
    assert tk.checkpoint.load(theirs, rules=old("port").rules)["fc.kernel"].shape == (2, 3)


def test_children_that_were_stored_by_position_load(old):
    tree, like = classes.positions(), classes.positions(2.0)
    codec, layout = old("codec of positions"), old("layout of positions")
    assert contents(codec.encode(tree)) == contents(old("wire of positions"))
    assert layout.ravel(tree).tolist() == tk.ravel(tree)[0].tolist() == [5, 0.5, 1]
    for back in (
        tk.checkpoint.load(FOLDER / "positions-0.2.0.safetensors", like),
        codec.decode(old("wire of positions")),
        tk.Codec(like).decode(old("wire of positions")),
        layout.unravel(np.float32([5, 0.5, 1])),
    ):
        assert vars(back["prior"]) == {"mean": 5, "deviation": 0.5}


def test_an_attribute_that_was_taken_for_static_data_loads(old):
    tree, codec, layout = classes.counted(), old("codec of a counter"), old("layout of a counter")
    for back in (
        tk.checkpoint.load(FOLDER / "counter-0.2.0.safetensors", tree),
        codec.decode(codec.encode(tree)),
        layout.unravel(layout.ravel(tree)),
    ):
        assert (back.w.tolist(), back.step) == ([1, 2], 0)


def test_version_3_loads_on_every_jax_with_its_keys_names_attributes_and_ties():
    stored, tree = pickle.loads((FOLDER / "v3.pickle").read_bytes()), pickled.newer_tree()
    assert b"jax._src" not in stored["newer codec"] + stored["newer layout"]
    codec, layout = pickle.loads(stored["newer codec"]), pickle.loads(stored["newer layout"])
    assert list(codec.spec["prior"]) == ["deviation", "mean"]
    for back in (codec.decode(codec.encode(tree)), layout.unravel(layout.ravel(tree))):
        assert contents(back["key"]) == contents(tree["key"])
        assert (back["prior"].mean, back["tied"][0].step) == (5, 500)
        assert back["tied"][0] is back["tied"][1]


@pytest.mark.skipif(JAX_VERSION != (0, 4, 34), reason="0.2.0 pickled a key's dtype as its JAX did")
def test_a_key_that_version_2_pickled_loads(old):
    tree, codec, layout = classes.keyed(), old("codec of a key"), old("layout of a key")
    assert contents(codec.decode(codec.encode(tree))) == contents(tree)
    assert contents(layout.unravel(layout.ravel(tree))) == contents(tree)
