"""PyTorch's pickles, read only through its restricted unpickler."""

from __future__ import annotations

import bisect
import collections
import contextlib
import pathlib
import pickle
import re
import threading
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO, ClassVar

import numpy as np

from treekit._core import libraries
from treekit._core.errors import TreeError, import_extra
from treekit.checkpoint.formats import named_by, npz
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, named_dtype, python_entry, unreadable
from treekit.checkpoint.model.lazy import Array, Span
from treekit.checkpoint.storage.limits import check_shape, file_error
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

# `torch.load(weights_only=True)`, for a file that holds other objects beside its tensors.
#
# PyTorch refuses a whole file if its pickle names a class that it doesn't trust. Here each such
# name is bound to a stand-in that only remembers its arguments. Nothing that the file names
# is imported or called.

SAVE_TENSORS = "Save tensors only, as torch.save(model.state_dict(), path) does."
_MAX_STAND_INS = 64
_lock = threading.Lock()  # PyTorch keeps what it trusts in one global set.


class StandIn:
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> StandIn:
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
    return type(name, (StandIn,), fields)


def unpickle(torch: ModuleType, path: Location, call: Callable[[], object]) -> object:
    """What `call`, which is torch.load, gives once every name that it refuses has a stand-in."""
    stand_ins: dict[str, type] = {}
    for _ in range(2 * _MAX_STAND_INS):
        # PyTorch's messages leave out the name of the builtins module.
        bound = [(c, n if "." in n else f"builtins.{n}") for n, c in stand_ins.items()]
        try:
            with _lock, torch.serialization.safe_globals(bound):
                return call()
        except pickle.UnpicklingError as error:
            text = str(error)
        except (TypeError, AttributeError):
            if not stand_ins:
                raise
            break  # PyTorch needed the real class, as for a subclass of Tensor.
        needed = re.search(r"GLOBAL (\S+)", text)
        filled = re.search(rf"Can only (SET)?.*<class '{re.escape(__name__)}\.(\S+)'>", text)
        if needed and needed[1] not in stand_ins:
            stand_ins[needed[1]] = _stand_in(needed[1])
        elif filled:
            stand_ins[filled[2]] = _stand_in(
                filled[2], collections.OrderedDict if filled[1] else list
            )
        elif needed or stand_ins:
            raise needs_code(path, needed[1] if needed else list(stand_ins)[-1])
        else:  # PyTorch's own message advises turning the protection off.
            raise ValueError("PyTorch's restricted unpickler can't read it")
    raise needs_code(path, list(stand_ins)[-1])


def needs_code(path: Location, name: str) -> TreeError:
    return file_error(
        path, f"its pickle needs {name}, and loading that could run code.", SAVE_TENSORS
    )


def plain_value(value: object) -> object:
    """The data of a NumPy value, a Namespace or a path. Any other stand-in stays as it is."""
    if not isinstance(value, StandIn):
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


def _array(data: object, dtype: StandIn, shape: tuple[int, ...], is_fortran: bool) -> object:
    (code, *_), order, data = dtype.arguments, dtype.state[1], plain_value(data)
    if not isinstance(data, bytes) or not re.fullmatch(r"[biufcSU]\d+", code):
        raise TypeError
    flat = np.frombuffer(data, named_dtype(order + code))
    return flat.reshape(shape, order="F" if is_fortran else "C")


Tensor = Any  # PyTorch may not be installed.

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_FIRST_SAFE_VERSION = (2, 10)
_SEVERAL = (
    "this file holds several saves end to end, as torch.distributed.checkpoint writes them.",
    "Save one object to a file. For a distributed checkpoint, use "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'model.pt').",
)


def recognises(path: Location, head: bytes) -> bool:
    if not npz.recognises(path, head):
        return _LEGACY_MAGIC in head[:32]
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return not first.endswith(b".npy") and (
        first.endswith(b"/data.pkl") or named_by(path) == "torch"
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
        dtype = libraries.tensor_dtype(tensor.dtype)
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
            lazy.Derived(shape, dtype, lambda x: np.ndarray(shape, dtype, x, 0, strides), raw)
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

    root = unpickle(torch, source.path, call)
    nesting, leaves = _nesting.separate(root, plain_value)
    unknown = next((leaf for leaf in leaves.values() if isinstance(leaf, StandIn)), None)
    if unknown and not any(map(libraries.is_tensor, leaves.values())):
        raise needs_code(source.path, unknown.name)

    def entry(leaf: object) -> Entry:
        if isinstance(leaf, StandIn):
            cause = f"{source.path} has a {leaf.name} here, and loading that could run code."
            return unreadable(cause)
        if not libraries.is_tensor(leaf):
            return python_entry(leaf, source.path)
        return offsets.entry(leaf, source) if offsets else tensor_entry(leaf, source)

    return Checkpoint({name: entry(leaf) for name, leaf in leaves.items()}, nesting)


def tensor_entry(tensor: Tensor, source: Source | None = None) -> Entry:
    if obstacle := libraries.tensor_obstacle(tensor):
        return unreadable(f"in {source.path}, {obstacle[0]}" if source else obstacle[0])
    dtype = libraries.tensor_dtype(tensor.dtype)

    def view() -> Array:
        if source:
            source.check()  # Touching the map of a file that was cut would crash the process.
        return libraries.tensor_to_numpy(tensor)

    return Entry(lazy.Derived(check_shape(list(tensor.shape), dtype, "a tensor"), dtype, view))
