"""Checkpoints in a real S3 server, on a web server, on the hub and in other file systems."""

import contextlib
import io
import itertools
import json
import os
import pathlib
import sys
import threading
import traceback
import zipfile

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy

import treekit as tk
from tests.checkpoint import servers
from tests.checkpoint.support import assert_identical, awkward_tree, ramp, refusal, write_shards
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint.storage import prefetch

pytestmark = pytest.mark.any_jax

FILES = [".safetensors", ".npz", ".msgpack", ".eqx"]
OLD = {f"w{n}": ramp(500) + n for n in range(3)}
NEW = {name: -array for name, array in OLD.items()}


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(prefetch, "_CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(prefetch, "_AHEAD_BYTES", 1 << 17)


def names_in(s3):
    return sorted(key.rpartition("/")[2] for key in s3.client.find(s3.url))


@pytest.mark.parametrize("suffix", FILES)
def test_a_round_trip_through_s3(s3, suffix):
    url, tree = f"{s3.url}/a b+c%20{suffix}", {**awkward_tree(), "large": ramp(700_000)}
    ck.save(url, tree, storage_options=s3.options)
    assert_identical(ck.load(url, storage_options=s3.options), tree)
    assert_identical(ck.load(s3.url + "/", storage_options=s3.options), tree)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ck.save(url, NEW, storage_options=s3.options)
    ck.save(url, NEW, overwrite=True, storage_options=s3.options)
    assert_identical(ck.load(url, storage_options=s3.options), NEW)
    assert names_in(s3) == [f"a b+c%20{suffix}"]


def test_each_library_reads_what_was_uploaded(s3):
    tree = {"odd": ramp(3, dtype=np.int8), "large": ramp(1_500_000), "half": ramp(1, dtype="f2")}
    options = {**s3.options, "default_block_size": 5 << 20}  # So that it goes up in parts.
    for suffix, read in {
        ".safetensors": safetensors.numpy.load,
        ".npz": lambda data: dict(np.load(io.BytesIO(data))),
        ".msgpack": flax.serialization.msgpack_restore,
    }.items():
        ck.save(f"{s3.url}/m{suffix}", tree, storage_options=options)
        assert_identical(read(s3.client.cat_file(f"{s3.url}/m{suffix}")), tree)
    assert any("partNumber=2" in path for _, path in s3.traffic.requests)


@pytest.mark.parametrize("kind", ["safetensors", "npz", "compressed.npz", "msgpack", "eqx"])
def test_only_the_bytes_that_are_needed_move(web, tmp_path, kind):
    random = np.random.default_rng(0)
    tree = {f"w{n:03}": random.random(8_000, np.float32) for n in range(100)}
    writers = {
        "safetensors": lambda path: safetensors.numpy.save_file(tree, path),
        "npz": lambda path: np.savez(path, **tree),
        "compressed.npz": lambda path: np.savez_compressed(path, **tree),
    }
    writers.get(kind, lambda path: ck.save(path, tree))(tmp_path / f"m.{kind}")
    opened = ck.open(f"{web.url}/m.{kind}")
    headers = web.traffic.sent
    assert headers < (70_000 if "safetensors" in kind or "npz" in kind else 250_000)
    assert_identical(opened["w050"].read(), tree["w050"])
    assert web.traffic.sent - headers < 1.02 * tree["w050"].nbytes
    web.traffic.sent = 0
    assert_identical(ck.load(f"{web.url}/m.{kind}", at="w007"), tree["w007"])
    assert web.traffic.sent - headers < 1.02 * tree["w007"].nbytes


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_reads_overlap_and_nothing_is_fetched_twice(web, tmp_path, small_requests, suffix):
    tree = {f"h{n}": {"w": ramp(90 + 40 * n, 100), "b": ramp(n + 1)} for n in range(12)}
    ck.save(tmp_path / f"m{suffix}", tree)
    opened, web.traffic.sent = ck.open(f"{web.url}/m{suffix}"), 0
    three_at_once, turns = threading.Barrier(3, timeout=60), itertools.count()
    web.traffic.before = lambda _: None if next(turns) >= 3 else three_at_once.wait() * 0
    rules = [ck.Rule("h{n}.w", "h{n}.w", rearrange="a b -> b a", dtype="float64")]
    ck.convert(opened, tmp_path / "out.npz", rules)
    assert not three_at_once.broken
    assert web.traffic.sent <= (tmp_path / f"m{suffix}").stat().st_size
    assert_identical(ck.load(tmp_path / "out.npz")["h3"]["w"], tree["h3"]["w"].T.astype("f8"))


def test_many_small_tensors_share_requests(web, tmp_path):
    tree = {str(n): ramp(4) + n for n in range(2000)}
    safetensors.numpy.save_file(tree, tmp_path / "m.safetensors")
    assert_identical(ck.load(f"{web.url}/m.safetensors"), tree)
    assert len(web.traffic.requests) < 12


def test_a_conversion_from_bucket_to_bucket(s3, monkeypatch, small_requests):
    tree = {"stacked": ramp(4, 300, 100), "note": "text"}
    ck.save(f"{s3.url}/in.safetensors", tree, storage_options=s3.options)
    monkeypatch.setattr("tempfile.tempdir", "/nonexistent")  # No local copy can be made.
    rules = [ck.Rule("stacked", "layers.{n}", unstack="n")]
    for target, options in [("m.msgpack", {}), ("m.safetensors", {"max_shard_size": "250KB"})]:
        url = f"{s3.url}/out/{target}"
        ck.convert(f"{s3.url}/in.safetensors", url, rules, storage_options=s3.options, **options)
        opened = ck.open(url, storage_options=s3.options)
        assert_identical(opened["layers.3"].read(), tree["stacked"][3])
        assert opened["note"].read() == "text"
    ck.convert(url, url, dtype="float64", overwrite=True, storage_options=s3.options)
    assert ck.open(url, storage_options=s3.options)["layers.0"].dtype == np.float64
    ck.convert(url, url, dtype="float32", overwrite=True, storage_options=s3.options)
    assert ck.open(url, storage_options=s3.options)["layers.0"].dtype == np.float32
    assert names_in(s3) == ["in.safetensors", "m.msgpack", "m.safetensors"]


def test_each_store_gets_its_own_options(s3, web, tmp_path):
    ck.save(tmp_path / "m.npz", OLD)
    web.traffic.before = lambda request: None if request.headers["X-Pass"] == "open" else 401
    options = {"s3": s3.options, "https": {"headers": {"X-Pass": "open"}}}
    ck.convert(f"{web.url}/m.npz", f"{s3.url}/m.npz", storage_options=options)
    assert_identical(ck.load(f"{s3.url}/m.npz", storage_options=options), OLD)
    assert '{"s3": {...}' in refusal(ck.open, f"{web.url}/m.npz", storage_options=s3.options)


def test_the_command_line_takes_urls(s3, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    require("s3fs").S3FileSystem.clear_instance_cache()
    ck.save(tmp_path / "m.npz", OLD)
    source, url = str(tmp_path / "m.npz"), f"{s3.url}/lr[1].safetensors"
    flags = ["--max-shard-size", "4KB", "--metadata", "step=7", "--verify", "--overwrite"]
    for _ in range(2):
        assert main(["convert", source, url, *flags]) == 0
    assert len(names_in(s3)) == 3
    assert main(["diff", source, s3.url]) == 0
    assert main(["show", s3.url]) == 0
    assert "w2" in capsys.readouterr().out
    require("s3fs").S3FileSystem.clear_instance_cache()


def test_credentials_for_one_folder_are_enough(s3):
    folder = f"{s3.url}/allowed"
    s3.traffic.before = lambda request: None if "allowed" in request.path else 403
    ck.save(f"{folder}/model.safetensors", OLD, storage_options=s3.options, max_shard_size=4000)
    s3.traffic.requests.clear()
    assert_identical(ck.load(folder, storage_options=s3.options), OLD)
    assert len(s3.traffic.requests) < 30


def test_a_signed_url(s3):
    ck.save(f"{s3.url}/m.safetensors", OLD, storage_options=s3.options)
    options = {**s3.options, "config_kwargs": {"signature_version": "s3v4"}}
    url = require("s3fs").S3FileSystem(**options).url(f"{s3.url}/m.safetensors")
    opened = ck.open(url)
    assert_identical(ck.load(opened), OLD)
    assert "?" not in str(opened.paths[0])


def test_a_server_that_would_compress_is_asked_not_to(web, tmp_path):
    ck.save(tmp_path / "m.npz", OLD)
    web.traffic.before = lambda request: (
        406 if "gzip" in request.headers["Accept-Encoding"] else None
    )
    assert_identical(ck.load(f"{web.url}/m.npz"), OLD)


def test_a_missing_object_or_bucket(s3, web):
    for url, options in [
        (f"{s3.url}/m.safetensors", s3.options),
        ("s3://no-such-bucket/m.npz", s3.options),
        (f"{web.url}/m.safetensors", None),
    ]:
        with pytest.raises(FileNotFoundError) as caught:
            ck.load(url, storage_options=options)
        assert isinstance(caught.value, tk.TreeError)
        assert str(caught.value).startswith(f"{url}: no such file")
    ck.save(f"{s3.url}/m.safetensors", OLD, storage_options=s3.options)  # The miss isn't cached.
    assert len(ck.open(s3.url, storage_options=s3.options)) == 3


def everything_shown(function, *arguments, **options):
    """The error as a traceback shows it, and every error that is chained to it."""
    with pytest.raises(tk.TreeError) as caught:
        function(*arguments, **options)
    error, text = caught.value, ""
    while error:
        text += "".join(traceback.format_exception_only(error)) + repr(error)
        error = error.__cause__ or error.__context__
    return text


def test_refused_credentials(s3):
    ck.save(f"{s3.url}/m.npz", OLD, storage_options=s3.options)
    for wrong in ({"secret": "hunter2"}, {"key": "hunter2"}):
        options = {**s3.options, **wrong}
        with pytest.raises(PermissionError, match="access was refused"):
            ck.open(f"{s3.url}/m.npz", storage_options=options)
        shown = everything_shown(ck.save, f"{s3.url}/new.npz", OLD, storage_options=options)
        assert "credentials" in shown
        assert "hunter2" not in shown


@pytest.mark.parametrize("status", [401, 403, 404, 500])
def test_no_secret_reaches_a_message(web, tmp_path, status):
    ck.save(tmp_path / "m.npz", OLD)
    address = web.url.removeprefix("http://")
    for method in ("HEAD GET", "GET"):
        web.traffic.before = lambda request, m=method: status if request.command in m else None
        for url, options in [
            (f"http://me:hunter2@{address}/m.npz", None),
            (f"http://hunter2@{address}/m.npz", None),
            (f"{web.url}/m.npz?a=1&Signature=hunter2%2F%3D", None),
            (f"{web.url}/m.npz", {"headers": {"Authorization": "Bearer hunter2"}}),
            (f"{web.url}/m.npz", {"params": {"token": "hunter2"}}),
        ]:
            shown = everything_shown(ck.load, url, storage_options=options)
            assert "hunter2" not in shown
            assert f"{address}/m.npz" in shown
            assert ("access was refused" in shown) == (status in (401, 403))


def test_no_secret_reaches_a_message_about_a_bad_url(s3):
    for url in (
        "s3://me:hunter2/hunter3@models/m.npz",
        "nonsense://me:hunter2@models/m.npz",
        pathlib.Path("https://me:hunter2@127.0.0.1/m.npz"),
        "s3://me:hunter2@models/m.npz\0",
    ):
        assert "hunter" not in everything_shown(ck.open, url, storage_options=s3.options)
    for options in ("hunter2", {**s3.options, "no_such_option": "hunter2"}):
        assert "hunter2" not in everything_shown(ck.open, s3.url, storage_options=options)
    assert "hunter2" not in everything_shown(ck.load, OLD, None, "http://hunter2@127.0.0.1/r.toml")


def test_no_secret_reaches_a_file_or_the_terminal(web, tmp_path, capsys):
    write_shards(tmp_path / "model", [{"a": ramp(1)}, {"b": ramp(2)}])
    web.traffic.before = lambda request: None if request.path.endswith("?sig=hunter2") else 403
    url = web.url.replace("//", "//me:hunter2@") + "/model/model.safetensors.index.json?sig=hunter2"
    target = tmp_path / "out.safetensors"
    for command in (["show", url], ["convert", url, str(target), "--overwrite"]):
        assert main(command) == main([*command, "--json"]) == 0
    assert "hunter2" not in "".join(capsys.readouterr()) + repr(ck.open(url).paths)
    assert b"hunter2" not in target.read_bytes()


def test_a_dropped_connection(web, tmp_path):
    ck.save(tmp_path / "m.safetensors", {"w": ramp(100_000)})
    web.traffic.longest_reply = 5000
    with pytest.raises(OSError, match="the request failed") as caught:
        ck.convert(f"{web.url}/m.safetensors", tmp_path / "out.npz")
    assert str(caught.value).startswith(web.url)
    assert not (tmp_path / "out.npz").exists()
    [closed] = servers.free_ports(1)
    assert "the request failed" in refusal(ck.open, f"http://127.0.0.1:{closed}/m.npz")


def test_the_s3_client_mends_a_dropped_connection(s3):
    ck.save(f"{s3.url}/m.safetensors", {"w": ramp(100_000)}, storage_options=s3.options)
    entry = ck.open(f"{s3.url}/m.safetensors", storage_options=s3.options)["w"]
    lengths = iter([5000])
    s3.traffic.before = lambda _: setattr(s3.traffic, "longest_reply", next(lengths, 10**9))
    assert_identical(entry.read(), ramp(100_000))


def test_a_server_that_ignores_ranges(web, s3, tmp_path):
    ck.save(tmp_path / "m.safetensors", OLD)
    ck.save(f"{s3.url}/m.safetensors", OLD, storage_options=s3.options)
    unsigned = {"anon": True, "endpoint_url": s3.options["endpoint_url"]}  # A range is signed.
    for store, options in [(web, None), (s3, unsigned)]:
        store.traffic.ignores_ranges = True
        message = refusal(ck.load, f"{store.url}/m.safetensors", storage_options=options)
        assert "ignores requests for a range" in message


@pytest.mark.parametrize("suffix", FILES)
def test_an_object_that_is_replaced_after_it_was_opened(s3, suffix):
    url = f"{s3.url}/m{suffix}"
    ck.save(url, OLD, storage_options=s3.options)
    opened = ck.open(url, storage_options=s3.options)
    for tree in (NEW, {"shorter": ramp(1)}):
        ck.save(url, tree, overwrite=True, storage_options=s3.options)
        assert "changed after it was opened" in refusal(opened["w2"].read)
    s3.client.rm(url)
    assert "changed after it was opened" in refusal(opened["w2"].read)


def test_an_object_that_is_replaced_during_a_read(s3, small_requests, tmp_path):
    url, target = f"{s3.url}/m.safetensors", f"{s3.url}/out.npz"
    ck.save(tmp_path / "new.safetensors", {"w": -ramp(300_000)})
    ck.save(target, OLD, storage_options=s3.options)

    def replace_half_way(request):
        start = int(request.headers.get("Range", "=0-").split("=")[1].split("-")[0])
        if 600_000 < start <= 600_000 + (1 << 15):
            s3.client.put_file(tmp_path / "new.safetensors", url)

    s3.traffic.before = replace_half_way
    for call, arguments in [(ck.load, ()), (ck.convert, (target, None, None, None, True))]:
        ck.save(url, {"w": ramp(300_000)}, overwrite=True, storage_options=s3.options)
        assert "changed after" in refusal(call, url, *arguments, storage_options=s3.options)
    assert_identical(ck.load(target, storage_options=s3.options), OLD)


def test_shards_are_replaced_where_copying_is_refused(s3):
    url, options = (
        f"{s3.url}/m.safetensors",
        {"storage_options": s3.options, "max_shard_size": 4000},
    )
    ck.save(url, OLD, **options)
    s3.traffic.before = lambda request: 403 if "x-amz-copy-source" in request.headers else None
    ck.save(url, NEW, overwrite=True, **options)
    assert_identical(ck.load(url, storage_options=s3.options), NEW)
    assert len(names_in(s3)) == 3


def test_a_writer_that_gets_there_first_keeps_its_file(s3, web, tmp_path):
    ck.save(tmp_path / "m.npz", NEW)
    source, url = ck.open(f"{web.url}/m.npz"), f"{s3.url}/m.npz"
    web.traffic.before = lambda _: s3.client.pipe_file(url, b"theirs") and None
    assert "already exists" in refusal(ck.convert, source, url, storage_options=s3.options)
    assert s3.client.cat_file(url) == b"theirs"
    s3.client.rm(url)
    ck.convert(source, url, overwrite=True, storage_options=s3.options)
    assert_identical(ck.load(url, storage_options=s3.options), NEW)


@pytest.mark.parametrize("max_shard_size", [None, "2MB"])
def test_a_failed_upload_leaves_the_target_as_it_was(s3, max_shard_size):
    url, options = f"{s3.url}/m.safetensors", {**s3.options, "default_block_size": 5 << 20}
    ck.save(url, OLD, storage_options=options)
    tree = {"a": np.ones(3_000_000, np.float32), "z": np.array([1e30], np.float32)}
    keywords = {"dtype": "f16", "overwrite": True, "max_shard_size": max_shard_size}
    assert "overflow" in refusal(ck.convert, tree, url, storage_options=options, **keywords)
    assert names_in(s3) == ["m.safetensors"]
    uploads = s3.client.list_multipart_uploads(servers.BUCKET)
    assert not [upload for upload in uploads if s3.url.rpartition("/")[2] in upload["Key"]]
    s3.traffic.before = lambda request: 403 if request.command == "PUT" else None
    assert "refused" in refusal(ck.save, url, NEW, overwrite=True, storage_options=options)
    assert_identical(ck.load(url, storage_options=options), OLD)


@pytest.mark.parametrize("home", ["../secret.safetensors", "/secret.safetensors", "%2e%2e/x"])
def test_an_index_names_only_files_beside_it(web, tmp_path, home):
    ck.save(tmp_path / "secret.safetensors", {"a": ramp(1)})
    for name in (home, f"{web.url}/secret.safetensors"):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model" / "m.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        refusal(ck.open, f"{web.url}/model/m.index.json")
    assert all(path.startswith("/model/") for _, path in web.traffic.requests)


def test_other_file_systems(tmp_path):
    memory = require("fsspec").filesystem("memory")
    folder = f"memory://{tmp_path.name}/lr[1]*"
    for size in (None, None, 2000, 2000, None):
        ck.save(f"{folder}/m.safetensors", OLD, overwrite=True, max_shard_size=size)
        assert_identical(ck.load(folder), OLD)
    bad = {"w": np.array([1e30], np.float32)}
    refusal(ck.convert, bad, f"{folder}/m.safetensors", dtype="f16", overwrite=True)
    assert_identical(ck.load(folder), OLD)
    assert len(memory.ls(folder)) == 1
    ck.save(f"file://{tmp_path}/m.npz", OLD)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "m.npz", "inside/m.npz")
    for name in ("inside/m.npz", "inside"):
        assert_identical(ck.load(f"zip://{name}::file://{tmp_path}/all.zip"), OLD)


def test_what_cannot_be_done_with_a_url(web, monkeypatch):
    assert "only be read" in refusal(ck.save, f"{web.url}/m.npz", OLD)
    assert "as a str" in refusal(ck.save, pathlib.Path("s3://bucket/m.npz"), OLD)
    assert "nonsense://a/m.npz: this URL's protocol" in refusal(ck.open, "nonsense://a/m.npz")
    assert "query" in refusal(ck.save, "memory://a/run?lr=1/m.npz", OLD)
    ck.save("memory://lr=1/why?.npz", OLD, overwrite=True)
    assert ck.open("memory://lr=1/why?.npz").format == "npz"
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match="pip install s3fs"):
        ck.open("s3://bucket/m.npz")


