"""PyTorch files that hold more than tensors, or that are not what they seem."""

import argparse
import collections
import fractions
import pathlib
import warnings
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkpoint.support import assert_identical, awkward_tree, ramp, refusal
from tests.support import require
from treekit import checkpoint as ck
from treekit._cli import main
from treekit.checkpoint.formats import torch as torch_format

torch = require("torch")
either_layout = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Options(dict):
    """Like Lightning's AttributeDict."""


class Losses(list):
    pass


class Announced:
    calls = 0

    def __reduce__(self):
        return announce, ()


def announce():
    Announced.calls += 1


@either_layout
def test_metrics_and_arguments_beside_the_weights(tmp_path, zipped):
    arrays = {
        "f": ramp(2, 3).T,
        "big": ramp(2).astype(">i4"),
        "empty": ramp(0),
        "s": np.array(["ab"]),
    }
    saved = {
        "model": {"w": torch.ones(2)},
        "best": np.float64(0.1),
        "args": argparse.Namespace(rate=0.5, out=pathlib.PosixPath("a/b"), n=np.int32(3)),
        "options": Options(depth=2),
        "history": collections.defaultdict(list, loss=Losses([1.0, 2.0])),
        "arrays": arrays,
    }
    torch.save(saved, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    trusted = set(torch.serialization.get_safe_globals())
    want = {
        "model": {"w": np.ones(2, np.float32)},
        "best": np.array(0.1),
        "args": {"rate": 0.5, "out": "a/b", "n": np.array(3, np.int32)},
        "options": {"depth": 2},
        "history": {"loss": [1.0, 2.0]},
        "arrays": {**arrays, "big": ramp(2, dtype=np.int32)},
    }
    assert_identical(ck.load(tmp_path / "m.pt"), want)
    assert set(torch.serialization.get_safe_globals()) == trusted


@either_layout
def test_other_objects_are_listed_and_never_built(tmp_path, zipped):
    others = {
        "call": Announced(),
        "half": fractions.Fraction(1, 2),
        "o": np.array([None]),
        "f": len,
    }
    torch.save(
        {"w": torch.ones(2), **others}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped
    )
    message = refusal(ck.load, tmp_path / "m.pt")
    assert all(f"{name}: " in message for name in others)
    assert "fractions.Fraction" in message
    assert_identical(ck.load(tmp_path / "m.pt", skip=list(others)), {"w": np.ones(2, np.float32)})
    assert not Announced.calls


def test_a_whole_pickled_module_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "m.pt")
    message = refusal(ck.open, tmp_path / "m.pt")
    assert "torch.nn.modules.linear.Linear" in message
    assert "state_dict()" in message


@either_layout
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_named(tmp_path, zipped, protocol):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt", **options)
    assert f"pickle_protocol={protocol}" in refusal(ck.open, tmp_path / "m.pt")


@either_layout
def test_saves_end_to_end_are_refused(tmp_path, zipped):
    with (tmp_path / "m.pt").open("wb") as file:
        for n in (1, 2):
            torch.save(torch.full((2,), n), file, _use_new_zipfile_serialization=zipped)
    assert "several saves" in refusal(ck.open, tmp_path / "m.pt")


