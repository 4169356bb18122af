"""PyTorch's files: written by `torch.save`, and read only through its restricted unpickler.

Where PyTorch can't hold it all, treekit's metadata is an attribute of the first tensor.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import functools
import operator
import pathlib
import pickle
import re
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, BinaryIO, ClassVar

import numpy as np

from treekit._core import libraries
from treekit._core.dtypes import bit_width
from treekit._core.errors import TreeError, import_extra, tree_error
from treekit.checkpoint.formats import Writer, named_by, npz
from treekit.checkpoint.model import lazy, metadata, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, named_dtype, python_entry, unreadable
from treekit.checkpoint.model.lazy import Array, Lazy, Span
from treekit.checkpoint.storage.commit import create
from treekit.checkpoint.storage.limits import check_shape, file_error
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

Tensor = Any  # PyTorch may not be installed.

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_FIRST_SAFE_VERSION = (2, 10)
_SEVERAL = (
    "this file holds several saves end to end, as torch.distributed.checkpoint writes them.",
    "Save one object to a file. For a distributed checkpoint, use "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'model.pt').",
)
_SAVE_TENSORS = "Save tensors only, as torch.save(model.state_dict(), path) does."
_MAX_STAND_INS = 64
_MOST_BYTES_IN_MEMORY = 256 << 20
_lock = threading.Lock()  # PyTorch keeps what it trusts in one global set.


def recognises(path: Location, head: bytes) -> bool:
    if not npz.recognises(path, head):
        return _LEGACY_MAGIC in head[:32]
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return not first.endswith(b".npy") and (
        first.endswith(b"/data.pkl") or named_by(path) == "torch"
    )


def _library() -> ModuleType:
    torch = import_extra("torch", "torch", "A PyTorch file")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _FIRST_SAFE_VERSION:
        cause = f"PyTorch {torch.__version__} can be made to run code by a file that it loads."
        raise tree_error(None, cause, 'Upgrade it: pip install "torch>=2.10"')
    return torch


def read(path: Location) -> Checkpoint:
    source = Source(path)
    with source.open() as file:
        members = _check_file(source, file)
        # The tensors' bytes can be used where they lie, unless they need inflating or swapping.
        # PyTorch's own mmap=True would not notice a record that is shorter than its tensor.
        if members and not any(map(_needs_decoding, members)):
            with contextlib.suppress(_NoOffsets, NotImplementedError):
                return _load(source, file, members)
        checkpoint = _load(source, file, [])
        if not members and file.tell() < source.size and file.read(1) == b"\x80":
            raise file_error(path, *_SEVERAL)
        return checkpoint


def _needs_decoding(member: zipfile.ZipInfo) -> bool:
    is_big_endian = member.filename.endswith("/byteorder") and member.file_size == len("big")
    return is_big_endian or member.compress_type != zipfile.ZIP_STORED


def _check_file(source: Source, file: BinaryIO) -> list[zipfile.ZipInfo]:
    """Refuse what torch.load would misread. Gives the zip's members; none before PyTorch 1.6."""
    head, members = file.read(2), list[zipfile.ZipInfo]()
    if head == b"PK":
        # A last save's zip64 record says where in that save it is. Newer Pythons call that damage.
        file.seek(max(0, source.size - 42))
        tag, offset = file.read(8)[:4], int.from_bytes(file.read(8), "little")
        if tag == b"PK\6\7" and offset < source.size - 98:
            raise file_error(source.path, *_SEVERAL)
        members, _ = npz.directory(source, file)
        inside = {member.filename.partition("/")[2]: member for member in members}
        if "constants.pkl" in inside:
            cause = "this is a TorchScript program, and loading that could run code."
            raise file_error(source.path, cause, _SAVE_TENSORS)
        if members and members[0].header_offset:
            raise file_error(source.path, *_SEVERAL)
        if "data.pkl" in inside:  # Not through zipfile, which wants checksums that may be off.
            head = npz.first_bytes(source, file, inside["data.pkl"], 2)
    if head in (b"\x80\4", b"\x80\5"):
        cause = f"it was saved with pickle_protocol={head[1]}, which PyTorch can't read safely."
        remedy = "If you trust it, load it with PyTorch and save it without pickle_protocol."
        raise file_error(source.path, cause, remedy)
    return members


