"""What an Orbax folder is, judged without importing Orbax.

A run holds steps, a step holds items, and an item holds a pytree, JSON or a single array.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from treekit.checkpoint.storage.disk import SET_ASIDE_SUFFIX
from treekit.checkpoint.storage.limits import UNFINISHED_UPLOAD, ExistingFileError, file_error
from treekit.checkpoint.storage.source import Source, read_json
from treekit.checkpoint.storage.url import Location, Url, children, is_empty

TREE_FILE = "_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
MANIFEST = "manifest.ocdbt"
OLD_TREE_FILE = "checkpoint"  # Before _METADATA, the structure was in this msgpack file.
_JSON_FILES = ("metadata", "data.json")
ARRAYS_FOLDER = "array_metadatas"
KEY_FOLDER = "jax_random_key"
DESCRIPTOR = "descriptor"  # A step may list this item without having it.
UNFINISHED = ".orbax-checkpoint-tmp"
# The files that make a folder look like a checkpoint. Orbax on GCS takes the last for the commit.
MARKS = (MANIFEST, TREE_FILE, STEP_FILE, COMMIT_FILE)
_STEP_NAME = re.compile(r"(|.*[_-])([0-9]+)")
_OWN_NAMES = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|array_metadatas|commit_success\.txt"
    r"|d|manifest\.ocdbt|ocdbt\.process_\w+|orbax\.checkpoint|checkpoint|metadata|metrics"
    r"|data\.json|descriptor|\.DS_Store|" + re.escape(UNFINISHED_UPLOAD)
)


def is_step_name(name: str) -> bool:
    """As a CheckpointManager names a step: `10` or `checkpoint_10`."""
    is_numbered = _STEP_NAME.fullmatch(name.removesuffix(SET_ASIDE_SUFFIX)) is not None
    return is_numbered and UNFINISHED not in name


def is_array(folder: Location) -> bool:
    return (folder / ".zarray").is_file() or (folder / "zarr.json").is_file()


def is_tree(folder: Location) -> bool:
    if (folder / TREE_FILE).is_file() or (folder / MANIFEST).is_file():
        return True
    old = folder / OLD_TREE_FILE  # An item that is one array has a folder of this name.
    return is_array(old) or (old.is_file() and any(map(is_array, items(folder))))


def is_part_of_tree(file: Location) -> bool:
    """Whether this file only describes the pytree that is stored around it."""
    return file.name in (OLD_TREE_FILE, TREE_FILE, MANIFEST) and is_tree(file.parent)


def is_unfinished(folder: Location) -> bool:
    """Orbax renames a folder when it has finished or, as on GCS, puts a commit file in it."""
    if any(UNFINISHED in part for part in folder.resolve().parts[-2:]):
        return True
    if (folder / COMMIT_FILE).is_file():
        return False
    if (folder / UNFINISHED_UPLOAD).is_file():
        return True
    if not (folder / STEP_FILE).is_file():
        return False
    # It makes this file first, and adds the time of the commit last. Old versions write no
    # commit file where they rename, so its absence alone says nothing.
    if not Source(folder / STEP_FILE).size:
        return True
    step = read_json(folder / STEP_FILE)
    if step.get("init_timestamp_nsecs") and not step.get("commit_timestamp_nsecs"):
        return True
    return not is_tree(folder) and any(
        (item / COMMIT_FILE).is_file() and not (item / STEP_FILE).exists() for item in items(folder)
    )


def was_cut_short(step: Location, others: Iterable[Location]) -> bool:
    """Older versions note no times. Then the sign is a run whose other steps have commit files."""
    if not step.is_dir() or (step / COMMIT_FILE).is_file():
        return False
    if is_empty(step):
        return True
    has_gap = any(
        not any((tree / name).exists() for name in (TREE_FILE, OLD_TREE_FILE, COMMIT_FILE))
        and any(is_array(c) or c.name.startswith("ocdbt.process_") for c in items(tree))
        for tree in (step, *items(step))
    )
    return has_gap and any((other / COMMIT_FILE).is_file() for other in others)


def json_file(item: Location) -> Location | None:
    """The file of a JSON item, to which its handler may have given any name."""
    inside = [c for c in children(item) if c.name != COMMIT_FILE and not c.name.startswith(".")]
    files = [child for child in inside if child.name in _JSON_FILES and child.is_file()]
    if not files and len(inside) == 1 and inside[0].is_file():
        step = item.resolve().parent / STEP_FILE
        handlers = read_json(step).get("item_handlers") if step.is_file() else None
        handler = handlers.get(item.resolve().name) if isinstance(handlers, dict) else None
        if "Json" in str(handler) or inside[0].suffix == ".json":
            return inside[0]
    return files[0] if files else None


def items(step: Location) -> list[Location]:
    return [child for child in children(step) if child.is_dir() and not child.name.startswith(".")]


def is_checkpoint(folder: Location) -> bool:
    """Whether this is a pytree or a step, as opposed to a run or anything else."""
    if is_tree(folder) or (folder / STEP_FILE).is_file():
        return True
    if _is_in_a_step(folder) and ((folder / KEY_FOLDER).exists() or json_file(folder)):
        return True
    # Steps had no file of their own at first.
    return is_step_name(folder.resolve().name) and any(
        is_tree(item) and not (item / STEP_FILE).exists() for item in items(folder)
    )


def step_file(folder: Location) -> Location | None:
    """That of the step which `folder` is, or is an item of."""
    if (folder / STEP_FILE).is_file():
        return folder / STEP_FILE
    return folder.resolve().parent / STEP_FILE if _is_in_a_step(folder) else None


def _is_in_a_step(folder: Location) -> bool:
    if isinstance(folder, Url) and folder.is_root:
        return False
    try:
        return (folder.resolve().parent / STEP_FILE).is_file()
    except PermissionError:  # Credentials often cover one folder only.
        return False


def is_bookkeeping(item: Location) -> bool:
    """Whether Orbax made this folder for itself. A user's item may have either name too."""
    own_file = {DESCRIPTOR: "descriptor.pbtxt", "metrics": "metrics"}.get(item.name)
    return own_file is not None and (item / own_file).is_file()


