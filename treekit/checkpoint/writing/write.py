"""A checkpoint goes to its target whole, or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction

from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit._core.progress import Advance, progress
from treekit.checkpoint.formats import FORMATS, SUFFIXES, WRITABLE, Writer, shards
from treekit.checkpoint.model import casts, lazy
from treekit.checkpoint.model import metadata as _metadata
from treekit.checkpoint.model.entry import Checkpoint, name_path, same_type, same_value
from treekit.checkpoint.reading import locate
from treekit.checkpoint.storage import bucket, disk, hub, processes
from treekit.checkpoint.storage.commit import Commit, Existing, Procedure
from treekit.checkpoint.storage.limits import (
    PastLimit,
    StrPath,
    check_names,
    file_error,
    reading,
    writing,
)
from treekit.checkpoint.storage.url import (
    Location,
    StorageOptions,
    Url,
    is_empty,
    is_there,
    is_within,
    location,
    real,
)
from treekit.checkpoint.writing import multihost

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([KMGT])(I?)B|B?)")


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a checkpoint is to be written, and how."""

    path: Location
    format: str
    overwrite: bool
    max_shard_bytes: int | None
    metadata: dict[str, str]
    procedure: Procedure

    @classmethod
    def of(
        cls,
        path: StrPath | Location,
        format: str | None,
        overwrite: bool,
        storage_options: StorageOptions = None,
        max_shard_size: int | str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Target:
        """From a user's arguments, which it checks."""
        target = location(path, storage_options)
        format = _target_format(target, format)
        if max_shard_size is not None and not FORMATS[format].can_shard:
            cause = f"max_shard_size splits safetensors files, and this is {FORMATS[format].title}."
            raise file_error(target, cause, "Name a file such as model.safetensors, or drop it.")
        if max_shard_size is not None and not target.suffix:
            cause = "shards are named after a file, and this name has no suffix."
            raise file_error(target, cause, f"Name one such as {target / 'model.safetensors'}.")
        limit = None if max_shard_size is None else _parse_size(max_shard_size)
        metadata = _checked_metadata(metadata)
        procedure: Procedure = disk
        if isinstance(target, Url):
            procedure = hub if target.store.repository else bucket
        return cls(target, format, overwrite, limit, metadata, procedure)

    def fail_on_all_hosts(self) -> contextlib.AbstractContextManager[None]:
        """Under `jax.distributed` all processes write a folder, so all fail if one does."""
        is_folder = FORMATS[self.format].is_folder
        return processes.fail_on_all_hosts() if is_folder else contextlib.nullcontext()

    def find(self, path: Location) -> Existing[Location]:
        """What a checkpoint of this format at `path` would replace."""
        row = FORMATS[self.format]
        with reading(path):
            if (path.exists() if row.is_folder else is_there(path)) and path.is_dir():
                if row.is_folder and is_empty(path):
                    return Existing()
                row.may_replace(path)
            if row.can_shard and path.suffix:
                return shards.existing(path, self.max_shard_bytes is not None)
            if not row.is_folder and path.suffix and is_there(shards.index_of(path)):
                old = shards.existing(path, False)  # transformers shards other formats too.
                if old.shards:
                    return old._replace(strays=())
            return Existing([path] if is_there(path) else [])


def write(
    checkpoint: Checkpoint,
    target: Target,
    verify: bool = False,
    beside: Mapping[str, bytes] | None = None,
    advance: Advance | None = None,
) -> None:
    """`verify` also reads every value back, before the target is replaced. `beside` has small
    files that go in the same commit, by their paths from the target's folder. `advance` hears of
    each stretch of bytes that is written, and again as it is verified."""
    is_shared = FORMATS[target.format].is_folder and not processes.is_single_process()
    total = sum(entry.nbytes for entry in checkpoint.values()) * (1 + verify)
    with progress("Writing", total) as bar, casts.gathering_notices():
        if is_shared:
            multihost.check_alike(checkpoint, target.path, target.format)
        if advance := advance or bar:
            seen = {n: e.replace(data=lazy.watched(e.data, advance)) for n, e in checkpoint.items()}
            checkpoint = dataclasses.replace(checkpoint, entries=seen)
        files, commit = prepare(checkpoint, target, verify, beside)
        with writing(target.path), target.procedure.staged(commit) as places:
            for (part, write_part), place in zip(files, places, strict=True):
                with lazy.reading_ahead((entry.data for entry in part.values()), keeps=False):
                    write_part(place)
                # An upload straight to the target is committed already, and may have been replaced.
                if place != target.path and (not is_shared or processes.is_first()):
                    _check_reads_back(part, place, target, verify)


def prepare(
    checkpoint: Checkpoint,
    target: Target,
    verify: bool = False,
    beside: Mapping[str, bytes] | None = None,
) -> tuple[list[tuple[Checkpoint, Writer]], Commit[Location]]:
    """Each file's contents and writer. It raises what `write` would before it reads any data."""
    row, path, limit = FORMATS[target.format], target.path, target.max_shard_bytes
    extra = {key: text for key, text in checkpoint.extra.items() if key != shards.MARK}
    checkpoint = dataclasses.replace(checkpoint, extra={**extra, **target.metadata})
    try:
        check_names(checkpoint.entries)
        parts, split = shards.split(checkpoint, path, limit) if limit else ([checkpoint], None)
        commit = Commit(
            path,
            target.overwrite,
            target.find,
            nbytes=sum(entry.nbytes for entry in checkpoint.values()),
            shards=split,
            beside=beside or {},
            marks=row.marks,
            is_verified=verify,
        )
        with writing(path):
            _check_spares_source(checkpoint, target)
            target.procedure.check(commit)
        return [(part, row.prepare(part)) for part in parts], commit
    except PastLimit as error:
        raise file_error(path, f"{error}.", "Save it in parts.") from None


def _check_spares_source(source: Checkpoint, target: Target) -> None:
    """A target may replace the whole source, but never a part of it or something around it."""
    path, sources = target.path, {real(file): file for file in source.paths}
    if not sources or list(sources) == [real(path)]:
        return
    harmed = [file for file in source.paths if is_within(path, file) or is_within(file, path)]
    if not harmed and path.suffix:
        old = [real(file) for file in target.find(path).files]
        if real(shards.index_of(path)) not in sources:
            harmed = [sources[file] for file in old if file in sources]
    if harmed:
        cause = f"writing here would harm the source, {harmed[0]}."
        raise file_error(path, cause, "Choose a path outside it.")


def _check_reads_back(part: Checkpoint, place: Location, target: Target, verify: bool) -> None:
    """Whatever the reader would refuse later is refused now."""
    written = locate.read(place, target.format).entries
    ours = {name: entry for name, entry in part.items() if name in written}
    if verify:
        parts = (each.data for name, entry in ours.items() for each in (entry, written[name]))
        with lazy.reading_ahead(parts, keeps=False):
            same = {name for name, entry in ours.items() if same_value(entry, written[name])}
    else:
        same = {name for name, entry in ours.items() if same_type(entry, written[name])}
    cause = f"it did not read back from {target.path} as written."
    remedy = "The target is as it was. Check the disk, or choose another format."
    raise_faults([Fault(name_path(name), cause, remedy) for name in part if name not in same])


def _target_format(target: Location, format: str | None) -> str:
    choices = ", ".join(WRITABLE)
    if format is None:
        format = SUFFIXES.get(target.suffix.lower()) if target.suffix else "orbax"
    if format is None:
        hint = nearest(target.suffix.lower(), SUFFIXES)
        cause = f"the suffix {target.suffix!r} names no format.{hint}"
        raise file_error(target, cause, f"Change it, or give format (--format): {choices}.")
    format = str(format).lower()
    if format in FORMATS and format not in WRITABLE:
        remedy = "Write safetensors, which that format's own tools can convert."
        raise file_error(target, f"{FORMATS[format].title} files are read only.", remedy)
    if format not in WRITABLE:
        cause = f"{format!r} is not a format.{nearest(format, WRITABLE)}"
        raise tree_error(None, cause, f"Choose from {choices}.")
    return format


def _parse_size(size: object) -> int:
    """As in transformers, a KB is 1,000 bytes and a KiB 1,024."""
    amount = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().upper())):
        number, prefix, is_binary = match.groups()
        unit = (1024 if is_binary else 1000) ** " KMGT".index(prefix or " ")
        amount = int(Fraction(number) * unit)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and size % 1 == 0:
        amount = int(float(size))
    if amount < 1:
        remedy = 'Give a positive number of bytes, or text such as "5GB" or "500MiB".'
        raise tree_error(None, f"max_shard_size={show_value(size)} is not a size.", remedy)
    return amount


def _checked_metadata(metadata: object) -> dict[str, str]:
    remedy = 'Give text for each key and value, as in metadata={"step": "1000"}.'
    if not isinstance(metadata, Mapping | None):
        raise tree_error(None, f"metadata is {type(metadata).__name__}, not a dict.", remedy)
    for key, value in (metadata or {}).items():
        if not all(isinstance(text, str) and _metadata.is_text(text) for text in (key, value)):
            raise tree_error(None, f"metadata has {show_value(key)}: {show_value(value)}.", remedy)
        if key.partition(".")[0] == _metadata.KEY:
            raise tree_error(None, f"the metadata key {key!r} is treekit's own.", "Rename it.")
    return dict(metadata or {})
