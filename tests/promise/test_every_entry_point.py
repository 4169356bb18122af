"""Each awkward input, through each entry point, comes back exact or is refused."""

import ast
import contextlib
import functools
import importlib
import itertools
import pathlib
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.promise.cases import CASES, ONLY_IN_SOME_JAX, PLAIN, TROUBLE_FOR_JIT, UNREADABLE, tree
from tests.promise.oracle import state_of
from tests.support import ROOT, require

pytestmark = pytest.mark.standard_promotion
C = tk.checkpoint
FILES = (f"file{number}" for number in itertools.count())
COVERED = set()
ROUND_TRIPS = {}
"""Functions of a tree and of `like`, a tree of its kind with other values, that give the tree."""


@contextlib.contextmanager
def calling(public_names):
    """The block must call each of these."""
    with contextlib.ExitStack() as stack:
        spies = {}
        for public_name in public_names:
            *module, name = public_name.split(".")
            owner = functools.reduce(getattr, module, tk)
            spy = mock.Mock(wraps=getattr(owner, name))
            spies[public_name] = stack.enter_context(mock.patch.object(owner, name, spy))
        yield
    assert [name for name, spy in spies.items() if not spy.mock_calls] == []


def covers(*public_names, requires=None):
    COVERED.update(public_names)

    def decorate(test):
        @functools.wraps(test)
        def covering(*arguments, **fixtures):
            if requires is not None:
                requires()
            with calling(public_names):
                test(*arguments, **fixtures)

        return covering

    return decorate


def round_trip(*public_names):
    COVERED.update(public_names)

    def register(function):
        ROUND_TRIPS[function.__name__] = function, public_names

    return register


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
    paths = [node.path for node in tk.walk(data) if node.is_leaf]
    marked = tk.replace(data, {"w": "marked"})
    assert tk.get(marked, "w") == "marked"
    return tk.replace(marked, {path: tk.get(data, path) for path in paths})


@round_trip("select", "update", "mask", "label", "is_inexact_array")
def updated(data, like):
    def leaves(tree):
        return [node.value for node in tk.walk(tree) if node.is_leaf]

    count = len(leaves(data["x"]))
    assert list(map(id, tk.select(data, "x").values())) == list(map(id, leaves(data["x"])))
    assert tk.select(data, tk.is_inexact_array)["w",] is data["w"]
    assert leaves(tk.mask(data, "x")) == [False] + [True] * count
    assert leaves(tk.label(data, {"a": "x"}, "b")) == ["b"] + ["a"] * count
    negated = tk.update(data, "w", lambda leaf: -leaf)
    assert negated["w"][0] == -1
    return tk.update(tk.update(negated, "w", abs), "x", lambda leaf: leaf)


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
    return tk.Fused.unfuse(tk.fuse(data))


@round_trip("ragged.pack", "ragged.unpack")
def packed(data, like):
    return tk.ragged.unpack(tk.ragged.pack([like, data]))[1]


@round_trip("ragged.split")
def packed_and_split(data, like):
    parts = tk.ragged.split(tk.ragged.pack([data]), 1)
    return tk.ragged.unpack(tk.unstack(parts)[0])[0]


COVERED.add("checkpoint.save")


def saved(format, data, like):
    C.save(path := next(FILES), data, format)
    return C.load(path, like)


for _format in ("safetensors", "npz", "msgpack", "eqx", "orbax"):
    ROUND_TRIPS[f"saved_as_{_format}"] = functools.partial(saved, _format), ["checkpoint.save"]


@round_trip("checkpoint.load", "checkpoint.convert", "checkpoint.open")
def converted(data, like):
    C.convert(data, first := next(FILES), format="npz")
    C.convert(C.open(first), second := next(FILES), format="safetensors")
    return C.load(second, like)


@round_trip("checkpoint.Rule", "checkpoint.Rules")
def renamed_in_memory(data, like):
    return C.load(data, {"new": like}, C.Rules([C.Rule("{**name}", "new.{**name}")]))["new"]


def outcome(function, case):
    """Either "exact" or "refused"; or else what is wrong. Warnings are errors, as in every test."""
    data = tree(case, 1)
    try:
        back = function(data, tree(case, 2))
    except tk.TreeError as error:
        return "refused" if "x" in error.path else f"an error that lacks the path: {error}"
    except Exception as error:
        return f"a raw {error!r:.300}"
    return "exact" if state_of(back) == state_of(data) else f"a silent change to {back['x']!r}"


def assert_exact_or_refused(function, cases=CASES):
    outcomes = {case: outcome(function, case) for case in cases}
    wrong = [
        f"{case}: {found}"
        for case, found in outcomes.items()
        if found != "exact" and (found != "refused" or case in PLAIN)
    ]
    assert not wrong, "\n".join(map(ascii, wrong))


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_round_trip_is_exact_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, public_names = ROUND_TRIPS[name]
    with calling(public_names):
        assert_exact_or_refused(function)


def test_a_warning_is_not_enough_and_a_name_that_is_only_listed_is_not_covered():
    def warning(data, like):
        warnings.warn(tk.LossWarning("x: lost.", ["x"]), stacklevel=1)

    assert outcome(warning, "timestamp").startswith("a raw LossWarning")
    with pytest.raises(AssertionError, match="mask"), calling(["get", "mask"]):
        tk.get([1], 0)


def test_the_oracle_tells_each_case_from_its_like_and_sees_jax_lose_things():
    pairs = {case: (make(1), make(2)) for case, make in CASES.items()}
    assert [case for case, (a, b) in pairs.items() if state_of(a) == state_of(b)] == []
    for case in ("unflattened attribute", "int64", "timestamp", "array with a unit"):
        found = outcome(lambda data, like: jax.device_put(data), case)
        assert found.startswith("a silent change")
    tied = CASES["tied"](1)
    assert state_of(tied) != state_of([tied[0], CASES["tied"](1)[0]])


