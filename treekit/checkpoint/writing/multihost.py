"""Writes one Orbax folder from every process of `jax.distributed`.

Orbax coordinates the write itself. What is added here is that the folder replaces the target only
once every process has succeeded.
"""

from __future__ import annotations

import contextlib
import hashlib
import pathlib
import secrets
import tempfile
import zlib
from collections.abc import Callable

from treekit._core.errors import LossNotice, TreeError, raise_faults
from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.storage import processes, targets, uploading
from treekit.checkpoint.storage.limits import STAGING_SUFFIX, file_error
from treekit.checkpoint.storage.url import Location, Url, real

Write = Callable[[Location], None]


def check_alike(checkpoint: Checkpoint, target: Location, format: str) -> None:
    """Every process must write one tree to one place. Only the first stores what is not sharded."""
    outline = [
        str(real(target)),
        format,
        *(f"{name} {entry}" for name, entry in checkpoint.items()),
    ]
    # A source in a file is the same for all. One in memory may not be.
    own = {n: e for n, e in checkpoint.items() if e.distributed is None and not checkpoint.paths}
    checksums = [_checksum(entry) for entry in own.values()]
    digests = processes.exchange(hashlib.sha256(ascii([outline, *own]).encode()).hexdigest())
    if len(set(digests)) > 1:
        other = next(index for index, digest in enumerate(digests) if digest != digests[0])
        cause = f"processes 0 and {other} were given different targets, names, shapes or dtypes."
        raise file_error(target, cause, "Make the same call, with the same tree, in every process.")
    cause = "this differs between processes, and only the value of process 0 is stored."
    remedy = "Make it one global array, as jax.make_array_from_process_local_data does."
    differing = processes.differing(checksums)
    raise_faults(
        [LossNotice(name_path(name), cause, remedy) for name, odd in zip(own, differing) if odd]
    )


def _checksum(entry: Entry) -> int:
    checksum = zlib.crc32(ascii(entry.detail).encode())
    for block in entry.data.blocks():
        checksum = zlib.crc32(lazy.as_bytes(block), checksum)
    return checksum


def write_shared(
    replacing: contextlib.AbstractContextManager[Location], target: Location, write: Write
) -> None:
    """All write into the one folder that the first process makes, and then moves into place."""
    staging = replacing if processes.is_first() else contextlib.nullcontext()
    # In this order, so that nobody is still writing when the folder is removed.
    with staging as own, processes.together():
        place = pathlib.Path(processes.exchange(str(own))[0])
        if not place.parent.is_dir():
            cause = "this process can't see the folder that process 0 writes to."
            raise file_error(target, cause, "Use a shared file system, or a bucket's URL.")
        processes.exchange()
        write(place)


def write_remote(target: Url, check: Callable[[], object], write: Write) -> None:
    """Each writes its shards to its own disk and uploads them beside the target. Then they move."""
    token = processes.exchange(secrets.token_hex(4))[0]
    staging = target.with_name(f".{target.name[:40]}.{token}{STAGING_SUFFIX}")
    staged: dict[Url, Url] = {}
    try:
        with tempfile.TemporaryDirectory(processes.OWN_FOLDER_SUFFIX) as folder:
            write(pathlib.Path(folder, "new"))
            for file in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
                # Only the first process gives its folders their final names.
                parts = file.relative_to(folder).parts[1:]
                name = "/".join(part.partition(layout.UNFINISHED)[0] for part in parts)
                staged[target / name] = staging / name
                uploading.upload(file, staging / name)
        processes.exchange()
        if processes.is_first():
            check()
            uploading.begin_replacing(target, targets.ORBAX_MARKS)
        processes.exchange()
        for is_turn in (not processes.is_first(), processes.is_first()):
            for url in uploading.marks_last(staged, targets.ORBAX_MARKS) if is_turn else ():
                uploading.move(staged[url], url)
                del staged[url]
            processes.exchange()
        if processes.is_first():
            uploading.remove([target / uploading.UNFINISHED])
    finally:
        with contextlib.suppress(TreeError):
            uploading.remove(staged.values())
