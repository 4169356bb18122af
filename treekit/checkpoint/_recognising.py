"""Which format a file is in. Its first bytes decide, since a hub's cache has no suffixes."""

from __future__ import annotations

import re

from treekit._core.errors import TreeError
from treekit._core.paths import show_value
from treekit.checkpoint import _metadata
from treekit.checkpoint.formats import SUFFIXES, npy
from treekit.checkpoint.storage.files import file_error
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source

_LEGACY_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_MSGPACK_MAP = re.compile(rb"[\x81-\x8f\xde\xdf]")
_MSGPACK_NAMED_MAP = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]", re.DOTALL)
_MSGPACK_ARRAY = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|[\xd7\xd8])[\x01\x03]\x93", re.DOTALL)
_TEXT = re.compile(rb"[\t\n\r -~]{2,}")
_UNPACK = "Unpack it, and open what is inside."
_EXPORT = "Save its weights as safetensors with the library that wrote it."
# Files that are often given a checkpoint's suffix: how each starts, what it is, and what to do.
_OTHER_FILES = (
    (rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"[\w./].{256}ustar(\x0000|  \x00)", "a tar archive", _UNPACK),
    (rb"\x89HDF\r\n", "HDF5, which treekit doesn't read", _EXPORT),
    (rb"GGUF.\x00\x00\x00", "GGUF, which treekit doesn't read", _EXPORT),
)
_MAX_FIRST_LINE = 1 << 20
_AGAIN = "Download or copy it again."


def recognise(path: Location) -> str:
    """The name of a format, or "index" for the JSON file that lists shards."""
    by_suffix = SUFFIXES.get(path.suffix.lower())
    if path.suffix == ".distcp":
        raise distributed_torch_error(path)
    with Source(path).open() as file:
        head = file.read(512)
        if head.startswith(b"{") and b"\0" not in head[:8] and path.suffix.lower() != ".json":
            file.seek(0)  # Equinox's docs put a line of JSON before the arrays.
            file.readline(_MAX_FIRST_LINE)
            if file.read(len(npy.MAGIC)) == npy.MAGIC:
                return "eqx"
    if not head:
        if by_suffix == "eqx":  # Equinox writes nothing for a tree with no arrays.
            return "eqx"
        raise file_error(path, "the file is empty.", _AGAIN)
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        is_torch = first_member.endswith(b"/data.pkl") or by_suffix == "torch"
        return "torch" if is_torch and not first_member.endswith(b".npy") else "npz"
    if head.startswith((npy.MAGIC, _metadata.MAGIC)):
        return "eqx"
    if _LEGACY_TORCH_MAGIC in head[:32]:
        return "torch"
    if head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the weights."
        raise file_error(path, cause, "Fetch them with `git lfs pull`.")
    for start, what, remedy in _OTHER_FILES:
        if re.match(start, head, re.DOTALL):
            raise file_error(path, f"this file is {what}.", remedy)
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise file_error(path, "this is a web page, not the weights.", "Download the raw file.")
    if path.suffix.lower() == ".json" or (head.startswith(b"{") and not by_suffix):
        return "index"
    if _MSGPACK_ARRAY.match(head) or (
        _MSGPACK_MAP.match(head) and (_metadata.MAGIC in head or by_suffix in (None, "torch"))
    ):
        return "msgpack"
    if by_suffix and _TEXT.fullmatch(head) and not (by_suffix == "eqx" and head.startswith(b"{")):
        text = show_value(head.decode().strip(), 200)
        raise file_error(path, f"this file holds text, not weights: {text}.", _AGAIN)
    if by_suffix == "safetensors" and any(head[4:8]) and head[8:9] not in b"{ ":
        raise file_error(path, "this is not a safetensors file, despite its name.", _AGAIN)
    if by_suffix in (None, "torch") and re.match(rb"\x80[\x03-\x05]", head):
        remedy = "If you trust it, load it with pickle.load, and pass the tree in place of a path."
        raise file_error(path, "this is a Python pickle, and loading that could run code.", remedy)
    if by_suffix:
        return by_suffix
    formats = "safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch files"
    raise file_error(
        path, "this is not a checkpoint of a known format.", f"treekit reads {formats}."
    )


def starts_as_msgpack(path: Location) -> bool:
    if not path.is_file():
        return False
    with Source(path).open() as file:
        head = file.read(8)
    return bool(_MSGPACK_NAMED_MAP.match(head) or _MSGPACK_ARRAY.match(head))


def distributed_torch_error(path: Location) -> TreeError:
    return file_error(
        path,
        "this was written by torch.distributed.checkpoint, which keeps its names in a pickle.",
        "Make one file of the folder with "
        "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'model.pt').",
    )
