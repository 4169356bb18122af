"""Every request and every rename of a save is failed in turn, and raced by a writer or a reader.

Each version of a checkpoint holds one number in all its values, so a mix has two.
"""

import concurrent.futures
import contextlib
import errno
import functools
import itertools
import json
import os
import pathlib
import shutil
import threading

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import treekit as tk
from tests.checkpoint import servers
from tests.checkpoint.support import listing, refusal, write_shards
from treekit import checkpoint as ck
from treekit.checkpoint.reading.locate import open_source
from treekit.checkpoint.storage import bucket, disk
from treekit.checkpoint.writing.write import Target, write

pytestmark = [pytest.mark.standard_promotion, pytest.mark.slow, pytest.mark.any_jax]

KINDS = {
    "file": ("m.safetensors", {}),
    "shards": ("m.safetensors", {"max_shard_size": 160}),
    "more shards": ("m.safetensors", {"max_shard_size": 80}),
    "verified": ("m.safetensors", {"verify": True}),
    "model": ("m.safetensors", {"has_config": True}),
    "sharded model": ("m.safetensors", {"max_shard_size": 160, "has_config": True}),
    "npz": ("m.npz", {}),
    "orbax": ("7", {}),
    "step": ("7", {"format": "orbax-step"}),
}
LAYOUTS = list(itertools.product(["file", "shards"], repeat=2))
OVERWRITES = [
    *LAYOUTS,
    ("shards", "more shards"),
    ("file", "verified"),
    ("npz", "npz"),
]
FIRST_SAVES = [(None, kind) for kind in ("file", "shards", "model", "sharded model", "step")]


def save(folder, kind, version, options=None, overwrite=True):
    name, how = KINDS[kind]
    tree = {key: np.full(10, version) for key in "abc"}
    if kind == "step":
        tree = {"config": {"version": version}, "state": tree}
    path, format, size = f"{folder}/{name}", how.get("format"), how.get("max_shard_size")
    if how.keys() <= {"format", "max_shard_size"}:
        return ck.save(path, tree, format, overwrite, storage_options=options, max_shard_size=size)
    beside = {"config.json": b"%d" % version} if "has_config" in how else {}
    target = Target.of(path, None, overwrite, options, size)
    return write(open_source(tree), target, "verify" in how, beside)


def returns(function, *arguments, **options):
    with contextlib.suppress(tk.TreeError):
        function(*arguments, **options)
        return True
    return False


def version_at(path, options=None):
    """None if it is refused."""
    try:
        tree = ck.load(path, storage_options=options)
    except tk.TreeError:
        return None
    arrays = tree.get("state", tree)
    assert list(arrays) == list("abc")
    [version] = {*np.ravel(list(arrays.values())), *tree.get("config", {}).values()}
    return version


def version_of(folder, kind, options=None):
    return version_at(f"{folder}/{KINDS[kind][0]}", options)


def version_in(folder, kind, options=None):
    """By the path that it was saved to, and by its folder."""
    version = version_of(folder, kind, options)
    assert version_at(folder, options) == version
    return version


def version_for_others(folder, kind):
    """As transformers or Orbax reads it, which know nothing of treekit's marks."""
    path = folder / KINDS[kind][0]
    if kind in ("orbax", "step"):
        arrays = ocp.PyTreeCheckpointer().restore(path / "state" if kind == "step" else path)
    elif kind == "npz":
        with np.load(path) as file:
            arrays = dict(file)
    else:
        index = folder / f"{path.name}.index.json"
        homes = json.loads(index.read_text())["weight_map"] if not path.exists() else None
        files = {name: folder / homes[name] if homes else path for name in "abc"}
        arrays = {name: safetensors.numpy.load_file(file)[name] for name, file in files.items()}
    configs = [int((folder / "config.json").read_text())] if "model" in kind else []
    [version] = {*np.ravel([arrays[name] for name in "abc"]), *configs}
    return version


def stamps(s3, folder):
    files = s3.client.find(folder, detail=True)
    return sorted((key.rpartition("/")[2], info.get("ETag", "")) for key, info in files.items())


def is_change(request):
    return request.command in ("PUT", "POST", "DELETE")


