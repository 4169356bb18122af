"""Which format a file is in."""

from __future__ import annotations

from treekit.checkpoint import _metadata
from treekit.checkpoint.formats import SUFFIXES, npy
from treekit.checkpoint.storage.files import (
    file_error,
)
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source

_LEGACY_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def recognise(path: Location) -> str:
    """A file's format. Its first bytes decide, since a hub's cache stores files with no suffix."""
    with Source(path).open() as file:
        head = file.read(512)
    by_suffix = SUFFIXES.get(path.suffix.lower())
    again = "Download or copy it again."
    if not head:
        if by_suffix == "eqx":  # Equinox writes nothing for a tree with no arrays.
            return "eqx"
        raise file_error(path, "the file is empty.", again)
    if head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the weights."
        raise file_error(path, cause, "Fetch them with `git lfs pull`.")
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
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise file_error(path, "this is a web page, not the weights.", "Download the raw file.")
    if path.suffix.lower() == ".json":
        return "index"
    is_map = head[0] in (*range(0x81, 0x90), 0xDE, 0xDF)
    if is_map and (_metadata.MAGIC in head or by_suffix in (None, "torch")):
        return "msgpack"
    if by_suffix or head.startswith(b"{"):
        return by_suffix or "index"
    formats = "safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch files"
    raise file_error(
        path, "this is not a checkpoint of a known format.", f"treekit reads {formats}."
    )