def may_replace(folder: Location) -> None:
    """Raise unless one file or one pytree may take this folder's place."""
    is_step = is_checkpoint(folder) and not is_tree(folder) and not (folder / KEY_FOLDER).is_dir()
    if is_step and (own := [item for item in items(folder) if not is_bookkeeping(item)]):
        tree = max(own, key=lambda item: (item / TREE_FILE).is_file())
        cause = "this step is made of items, and Orbax could not restore it without them."
        remedy = f'Overwrite one item, such as {tree}, or use format="orbax-step".'
        raise file_error(folder, cause, remedy, ExistingFileError)
    step_may_replace(folder)


def step_may_replace(folder: Location) -> None:
    """Raise unless a step may take this folder's place."""
    if reason := _foreign_content(folder):
        cause = f"this folder is not one checkpoint ({reason}), so it is never overwritten."
        raise file_error(folder, cause, "Name a new path inside it.", ExistingFileError)


def _foreign_content(folder: Location, is_item: bool = False) -> str | None:
    """Why deleting `folder` would delete more than one checkpoint; None if it would not."""
    if not is_item and not is_checkpoint(folder):
        return "Orbax's metadata is not in it"
    holds_tree = is_tree(folder)
    for child in children(folder):
        if _OWN_NAMES.fullmatch(child.name) or is_array(child):
            continue
        if is_item and child == json_file(folder):
            continue
        if holds_tree or not child.is_dir() or (child / STEP_FILE).exists():
            return f"it also holds {child.name}"
        if reason := _foreign_content(child, is_item=True):
            return reason
    return None
