"""PyTorch files that hold more than tensors, or that are not what they seem."""

import argparse
import collections
import fractions
import pathlib
import warnings
import zipfile

import numpy as np
import pytest

from tests.checkpoint.support import assert_identical, ramp, refusal
from tests.support import require
from treekit import checkpoint as ck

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
def test_a_file_that_cant_be_mapped(tmp_path, name):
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
