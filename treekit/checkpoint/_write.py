"""`save`: a checkpoint goes to its target whole, or not at all."""

from __future__ import annotations

from typing import Any

from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit.checkpoint import _open
from treekit.checkpoint._entry import (
    Checkpoint,
    name_path,
    same_value,
    unreadable_faults,
)
from treekit.checkpoint._trees import from_tree
from treekit.checkpoint.formats import FORMATS, SUFFIXES, WRITABLE, Writer
from treekit.checkpoint.storage.files import PastLimit, StrPath, file_error, reading
from treekit.checkpoint.storage.locations import Location, StorageOptions, location
from treekit.checkpoint.storage.targets import check_target, replacing


def save(
    path: StrPath,
    tree: Any,
    format: str | None = None,
    overwrite: bool = False,
    *,
    registry: str = "auto",
    storage_options: StorageOptions = None,
) -> None:
    """Write the leaves of any pytree under their names, atomically.

    >>> tk.checkpoint.save("saved.safetensors", {"w": jnp.ones(2), "step": 3, "pair": (1.5, None)})
    >>> tk.checkpoint.load("saved.safetensors")
    {'pair': (1.5, None), 'step': 3, 'w': array([1., 1.], dtype=float32)}

    The suffix picks the format, and none means Orbax. Classes, static fields and functions are
    code, and are not stored: `load` takes them from `like`.
    """
    target = location(path, storage_options)
    format = target_format(target, format)
    try:
        checkpoint = from_tree(tree, registry)
    except PastLimit as error:
        raise tree_error(None, f"the tree can't be saved: {error}.", "Save it in parts.") from None
    raise_faults(unreadable_faults(checkpoint))
    write_checkpoint(checkpoint, target, format, overwrite)


def target_format(target: Location, format: str | None) -> str:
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


def prepare(checkpoint: Checkpoint, target: Location, format: str, overwrite: bool) -> Writer:
    with reading(target):
        check_target(target, overwrite, FORMATS[format].is_folder)
    return FORMATS[format].prepare(checkpoint)


def write_checkpoint(
    checkpoint: Checkpoint, target: Location, format: str, overwrite: bool, verify: bool = False
) -> None:
    write = prepare(checkpoint, target, format, overwrite)
    with replacing(target, overwrite, FORMATS[format].is_folder) as path:
        write(path)
        # Whatever the reader would refuse later, such as a header past a limit, is refused now.
        written = _open.read(path, format)
        faults = [
            Fault(name_path(name), f"it did not read back from {target} as written.", _UNTOUCHED)
            for name, entry in checkpoint.items()
            if name not in written.entries
            or not (
                same_value(entry, written[name]) if verify else str(entry) == str(written[name])
            )
        ]
        raise_faults(faults)


_UNTOUCHED = "The target is as it was. Check the disk, or choose another format."