class _NoOffsets(Exception):
    """PyTorch didn't say where a tensor's bytes are, so the file must be read whole."""


def _where_it_lies(tensor: Tensor, source: Source, members: list[zipfile.ZipInfo]) -> Entry:
    """PyTorch notes the offset of each tensor that it loads to the meta device."""
    dtype = libraries.tensor_dtype(tensor.dtype)
    is_dense = str(tensor.layout) == "torch.strided" and not tensor.is_nested
    if not is_dense or not isinstance(dtype, np.dtype) or tensor.is_conj() or tensor.is_neg():
        raise _NoOffsets
    storage = tensor.untyped_storage()
    start, nbytes = getattr(storage, "_checkpoint_offset", None) or 0, storage.nbytes()
    after = bisect.bisect(members, start - 1, key=operator.attrgetter("header_offset"))
    # PyTorch works the offset out, so compare it with the zip's own directory.
    is_inside = 0 < after < len(members) and members[after - 1].file_size == nbytes
    if not is_inside or members[after].header_offset - start - nbytes not in (0, 16, 24):
        raise _NoOffsets
    shape = check_shape(list(tensor.shape), dtype, "a tensor")
    strides = [step * dtype.itemsize for step in tensor.stride()]
    first = tensor.storage_offset() * dtype.itemsize
    extent = sum((size - 1) * step for size, step in zip(shape, strides)) + dtype.itemsize
    if tensor.numel() and first + extent > nbytes:
        raise ValueError("a tensor reaches past the end of its storage")
    if tensor.is_contiguous():
        return Entry(Span(source, start + first, shape, dtype))
    raw = Span(source, start + first, (extent,), np.dtype(np.uint8))
    return Entry(lazy.Derived(shape, dtype, lambda x: np.ndarray(shape, dtype, x, 0, strides), raw))


def _load(source: Source, file: BinaryIO, members: list[zipfile.ZipInfo]) -> Checkpoint:
    """Given the zip's `members`, it reads no tensor."""
    root = _unpickle(source.path, file, "meta" if members else "cpu")
    containers, leaves = nesting.separate(root, _plain_value)
    tensors = [leaf for leaf in leaves.values() if libraries.is_tensor(leaf)]
    unknown = next((leaf for leaf in leaves.values() if isinstance(leaf, _Unbuilt)), None)
    if unknown and not tensors:
        raise _needs_code(source.path, unknown.name)

    def entry(leaf: Any) -> Entry:
        if isinstance(leaf, _Unbuilt):
            cause = f"{source.path} has a {leaf.name} here, and loading that could run code."
            return unreadable(cause)
        if not libraries.is_tensor(leaf):
            return python_entry(leaf, source.path)
        if members:
            return _where_it_lies(leaf, source, members)
        if obstacle := libraries.tensor_obstacle(leaf):
            return unreadable(f"in {source.path}, {obstacle[0]}")
        dtype = libraries.tensor_dtype(leaf.dtype)
        shape = check_shape(list(leaf.shape), dtype, "a tensor")
        return Entry(lazy.Derived(shape, dtype, lambda: libraries.tensor_to_numpy(leaf)))

    entries = {name: entry(leaf) for name, leaf in leaves.items()}
    texts = [vars(tensor)[metadata.KEY] for tensor in tensors if metadata.KEY in vars(tensor)]
    if not texts:
        return Checkpoint(entries, containers)
    record = metadata.loads(texts[0].encode(), source.path)
    if record["names"] != _digest(entries):  # A script has edited the file, or moved the tensor.
        record |= {"nesting": containers, "inline": {}, "marks": {}}
    return metadata.decode(entries, record, edited=True)


