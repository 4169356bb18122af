"""Checks that the processes of `jax.distributed` are all about to write the same folder."""

from __future__ import annotations

import hashlib
import zlib

from treekit._core.errors import Fault, raise_faults
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint, Entry, name_path
from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.limits import file_error
from treekit.checkpoint.storage.url import Location, real


def check_alike(checkpoint: Checkpoint, target: Location, format: str) -> None:
    """Every process must write one tree to one place. Only the first stores what is not sharded."""
    outline = [
        str(real(target)),
        format,
        *(f"{name} {entry}" for name, entry in checkpoint.items()),
    ]
    # A source in a file is the same for all. One in memory may not be.
    is_in_memory = not checkpoint.paths or checkpoint.format == IN_MEMORY
    own = {n: e for n, e in checkpoint.items() if e.distributed is None and is_in_memory}
    checksums = [_checksum(entry) for entry in own.values()]
    digests = processes.exchange(hashlib.sha256(ascii([outline, *own]).encode()).hexdigest())
    if len(set(digests)) > 1:
        other = next(index for index, digest in enumerate(digests) if digest != digests[0])
        cause = f"processes 0 and {other} were given different targets, names, shapes or dtypes."
        raise file_error(target, cause, "Make the same call, with the same tree, in every process.")
    cause = "this differs between processes, and only one value can be stored."
    remedy = (
        "Make it one global array, as jax.make_array_from_process_local_data does, "
        "or leave it out with skip=."
    )
    differing = processes.differing(checksums)
    raise_faults(
        [Fault(name_path(name), cause, remedy) for name, odd in zip(own, differing) if odd]
    )


def _checksum(entry: Entry) -> int:
    checksum = zlib.crc32(ascii(entry.detail).encode())
    for block in entry.data.blocks():
        checksum = zlib.crc32(lazy.as_bytes(block), checksum)
    return checksum