def at_each_position(s3, old, act, counts=lambda request: True, when="before"):
    """Yields a new folder with version 1 in it, until a run makes no request at the position.

    `act(folder, distance)` hears of each request from the position on, and may answer it.
    """
    if old:
        save(f"{s3.url}/old", old, 1, s3.direct_options)
    files = s3.client.cat(s3.client.find(f"{s3.url}/old")) if old else {}
    for position in itertools.count():
        folder, numbers, reached = f"{s3.url}/at{position}", itertools.count(-position), []
        s3.client.pipe({key.replace("/old/", f"/at{position}/"): v for key, v in files.items()})

        def hook(request, folder=folder, numbers=numbers, reached=reached):
            if not counts(request) or (distance := next(numbers)) < 0:
                return None
            reached.append(True)
            return act(folder, distance)

        s3.traffic.before = lambda request: None
        setattr(s3.traffic, when, hook)
        yield folder
        if not reached:
            assert position
            return


@pytest.mark.parametrize(
    ("old", "new", "when"),
    [(*pair, "before") for pair in [*LAYOUTS, ("file", "verified"), *FIRST_SAVES[2:]]]
    + [(*pair, "after") for pair in [*LAYOUTS[1:], (None, "shards")]],
)
def test_each_request_is_refused_in_turn(s3, old, new, when):
    """A refusal after the server has carried the request out stands for an answer that is lost."""

    def refuse(folder, distance):
        return None if distance else 403

    seen, before = set(), 1 if old else None
    counts = is_change if when == "after" else lambda request: True
    old_stamps = functools.cache(lambda: stamps(s3, f"{s3.url}/old"))
    for folder in at_each_position(s3, old, refuse, counts, when):
        has_returned = returns(save, folder, new, 2, s3.options)
        is_untouched = stamps(s3, folder) == old_stamps()
        version = before if is_untouched else version_of(folder, new, s3.direct_options)
        assert version in ({2} if has_returned else {before, 2})
        seen.add(version)
    assert seen == {before, 2} or when == "after"


@pytest.mark.parametrize("kind", ["file", "sharded model", "step"])
def test_a_request_that_is_sent_again_does_not_lose_to_itself(s3, kind):
    lost = []

    def lose_the_answer(request):
        if "If-None-Match" in request.headers and request.path not in lost:
            lost.append(request.path)
            return 500
        return None

    s3.traffic.after = lose_the_answer
    save(s3.url, kind, 1, s3.options, overwrite=False)
    assert lost
    assert version_of(s3.url, kind, s3.direct_options) == 1


def test_nor_does_the_last_request_of_an_upload_in_parts(s3):
    lost = []

    def lose_the_answer(request):
        if request.command == "POST" and "uploadId" in request.path and not lost:
            lost.append(request.path)
            return 500
        return None

    s3.traffic.after, path = lose_the_answer, f"{s3.url}/m.safetensors"
    options = s3.options | {"s3_additional_kwargs": {"Metadata": {"owner": "me"}}}
    ck.save(path, {key: np.ones(3 << 20, "u1") for key in "abc"}, storage_options=options)
    assert lost
    assert version_at(path, s3.direct_options) == 1
    assert s3.client.getxattr(path, "owner") == "me"


@pytest.mark.parametrize(("old", "new"), OVERWRITES + FIRST_SAVES)
def test_a_kill_before_each_request(s3, tmp_path, old, new):
    def keep_a_copy():  # A kill leaves the objects just as they are.
        files = s3.client.cat(keys) if (keys := s3.client.find(f"{s3.url}/run")) else {}
        states.append({key.partition("/run/")[2]: data for key, data in files.items()})

    states, versions = [], []
    if old:
        save(f"{s3.url}/run", old, 1, s3.direct_options)
    s3.traffic.before = lambda request: keep_a_copy() if is_change(request) else None
    save(f"{s3.url}/run", new, 2, s3.options)
    keep_a_copy()
    assert not any("treekit" in name for name in states[-1])
    for number, state in enumerate(states):
        for name, data in state.items():
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).write_bytes(data)
        versions.append(version_in(tmp_path / str(number), new))
        assert not versions[-1] or version_for_others(tmp_path / str(number), new) == versions[-1]
    assert [version for version, _ in itertools.groupby(versions)] == [1 if old else None, 2]
    folder = f"{s3.url}/again"
    s3.client.pipe(
        {f"{folder}/{name}": data for name, data in states[versions.index(2) - 1].items()}
    )
    assert version_in(folder, new, s3.direct_options) == versions[0]
    save(folder, new, 2, s3.direct_options)
    assert version_of(folder, new, s3.direct_options) == 2


