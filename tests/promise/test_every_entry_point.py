"""Each awkward input, through each entry point, comes back exact or is told about."""

import ast
import contextlib
import importlib
import itertools
import warnings

import jax
import numpy as np
import pytest

import treekit as tk
from tests.promise.cases import CASES, PLAIN, tree
from tests.promise.oracle import state_of
from tests.support import ROOT, require

pytestmark = pytest.mark.standard_promotion
C = tk.checkpoint
FILES = (f"file{number}" for number in itertools.count())
COVERED = set()
ROUND_TRIPS = {}
"""Functions of a tree and of `like`, a tree of its kind with other values, that give the tree."""


def covers(*public_names):
    COVERED.update(public_names)
    return lambda function: function


def round_trip(*public_names):
    COVERED.update(public_names)
    return lambda function: ROUND_TRIPS.setdefault(function.__name__, function)


@round_trip("to_builtins", "from_builtins")
def builtins(data, like):
    return tk.from_builtins(tk.to_builtins(data), like)


@round_trip("to_flat", "from_flat")
def flat(data, like):
    return tk.from_flat(tk.to_flat(data), like)


@round_trip("Codec")
def codec(data, like):
    return tk.Codec(like).decode(tk.Codec(like).encode(data))


@round_trip("get", "replace", "walk")
def edited(data, like):
    return tk.replace(data, {n.path: tk.get(data, n.path) for n in tk.walk(data) if n.is_leaf})


@round_trip("select", "update", "mask", "label", "is_inexact_array")
def updated(data, like):
    tk.select(data, tk.is_inexact_array), tk.mask(data, "x"), tk.label(data, {"a": "x"}, "b")
    return tk.update(data, "x", lambda leaf: leaf)


@round_trip("stack", "unstack")
def stacked(data, like):
    return tk.unstack(tk.stack([like, data]))[1]


@round_trip("ravel")
def ravelled(data, like):
    vector, layout = tk.ravel(data)
    return layout.unravel(vector)


@round_trip("Layout")
def ravelled_by_a_compiled_layout(data, like):
    layout = tk.Layout(like).compile()
    return layout.unravel(layout.ravel(data))


@round_trip("ravel_bytes")
def ravelled_to_bytes(data, like):
    buffer, layout = tk.ravel_bytes(data)
    return layout.unravel(buffer)


@round_trip("fuse", "Fused")
def fused(data, like):
    return tk.fuse(data).unfuse()


@round_trip("ragged.pack", "ragged.unpack")
def packed(data, like):
    return tk.ragged.unpack(tk.ragged.pack([like, data]))[1]


def saved(format, data, like):
    C.save(path := next(FILES), data, format)
    return C.load(path, like)


for _format in ("safetensors", "npz", "msgpack", "eqx", "orbax"):
    ROUND_TRIPS[f"saved_as_{_format}"] = lambda *trees, format=_format: saved(format, *trees)


@round_trip("checkpoint.load", "checkpoint.save", "checkpoint.convert", "checkpoint.open")
def converted(data, like):
    C.convert(data, first := next(FILES), format="npz")
    C.convert(C.open(first), second := next(FILES), format="safetensors")
    return C.load(second, like)


@round_trip("checkpoint.Rule", "checkpoint.Rules")
def renamed_in_memory(data, like):
    return C.load(data, {"new": like}, C.Rules([C.Rule("{**name}", "new.{**name}")]))["new"]


def outcome(function, case):
    """Either "exact" or "told"; or else what is wrong."""
    data = tree(case, 1)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", tk.LossWarning)  # others are errors, as in every test
        try:
            back = function(data, tree(case, 2))
        except tk.TreeError as error:
            return "told" if "x" in error.path else f"an error that lacks the path: {error}"
        except Exception as error:
            return f"a raw {error!r:.300}"
    if any(each.category is tk.LossWarning and "x" in each.message.path for each in heard):
        return "told"
    if heard:
        return f"a warning that lacks the path: {heard[0].message}"
    return "exact" if state_of(back) == state_of(data) else f"a silent change to {back['x']!r}"


