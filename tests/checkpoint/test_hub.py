"""The real `huggingface_hub` client, against a stand-in for the hub on localhost."""

import itertools
import tempfile

import numpy as np
import pytest

from tests.checkpoint import servers
from tests.checkpoint.hub import REPOSITORY, Hub
from tests.checkpoint.support import assert_identical, refusal
from tests.checkpoint.test_commits import returns, save, version_at, version_for_others
from tests.support import require
from treekit import checkpoint as ck

pytestmark = [
    pytest.mark.any_jax,
    pytest.mark.standard_promotion,
    pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning"),  # The client's own call.
]

URL = f"hf://{REPOSITORY}"


@pytest.fixture
def hub(monkeypatch):
    require("fsspec")
    library, hub = require("huggingface_hub"), Hub()
    for name in ("XET", "TELEMETRY", "PROGRESS_BARS"):
        monkeypatch.setattr(f"huggingface_hub.constants.HF_HUB_DISABLE_{name}", True)
    with servers.serving(hub.respond) as hub.traffic:
        endpoint = f"http://127.0.0.1:{hub.traffic.port}"
        hub.options = {"endpoint": endpoint, "token": "dummy-token"}

        def stay_here(request):
            assert str(request.url).startswith(f"{endpoint}/")

        library.get_session().event_hooks["request"].insert(0, stay_here)
        yield hub
        library.close_session()