class _Unbuilt:
    """A stand-in for an object in the pickle. It only remembers its arguments."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> _Unbuilt:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __repr__(self) -> str:
        return self.name


def _stand_in(name: str, container: type | None = None) -> type:
    """`container` replaces a subclass of dict or list, which PyTorch would not fill."""
    fields: dict[str, object] = {"name": name}
    if container:
        fields["__new__"] = lambda *_: container()
    return type(name, (_Unbuilt,), fields)


def _unpickle(path: Location, file: BinaryIO, device: str) -> object:
    """PyTorch refuses a whole file if its pickle names a class that it doesn't trust.

    So each such name is bound to a stand-in. Nothing that the file names is imported or called.
    """
    torch, stand_ins = _library(), dict[str, type]()
    for _ in range(2 * _MAX_STAND_INS):
        # PyTorch's messages leave out the name of the builtins module.
        bound = [(c, n if "." in n else f"builtins.{n}") for n, c in stand_ins.items()]
        try:
            with _lock, torch.serialization.safe_globals(bound):
                file.seek(0)
                return torch.load(file, device, weights_only=True)
        except pickle.UnpicklingError as error:
            text = str(error)
        except (TypeError, AttributeError):
            if not stand_ins:
                raise
            break  # PyTorch needed the real class, as for a subclass of Tensor.
        needed = re.search(r"GLOBAL (\S+)", text)
        filled = re.search(rf"Can only (SET)?.*<class '{re.escape(__name__)}\.(\S+)'>", text)
        if needed and needed[1] not in stand_ins:
            names = [needed[1], *(() if stand_ins else _untrusted_names(torch, file))]
            stand_ins |= {name: _stand_in(name) for name in names[:_MAX_STAND_INS]}
        elif filled:
            container = collections.OrderedDict if filled[1] else list
            stand_ins[filled[2]] = _stand_in(filled[2], container)
        elif needed or stand_ins:
            raise _needs_code(path, needed[1] if needed else list(stand_ins)[-1])
        else:  # PyTorch's own message advises turning the protection off.
            raise ValueError("PyTorch's restricted unpickler can't read it")
    raise _needs_code(path, list(stand_ins)[-1])


def _untrusted_names(torch: ModuleType, file: BinaryIO) -> list[str]:
    """All at once, if PyTorch can list them. It can't for a file from before PyTorch 1.6."""
    file.seek(0)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except (ValueError, pickle.UnpicklingError):
        return []
    return sorted(name.removeprefix("builtins.") for name in names)


def _needs_code(path: Location, name: str) -> TreeError:
    cause = f"its pickle needs {name}, and loading that could run code."
    return file_error(path, cause, _SAVE_TENSORS)


def _plain_value(value: object) -> object:
    """The data of a NumPy value, a Namespace or a path. Any other stand-in stays as it is."""
    if not isinstance(value, _Unbuilt):
        return value
    try:
        match value.name.replace("._core.", ".core."), value.arguments, value.state:
            case "argparse.Namespace" | "types.SimpleNamespace", (), dict() | None as fields:
                return fields or {}
            case "pathlib.PosixPath" | "pathlib._local.PosixPath", parts, None:
                return str(pathlib.PurePosixPath(*parts))
            case "bytes", (), None:
                return b""
            case "numpy.core.multiarray.scalar", (dtype, data), None:
                return _array(data, dtype, (), False)
            case "numpy.core.multiarray._reconstruct", _, (1, shape, dtype, is_fortran, data):
                return _array(data, dtype, shape, is_fortran)
    except (TypeError, ValueError, AttributeError, IndexError):  # Such as an array of objects.
        pass
    return value


