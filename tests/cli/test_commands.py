"""The command line: in this process for its output, and as a real process where that matters."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkpoint.support import (
    assert_identical,
    awkward_tree,
    every_suffix,
    ramp,
    write_shards,
)
from tests.support import python_environment, run_code
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.lazy import Span

MODEL = {**{f"h.{n}.w": ramp(2, 3) + n for n in range(6)}, "mask": ramp(4), "step": 7}
RULES = """
[[rule]]
source = "mask"
drop = true

[[rule]]
source = "h.{n}.w"
target = "layers.kernel"
rearrange = "o i -> i o"
stack = "n"
"""
COMMAND = [sys.executable, "-m", "treekit"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ck.save("m.safetensors", MODEL)
    (tmp_path / "r.toml").write_text(RULES)


@pytest.fixture
def run(capsys):
    def run(line, *more, status=0):
        assert main([*line.split(), *more]) == status
        out, err = capsys.readouterr()
        assert not (out if status == 2 else err)
        if "--json" in line and status != 2:
            return json.loads(out, parse_constant=pytest.fail)
        return out or err

    return run


def test_show_folds_layers_and_reads_no_tensor(run, monkeypatch):
    read = []
    whole, blocks = Span.read, Span.blocks
    monkeypatch.setattr(Span, "read", lambda span: read.append(span.shape) or whole(span))
    monkeypatch.setattr(Span, "blocks", lambda span: read.append(span.shape) or blocks(span))
    out = run("show m.safetensors")
    for expected in ("m.safetensors (safetensors)", "h.0 … 5", "w: float32[2,3]", "step: int 7"):
        assert expected in out
    assert read == [()]
    assert "float32[2,3]" not in run("show m.safetensors --depth 1")
    assert "[0, 10] mean 5" in run("show m.safetensors --stats")


def test_show_as_json(run):
    ck.save("n.npz", {"a": {"w": np.array([1, 3, np.nan, np.inf], np.float32)}, "x": np.nan})
    shown = run("show n.npz --json --stats")
    stats = {"min": 1, "max": 3, "mean": 2, "norm": 10**0.5, "nan": 1, "inf": 1, "first_nan": [2]}
    assert (shown["format"], shown["count"]) == ("npz", 2)
    assert shown["tensors"]["a.w"] == {
        "shape": [4],
        "dtype": "float32",
        "bytes": 16,
        "stats": stats,
    }
    assert shown["tensors"]["x"]["value"] == "nan"
    assert run("show m.safetensors --json --depth 1")["tensors"]["h"] == {"count": 6, "bytes": 144}


@every_suffix
def test_every_kind_of_entry_in_every_command(run, suffix):
    ck.save(f"all{suffix}", awkward_tree())
    assert "key<fry>[2]" in run(f"show all{suffix} --stats")
    assert run(f"show all{suffix} --stats --json")["tensors"]["text.0"]["value"] == "relu"
    assert "verified" in run(f"convert all{suffix} copy --verify")
    assert "No differences" in run(f"diff all{suffix} copy")


def test_names_cannot_steer_the_terminal(run):
    ck.save("n.npz", {"\x1b[2J[bold]x": ramp(1)})
    outputs = [
        run("show n.npz"),
        run("diff n.npz m.safetensors", status=1),
        run("convert n.npz o.npz --dry-run"),
        run("convert n.npz o.npz --rules r.toml", status=2),
    ]
    assert not any("\x1b" in out for out in outputs)
    assert all("[bold]x" in out for out in outputs[:3])


def test_an_unreadable_entry_is_shown_but_not_compared(run):
    np.savez("n.npz", none=None)
    assert "pickled" in run("show n.npz --stats")
    assert "pickled" in run("diff n.npz n.npz", status=2)


def test_diff_finds_each_kind(run):
    same = {"nan": np.array([np.nan]), "key": jax.random.key(0)}
    ck.save(
        "a.npz", {**same, "left": 1, "shape": ramp(2), "dtype": ramp(2), "value": ramp(3), "s": "a"}
    )
    changed = {"shape": ramp(3), "dtype": ramp(2, dtype=jnp.bfloat16), "value": ramp(3) * 1.5}
    ck.save("b.msgpack", {**same, **changed, "right": 1, "s": "b"})
    report = run("diff a.npz b.msgpack --json", status=1)
    assert report["same"] is False
    assert sorted((d["name"], d["kind"]) for d in report["differences"]) == [
        ("dtype", "dtype"),
        ("left", "only_left"),
        ("right", "only_right"),
        ("s", "value"),
        ("shape", "shape"),
        ("value", "value"),
    ]
    assert "value: values: 2 of 3 differ, largest error 1 at [2]" in run(
        "diff a.npz b.msgpack", status=1
    )


def test_diff_folds_its_report_but_not_its_json(run):
    layers = {f"layers.{n}.w": ramp(2) for n in range(27)}
    ck.save("a.npz", {**layers, "step": 1, "z": ramp(1)})
    ck.save("b.npz", {**{name: x.astype(np.float16) for name, x in layers.items()}, "step": 3})
    assert run("diff a.npz b.npz", status=1).splitlines()[1:] == [
        "  z: only on the left: float32[1]",
        "  layers.{0 … 26}.w: dtype float32 vs float16 (27 times)",
        "  step: value 1 vs 3, off by 2",
    ]
    differences = run("diff a.npz b.npz --json", status=1)["differences"]
    assert len(differences) == 29
    assert {d["name"]: d["error"] for d in differences if d["error"]} == {"step": 2}


def test_diff_skips_names_and_ignores_kinds(run):
    np.savez("a.npz", **{"net.rngs.value": ramp(2), "w": ramp(2), "odd": None, "old": ramp(1)})
    ck.save("b.npz", {"net": {"rngs": ramp(3)}, "w": ramp(2, dtype=np.float16)})

    def left_over(options):
        report = run(f"diff a.npz b.npz --json --skip odd {options}", status=1)
        return sorted((d["name"], d["kind"]) for d in report["differences"])

    assert left_over("--skip **.rngs") == [("old", "only_left"), ("w", "dtype")]
    assert left_over("--skip **.value --ignore only_left") == [("w", "dtype")]
    assert left_over("--ignore dtype,shape") == [("old", "only_left")]
    done = run("diff a.npz b.npz --skip o* --skip net --ignore dtype")
    assert done == "No differences in 1 tensor (3 skipped).\n"
    assert "Did you mean 'dtype'" in run("diff a.npz b.npz --ignore dtypes", status=2)


def test_show_and_diff_a_part(run):
    ck.save("state.npz", {"params": {"w": ramp(2)}, "step": 1})
    ck.save("params.npz", {"w": ramp(2)})
    assert list(run("show state.npz --at params --json")["tensors"]) == ["w"]
    run("diff state.npz params.npz --at params")


def test_diff_with_tolerances_and_rules(run):
    run("convert m.safetensors out.npz --rules r.toml")
    run("diff m.safetensors out.npz", status=1)
    assert run("diff m.safetensors out.npz --rules r.toml --json") == {
        "same": True,
        "differences": [],
    }
    ck.save("a.npz", {"w": {"value": ramp(3) + 1}})
    ck.save("b.npz", {"w": ramp(3) + 1.01})
    for options, status in [("", 1), ("--atol 0.02", 0), ("--rtol 0.02", 0), ("--rtol 1e-3", 1)]:
        run(f"diff a.npz b.npz {options}", status=status)
        run(f"diff b.npz a.npz {options}", status=status)


def test_a_dry_run_shows_the_plan_and_writes_nothing(run):
    line = "convert m.safetensors new/out.npz --rules r.toml --dtype bfloat16 --dry-run"
    out = run(line)
    for expected in [
        "h.0.w … h.5.w 6 × float32[2,3] -> layers.kernel bfloat16[6,3,2]  (rule 2)",
        "mask float32[4] -> dropped  (rule 1)",
        "step int -> step int",
        "Would write new/out.npz (npz)",
    ]:
        assert expected in out
    plan = run(f"{line} --json")
    assert plan["written"] is False
    assert [(step["rule"], list(step["targets"])) for step in plan["plan"]] == [
        (2, ["layers.kernel"]),
        (1, []),
        (None, ["step"]),
    ]
    assert sorted(os.listdir()) == ["m.safetensors", "r.toml"]


def test_verify_catches_a_bad_write_before_it_replaces_the_target(run, monkeypatch):
    ck.save("out.safetensors", {"old": 1})
    monkeypatch.setattr(lazy, "write_to", lambda data, file: file.write(bytes(data.nbytes)))
    message = run("convert m.safetensors out.safetensors --verify --overwrite", status=2)
    assert "h.3.w: it did not read back" in message
    assert ck.load("out.safetensors") == {"old": 1}


def test_paths_as_people_type_them(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_shards(tmp_path / "my model", [{"a": ramp(1)}, {"b": ramp(2)}])
    (tmp_path / "my model" / "config.json").write_text("{}")
    (tmp_path / "link").symlink_to("my model")
    assert "2 shards" in run("show", "~/my model/")
    run("convert link", "~/out dir/M.SAFETENSORS")
    run("convert", "out dir", "./out dir/../run/5")
    run("diff run", "my model")
    assert_identical(ck.load("run"), {"a": ramp(1), "b": ramp(2)})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("shw m.safetensors", "invalid choice"),
        ("show", "PATH"),
        ("show m.safetensor", "Did you mean 'm.safetensors'?"),
        ("show r.toml", "not a checkpoint"),
        ("show m.safetensors/x", "no such file"),
        ("show ~nobody-at-all/x", "no such file"),
        (f"show {'x' * 300}", "x"),
        ("show m.safetensors --depth -1", "0 or more"),
        ("diff m.safetensors absent --json", "absent"),
        ("diff m.safetensors m.safetensors --rtol nan", "0 or more"),
        ("diff m.safetensors m.safetensors --rules absent.toml", "absent.toml"),
        ("convert m.safetensors o.npz --rules m.safetensors", "m.safetensors: it is not"),
        ("convert m.safetensors o.npz --rules .", "directory"),
        ("convert m.safetensors o.h5", "names no format"),
        ("convert m.safetensors o.gguf", "read only"),
        ("convert m.safetensors o.eqx", "like=model"),
        ("convert m.safetensors o --format hdf5", "not a format"),
        ("convert m.safetensors o.npz --dtype float", "not a dtype"),
        ("convert m.safetensors m.safetensors", "--overwrite"),
        ("convert m.safetensors m.safetensors --dry-run", "--overwrite"),
        ("convert m.safetensors r.toml/o.npz --dry-run", "r.toml"),
        ("convert m.safetensors . --overwrite", "harm the source"),
    ],
)
def test_a_mistake_gives_one_message(run, line, cause):
    message = run(line, status=2)
    assert cause in message
    assert message.startswith("treekit")
    assert len(message.splitlines()) == 2
    assert sorted(os.listdir()) == ["m.safetensors", "r.toml"]


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    assert "pip install msgpack" in run("convert m.safetensors o.msgpack", status=2)


def test_help_and_show_import_no_heavy_library():
    code = """
        import sys
        from treekit._cli import main

        assert main(["--help"]) == main(["show", "m.safetensors", "--stats"]) == 0
        unneeded = {"treekit._cli.diff", "treekit.checkpoint.inference"}
        print(sorted({"orbax", "torch", "tensorstore", "flax", *unneeded} & set(sys.modules)))
    """
    out = run_code(code)
    assert "usage: treekit" in out
    assert out.endswith("[]\n")


@pytest.mark.any_jax
def test_a_progress_bar_on_a_terminal():
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "convert", "m.safetensors", "é.npz"],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=python_environment(TERM="xterm", PYTHONIOENCODING="ascii"),
    ) as child:
        os.close(theirs)
        drawn = b""  # A slow run draws more than a terminal holds, so it is read all along.
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while more := terminal.read(4096):
                drawn += more
        assert (child.stdout.read(14), child.wait()) == (b"Wrote \\xe9.npz", 0)
    assert b"Converting" in drawn
    assert b"100%" in drawn


@pytest.mark.any_jax
def test_a_reader_that_stops_early():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, "show", "m.safetensors"], env=python_environment(), **pipes
    ) as child:
        child.stdout.close()
        assert child.stderr.read() == b""
