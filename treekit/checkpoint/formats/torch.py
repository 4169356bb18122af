"""PyTorch's pickles, read only through its restricted unpickler."""

from __future__ import annotations

import bisect
import contextlib
import pathlib
import re
import zipfile
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from treekit._core import peers
from treekit._core.errors import import_extra
from treekit.checkpoint import _lazy, _nesting
from treekit.checkpoint._entry import Checkpoint, Entry, python_entry, unreadable
from treekit.checkpoint._lazy import Array
from treekit.checkpoint._spans import Span
from treekit.checkpoint.formats import npz, torch_pickles
from treekit.checkpoint.formats.torch_pickles import SAVE_TENSORS, StandIn
from treekit.checkpoint.storage.files import check_shape, file_error
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source

Tensor = Any  # PyTorch may not be installed.

_FIRST_SAFE_VERSION = (2, 10)
_SEVERAL = (
    "this file holds several saves end to end, as torch.distributed.checkpoint writes them.",
    "Save one object to a file. For a distributed checkpoint, use "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'model.pt').",
)


def read(path: Location) -> Checkpoint:
    torch = import_extra("torch", "torch", "Reading a PyTorch file")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _FIRST_SAFE_VERSION:
        cause = f"PyTorch {torch.__version__} can be made to run code by a file that it loads."
        raise file_error(path, cause, 'Upgrade it: pip install "torch>=2.10"')
    source = Source(path)
    with source.open() as file:
        members = _check_file(source, file)
        # The tensors' bytes can be used where they lie, unless they need inflating or swapping.
        is_plain = bool(members) and not any(map(_needs_decoding, members))
        # torch.load would hand a path with this suffix to the safetensors library.
        maps = is_plain and isinstance(path, pathlib.Path) and path.suffix != ".safetensors"
        if is_plain and not maps:
            with contextlib.suppress(_NoOffsets, NotImplementedError):
                return _load(torch, source, file, _Offsets(members))
        checkpoint = _load(torch, source, file, maps=maps)
        if not members and file.tell() < source.size and file.read(1) == b"\x80":
            raise file_error(path, *_SEVERAL)
        return checkpoint


def _needs_decoding(member: zipfile.ZipInfo) -> bool:
    is_big_endian = member.filename.endswith("/byteorder") and member.file_size == len("big")
    return is_big_endian or member.compress_type != zipfile.ZIP_STORED


def _check_file(source: Source, file: BinaryIO) -> list[zipfile.ZipInfo]:
    """Refuse what torch.load would misread. Gives the zip's members; none before PyTorch 1.6."""
    head, members = file.read(2), []
    if head == b"PK":
        npz.check_directory(source)
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            inside = {member.filename.partition("/")[2]: member for member in members}
            if "constants.pkl" in inside:
                cause = "this is a TorchScript program, and loading that could run code."
                raise file_error(source.path, cause, SAVE_TENSORS)
            if min((member.header_offset for member in members), default=0):
                raise file_error(source.path, *_SEVERAL)
            if "data.pkl" in inside:
                with archive.open(inside["data.pkl"]) as pickled:
                    head = pickled.read(2)
    if head in (b"\x80\4", b"\x80\5"):
        cause = f"it was saved with pickle_protocol={head[1]}, which PyTorch can't read safely."
        remedy = "If you trust it, load it with PyTorch and save it without pickle_protocol."
        raise file_error(source.path, cause, remedy)
    return members


class _NoOffsets(Exception):
    """PyTorch didn't say where a tensor's bytes are, so the file must be read whole."""


class _Offsets:
    """Where tensors lie in the file. PyTorch notes that on those it loads to the meta device."""

    def __init__(self, members: list[zipfile.ZipInfo]) -> None:
        self._members = sorted(members, key=lambda member: member.header_offset)
        self._starts = [member.header_offset for member in self._members]

    def entry(self, tensor: Tensor, source: Source) -> Entry:
        dtype = peers.tensor_dtype(tensor.dtype)
        is_dense = str(tensor.layout) == "torch.strided" and not tensor.is_nested
        if not is_dense or not isinstance(dtype, np.dtype) or tensor.is_conj() or tensor.is_neg():
            raise _NoOffsets
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", None) or 0
        after = bisect.bisect(self._starts, start - 1)
        # PyTorch works the offset out, so compare it with the zip's own directory.
        if not (
            0 < after < len(self._starts)
            and self._members[after - 1].file_size == storage.nbytes()
            and self._starts[after] - start - storage.nbytes() in (0, 16, 24)
        ):
            raise _NoOffsets
        shape = check_shape(list(tensor.shape), dtype, "a tensor")
        strides = [step * dtype.itemsize for step in tensor.stride()]
        first = tensor.storage_offset() * dtype.itemsize
        extent = sum((size - 1) * step for size, step in zip(shape, strides)) + dtype.itemsize
        if tensor.numel() and first + extent > self._members[after - 1].file_size:
            raise ValueError("a tensor reaches past the end of its storage")
        if tensor.is_contiguous():
            return Entry(Span(source, start + first, shape, dtype))
        raw = Span(source, start + first, (extent,), np.dtype(np.uint8))
        return Entry(
            _lazy.borrowed(
                shape,
                dtype,
                lambda: np.ndarray(shape, dtype, raw.read(), 0, strides),
                needs=raw.needs,
            )
        )


def _load(
    torch: ModuleType,
    source: Source,
    file: BinaryIO,
    offsets: _Offsets | None = None,
    maps: bool = False,
) -> Checkpoint:
    def call() -> object:
        file.seek(0)
        place = "meta" if offsets else "cpu"
        return torch.load(source.path if maps else file, place, weights_only=True, mmap=maps)

    root = torch_pickles.load(torch, source.path, call)
    nesting, leaves = _nesting.separate(root, torch_pickles.plain_value)
    unknown = next((leaf for leaf in leaves.values() if isinstance(leaf, StandIn)), None)
    if unknown and not any(map(peers.is_tensor, leaves.values())):
        raise torch_pickles.needs_code(source.path, unknown.name)

    def entry(leaf: object) -> Entry:
        if isinstance(leaf, StandIn):
            cause = f"{source.path} has a {leaf.name} here, and loading that could run code."
            return unreadable(cause)
        if not peers.is_tensor(leaf):
            return python_entry(leaf, source.path)
        return offsets.entry(leaf, source) if offsets else tensor_entry(leaf, source)

    return Checkpoint({name: entry(leaf) for name, leaf in leaves.items()}, nesting)


def tensor_entry(tensor: Tensor, source: Source | None = None) -> Entry:
    if obstacle := peers.tensor_obstacle(tensor):
        return unreadable(f"in {source.path}, {obstacle[0]}" if source else obstacle[0])
    dtype = peers.tensor_dtype(tensor.dtype)

    def view() -> Array:
        if source:
            source.check()  # Touching the map of a file that was cut would crash the process.
        return peers.tensor_to_numpy(tensor)

    return Entry(_lazy.borrowed(check_shape(list(tensor.shape), dtype, "a tensor"), dtype, view))
