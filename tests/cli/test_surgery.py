"""`treekit convert` with passes, inverses, further sources and subtrees."""

import json
import pathlib

import pytest

from tests.checkpoint.support import assert_identical, ramp
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint import Rule, Rules

MODEL = {f"layers.{n}.w": ramp(2, 3) + n for n in range(30)}
RULES = {
    "rename": [Rule("layers.{n}.w", "h.{n+1}.k", rearrange="o i -> i o")],
    "stack": [Rule("h.{n}.k", "k", stack="n", range={"n": [1, 31]})],
    "drop": [Rule("layers.0.w", drop=True), Rule("layers.1.w", "one")],
    "mean": [Rule({"a": "{**p}", "b": "b.{**p}"}, compute="(a + b) / 2")],
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ck.save("m.npz", MODEL)
    for name, rules in RULES.items():
        pathlib.Path(f"{name}.toml").write_text(Rules(rules).to_toml())

    def run(line, status=0):
        assert main(["convert", *line.split()]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_two_passes_and_their_inverse(run):
    run("m.npz out.npz --rules rename.toml --rules stack.toml")
    assert ck.open("out.npz")["k"].shape == (30, 3, 2)
    run("out.npz back.npz --rules rename.toml --rules stack.toml --inverse")
    assert_identical(ck.load("back.npz"), MODEL)


def test_an_inverse_without_the_dropped_tensors(run):
    run("m.npz out.npz --rules drop.toml")
    assert "--skip-drops" in run("out.npz back.npz --rules drop.toml --inverse", status=2)
    run("out.npz back.npz --rules drop.toml --inverse --skip-drops")
    assert set(ck.open("back.npz")) == MODEL.keys() - {"layers.0.w"}


def test_an_average_of_two_checkpoints(run):
    ck.save("b.msgpack", {name: x + 2 for name, x in MODEL.items()})
    line = "m.npz out.npz --with b=b.msgpack --rules mean.toml"
    assert '(rule 1, compute = "(a + b) / 2")' in run(f"{line} --dry-run")
    run(f"{line} --verify")
    assert_identical(ck.load("out.npz"), {name: x + 1 for name, x in MODEL.items()})


def test_at_and_skip(run):
    assert "29 dropped" in run("m.npz out.npz --at layers --skip 1* --skip 2* --skip 0 --skip 3 "
                               + " ".join(f"--skip {n}" for n in range(4, 9)))  # fmt: skip
    assert_identical(ck.load("out.npz"), {"9.w": MODEL["layers.9.w"]})


def test_a_dry_run_shows_thirty_layers_on_one_line(run):
    line = "m.npz out.npz --rules rename.toml --rules stack.toml --dtype float16 --dry-run"
    assert run(line).splitlines()[:-1] == [
        "Pass 1:",
        "layers.0.w … layers.29.w 30 × float32[2,3] -> h.1.k … h.30.k 30 × float32[3,2]  (rule 1)",
        "Pass 2:",
        "h.1.k … h.30.k 30 × float32[3,2] -> k float16[30,3,2]  (rule 1)",
    ]
    assert [step["pass"] for step in json.loads(run(f"{line} --json"))["plan"]] == [1] * 30 + [2]
    skipped, kept, _ = run("m.npz out.npz --skip layers.3 --dry-run").splitlines()
    assert skipped == "layers.3.w float32[2,3] -> skipped"
    assert kept.startswith("layers.{0 … 2, 4 … 29}.w 29 × ")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inverse", "needs --rules"),
        ("--rules drop.toml --skip-drops", "needs --inverse"),
        ("--rules mean.toml --inverse", "can't be undone"),
        ("--with m.npz", "NAME=PATH"),
        ("--with b=m.npz --with b=m.npz", "2 times"),
        ("--with layers=m.npz", "layers.0.w already"),
        ("--with b=absent.npz", "no such file"),
        ("--at layer", "Did you mean 'layers'"),
    ],
)
def test_a_misused_flag(run, flags, cause):
    assert cause in run(f"m.npz out.npz {flags}", status=2)
    assert not pathlib.Path("out.npz").exists()


@pytest.mark.filterwarnings("default")
def test_a_loss_is_a_plain_line_on_standard_error(run, capsys):
    ck.save("tiny.npz", {"w": ramp(2) * 1e-9})
    assert main(["convert", "tiny.npz", "out.npz", "--dtype", "float16", "--verify"]) == 0
    [cause, _] = capsys.readouterr().err.splitlines()
    assert cause == "treekit: warning: w: a float32 value underflows in float16."


def test_an_average_of_only_the_parameters(run):
    for step in (1, 2):
        ck.save(f"{step}.npz", {"params": {"w": ramp(2) + step}, "step": step})
    mean = Rule({"a": "{**p}", "b": "other.params.{**p}"}, compute="(a + b) / 2")
    pathlib.Path("mean.toml").write_text(Rules([mean, Rule("other.{**p}", drop=True)]).to_toml())
    run("1.npz out.npz --at params --with other=2.npz --rules mean.toml")
    assert_identical(ck.load("out.npz"), {"w": ramp(2) + 1.5})