def _array(data: object, dtype: _Unbuilt, shape: tuple[int, ...], is_fortran: bool) -> object:
    (code, *_), order, data = dtype.arguments, dtype.state[1], _plain_value(data)
    if not isinstance(data, bytes) or not re.fullmatch(r"[biufcSU]\d+", code):
        raise TypeError
    flat = np.frombuffer(data, named_dtype(order + code))
    return flat.reshape(shape, order="F" if is_fortran else "C")


def prepare(checkpoint: Checkpoint) -> Writer:
    torch = _library()

    def store(name: str, entry: Entry) -> Lazy:
        return entry.data if _torch_dtype(entry.data.dtype) else metadata.as_unsigned(entry.data)

    plain = {name: entry for name, entry in checkpoint.items() if _is_picklable(entry)}
    rest = {name: entry for name, entry in checkpoint.items() if name not in plain}
    stored, record = metadata.encode(dataclasses.replace(checkpoint, entries=rest), store)
    needs_record = any(record.get(part) for part in ("notes", "inline", "extra", "marks"))
    if needs_record and not stored:
        cause = "without any array, a PyTorch file has no room for this tree's metadata."
        raise tree_error(None, cause, "Choose another format.")

    def write(path: Location) -> None:
        with _in_memory(stored, path) as arrays, create(path) as file:
            tensors = {name: _tensor(torch, array, stored[name]) for name, array in arrays.items()}
            if needs_record:
                text = metadata.dumps({**record, "names": _digest([*plain, *tensors])}).decode()
                setattr(next(iter(tensors.values())), metadata.KEY, text)
            values = {name: entry.read() for name, entry in plain.items()} | tensors
            is_flat = checkpoint.nesting is nesting.FLAT
            containers = dict.fromkeys(checkpoint, nesting.LEAF) if is_flat else checkpoint.nesting
            signed = _Signed(file)
            try:
                torch.save(nesting.fill(containers, values.get), signed)
            except RuntimeError as error:  # It fails again as it closes, which hides the cause.
                raise (error.__context__ or error) from None
            signed.finish()

    return write


class _Signed:
    """Gives a zip file treekit's mark as its comment, whose length is in its last two bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._held, self.flush = file, b"", file.flush

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        last = self._held + bytes(view[-2:])
        self._file.write(last[:-2])
        self._file.write(view[:-2])
        self._held = last[-2:]
        return len(view)

    def finish(self) -> None:
        self._file.write(len(metadata.MAGIC).to_bytes(2, "little") + metadata.MAGIC)


def _digest(names: Iterable[str]) -> int:
    return zlib.crc32(ascii(sorted(names)).encode())


def _is_picklable(entry: Entry) -> bool:
    """Whether it is a Python value that PyTorch's restricted unpickler reads."""
    value = entry.detail
    is_awkward = value == b"" or (isinstance(value, int) and value.bit_length() >= 255 * 8)
    return entry.form == "number" or (entry.form == "constant" and not is_awkward)


@contextlib.contextmanager
def _in_memory(stored: Mapping[str, Lazy], target: Location) -> Iterator[dict[str, Array]]:
    """`torch.save` wants every array at once, so a large model is mapped from a temporary file."""
    if sum(data.nbytes for data in stored.values()) <= _MOST_BYTES_IN_MEMORY:
        yield {name: data.read() for name, data in stored.items()}
        return
    folder = target.parent if isinstance(target, pathlib.Path) else None
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = {}
        for name, data in stored.items():
            starts[name] = file.tell()
            lazy.write_to(data, file)
            file.write(bytes(-file.tell() % 64))
        file.flush()
        mapped = np.memmap(file, np.uint8, "r+")
        yield {name: mapped[start:][: stored[name].nbytes] for name, start in starts.items()}


@functools.lru_cache(maxsize=64)
def _torch_dtype(dtype: lazy.DType) -> object:
    torch = _library()
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) and bit_width(dtype) >= 8 else None


def _tensor(torch: ModuleType, array: Array, data: Lazy) -> Tensor:
    dtype = _torch_dtype(data.dtype)
    if not data.size:
        return torch.empty(data.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(data.shape)