def test_a_distributed_checkpoint_is_refused_with_a_remedy_that_works(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with warnings.catch_warnings(action="ignore"):  # It says that there is only one process.
        dcp.save(
            {"a": torch.ones(2), "b": torch.zeros(2)}, checkpoint_id=tmp_path / "run" / "step_1"
        )
        dcp_to_torch_save(tmp_path / "run" / "step_1", tmp_path / "m.pt")
    for path in ("run", "run/step_1", "run/step_1/__0_0.distcp"):
        assert "dcp_to_torch_save" in refusal(ck.open, tmp_path / path)
    assert set(ck.open(tmp_path / "m.pt")) == {"a", "b"}


@pytest.mark.parametrize("name", ["m.safetensors", "deflated.pt"])
def test_a_file_under_another_name_or_compressed(tmp_path, name):
    weight = torch.arange(6.0).reshape(2, 3)
    saved = {"w": weight, "view": weight.T[1:], "row": weight[1], "wide": weight[0].expand(2, 3)}
    torch.save({**saved, "empty": torch.ones(0, 2), "n": 1}, tmp_path / "m.safetensors")
    with (
        zipfile.ZipFile(tmp_path / "m.safetensors") as old,
        zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for member in old.namelist():
            new.writestr(member, old.read(member))
    want = {key: value.numpy() for key, value in saved.items()}
    assert_identical(ck.load(tmp_path / name), {**want, "empty": ramp(0, 2), "n": 1})


@pytest.mark.parametrize("which", ["0", "1"])
@pytest.mark.parametrize("cut", [4, 64])
def test_a_short_storage_record_is_refused(tmp_path, which, cut):
    torch.save({"a": torch.ones(100), "b": torch.ones(100)}, tmp_path / "whole.pt")
    writer = torch._C.PyTorchFileWriter(str(tmp_path / "m.pt"))
    with zipfile.ZipFile(tmp_path / "whole.pt") as old:
        for member in old.namelist():
            name, data = member.partition("/")[2], old.read(member)
            data = data[:-cut] if name == f"data/{which}" else data
            if name not in ("version", ".data/serialization_id"):
                writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    with pytest.raises(RuntimeError):
        torch.load(tmp_path / "m.pt")
    assert "m.pt: the checkpoint is damaged" in refusal(ck.load, tmp_path / "m.pt")


def test_a_file_saved_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.arange(3.0)}, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(ck.load(tmp_path / "m.pt"), {"w": ramp(3)})


@pytest.fixture(params=["in memory", "mapped"])
def either_size(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(torch_format, "_MOST_BYTES_IN_MEMORY", 0)


def test_pytorch_reads_what_treekit_saved(tmp_path, either_size):
    names = "bool int8 uint16 uint32 int64 float16 bfloat16 float64 complex128 float8_e4m3fn"
    tensors = {n: torch.arange(6).reshape(2, 3).to(getattr(torch, n)) for n in names.split()}
    tree = {"model": {n: ramp(2, 3, dtype=getattr(jnp, n).dtype) for n in tensors}}
    tree["rest"] = [jnp.float32(2), ramp(0, 2), ramp(2, 3).T, {3: ("adam", 0.5, None)}]
    ck.save(tmp_path / "m.pt", tree)
    for mmap in (False, True):
        got = torch.load(tmp_path / "m.pt", weights_only=True, mmap=mmap)
        *arrays, plain = got["rest"]
        want = [torch.tensor(2.0), torch.empty(0, 2), torch.arange(6.0).reshape(2, 3).T]
        torch.testing.assert_close((got["model"], arrays), (tensors, want), rtol=0, atol=0)
        assert plain == {3: ("adam", 0.5, None)}
        assert not any(vars(tensor) for tensor in got["model"].values())
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


def test_what_pytorch_cant_hold_comes_back(tmp_path, either_size):
    tree = {**awkward_tree(), "more": (b"", 2**3000, np.array(["ab"]))}
    ck.save(tmp_path / "m.pth", tree, metadata={"step": "7"})
    assert torch.load(tmp_path / "m.pth", weights_only=True)["wide"].item() == 2**40 + 1
    assert_identical(ck.load(tmp_path / "m.pth"), tree)
    assert ck.open(tmp_path / "m.pth").extra == {"step": "7"}
    assert "no room" in refusal(ck.save, tmp_path / "n.pt", {"a": 1}, metadata={"step": "7"})


def test_a_stored_file_with_treekits_metadata():
    path = pathlib.Path(__file__).parent / "fixtures" / "v1.pt"
    assert_identical(ck.load(path), awkward_tree())


def test_a_tensor_that_a_script_moved_brings_no_metadata_along(tmp_path):
    ck.save(tmp_path / "m.pt", {"a": ramp(2), "text": b""})
    torch.save({"b": torch.load(tmp_path / "m.pt")["a"]}, tmp_path / "n.pt")
    assert_identical(ck.load(tmp_path / "n.pt"), {"b": ramp(2)})


def test_rules_make_a_state_dict(tmp_path):
    ck.save(tmp_path / "m.msgpack", {"dense": {"kernel": ramp(3, 2), "bias": ramp(2)}})
    rules = [
        ck.Rule("dense.kernel", "0.weight", rearrange="i o -> o i"),
        ck.Rule("dense.bias", "0.bias"),
    ]
    (tmp_path / "r.toml").write_text(ck.Rules(rules).to_toml())
    paths = [str(tmp_path / name) for name in ("m.msgpack", "m.pt", "r.toml")]
    assert main(["convert", *paths[:2], "--rules", paths[2], "--verify"]) == 0
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    model.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True))
    assert model(torch.ones(3)).tolist() == (ramp(3, 2).sum(0) + ramp(2)).tolist()