def files_in(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def files_of(tmp_path, kind, version):
    save(tmp_path / f"{kind}{version}", kind, version)
    return files_in(tmp_path / f"{kind}{version}")


def test_163_shards_take_few_calls_beyond_the_reads(hub, tmp_path):
    tree = {f"w{n}": np.full(4, n) for n in range(163)}
    ck.save(tmp_path / "model.safetensors", tree, max_shard_size=1)
    hub.commit(files_in(tmp_path))
    assert_identical(ck.load(URL, storage_options=hub.options), tree)
    paths = [path for _, path in hub.traffic.requests]
    calls = [path for path in paths if "/resolve/" not in path]
    assert len(calls) <= 20, calls
    assert len(paths) < 3 * 163 + 10


def test_revisions(hub, tmp_path):
    first = hub.commit(files_of(tmp_path, "shards", 1), "old")
    hub.commit(files_of(tmp_path, "file", 2), "refs/pr/1")
    hub.commit(files_of(tmp_path, "file", 3), "feature/v1.0")
    hub.commit(files_of(tmp_path, "shards", 4))
    for url, revision, version in [
        (URL, None, 4),
        (f"hf://models/{REPOSITORY}", None, 4),
        (URL, "old", 1),
        (f"{URL}@old", "old", 1),
        (f"{URL}@{first}", None, 1),
        (f"{URL}@refs/pr/1", None, 2),
        (f"hf://models/{REPOSITORY}@refs%2Fpr%2F1", None, 2),
        (URL, "refs/pr/1", 2),
        (f"{URL}@feature%2Fv1.0", None, 3),
    ]:
        options = {**hub.options, "revision": revision}
        assert version_at(url, options) == version
        assert version_at(f"{url}/m.safetensors", {"hf": options}) == version
    options = {**hub.options, "revision": "main"}
    assert "not the same" in refusal(ck.open, f"{URL}@old", storage_options=options)
    for url, cause in [(f"{URL}@next", "next"), ("hf://owner/other", "log in")]:
        with pytest.raises(FileNotFoundError, match=cause):
            ck.open(url, storage_options=hub.options)
    hub.commit(hub.files(), "next")
    assert version_at(f"{URL}@next", hub.options) == 4


def test_a_commit_before_any_request_of_a_load_changes_nothing(hub, tmp_path):
    old, new, seen = files_of(tmp_path, "shards", 1), files_of(tmp_path, "shards", 2), []
    while not seen or len(hub.traffic.requests) >= len(seen):
        hub.commit(old)
        hub.traffic.requests.clear()
        numbers = itertools.count(-len(seen))
        hub.traffic.before = lambda _, n=numbers: None if next(n) else hub.commit(new) and None
        seen.append(version_at(URL, hub.options))
    assert [version for version, _ in itertools.groupby(seen)] == [2, 1]


def test_a_commit_of_another_file_is_not_blamed_on_the_target(hub):
    def commit_first(request):
        if "/commit/" in request.path:
            hub.commit(hub.files() | {"README.md": b"new"})

    hub.traffic.before = commit_first
    message = refusal(ck.save, f"{URL}/m.npz", {"x": 1}, storage_options=hub.options)
    assert "made a commit" in message
    assert "already exists" not in message


def test_a_gated_model_gives_the_hubs_reason(hub, tmp_path):
    hub.commit(files_of(tmp_path, "file", 1))
    hub.gate = "Your request to access model owner/model is awaiting a review"
    with pytest.raises(PermissionError, match=hub.gate):
        ck.load(URL, storage_options=hub.options)


def test_each_save_is_one_commit(hub, tmp_path):
    counts = {"shards": 3, "more shards": 4, "file": 1, "sharded model": 4, "model": 2}
    for version, kind in enumerate(["shards", *counts, "orbax", "step", "step"], 1):
        if version not in (1, 7):
            assert "exists" in refusal(save, f"{URL}/run", kind, 0, hub.options, overwrite=False)
        save(f"{URL}/run", kind, version, hub.options)
        assert len(hub.commits) == version + 1
        assert kind not in counts or len(hub.files()) == counts[kind] + 1
        for name, data in hub.files().items():
            (tmp_path / str(version) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(version) / name).write_bytes(data)
        assert version_for_others(tmp_path / str(version) / "run", kind) == version
    assert version_at(f"{URL}/run/7", hub.options) == version


def test_a_save_to_a_branch_holds_one_shard_on_disk_at_a_time(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    held = []
    hub.traffic.before = lambda _: held.append(len(files_in(tmp_path)))
    hub.commit(hub.files(), "refs/pr/1")
    tree = {str(n): np.full(100, n) for n in range(10)}
    url = f"{URL}@refs/pr/1/model.safetensors"
    ck.save(url, tree, max_shard_size=800, storage_options=hub.options)
    assert (max(held), len(hub.commits), len(hub.files())) == (1, 3, 1)
    assert_identical(ck.load(url, storage_options=hub.options), tree)
    assert "model.safetensors" in refusal(ck.save, URL, tree, storage_options=hub.options)
    assert ".gitignore" in refusal(save, f"{URL}/ignored", "file", 1, hub.options)


@pytest.mark.parametrize("fault", ["refusal", "writer"])
def test_a_fault_before_each_request_of_a_save(hub, tmp_path, fault):
    old, theirs = files_of(tmp_path, "shards", 1), files_of(tmp_path, "file", 3)
    for position in itertools.count():
        hub.commit(old)
        numbers = itertools.count(-position)

        def act(request, numbers=numbers):
            if not next(numbers):
                return 403 if fault == "refusal" else hub.commit(theirs) and None
            return None

        hub.traffic.before = act
        has_returned = returns(save, URL, "more shards", 2, hub.options)
        hub.traffic.before = lambda request: None
        assert version_at(URL, hub.options) in ({2, 3} if has_returned else {1, 2, 3})
        assert len(hub.files()) in (1, 3, 4)
        if next(numbers) <= 0:
            assert has_returned
            break


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
@pytest.mark.parametrize("is_treekits", [False, True])
def test_a_pytorch_file_beside_safetensors_is_the_same_model_unless_treekit_saved_it(
    hub, tmp_path, is_treekits, name
):
    torch = require("torch")
    ck.save(tmp_path / "model.safetensors", {"w": np.ones(2)})
    if not is_treekits:
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    hub.commit(files_in(tmp_path))
    if is_treekits:
        ck.save(f"{URL}/{name}", {"w": np.zeros(2)}, storage_options=hub.options)
        assert "several checkpoints" in refusal(ck.load, URL, storage_options=hub.options)
    else:
        assert ck.load(URL, storage_options=hub.options)["w"].tolist() == [1, 1]


def test_an_export_is_one_commit_and_an_adapter_names_its_base(hub, tmp_path):
    ck.save(tmp_path / "model.safetensors", {"fc.weight": np.ones((2, 3), "f2")})
    hub.commit(files_in(tmp_path) | {"config.json": b"{}", "tokenizer.json": b"[]"})
    options = {"base": URL, "storage_options": hub.options}
    lora = {"fc.lora_a": np.ones((3, 1)), "fc.lora_b": np.ones((1, 2))}
    ck.export(lora, f"{URL}/tuned", **options)
    assert f'"{REPOSITORY}"'.encode() in hub.files()["tuned/adapter_config.json"]
    before = len(hub.traffic.requests)
    ck.export({"fc.weight": np.zeros((2, 3), "f4")}, URL, overwrite=True, **options)
    assert sum("/commit/" in path for _, path in hub.traffic.requests[before:]) == 1
    assert b"float32" in hub.files()["config.json"]
    assert not ck.load(URL, storage_options=hub.options)["fc.weight"].any()