@pytest.mark.parametrize(("old", "new"), [*LAYOUTS, *FIRST_SAVES[1:3], (None, "step")])
def test_another_writer_comes_before_each_change(s3, old, new):
    def act(folder, distance):
        if not distance and returns(save, folder, new, 3, s3.direct_options):
            winners.add(3)

    for folder in at_each_position(s3, old, act, is_change):
        winners = set()
        if returns(save, folder, new, 2, s3.options):
            winners.add(2)
        version = version_of(folder, new, s3.direct_options)
        assert version in winners
        assert "model" not in new or int(s3.client.cat_file(f"{folder}/config.json")) == version


@pytest.mark.parametrize("old", ["file", "shards"])
def test_two_writers_that_each_remove_the_others_kind(s3, s3_port, old):
    """The first is stopped at one change, the second at another, and they finish in that order."""
    url = s3.url
    with servers.relay(s3_port) as traffic, concurrent.futures.ThreadPoolExecutor(1) as pool:
        options = servers.s3_options(traffic.port)
        for first, second, stop in [
            ("file", "shards", 3),  # Each has committed, and is about to remove the other.
            ("shards", "file", 1),
            *([("file", "shards", 2)] if old == "file" else [("shards", "file", 0)]),
        ]:
            has_stopped, may_go_on, running = threading.Event(), threading.Event(), []

            def act(
                folder, distance, second=second, stop=stop, state=(has_stopped, may_go_on, running)
            ):
                has_stopped, may_go_on, running = state
                numbers = itertools.count()

                def wait(request):
                    if is_change(request) and next(numbers) == stop:
                        has_stopped.set()
                        assert may_go_on.wait(60)

                if not distance:
                    traffic.before = wait
                    running.append(pool.submit(returns, save, folder, second, 3, options))
                    running[0].add_done_callback(lambda _: has_stopped.set())
                    assert has_stopped.wait(60)

            s3.url = f"{url}/{first}{stop}"
            for folder in at_each_position(s3, old, act, is_change):
                has_stopped.clear(), may_go_on.clear(), running.clear()
                try:
                    assert returns(save, folder, first, 2, s3.options)
                finally:
                    may_go_on.set()
                assert all(future.result() for future in running)
                assert version_of(folder, first, s3.direct_options) in (2, 3)


def test_the_same_file_is_saved_again_while_shards_replace_it(s3):
    """S3's ETag is a hash, so the request that removes the old file takes the new one too."""

    def save_again(request):
        if request.command == "DELETE":
            save(s3.url, "file", 1, s3.direct_options)

    save(s3.url, "file", 1, s3.direct_options)
    s3.traffic.before = save_again
    save(s3.url, "shards", 2, s3.options)
    assert version_in(s3.url, "shards", s3.direct_options) == 2


@pytest.mark.parametrize(("kind", "rival"), [*LAYOUTS[::3], ("verified", "file")])
def test_without_overwrite_one_of_two_writers_wins(s3, kind, rival):
    def act(folder, distance):
        if not distance and returns(save, folder, rival, 3, s3.direct_options, overwrite=False):
            winners.append(3)

    for folder in at_each_position(s3, None, act, is_change):
        winners = []
        if returns(save, folder, kind, 2, s3.options, overwrite=False):
            winners.append(2)
        assert winners == [version_of(folder, kind, s3.direct_options)]


@pytest.mark.parametrize(("old", "new"), [*LAYOUTS[::3], ("step", "step")])
def test_a_writer_comes_before_each_read_of_a_reader(s3, old, new):
    save(f"{s3.url}/new", new, 2, s3.direct_options)
    step = s3.client.cat(s3.client.find(f"{s3.url}/new"))

    def act(folder, distance):
        if not distance and new == "step":  # As a user would, whom treekit has refused.
            s3.client.rm(folder, recursive=True)
            prefix = s3.url.removeprefix("s3://") + "/new"
            s3.client.pipe({key.replace(prefix, folder): data for key, data in step.items()})
        elif not distance:
            save(folder, new, 2, s3.direct_options)

    def is_read(request):
        return request.command == "GET" and "list-type" not in request.path

    seen = set()
    for folder in at_each_position(s3, old, act, is_read):
        seen.add(version_at(f"{folder}/{KINDS[old][0]}", s3.options))
    assert seen >= {1, None}


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("orbax", "orbax", "new step"),
        ("step", "step", "new step"),
        ("model", "model", "new folder"),
    ],
)
def test_what_a_bucket_cannot_replace_at_once_is_refused_untouched(s3, old, new, remedy):
    save(s3.url, old, 1, s3.direct_options)
    assert remedy in refusal(save, s3.url, new, 2, s3.options)
    assert {method for method, _ in s3.traffic.requests} <= {"GET", "HEAD"}
    if old == "model":  # The same config is no change.
        save(s3.url, "sharded model", 1, s3.options)