@pytest.mark.slow
def test_a_cloud_storage_emulator(cloud_environment, tmp_path):
    require("gcsfs")
    require("gcp_storage_emulator")
    [port] = servers.free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--default-bucket={servers.BUCKET}"]
    options = {"token": "anon", "project": "tests", "endpoint_url": f"http://127.0.0.1:{port}"}
    folder = f"gs://{servers.BUCKET}/run"
    with servers.running(command, lambda: servers.connect(port), tmp_path):
        ck.save(f"{folder}/m.npz", awkward_tree(), storage_options=options)
        assert_identical(ck.load(folder, storage_options=options), awkward_tree())
        url = f"{folder}/model.safetensors"
        ck.save(url, OLD, storage_options=options, max_shard_size=4000)
        ck.save(url, NEW, overwrite=True, storage_options=options, max_shard_size=2000)
        assert_identical(ck.load(url, storage_options=options), NEW)
        client = require("gcsfs").GCSFileSystem(**options, use_listings_cache=False)
        for size, tree, files in [(None, OLD, 2), (4000, NEW, 4)]:
            ck.save(url, tree, overwrite=True, storage_options=options, max_shard_size=size)
            assert_identical(ck.load(url, storage_options=options), tree)
            assert len(client.find(folder)) == files
        opened = ck.open(f"{folder}/m.npz", storage_options=options)
        ck.save(f"{folder}/m.npz", awkward_tree() | OLD, overwrite=True, storage_options=options)
        assert "changed after" in refusal(opened["wide"].read)
        with pytest.raises(FileNotFoundError):
            ck.open(f"{folder}/absent.npz", storage_options=options)
        # TensorStore sees only local files and memory, so it has no credentials to look for.
        step = {"state": OLD, "config": {"rate": 0.1}}
        ck.save(f"{folder}s/3", step, "orbax-step", storage_options=options)
        assert_identical(ck.load(f"{folder}s", storage_options=options), step)