def test_a_skip_leaves_a_nested_state_dict_whole(tmp_path):
    torch.save({"model": {"fc.weight": torch.ones(1)}, "x": len}, tmp_path / "m.pt")
    ck.convert(tmp_path / "m.pt", tmp_path / "n.pt", skip="x")
    assert torch.load(tmp_path / "n.pt") == {"model": {"fc.weight": torch.ones(1)}}


def test_a_pytorch_file_in_a_bucket(s3):
    ck.save(f"{s3.url}/m.pt", {"w": ramp(3)}, storage_options=s3.options)
    with s3.client.open(f"{s3.url}/m.pt") as file:
        assert torch.load(file, weights_only=True)["w"].tolist() == [0, 1, 2]


def test_tied_names_that_save_model_keeps_as_metadata(tmp_path):
    import safetensors.torch

    model = torch.nn.ModuleDict(
        {"head": torch.nn.Linear(2, 3, bias=False), "embed": torch.nn.Embedding(3, 2)}
    )
    model.head.weight = model.embed.weight
    weight, path = model.embed.weight.detach().numpy(), tmp_path / "m.safetensors"
    safetensors.torch.save_model(model, path, metadata={"best": "embed.weight"})
    both = {"embed.weight": weight, "head.weight": weight}
    assert_identical(ck.load(path), both)
    for like in (both, {"embed.weight": weight}, {"head.weight": weight}):
        assert_identical(ck.load(path, like), like)
    ck.convert(path, tmp_path / "n.safetensors", ck.Rule("embed.weight", "wte"))
    assert_identical(ck.load(tmp_path / "n.safetensors"), {"wte": weight, "head.weight": weight})
    assert ck.open(tmp_path / "n.safetensors").extra == {"best": "embed.weight"}


def test_packed_float4_and_its_scales_agree_with_safetensors(tmp_path):
    import safetensors.torch

    packed = torch.arange(256, dtype=torch.uint8).reshape(4, 64)
    scales = torch.tensor([0.5, 4.0]).to(torch.float8_e8m0fnu)
    tensors = {"w": packed.view(torch.float4_e2m1fn_x2), "s": scales}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    values = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    want = np.array([[values[byte & 15], values[byte >> 4]] for byte in range(256)]).reshape(4, 128)
    got = ck.load(tmp_path / "theirs.safetensors")
    assert (got["w"].dtype, got["s"].tolist()) == (jnp.float4_e2m1fn, [0.5, 4.0])
    np.testing.assert_array_equal(got["w"].astype(float), want)
    part = ck.load(tmp_path / "theirs.safetensors", rules=ck.Rule("w", take="1:3, 5:10"))
    np.testing.assert_array_equal(part["w"].astype(float), want[1:3, 5:10])

    got["odd"] = got["w"][:, :3]
    ck.save(tmp_path / "ours.safetensors", got)
    back = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    for name, tensor in tensors.items():
        assert back[name].dtype == tensor.dtype
        assert torch.equal(back[name].view(torch.uint8), tensor.view(torch.uint8))
    assert_identical(ck.load(tmp_path / "ours.safetensors"), got)
    halves = {"a": got["w"][0, :3], "b": got["w"][0, 3:6]}  # A byte then spans two blocks.
    rule = ck.Rule("{p}", "w", concat={"p": {"a": 3, "b": 3}})
    ck.convert(halves, tmp_path / "joined.safetensors", rule)
    joined = safetensors.torch.load_file(tmp_path / "joined.safetensors")["w"]
    assert joined.view(torch.uint8).tolist() == [0, 1, 2]