def test_a_live_upload_from_elsewhere_is_left_alone_and_a_stale_one_replaced(s3, monkeypatch):
    s3.client.pipe({f"{s3.url}/7/upload.treekit-partial": b"far 1 x", f"{s3.url}/7/w/0": b"?"})
    assert "another writer" in refusal(save, s3.url, "step", 2, s3.options)
    monkeypatch.setattr(bucket, "_CLAIM_SECONDS", -5)
    assert "overwrite=True" in refusal(save, s3.url, "step", 2, s3.options, overwrite=False)
    save(s3.url, "step", 2, s3.options)
    assert not [key for key in s3.client.find(s3.url) if key.endswith(("partial", "w/0"))]


def test_a_killed_writers_shards_go_once_they_are_stale(s3, monkeypatch):
    s3.client.pipe_file(f"{s3.url}/m-00001-of-00002.safetensors", b"?")
    for seconds, files in [(3600, 4), (-5, 3)]:
        monkeypatch.setattr(bucket, "_STRAY_SECONDS", seconds)
        save(s3.url, "shards", 1, s3.options)
        assert len(s3.client.find(s3.url)) == files
    assert version_in(s3.url, "shards", s3.options) == 1


def test_a_bucket_that_may_not_be_listed(s3):
    def policy(request):
        path, _, query = request.path.partition("?")
        is_missing = request.command in ("GET", "HEAD") and not s3.client.isfile(path[1:])
        return 403 if "list-type" in query or is_missing else None

    s3.traffic.before = policy
    for first in ("file", "shards"):
        folder = f"{s3.url}/{first}"
        save(folder, first, 0, s3.options, overwrite=False)
        for version, kind in enumerate(["shards", "shards", "file", "file"], 1):
            assert "already exists" in refusal(save, folder, kind, 9, s3.options, overwrite=False)
            save(folder, kind, version, s3.options)
            assert version_at(f"{folder}/m.safetensors", s3.options) == version
            assert len(s3.client.find(folder)) == (3 if kind == "shards" else 1)


