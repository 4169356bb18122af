"""What every reader shares: the limits on a file, and the errors that name it."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, TypeVar

import numpy as np

from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import printable, show_value

MAX_HEADER_BYTES = 100_000_000
MAX_ENTRIES = 250_000
MAX_DEPTH = 100
MAX_NAME_LENGTH = 2_000
MAX_AXES = 32  # NumPy 1's own limit.
_MAX_JSON_VALUES = 24 * MAX_ENTRIES

STAGING_SUFFIX = ".treekit-partial"
UNFINISHED_UPLOAD = "upload" + STAGING_SUFFIX  # In a remote folder, while it is being written.

K = TypeVar("K")
V = TypeVar("V")
StrPath = str | os.PathLike[str]


# Callers resume with `except FileNotFoundError`, so these are of both kinds.
class MissingFileError(TreeError, FileNotFoundError):
    pass


class ExistingFileError(TreeError, FileExistsError):
    pass


class DiskError(TreeError, OSError):
    pass


class RefusedError(DiskError, PermissionError):
    pass


class PastLimit(Exception):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is past treekit's limit of {limit:,}")


def file_error(
    path: object,
    cause: str,
    remedy: str,
    kind: type[TreeError] = TreeError,
    errno: int | None = None,
) -> TreeError:
    plain = tree_error(None, f"{path}: {cause}", remedy)
    error = kind(str(plain), faults=plain.faults)
    if isinstance(error, OSError):
        error.errno = errno
    return error


def disk_error(path: object, error: OSError, remedy: str) -> TreeError:
    kind = MissingFileError if isinstance(error, FileNotFoundError) else DiskError
    return file_error(path, f"{error.strerror or error}.", remedy, kind, error.errno)


def exists_error(path: object) -> TreeError:
    remedy = "Replace it with overwrite=True (--overwrite), or choose another path."
    return file_error(path, "it already exists.", remedy, ExistingFileError)


def lost_race_error(path: object) -> TreeError:
    remedy = "Save it again with overwrite=True (--overwrite), or choose another path."
    cause = "it already exists: another writer got there first."
    return file_error(path, cause, remedy, ExistingFileError)


def changed_error(path: object) -> TreeError:
    return file_error(path, "the file changed after it was opened.", "Open it again.")


def first_line(error: BaseException | str) -> str:
    return printable(str(error).strip().split("\n")[0].rstrip(". "), 400) or type(error).__name__


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Name the file in whatever goes wrong. Parsers raise nearly any class on damaged input."""
    try:
        yield
    except (TreeError, ImportError, MemoryError):
        raise
    except PastLimit as error:
        remedy = "No real model needs more. Check where the file came from, or split it."
        raise file_error(path, f"{error}.", remedy) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise disk_error(path, error, "Check the path and its permissions.") from error
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        state = "cut short" if isinstance(error, EOFError) else "damaged"
        remedy = "Download or copy it again, or save it again from its source."
        raise file_error(path, f"the checkpoint is {state}: {cause}.", remedy) from error


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    try:
        yield
    except TreeError:
        raise
    except OSError as error:
        remedy = "The target is as it was. Check the path, its permissions and the free space."
        raise disk_error(path, error, remedy) from error


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise PastLimit(what, limit)


def check_count(entries: int) -> None:
    check_limit(entries, MAX_ENTRIES, "its number of entries")


def check_header(size: int) -> None:
    check_limit(size, MAX_HEADER_BYTES, "its header's size in bytes")


def check_names(names: Collection[str]) -> None:
    check_count(len(names))
    if max(map(len, names), default=0) >= MAX_DEPTH:  # A shorter one is within them all.
        for name in names:
            check_name(name)


def check_name(name: str) -> None:
    check_limit(len(name), MAX_NAME_LENGTH, "the length of a name")
    check_limit(name.count(".") + 1, MAX_DEPTH, "its nesting")


def check_shape(shape: object, dtype: np.dtype[Any], name: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"{name!r} has the impossible shape {show_value(shape)}")
    check_limit(len(shape), MAX_AXES, "an array's number of axes")
    if math.prod(filter(None, shape)) * max(dtype.itemsize, 16) >= 2**63:
        raise ValueError(f"{name!r} has the impossible shape {show_value(shape)}")
    return tuple(shape)


def unique(pairs: list[tuple[K, V]]) -> dict[K, V]:
    result = dict(pairs)
    if len(result) != len(pairs):
        [(name, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the duplicate name {show_value(name, 300)}")
    return result


def parse_json(text: bytes, make_object: Callable[[list[tuple[str, Any]]], object] = unique) -> Any:
    check_header(len(text))
    # Counting is far quicker than parsing, and allocates nothing.
    check_limit(text.count(b",") + text.count(b"["), _MAX_JSON_VALUES, "its number of JSON values")
    try:
        return json.loads(text, object_pairs_hook=make_object)
    except RecursionError:
        raise PastLimit("its nesting", MAX_DEPTH) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON does not parse ({error})") from None


def read_header(file: BinaryIO, size: int) -> bytes:
    check_header(size)
    return file.read(size)
