"""Real objects go through every entry point with no error or warning, and still work."""

import itertools
import pickle

import cloudpickle
import jax
import numpy as np
import pytest

import treekit as tk
from tests.libraries.objects import OBJECTS
from tests.support import require, run_code

pytestmark = [
    pytest.mark.standard_promotion,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # the libraries' own
    pytest.mark.filterwarnings("ignore:Brax System"),
]
C = tk.checkpoint
FILES = (f"file{number}" for number in itertools.count())


def saved(format, data, like):
    C.save(path := next(FILES), data, format)
    return C.load(path, like)


def through(codec, data):
    return codec.decode(codec.encode(data))


def ravelled(layout, data):
    return layout.unravel(layout.ravel(data))


def is_float(node):
    return type(node.value) is float or tk.is_inexact_array(node)


def repickled(value):
    return pickle.loads(cloudpickle.dumps(value))


ROUND_TRIPS = {
    "builtins": lambda data, like: tk.from_builtins(tk.to_builtins(data), like),
    "flat": lambda data, like: tk.from_flat(tk.to_flat(data), like),
    "replace": lambda data, like: tk.replace(like, tk.select(data, "**")),
    "update": lambda data, like: tk.update(data, "**", lambda leaf: leaf),
    "codec": lambda data, like: through(tk.Codec(like), data),
    "pickled codec": lambda data, like: through(repickled(tk.Codec(like)), data),
    "bytes": lambda data, like: ravelled(tk.ravel_bytes(like)[1], data),
    "pickled layout": lambda data, like: ravelled(repickled(tk.ravel_bytes(like)[1]), data),
    "ravel": lambda data, like: tk.Layout(like, where=is_float).unravel(
        tk.ravel(data, where=is_float)[0], rest=data
    ),
    "stack": lambda data, like: tk.unstack(tk.stack([like, data]))[1],
    "fuse": lambda data, like: tk.fuse(data).unfuse(),
    "safetensors": lambda data, like: saved("safetensors", data, like),
    "msgpack": lambda data, like: saved("msgpack", data, like),
    "in memory": C.load,
}


def result(use, thing):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(use(thing))]


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_comes_back_and_still_works(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data, use), (like, _) = OBJECTS[name](1), OBJECTS[name](2)
    assert result(use, data) != result(use, like)  # which also fills the caches of both
    # What a class derives, it may round otherwise than what it was given.
    expected = result(use, jax.tree.map(lambda leaf: leaf, data))
    wrong = {}
    for entry_point, round_trip in ROUND_TRIPS.items():
        try:
            back = round_trip(data, like)
            back = tk.update(
                back, "**", lambda x: jax.device_put(x) if type(x) is np.ndarray else x
            )
            assert type(back) is type(data)
            np.testing.assert_equal(result(use, back), expected)
        except Exception as error:
            wrong[entry_point] = f"{error!r:.400}"
    assert not wrong, "\n".join(f"{key}: {error}" for key, error in wrong.items())


@pytest.mark.parametrize("name", OBJECTS)
def test_the_debugging_tools_raise_no_false_alarm(name):
    (data, use), (like, _) = OBJECTS[name](1), OBJECTS[name](2)
    use(data)
    assert not tk.check(data)
    assert type(data).__name__ in str(tk.describe(data, stats=True))
    assert not tk.diff(data, jax.tree.map(lambda leaf: leaf, data))
    assert tk.diff(data, like)


def test_other_constants_in_like_are_refused(tmp_path):
    model, _ = OBJECTS["mjx_model"](1)
    C.save(tmp_path / "model.npz", model)
    with pytest.raises(tk.TreeError, match="other values"):
        C.load(tmp_path / "model.npz", model.replace(jnt_type=model.jnt_type - 1))
    for entry_point in ("flat", "builtins"):
        with pytest.raises(tk.TreeError, match=r"jnt_type: .* other values"):
            ROUND_TRIPS[entry_point](model, model.replace(jnt_type=model.jnt_type - 1))


def test_numpyro_swaps_nothing_between_processes_that_order_its_fields_otherwise(tmp_path):
    require("numpyro")
    start = """
        import pickle, jax, numpy as np, treekit as tk
        from numpyro.distributions import Normal
        normal, like = (Normal(np.float32([5 * n]), np.float32([n / 8])) for n in (1, 2))
        print(jax.tree.leaves(normal))
    """
    write = """
        tk.checkpoint.save("m.npz", normal)
        codec = tk.Codec(like)
        pickle.dump((codec, codec.encode(normal), *tk.ravel(normal)), open("m.pickle", "wb"))
    """
    read = """
        codec, wire, vector, layout = pickle.load(open("m.pickle", "rb"))
        for back in (
            tk.checkpoint.load("m.npz", like),
            codec.decode(wire),
            codec.decode(codec.encode(normal)),
            tk.Codec(like).decode(wire),
            layout.unravel(vector),
            tk.Layout(like).unravel(layout.ravel(normal)),
        ):
            assert (back.loc, back.scale, back.batch_shape) == (5, 0.125, (1,))
            assert back.log_prob(1.0) == normal.log_prob(1.0)
    """
    first, second = (
        run_code(start + code, cwd=tmp_path, PYTHONHASHSEED=seed)
        for code, seed in ((write, "3"), (read, "6"))
    )
    assert first != second


def test_numpyro_by_position_is_refused_as_its_order_is_unknown():
    normal, _ = OBJECTS["numpyro_normal"](1)
    with pytest.raises(tk.TreeError, match="loc: missing"):
        C.load({"0": 0.125, "1": 5.0}, normal)
    rules = [C.Rule("0", "scale"), C.Rule("1", "loc")]
    assert C.load({"0": 0.5, "1": 4.0}, normal, rules).loc == 4