@covers(
    "reverb.signature",
    "reverb.Table",
    "reverb.Writer",
    "reverb.batches",
    requires=lambda: require("reverb"),
)
def test_a_reverb_server_is_exact_or_refused():
    reverb = require("reverb")
    tables = {}
    for number, case in enumerate(CASES):
        with contextlib.suppress(tk.TreeError):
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
        assert_exact_or_refused(through_reverb)
    finally:
        server.stop()


@covers("acme.Adapter", requires=lambda: importlib.import_module("tests.replay.common"))
def test_an_acme_adapter_is_exact_or_refused():
    def adapted(data, like):
        adapter = tk.acme.Adapter(observation=like, action=0)
        return adapter.observation.decode(adapter.observation.encode(data))

    assert_exact_or_refused(adapted)


@covers("checkpoint.export")
def test_an_export_is_exact_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def exported(data, like):
        C.save(f"{(base := next(FILES))}/model.safetensors", like)
        pathlib.Path(base, "config.json").write_text("{}")
        C.export(data, folder := next(FILES), base)
        return C.load(folder, like)

    assert_exact_or_refused(exported)


@covers("checkpoint.infer")
def test_an_inferred_port_is_exact_or_refused():
    def ported(data, like):
        port = C.infer(data, data)
        assert port.unused == []
        return C.load(data, like, port.answer([0] * len(port.doubts)).rules)

    no_tensors = ("text", "lone surrogate", "bytes", "huge int")
    assert_exact_or_refused(ported, [case for case in CASES if case not in no_tensors])
    for case in no_tensors:
        assert C.infer(tree(case, 1), tree(case, 1)).unused == ["x"]


@covers("ragged.Ragged", "ragged.concatenate", "ragged.repack")
def test_ragged_rows_are_exact_or_refused():
    for case, make in CASES.items():
        row = make(1)
        if not hasattr(row, "shape") or isinstance(row, np.generic):
            row = [row]
        try:
            rows = tk.ragged.Ragged.from_rows([row])
            rows = tk.ragged.repack(tk.ragged.concatenate([rows, rows], axis=0), "b ... -> b ...")
        except tk.TreeError:
            assert case not in PLAIN
            continue
        back, given = plain(rows.to_rows()[1]).tolist(), plain(row).tolist()
        assert repr(back) == repr(given) or back == given, case
        assert not hasattr(row, "unit"), case


def plain(array):
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array))
    return np.array(array.tolist() if hasattr(array, "tolist") else array)


@covers("describe")
def test_describe_shows_every_case():
    for case, make in CASES.items():
        picture = tk.describe({"needle": make(1)}, stats=True)
        assert "needle" in str(picture).encode().decode(), case
        assert "needle" in picture._repr_html_().encode().decode(), case


@covers("check")
def test_check_names_just_the_cases_that_jit_refuses_or_changes():
    problems = {case: tk.check(tree(case, 1)) for case in CASES}
    assert all("x" in problem.path for found in problems.values() for problem in found)
    refused = {case for case in CASES if isinstance(through_jit(jax.jit(first), case), type)}
    named = {case for case, found in problems.items() if found}
    assert named - ONLY_IN_SOME_JAX == (refused | TROUBLE_FOR_JIT) - ONLY_IN_SOME_JAX


@covers("diff", "assert_same")
def test_diff_tells_every_case_from_its_like():
    for case, make in CASES.items():
        data, same, other = ({"needle": make(n)} for n in (1, 1, 2))
        if case in UNREADABLE:
            with pytest.raises(tk.TreeError, match="needle"):
                tk.diff(data, other)
            continue
        assert bool(tk.diff(data, same)) == (case == "deleted array"), case
        assert tk.diff(data, other), case
        with pytest.raises(AssertionError, match="needle"):
            tk.assert_same(data, other)


def first(tree):
    return tree["w"][0]


def through_jit(function, case):
    try:
        return [int(function(tree(case, n))) for n in (1, 2)]
    except Exception as error:
        return type(error)


@covers("jit")
def test_jit_has_the_outcome_of_jax_s():
    for case in CASES:
        assert through_jit(tk.jit(first), case) == through_jit(jax.jit(first), case), case


@covers("explain_recompiles")
def test_explaining_recompiles_changes_no_outcome_and_explains_the_next_one():
    for case in CASES:
        bare, inner = (jax.jit(functools.partial(first)) for _ in range(2))
        explained = tk.explain_recompiles(inner)
        with warnings.catch_warnings(action="ignore", category=tk.RecompileWarning):
            found = through_jit(explained, case)
        assert found == through_jit(bare, case), case
        assert found == [1, 2] or case not in PLAIN.keys() - TROUBLE_FOR_JIT
        if found == [1, 2]:
            with pytest.warns(tk.RecompileWarning, match=r"w: .*\[3\].*\[4\]"):
                explained(tree(case, 2) | {"w": np.ones(4, np.float32)})


@covers("explain_nans", "record", "diff_runs")
def test_the_tools_for_runs_take_every_plain_case():
    for case in PLAIN.keys() - {"not finite", *TROUBLE_FOR_JIT}:
        data = tree(case, 1)
        births = tk.explain_nans(lambda tree: jnp.log(-jnp.asarray(tree["x"])), data)
        assert [birth.operation for birth in births] == ["log"], case
        runs = [tk.record(lambda tree, n=n: n * jnp.sin(tree["x"]), data) for n in (2, 2, 3)]
        assert not tk.diff_runs(runs[0], runs[1], rtol=0.01), case
        assert tk.diff_runs(runs[0], runs[2], rtol=0.01), case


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
