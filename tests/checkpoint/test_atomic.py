"""After a kill, a full disk or an error, the target is the old checkpoint or the whole new one."""

import concurrent.futures
import errno
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import treekit as tk
from tests.checkpoint.support import (
    assert_identical,
    convertible_suffix,
    every_suffix,
    listing,
    ramp,
    refusal,
    write_shards,
)
from tests.support import python_environment, run_code
from treekit import checkpoint as ck
from treekit.checkpoint.storage import disk

OLD, NEW = {"old": ramp(3)}, {"a": ramp(300_000), "b": ramp(5)}


# Forks a writer for each n, which is killed at the n-th file operation that Python audits.
KILLER = """
    import itertools, pathlib, sys
    import numpy as np
    from tests.checkpoint.support import killed_at
    from treekit import checkpoint as ck

    old, new = {"old": np.ones(3)}, {"a": np.arange(300_000.0), "b": np.ones(5)}
    for path in sys.argv[1:]:
        ck.save(path, old)
        outcomes = []
        for n in itertools.count():
            events = ("open", "os.", "shutil", "ctypes")
            was_killed = killed_at(n, events, lambda: ck.save(path, new, overwrite=True))
            found = ck.load(path)
            want = old if "old" in found else new
            assert found.keys() == want.keys() and all((found[k] == want[k]).all() for k in want)
            if not was_killed:
                break
            outcomes.append(want is new)
            ck.save(path, old, overwrite=True)
            assert not list(pathlib.Path(path).parent.glob(".*"))
        assert True in outcomes and False in outcomes
"""