@pytest.mark.slow
def test_a_model_on_the_hub(capsys):
    path = require("huggingface_hub").hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    opened = ck.open("hf://distilbert/distilgpt2")
    with safetensors.safe_open(path, "np") as local:
        assert set(opened) == set(local.keys())
        name = "transformer.h.5.mlp.c_fc.weight"
        assert_identical(opened[name].read(), local.get_tensor(name))
    assert main(["show", "hf://distilbert/distilgpt2@main/model.safetensors"]) == 0
    assert "wte" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError):
        ck.open("hf://distilbert/distilgpt2/absent.safetensors")


def test_one_token_is_not_given_to_two_kinds_of_store(s3, web):
    options = {"s3": s3.options, "headers": {"Authorization": "hunter2"}}
    message = refusal(ck.convert, f"{web.url}/m.npz", f"{s3.url}/m.npz", storage_options=options)
    assert "would give headers to both http:// and s3://" in message
    assert not web.traffic.requests + s3.traffic.requests


def test_a_web_server_that_fails_once(web, tmp_path):
    ck.save(tmp_path / "m.safetensors", OLD, max_shard_size=4000)
    for position in itertools.count():
        numbers = itertools.count(-position)
        web.traffic.before = lambda _, numbers=numbers: None if next(numbers) else 500
        assert_identical(ck.load(f"{web.url}/m.safetensors"), OLD)
        if next(numbers) <= 0:
            break
    assert position > 5


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", None])
@pytest.mark.parametrize("name", ["m.msgpack", "model.safetensors"])
def test_a_web_server_whose_files_change_before_any_request(web, tmp_path, header, name):
    def publish(tree):
        if name == "m.msgpack":
            ck.save(tmp_path / name, tree, overwrite=True)
        else:
            write_shards(tmp_path, [{key: array} for key, array in tree.items()])

    web.traffic.version_header, outcomes = header, set()
    for position in itertools.count():
        publish(OLD)
        numbers, turn = itertools.count(-position), threading.Lock()

        def change(request, numbers=numbers, turn=turn):
            with turn:
                return None if next(numbers) else publish(NEW)

        web.traffic.before = change
        with contextlib.suppress(tk.TreeError):
            found = ck.load(f"{web.url}/{name}")
            outcomes.add(is_old := bool(found["w0"][1] > 0))
            assert_identical(found, OLD if is_old else NEW)
        if next(numbers) <= 0:
            break
    assert outcomes == {True, False}


def test_a_file_that_has_not_changed_for_a_while_is_read_by_range(web, tmp_path):
    ck.save(tmp_path / "m.safetensors", {"w": ramp(100_000)})
    os.utime(tmp_path / "m.safetensors", (1e9, 1e9))
    web.traffic.version_header = "Last-Modified"
    ck.open(f"{web.url}/m.safetensors")
    assert web.traffic.sent < 10_000
