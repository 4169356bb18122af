"""PyTorch's pickles, read only through its restricted unpickler."""

from __future__ import annotations

import pathlib
import pickle
import re
import zipfile
from typing import Any

import numpy as np

from treekit._core.errors import import_extra
from treekit.checkpoint import _lazy, _nesting
from treekit.checkpoint._entry import Checkpoint, Entry, python_entry, unreadable
from treekit.checkpoint._lazy import Array
from treekit.checkpoint.formats import npz
from treekit.checkpoint.storage.files import check_shape, file_error
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source

_FIRST_SAFE_VERSION = (2, 10)
_SAVE_TENSORS = "Save tensors only, as torch.save(model.state_dict(), path) does."


def read(path: Location) -> Checkpoint:
    torch: Any = import_extra("torch", "torch", "Reading a PyTorch file")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _FIRST_SAFE_VERSION:
        cause = f"PyTorch {torch.__version__} can be made to run code by a file that it loads."
        raise file_error(path, cause, 'Upgrade it: pip install "torch>=2.10"')
    source = Source(path)
    with source.open() as file:
        is_zip = file.read(2) == b"PK"  # The older layout can't be mapped, and is read whole.
        if is_zip:
            npz.check_directory(source)
            with zipfile.ZipFile(file) as archive:
                if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
                    cause = "this is a TorchScript program, and loading that could run code."
                    raise file_error(path, cause, _SAVE_TENSORS)
        file.seek(0)
        try:
            maps = is_zip and isinstance(path, pathlib.Path)
            root = torch.load(
                path if maps else file, map_location="cpu", weights_only=True, mmap=maps
            )
        except (pickle.UnpicklingError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "weights_only" not in str(error):
                raise
            # PyTorch's own message advises turning the protection off.
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if not needed:
                raise ValueError("PyTorch's restricted unpickler can't read it") from None
            cause = f"its pickle needs {needed[1]}, and loading that could run code."
            raise file_error(path, cause, _SAVE_TENSORS) from None
    nesting, leaves = _nesting.separate(root)
    entries = {
        name: tensor_entry(torch, leaf, source)
        if isinstance(leaf, torch.Tensor)
        else python_entry(leaf, path)
        for name, leaf in leaves.items()
    }
    return Checkpoint(entries, nesting)


def tensor_entry(torch: Any, tensor: Any, source: Source | None = None) -> Entry:
    name = str(tensor.dtype).removeprefix("torch.")
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    if not is_dense or name not in np.sctypeDict:
        place = f"in {source.path}, " if source else ""
        return unreadable(f"{place}this {name} tensor ({tensor.layout}) has no NumPy form.")
    dtype = np.dtype(name)

    def view() -> Array:
        if source:
            source.check()  # Touching the map of a file that was cut would crash the process.
        plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        if dtype.isbuiltin == 2:  # bfloat16 and float8 have no .numpy().
            plain = plain.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return np.asarray(plain.numpy().view(dtype))

    return Entry(_lazy.borrowed(check_shape(list(tensor.shape), dtype, "a tensor"), dtype, view))