@pytest.mark.any_jax
def test_a_kill_at_every_step_of_writing_a_file(tmp_path):
    names = ["m.eqx", "m.msgpack", "m.npz", "m.safetensors"]
    run_code(KILLER, *(tmp_path / name for name in names))
    assert listing(tmp_path) == names


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("suffix", "moment", "survivor"),
    [(".safetensors", "writing", OLD), ("", "writing", OLD), ("", "cleaning", NEW)],
)
def test_a_writer_killed_from_outside(tmp_path, suffix, moment, survivor):
    ck.save(tmp_path / "source.npz", NEW)
    target = tmp_path / "out" / f"m{suffix}"
    ck.save(target, OLD)
    code = """
        import os, shutil, sys, time
        from treekit import checkpoint as ck
        from treekit.checkpoint.writing.write import Target, write

        def pause(*arguments, **options):
            os.write(1, b"paused\\n")
            time.sleep(600)

        if sys.argv[3] == "cleaning":
            shutil.rmtree = pause
        target = Target.of(sys.argv[2], None, True)
        advance = pause if sys.argv[3] == "writing" else None
        write(ck.open(sys.argv[1]), target, advance=advance)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path / "source.npz", target, moment]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=python_environment()) as writer:
        try:
            assert writer.stdout.readline() == b"paused\n"
            assert_identical(ck.load(target), survivor)
            ck.save(target, survivor, overwrite=True)
            assert len(listing(target.parent)) == 2  # A live writer's folder is left alone.
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL
    assert_identical(ck.load(target), survivor)
    ck.save(target, NEW, overwrite=True)
    assert listing(target.parent) == [target.name]


def test_a_full_disk(tmp_path):
    names = ["m", "m.eqx", "m.msgpack", "m.npz", "m.safetensors"]
    for name in names:
        ck.save(tmp_path / name, OLD)
    code = """
        import resource, sys
        import numpy as np
        import treekit as tk

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for path in sys.argv[1:]:
            try:
                tk.checkpoint.save(path, np.random.default_rng(0).random(10**5), overwrite=True)
            except OSError as error:
                print(isinstance(error, tk.TreeError), str(error).startswith(path + ":"))
    """
    assert run_code(code, *(tmp_path / name for name in names)).split() == ["True"] * 10
    assert listing(tmp_path) == names
    for name in names:
        assert_identical(ck.load(tmp_path / name), OLD)


@convertible_suffix
def test_an_error_half_way(tmp_path, suffix):
    ck.save(tmp_path / "source.npz", {"a": ramp(9), "z": np.array([1e30], np.float32)})
    ck.save(tmp_path / f"m{suffix}", OLD)
    message = refusal(
        ck.convert, tmp_path / "source.npz", tmp_path / f"m{suffix}", dtype="f16", overwrite=True
    )
    assert message.startswith("z: ")
    assert "overflow float16" in message
    assert_identical(ck.load(tmp_path / f"m{suffix}"), OLD)
    assert listing(tmp_path) == [f"m{suffix}", "source.npz"]


@every_suffix
def test_nothing_is_overwritten_unasked(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    ck.save(path, OLD)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ck.save(path, NEW)
    assert_identical(ck.load(path), OLD)
    ck.save(path, NEW, overwrite=True)
    assert_identical(ck.load(path), NEW)
    assert listing(tmp_path) == [path.name]


def test_of_racing_writers_exactly_one_wins(tmp_path):
    def write(number):
        try:
            ck.save(tmp_path / "m.npz", {"w": NEW["a"], "number": number})
        except FileExistsError:
            return []
        return [number]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        winners = [n for result in pool.map(write, range(6)) for n in result]
    assert winners == [ck.load(tmp_path / "m.npz")["number"]]


def test_overwrite_never_deletes_a_folder_that_is_not_one_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_text("")
    for name in ("run/1", "annotated", "2/inner", "working"):
        ck.save(tmp_path / name, OLD)
    (tmp_path / "annotated" / "notes.txt").write_text("")
    ck.save(tmp_path / "model" / "model.safetensors", OLD)
    monkeypatch.chdir(tmp_path / "working")
    before = sorted(tmp_path.rglob("*"))
    for name in ("photos", "run", "annotated", "2", "model", "working", "."):
        for format in ("orbax", "npz"):
            assert "folder" in refusal(ck.save, tmp_path / name, NEW, format, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_empty_folder_and_a_change_of_kind(tmp_path):
    (tmp_path / "m").mkdir()
    ck.save(tmp_path / "m", OLD)
    ck.save(tmp_path / "m", NEW, "npz", overwrite=True)
    assert_identical(ck.load(tmp_path / "m"), NEW)
    ck.save(tmp_path / "m", OLD, overwrite=True)
    assert_identical(ck.load(tmp_path / "m"), OLD)
    os.mkfifo(tmp_path / "pipe.npz")
    assert "regular file" in refusal(ck.save, tmp_path / "pipe.npz", OLD, overwrite=True)
    assert "regular file" in refusal(ck.open, tmp_path / "pipe.npz")


def test_a_file_system_that_cannot_exchange_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_exchange", lambda first, second: False)
    ck.save(tmp_path / "m", OLD)
    ck.save(tmp_path / "m", NEW, overwrite=True)
    rename = os.rename

    def fail_at_the_second_rename(source, target):
        if source.name == "new" and not target.exists():
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    with monkeypatch.context() as failing:
        failing.setattr(
            disk, "os", type("Os", (), {**vars(os), "rename": fail_at_the_second_rename})
        )
        assert "Input/output" in refusal(ck.save, tmp_path / "m", OLD, overwrite=True)
    assert_identical(ck.load(tmp_path / "m"), NEW)
    assert listing(tmp_path) == ["m"]
    (tmp_path / "m").rename(tmp_path / "m.treekit-old")
    assert_identical(ck.load(tmp_path / "m"), NEW)
    assert "already exists" in refusal(ck.save, tmp_path / "m", OLD)
    ck.save(tmp_path / "m", OLD, overwrite=True)
    assert listing(tmp_path) == ["m"]


@convertible_suffix
def test_a_source_that_is_also_the_target(tmp_path, suffix):
    path, rules = tmp_path / f"m{suffix}", [ck.Rule("a", "renamed")]
    ck.save(path, NEW)
    assert "already exists" in refusal(ck.convert, path, path, rules)
    assert_identical(ck.load(path), NEW)
    ck.convert(path, path, rules, overwrite=True)
    assert_identical(ck.load(path), {"renamed": NEW["a"], "b": NEW["b"]})


def test_a_target_that_is_part_of_the_source(tmp_path):
    index = write_shards(tmp_path / "model", [{"a": ramp(1)}, {"b": ramp(2)}])
    ck.save(tmp_path / "orbax", OLD)
    for source, target in [
        (index.parent, next(index.parent.glob("*.safetensors"))),
        (index, index),
        (tmp_path / "orbax", tmp_path / "orbax" / "inside"),
    ]:
        message = refusal(ck.convert, source, target, format="npz", overwrite=True)
        assert "harm the source" in message


def test_links_and_permissions_are_kept(tmp_path):
    ck.save(tmp_path / "real.npz", OLD)
    (tmp_path / "plain").write_text("")
    assert (tmp_path / "real.npz").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "real.npz").chmod(0o600)
    (tmp_path / "link.npz").symlink_to("real.npz")
    ck.save(tmp_path / "link.npz", NEW, overwrite=True)
    assert (tmp_path / "link.npz").is_symlink()
    assert (tmp_path / "real.npz").stat().st_mode & 0o777 == 0o600
    assert_identical(ck.load(tmp_path / "real.npz"), NEW)
    with pytest.raises(tk.TreeError, match="plain"):
        ck.save(tmp_path / "plain" / "m.npz", NEW)


def test_a_folder_keeps_its_mode(tmp_path):
    (tmp_path / "m").mkdir(0o700)
    for _ in range(2):
        ck.save(tmp_path / "m", OLD, overwrite=True)
        assert (tmp_path / "m").stat().st_mode & 0o777 == 0o700


def test_the_next_write_clears_what_an_interrupted_clean_up_left(tmp_path):
    (tmp_path / ".m.npz.a.treekit-partial").mkdir()
    (tmp_path / ".m.npz.b.treekit-partial" / "new").mkdir(parents=True)
    (tmp_path / ".m.npz.b.treekit-partial" / "new" / "data").write_text("large")
    ck.save(tmp_path / "m.npz", OLD)
    assert listing(tmp_path) == ["m.npz"]
