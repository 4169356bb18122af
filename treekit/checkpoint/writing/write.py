"""`save`: a checkpoint goes to its target whole, or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.formats import FORMATS, SUFFIXES, WRITABLE, Writer, eqx, shards
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model import metadata as _metadata
from treekit.checkpoint.model.entry import Checkpoint, name_path, same_value, unreadable_faults
from treekit.checkpoint.reading import locate
from treekit.checkpoint.reading.from_tree import from_tree
from treekit.checkpoint.storage import atomic, processes, targets
from treekit.checkpoint.storage.limits import FileSet, PastLimit, StrPath, file_error, reading
from treekit.checkpoint.storage.url import Location, StorageOptions, Url, location, real
from treekit.checkpoint.writing import multihost

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([KMGT])(I?)B|B?)")
_SURROGATE = re.compile("[\ud800-\udfff]")  # What a byte that is not UTF-8 becomes in `sys.argv`.


def save(
    path: StrPath,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    *,
    registry: str = "auto",
    storage_options: StorageOptions = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the leaves of any pytree under their names. It is written whole, or not at all.

    >>> tk.checkpoint.save("saved.safetensors", {"w": jnp.ones(2), "step": 3, "pair": (1.5, None)})
    >>> tk.checkpoint.load("saved.safetensors")
    {'pair': (1.5, None), 'step': 3, 'w': array([1., 1.], dtype=float32)}

    `path` is a local path, or a URL such as `s3://bucket/model.safetensors`, whose file system is
    given `storage_options`. The suffix picks the format, and none means Orbax.

    `max_shard_size`, in bytes or as text such as `"5GB"`, splits a safetensors file into shards as
    transformers does. `metadata` is text to store beside the arrays.

    Classes, static fields and functions are code, and are not stored: `load` takes them from
    `like`.
    """
    destination = Destination.of(path, format, overwrite, storage_options, max_shard_size, metadata)
    with destination.together():
        try:
            checkpoint = from_tree(tree, registry)
        except PastLimit as error:
            cause = f"the tree can't be saved: {error}."
            raise tree_error(None, cause, "Save it in parts.") from None
        raise_faults(unreadable_faults(checkpoint))
        if destination.format == "eqx":
            checkpoint = eqx.in_record_order(checkpoint, tree)
        destination.write(checkpoint)


class _Part(NamedTuple):
    """A file or folder to write."""

    path: Location
    write: Writer
    contents: Checkpoint | None  # None for an index, and where another process reads it back.


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a checkpoint is to be written, and how."""

    path: Location
    format: str
    overwrite: bool
    max_shard_bytes: int | None
    metadata: dict[str, str]

    @classmethod
    def of(
        cls,
        path: StrPath,
        format: str | None,
        overwrite: bool,
        storage_options: StorageOptions = None,
        max_shard_size: int | str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Destination:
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
        return cls(target, format, overwrite, limit, _checked_metadata(metadata))

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise what `write` would before it reads any data."""
        self._replaced_files(checkpoint)
        self._parts(checkpoint)

    def write(self, checkpoint: Checkpoint, verify: bool = False) -> None:
        """`verify` also reads every value back, before the target is replaced."""
        find_old = functools.partial(self._replaced_files, checkpoint)
        old, parts = find_old(), self._parts(checkpoint)
        new = [part.path for part in parts]
        if {*old, *new} == {self.path}:
            with atomic.writing(self.path):  # A folder goes to a local disk first, even for a URL.
                self._write_whole(checkpoint, parts[0], verify)
            return
        with targets.replacing_set(FileSet(new, old), self.overwrite, verify, find_old) as places:
            for part, place in zip(parts, places):
                self._write_part(part, place, verify)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Under `jax.distributed` all processes write a folder, so all fail if one does."""
        return processes.together() if FORMATS[self.format].is_folder else contextlib.nullcontext()

    def _write_whole(self, checkpoint: Checkpoint, part: _Part, verify: bool) -> None:
        row = FORMATS[self.format]
        replacing = targets.replacing(self.path, self.overwrite, row.is_folder, verify, row.is_step)
        if not row.is_folder or processes.is_alone():
            with replacing as place:
                self._write_part(part, place, verify)
                if not self.overwrite and not isinstance(self.path, Url):
                    self._replaced_files(checkpoint)  # Shards of this name may have come meanwhile.
            return
        multihost.check_alike(checkpoint, self.path, self.format)
        own = part if processes.is_first() else part._replace(contents=None)
        write = functools.partial(self._write_part, own, verify=verify)
        if isinstance(self.path, Url):
            multihost.write_remote(self.path, lambda: self._replaced_files(checkpoint), write)
        else:
            multihost.write_shared(replacing, self.path, write)

    def _replaced_files(self, checkpoint: Checkpoint) -> list[Location]:
        row, old = FORMATS[self.format], []
        targets.check_target(self.path, self.overwrite, row.is_folder, row.is_step)
        if row.can_shard:
            with reading(self.path):
                old = shards.existing(self.path, self.max_shard_bytes is not None)
        for path in old:
            targets.check_target(path, self.overwrite, is_folder=False)
        sources = set(map(real, checkpoint.paths))
        if old and real(shards.index_of(self.path)) not in sources:
            for path in old:
                if path != self.path and real(path) in sources:
                    cause = f"writing here would harm the source, {path}."
                    raise file_error(self.path, cause, "Choose a path outside it.")
        return old

    def _parts(self, checkpoint: Checkpoint) -> list[_Part]:
        prepare, limit = FORMATS[self.format].prepare, self.max_shard_bytes
        extra = {key: text for key, text in checkpoint.extra.items() if key != shards.MARK}
        checkpoint = dataclasses.replace(checkpoint, extra={**extra, **self.metadata})
        try:
            locate.check_names(checkpoint)
            if not (split := limit and shards.split(checkpoint, self.path, limit)):
                return [_Part(self.path, prepare(checkpoint), checkpoint)]
            parts = [_Part(path, prepare(shard), shard) for path, shard in split.shards.items()]
        except PastLimit as error:
            raise file_error(self.path, f"{error}.", "Save it in parts.") from None
        return [*parts, _Part(shards.index_of(self.path), split.write_index, None)]

    def _write_part(self, file: _Part, place: Location, verify: bool) -> None:
        _, write, part = file
        if part is None:
            write(place)
            return
        with lazy.reading_ahead((entry.data for entry in part.entries.values()), keeps=False):
            write(place)
        # Whatever the reader would refuse later is refused now.
        written = locate.read(place, self.format)
        pairs = {n: (entry, written[n]) for n, entry in part.items() if n in written.entries}
        if verify:
            with lazy.reading_ahead((e.data for pair in pairs.values() for e in pair), keeps=False):
                same = {name for name, pair in pairs.items() if same_value(*pair)}
        else:
            same = {name for name, (ours, theirs) in pairs.items() if str(ours) == str(theirs)}
        cause = f"it did not read back from {self.path} as written."
        remedy = "Check the disk, or choose another format."
        if place != self.path:  # Else it was uploaded straight there.
            remedy = f"The target is as it was. {remedy}"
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
    if format == "torch":
        raise file_error(target, "PyTorch files are read only.", "PyTorch can load .safetensors.")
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
        if not all(isinstance(text, str) and not _SURROGATE.search(text) for text in (key, value)):
            raise tree_error(None, f"metadata has {show_value(key)}: {show_value(value)}.", remedy)
        if key.partition(".")[0] == _metadata.KEY:
            raise tree_error(None, f"the metadata key {key!r} is treekit's own.", "Rename it.")
    return dict(metadata or {})