@contextlib.contextmanager
def before_each_change(act, can_exchange):
    """Of the disk, outside a writer's hidden folder."""
    is_acting = threading.Lock()

    def wrapped(function):
        def change(*paths, **options):
            is_seen = not options and any("treekit-partial" not in str(path) for path in paths)
            if is_seen and is_acting.acquire(blocking=False):
                try:
                    act()
                finally:
                    is_acting.release()
            return function(*paths, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink"):
            patch.setattr(os, name, wrapped(getattr(os, name)))
        exchange = disk._exchange if can_exchange else lambda *paths: False
        patch.setattr(disk, "_exchange", wrapped(exchange))
        yield


FOLDERS = [
    ("orbax", "orbax"),
    ("step", "step"),
    *itertools.permutations(["model", "sharded model"]),
]
on_disk = pytest.mark.parametrize(
    ("old", "new", "can_exchange"),
    [(*pair, True) for pair in OVERWRITES + FIRST_SAVES + FOLDERS]
    + [(*pair, False) for pair in FOLDERS],
)


@on_disk
def test_a_kill_before_each_change_to_a_disk(tmp_path, old, new, can_exchange):
    root, states = tmp_path / "root", []

    def keep_a_copy():  # A kill leaves the files just as they are.
        states.append(shutil.copytree(root, tmp_path / str(len(states))))

    root.mkdir()
    if old:
        save(root / "run", old, 1)
    with before_each_change(keep_a_copy, can_exchange):
        save(root / "run", new, 2)
    keep_a_copy()
    versions = []
    for state in states:
        versions.append(version_in(state / "run", new))
        if versions[-1] and can_exchange:
            assert version_for_others(state / "run", new) == versions[-1]
        save(state / "run", new, 3)
        assert (listing(state), listing(state / "run")) == (["run"], listing(root / "run"))
    assert [version for version, _ in itertools.groupby(versions)] == [1 if old else None, 2]


@on_disk
def test_each_change_to_a_disk_fails_in_turn(tmp_path, old, new, can_exchange):
    for position in itertools.count():
        folder, numbers = tmp_path / str(position), itertools.count(-position)

        def fail(numbers=numbers):
            if not next(numbers):
                raise OSError(errno.EIO, "Input/output error")

        if old:
            save(folder, old, 1)
        with before_each_change(fail, can_exchange):
            has_returned = returns(save, folder, new, 2)
        assert version_in(folder, new) in ({2} if has_returned else {1 if old else None, 2})
        if next(numbers) <= 0:
            assert position
            assert has_returned
            break


@pytest.mark.parametrize("kind", ["shards", "orbax", "step"])
def test_a_folder_is_replaced_before_each_look_of_a_reader(tmp_path, monkeypatch, kind):
    folder, other, stat, seen = tmp_path / "run", tmp_path / "other", os.stat, set()
    save(folder, kind, 1)
    save(other, kind, 2)
    for position in itertools.count():
        numbers = itertools.count(-position)

        def swap_then_stat(*arguments, numbers=numbers, **options):
            if not next(numbers):
                for old, new in [(folder, "aside"), (other, "run"), (tmp_path / "aside", "other")]:
                    old.rename(tmp_path / new)
            return stat(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", swap_then_stat)
            seen.add(version_at(folder / KINDS[kind][0]))
        if next(numbers) <= 0:
            break
    assert seen == {1, 2, None}


@pytest.mark.parametrize("kinds", [("file", "shards", "more shards"), ("step",)], ids=str)
def test_writers_and_a_reader_on_one_disk(tmp_path, kinds):
    save(tmp_path, kinds[0], 0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(save, tmp_path, kind, n) for n, kind in enumerate(kinds * 4, 1)]
        while not all(writer.done() for writer in writers):
            version_at(tmp_path / KINDS[kinds[0]][0])
    assert [writer.exception() for writer in writers] == [None] * len(writers)
    assert version_in(tmp_path, kinds[0]) == version_for_others(tmp_path, kinds[0]) > 0


def test_files_beside_the_weights(tmp_path, monkeypatch):
    save(tmp_path / "m", "model", 1, overwrite=False)
    (tmp_path / "m/logs").mkdir()
    (tmp_path / "m/logs/notes").write_text("mine")
    save(tmp_path / "m", "sharded model", 2)
    assert (tmp_path / "m/logs/notes").read_text() == "mine"
    monkeypatch.chdir(tmp_path / "m")
    assert "working folder" in refusal(save, pathlib.Path(), "model", 3)
    save(pathlib.Path(), "model", 2)
    (tmp_path / "m/m.safetensors").unlink()
    assert "config.json: it already" in refusal(save, tmp_path / "m", "model", 3, overwrite=False)


def test_a_file_beside_another_tools_shards(tmp_path, s3):
    write_shards(tmp_path, [{"x": np.ones(1)}, {"y": np.ones(1)}], "m.safetensors.index.json")
    for shard in tmp_path.glob("model-*"):
        shard.rename(tmp_path / shard.name.replace("model", "m"))
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "m-"))
    s3.client.pipe({f"{s3.url}/{file.name}": file.read_bytes() for file in tmp_path.iterdir()})
    for folder, options in [(tmp_path, None), (s3.url, s3.options)]:
        assert "already exists" in refusal(save, folder, "file", 2, options, overwrite=False)
        save(folder, "file", 2, options)
    assert listing(tmp_path) == ["m.safetensors"]
    assert len(s3.client.find(s3.url)) == 1


