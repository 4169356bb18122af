"""What an Orbax folder is, judged from its file names, without importing Orbax.

A run holds steps, a step holds items, and an item holds a pytree, JSON or a single array.
"""

from __future__ import annotations

import re

from treekit.checkpoint.storage.locations import Location, children

TREE_FILE = "_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"
JSON_FILES = ("metadata", "data.json")
KEY_FOLDER = "jax_random_key"
UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(|.*[_-])([0-9]+)")
_OWN_NAMES = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|array_metadatas|commit_success\.txt"
    r"|d|manifest\.ocdbt|ocdbt\.process_\w+|orbax\.checkpoint|checkpoint|metadata|metrics"
    r"|data\.json|descriptor|\.DS_Store"
)


def step_number(path: Location) -> tuple[str, int] | None:
    """The prefix and the number of a name such as `10` or `checkpoint_10`."""
    match = _STEP_NAME.fullmatch(path.name)
    return (match[1], int(match[2])) if match and UNFINISHED not in path.name else None


def is_array(folder: Location) -> bool:
    return (folder / ".zarray").is_file() or (folder / "zarr.json").is_file()


def is_tree(folder: Location) -> bool:
    if (folder / TREE_FILE).is_file() or (folder / "manifest.ocdbt").is_file():
        return True
    # Before _METADATA, the structure was in a msgpack file, or there was one array.
    old = folder / "checkpoint"
    return is_array(old) or (old.is_file() and any(map(is_array, items(folder))))


def items(step: Location) -> list[Location]:
    return sorted(c for c in step.iterdir() if c.is_dir() and not c.name.startswith("."))


def is_checkpoint(folder: Location) -> bool:
    """Whether this is a pytree or a step, as opposed to a run or anything else."""
    if is_tree(folder) or (folder / STEP_FILE).is_file():
        return True
    is_in_a_step = (folder.resolve().parent / STEP_FILE).is_file()
    if is_in_a_step and any((folder / name).exists() for name in (*JSON_FILES, KEY_FOLDER)):
        return True
    # Steps had no file of their own at first.
    return step_number(folder.resolve()) is not None and any(
        is_tree(item) and not (item / STEP_FILE).exists() for item in items(folder)
    )


def is_bookkeeping(item: Location) -> bool:
    """Whether Orbax made this folder for itself. A user's item may have either name too."""
    own_file = {"descriptor": "descriptor.pbtxt", "metrics": "metrics"}.get(item.name)
    return own_file is not None and (item / own_file).is_file()


def step_items(folder: Location) -> list[Location]:
    """The user's items, pytrees first, if `folder` is a step that is made of items."""
    if not is_checkpoint(folder) or is_tree(folder) or (folder / KEY_FOLDER).is_dir():
        return []
    found = [item for item in items(folder) if not is_bookkeeping(item)]
    return sorted(found, key=lambda item: not (item / TREE_FILE).is_file())


def foreign_content(folder: Location, is_item: bool = False) -> str | None:
    """Why deleting `folder` would delete more than one checkpoint; None if it would not."""
    if not is_item and not is_checkpoint(folder):
        return "Orbax's metadata is not in it"
    holds_tree = is_tree(folder)
    for child in children(folder):
        if _OWN_NAMES.fullmatch(child.name) or is_array(child):
            continue
        if holds_tree or not child.is_dir() or (child / STEP_FILE).exists():
            return f"it also holds {child.name}"
        if reason := foreign_content(child, is_item=True):
            return reason
    return None