def assert_exact_or_told(function):
    outcomes = {case: outcome(function, case) for case in CASES}
    wrong = [
        f"{case}: {found}"
        for case, found in outcomes.items()
        if found != "exact" and (found != "told" or case in PLAIN)
    ]
    assert not wrong, "\n".join(map(ascii, wrong))


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_round_trip_is_exact_or_told(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_exact_or_told(ROUND_TRIPS[name])


def test_the_oracle_tells_each_case_from_its_like_and_sees_jax_lose_things():
    pairs = {case: (make(1), make(2)) for case, make in CASES.items()}
    assert [case for case, (a, b) in pairs.items() if state_of(a) == state_of(b)] == []
    for case in ("unflattened attribute", "int64", "timestamp", "array with a unit"):
        found = outcome(lambda data, like: jax.device_put(data), case)
        assert found.startswith("a silent change")
    tied = CASES["tied"](1)
    assert state_of(tied) != state_of([tied[0], CASES["tied"](1)[0]])


@covers("reverb.signature", "reverb.Table", "reverb.Writer", "reverb.batches")
def test_a_reverb_server_is_exact_or_told():
    reverb = require("reverb")
    tables = {}
    for number, case in enumerate(CASES):
        with contextlib.suppress(tk.TreeError), warnings.catch_warnings(action="ignore"):
            signature = tk.reverb.signature(tk.Codec(tree(case, 2)))
            tk.reverb.Table("table", tk.Codec(tree(case, 2)), 1)
            tables[number] = reverb.Table.queue(str(number), 1, signature=signature)
    server = reverb.Server(list(tables.values()))
    client, names = server.localhost_client(), map(str, itertools.count())

    def through_reverb(data, like):
        table, codec = next(names), tk.Codec(like)
        tk.reverb.signature(codec)
        with contextlib.closing(tk.reverb.Writer(client, table, codec, timeout=30)) as writer:
            writer.append(data)
        return tk.unstack(next(tk.reverb.batches(client, table, codec, 1, timeout=30)).data)[0]

    try:
        assert_exact_or_told(through_reverb)
    finally:
        server.stop()


@covers("acme.Adapter")
def test_an_acme_adapter_is_exact_or_told():
    importlib.import_module("tests.replay.common")  # repairs Acme, or skips

    def adapted(data, like):
        adapter = tk.acme.Adapter(observation=like, action=0)
        return adapter.observation.decode(adapter.observation.encode(data))

    assert_exact_or_told(adapted)


@covers("checkpoint.infer")
def test_an_inferred_port_is_exact_or_told():
    def ported(data, like):
        port = C.infer(data, data)
        for name in port.unused:  # how a port tells of what it drops, as it does strings
            warnings.warn(tk.LossWarning(name, name.split(".")), stacklevel=1)
        return C.load(data, like, port.answer([0] * len(port.doubts)).rules)

    assert_exact_or_told(ported)


@covers("ragged.Ragged", "ragged.concatenate", "ragged.repack")
@pytest.mark.parametrize("case", CASES)
def test_ragged_rows_are_exact_or_told(case):
    row = CASES[case](1)
    if not hasattr(row, "shape") or isinstance(row, np.generic):
        row = [row]
    with warnings.catch_warnings(action="error"):
        try:
            rows = tk.ragged.Ragged.from_rows([row])
            rows = tk.ragged.repack(tk.ragged.concatenate([rows, rows], axis=0), "b ... -> b ...")
        except (tk.TreeError, tk.LossWarning):
            assert case not in PLAIN
            return
    back = np.asarray(jax.tree.map(plain, rows.to_rows()[1]))
    assert repr(back.tolist()) == repr(plain(row).tolist()) or back.tolist() == plain(row).tolist()
    assert not hasattr(row, "unit")


def plain(array):
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array))
    return np.array(array.tolist() if hasattr(array, "tolist") else array)


@covers("describe", "check", "diff", "assert_same")
@pytest.mark.parametrize("case", CASES)
def test_the_debugging_tools_see_it(case):
    data, other = ({"x": CASES[case](n)} for n in (1, 2))
    picture = tk.describe(data, stats=True)
    assert "x" in str(picture).encode().decode()
    assert "x" in picture._repr_html_().encode().decode()
    assert all("x" in problem.path for problem in tk.check(data))
    if case in ("deleted array", "meta tensor", "sparse tensor"):  # NumPy can't read them
        with contextlib.suppress(tk.TreeError):
            assert tk.diff(data, other)
        return
    assert not tk.diff(data, {"x": CASES[case](1)})
    with pytest.raises(AssertionError, match="x"):
        tk.assert_same(data, other)


@covers("explain_recompiles")
@pytest.mark.parametrize("case", CASES)
def test_explaining_recompiles_changes_no_outcome(case):
    def run(function):
        try:
            with warnings.catch_warnings(action="ignore"):
                return [int(function(tree(case, n))) for n in (1, 2)]
        except Exception as error:
            return type(error)

    bare, explained = (jax.jit(lambda tree: tree["w"][0]) for _ in range(2))
    assert run(tk.explain_recompiles(explained)) == run(bare)


TAKE_NO_TREE = {
    *("Difference", "Node", "Path", "Problem"),  # results
    *("LossWarning", "RecompileWarning", "TreeError"),
    *("reverb.Client", "reverb.Server"),
    "ragged.attention",  # computes new values from floats
}


def test_every_public_name_is_in_the_table():
    public = {*tk.__all__}
    for module in ("checkpoint", "ragged"):
        public |= {f"{module}.{name}" for name in getattr(tk, module).__all__}
    for module in ("reverb", "acme"):  # which can't be imported everywhere
        listed = (ROOT / "treekit" / f"{module}.py").read_text().partition("__all__ = ")[2]
        public |= {f"{module}.{name}" for name in ast.literal_eval(listed.partition("\n")[0])}
    assert public == COVERED | TAKE_NO_TREE
