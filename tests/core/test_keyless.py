"""Classes that are registered without keys: children that are attributes go by their names."""

import collections
import inspect
import pickle
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.stored.classes import Gaussian
from tests.support import run_code
from tests.trees import Keyless

Moments = collections.namedtuple("Moments", ["mean", "count"])
jax.tree_util.register_pytree_node(
    Moments, lambda m: ((m.mean,), m.count), lambda count, children: Moments(*children, count)
)


@jax.tree_util.register_pytree_node_class
class Unordered:
    """Flattens in the order of a set, which changes with the process."""

    def __init__(self, n):
        self.loc, self.scale, self.unit, self.rank = np.float32([5 * n]), np.float32([n]), "m", 1

    def tree_flatten(self):
        own = vars(self)
        return [own[name] for name in {"loc", "scale"}], tuple(own[n] for n in {"unit", "rank"})

    @classmethod
    def tree_unflatten(cls, data, children):
        node = object.__new__(cls)
        vars(node).update([*zip({"loc", "scale"}, children), *zip({"unit", "rank"}, data)])
        return node


def test_names_come_from_where_a_child_is_and_not_from_its_value():
    same = np.ones(1)
    assert list(tk.to_flat(Gaussian(same, same))) == ["mean", "deviation"]
    assert list(tk.to_flat(Keyless([1], 1))) == ["0"]
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(Gaussian(1, 2))]
    assert [node.key_path for node in tk.walk(Gaussian(1, 2)) if node.is_leaf] == paths
    assert tk.ravel(Gaussian(1.0, 2.0))[0].tolist() == [1, 2]


def test_a_namedtuple_with_its_own_registration_is_rebuilt_by_it():
    tree = Moments(jnp.ones(2), 3)
    codec, (vector, layout) = pickle.loads(pickle.dumps((tk.Codec(tree), tk.ravel(tree))))
    for back in (
        codec.decode(codec.encode(tree)),
        layout.unravel(vector),
        tk.from_builtins(tk.to_builtins(tree), tree),
        tk.unstack(tk.stack([tree, tree]))[0],
    ):
        assert (type(back), back.mean.tolist(), back.count) == (Moments, [1, 1], 3)
    assert not tk.check(tree)


def test_names_by_position_still_load():
    like = {"prior": Gaussian(np.zeros(1, np.float32), np.zeros(1, np.float32))}
    mean, deviation = np.float32([5]), np.float32([1])
    for back in (
        tk.from_flat({"prior.0": mean, "prior.1": deviation}, like),
        tk.from_builtins({"prior": (mean, deviation)}, like),
        tk.Codec(like).decode({"prior": (mean, deviation)}),
    ):
        assert vars(back["prior"]) == {"mean": 5, "deviation": 1}


@pytest.mark.slow
def test_an_order_that_changes_with_the_process_swaps_nothing(tmp_path):
    # Importing this module would bring Flax and Equinox too.
    start = "import pickle, jax, numpy as np, treekit as tk\n" + inspect.getsource(Unordered)
    start += "print(Unordered(1).tree_flatten())"
    write = """
        tree = Unordered(1)
        tk.checkpoint.save("m.npz", tree)
        codec = tk.Codec(tree)
        pickle.dump((codec, codec.encode(tree), *tk.ravel(tree)), open("m.pickle", "wb"))
    """
    read = """
        codec, wire, vector, layout = pickle.load(open("m.pickle", "rb"))
        for back in (
            tk.checkpoint.load("m.npz", Unordered(2)),
            codec.decode(wire),
            tk.Codec(Unordered(2)).decode(codec.encode(Unordered(1))),
            layout.unravel(vector),
        ):
            assert vars(back) == vars(Unordered(1)), vars(back)
        assert (layout.ravel(Unordered(1)) == vector).all()
    """
    first, second = (
        run_code(start + textwrap.dedent(code), cwd=tmp_path, PYTHONHASHSEED=seed)
        for code, seed in ((write, "3"), (read, "6"))
    )
    assert first != second