@pytest.mark.parametrize("name", ["other.npz", "logs/other.npz"])
def test_a_folder_is_not_replaced_over_another_writers_file(tmp_path, monkeypatch, name):
    def copy_and_then_save(source, *arguments, **options):
        monkeypatch.undo()
        shutil.copytree(source, *arguments, **options)
        ck.save(tmp_path / "m" / name, {"x": 5})

    save(tmp_path / "m", "model", 1)
    (tmp_path / "m/logs").mkdir()
    monkeypatch.setattr(shutil, "copytree", copy_and_then_save)
    assert "another writer" in refusal(save, tmp_path / "m", "model", 2)
    assert version_for_others(tmp_path / "m", "model") == 1
    assert ck.load(tmp_path / "m" / name) == {"x": 5}


@pytest.mark.parametrize("name", ["old.npz", "other.npz", "logs/other.npz", "orbax"])
def test_a_save_just_before_a_folder_is_exchanged_is_kept(tmp_path, monkeypatch, name):
    def save_and_then_exchange(*paths):
        monkeypatch.undo()
        ck.save(tmp_path / "m" / name, {"x": 5}, overwrite=True)
        return disk._exchange(*paths)

    save(tmp_path / "m", "model", 1)
    ck.save(tmp_path / "m/old.npz", {"x": 4})
    monkeypatch.setattr(disk, "_exchange", save_and_then_exchange)
    save(tmp_path / "m", "model", 2)
    assert version_for_others(tmp_path / "m", "model") == 2
    assert ck.load(tmp_path / "m" / name) == {"x": 5}


@pytest.mark.parametrize("name", ["other.npz", "orbax"])
def test_a_writer_whose_folder_is_replaced_is_told_so(tmp_path, name):
    def replace_the_folder(amount):
        save(tmp_path / "m", "model", 2)

    save(tmp_path / "m", "model", 1)
    source, target = open_source({"x": np.ones(1)}), Target.of(tmp_path / "m" / name, None, False)
    assert "folder was replaced" in refusal(write, source, target, advance=replace_the_folder)
    assert version_for_others(tmp_path / "m", "model") == 2


def test_a_killed_writers_copy_of_a_folder_goes_at_the_next_save(tmp_path):
    save(tmp_path / "m", "model", 1)
    shutil.copytree(tmp_path / "m", tmp_path / ".m.killed.treekit-partial/new")
    save(tmp_path / "m", "model", 1)
    assert listing(tmp_path) == ["m"]


def test_a_mount_point_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    save(tmp_path / "m", "model", 1)
    monkeypatch.setattr(pathlib.Path, "is_mount", lambda path: path.name == "m")
    assert "can't be moved" in refusal(save, tmp_path / "m", "model", 2)
    save(tmp_path / "m", "sharded model", 1)


@pytest.mark.parametrize("kind", ["file", "shards"])
def test_a_neighbour_whose_name_ends_like_a_saves_code_keeps_its_shards(tmp_path, kind):
    neighbour = tmp_path / "m-2027010209300000.safetensors"
    ck.save(neighbour, {key: np.full(10, 7) for key in "abc"}, max_shard_size=160)
    save(tmp_path, kind, 1, overwrite=False)
    save(tmp_path, kind, 2)
    assert (version_of(tmp_path, kind), version_at(neighbour)) == (2, 7)


def is_missing(path, options=None):
    """A trainer would start from nothing."""
    try:
        ck.load(path, storage_options=options)
    except tk.TreeError as error:
        return isinstance(error, FileNotFoundError)
    return False


@pytest.mark.parametrize(("old", "new"), LAYOUTS[1:])
def test_a_checkpoint_that_is_being_replaced_is_never_missing(tmp_path, monkeypatch, old, new):
    stat = os.stat
    for position in itertools.count():
        numbers, folder = itertools.count(-position), tmp_path / str(position)

        def save_then_stat(*arguments, numbers=numbers, folder=folder, **options):
            if not next(numbers):
                save(folder, new, 2)
            return stat(*arguments, **options)

        save(folder, old, 1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", save_then_stat)
            assert not is_missing(folder / "m.safetensors")
        if next(numbers) <= 0:
            break
    opened = ck.open(folder)
    shutil.rmtree(folder)
    assert "changed after" in refusal(ck.load, opened)


def test_shards_that_become_a_file_in_a_bucket_are_never_missing(s3):
    def act(folder, distance):
        if not distance:
            save(folder, "file", 2, s3.direct_options)

    for folder in itertools.islice(at_each_position(s3, "shards", act), 4):
        assert not is_missing(f"{folder}/m.safetensors", s3.options)
