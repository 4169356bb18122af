"""From a path as a user gives it to the file or folder that it means. It never guesses."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import re

from treekit._core.errors import TreeError, nearest
from treekit._core.paths import show_value
from treekit.checkpoint.formats import FORMATS, SUFFIXES, npy, shards
from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.model import metadata, nesting
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.model.subtrees import At, subtree
from treekit.checkpoint.storage.disk import set_aside
from treekit.checkpoint.storage.limits import (
    MAX_DEPTH,
    MAX_ENTRIES,
    MissingFileError,
    StrPath,
    check_limit,
    file_error,
    reading,
)
from treekit.checkpoint.storage.source import Source, read_json
from treekit.checkpoint.storage.url import (
    Location,
    StorageOptions,
    Url,
    children,
    is_there,
    location,
    real,
)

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
    if head.startswith((npy.MAGIC, metadata.MAGIC)):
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
        _MSGPACK_MAP.match(head) and (metadata.MAGIC in head or by_suffix in (None, "torch"))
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


# A hub's model folder has one model in several formats, under these names. The best is first.
_HUB_NAMES = [
    name + suffix
    for name in ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
    for suffix in ("", ".index.json")
]
_MODEL_SUFFIXES = (*SUFFIXES, ".ckpt", ".pth.tar")
# A variant, such as fp16, goes before the last suffix of an index or a shard.
_INDEX_NAME = re.compile(r".*\.index(\.[^.]+)?\.json", re.IGNORECASE)
_SHARD_NAME = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)(\.[^.]+)?\.\w+")
# What transformers' Trainer and accelerate keep beside a model.
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
# What a run makes from its steps, and so never competes with them.
_BY_PRODUCT = re.compile(r"export.*|metrics.*|(?!.*(model|weight|param|state|ckpt)).*\.npz")
_STEP_NAME = re.compile(r"(.*?)((?:(?<![^_-])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")
_STEP_PREFIX = re.compile(r"|.*(checkpoint|ckpt|step|epoch|iter).*", re.IGNORECASE)
# These number things that stand side by side, so the highest is no later than the rest.
_PEER_PREFIX = re.compile(r"(.*[_-])?(rank|shard|worker|host|process|seed|fold|trial|(run))[_-]")
_FINAL_NAME = re.compile(r".*(final|last|latest).*", re.IGNORECASE)

Series = list[tuple[float, Location]]  # Steps with one prefix, the highest first.


def locate(path: Location) -> Location:
    if path.is_file():
        return locate(path.parent) if layout.is_part_of_tree(path) else path
    if not path.exists():
        if isinstance(path, pathlib.Path) and set_aside(path).exists():
            return locate(set_aside(path))  # An overwrite was killed between two renames.
        raise _missing(path)
    if not path.is_dir():
        raise file_error(path, "this is neither a regular file nor a folder.", "Save it to a file.")
    if layout.is_unfinished(path):
        raise file_error(path, "Orbax never finished writing this.", "Use an earlier step.")
    if layout.is_checkpoint(path):
        return path
    inside = [child for child in children(path) if not child.name.startswith(".")]
    return locate(_choose(path, inside))


def _choose(folder: Location, inside: list[Location]) -> Location:
    steps, holds_steps = _latest_steps(inside)
    if len(steps) > 1 and holds_steps:
        raise _ambiguous(folder, "several checkpoints, or series of steps", steps)
    if holds_steps:
        rivals = [file for file in _model_files(inside) if _competes(file, steps[0])]
        if rivals := rivals or [child for child in inside if _is_rival_folder(child, steps[0])]:
            kind = "folder" if rivals[0].is_dir() else "file"
            cause = f"this folder holds both a model {kind} and numbered steps."
            remedy = f"Name one: {rivals[0]}, or the latest step, {steps[0]}."
            raise file_error(folder, cause, remedy)
        return steps[0]

    files = {child.name: child for child in inside if not child.is_dir()}
    if hub_name := next((name for name in _HUB_NAMES if name in files), None):
        return files[hub_name]
    models = _without_shards(folder, _model_files(inside))
    trees = [child for child in inside if child.is_dir() and layout.is_checkpoint(child)]
    if models and len(models + trees) > 1:
        raise _ambiguous(folder, "several checkpoints", models + trees)
    if models:
        return models[0]
    # Flax once had Orbax put a whole tree in this one file.
    if (whole := files.get(layout.OLD_TREE_FILE)) and starts_as_msgpack(whole):
        return whole
    if any(name.endswith(".distcp") for name in files):
        raise distributed_torch_error(folder)
    if len(steps) > 1:
        raise _ambiguous(folder, "several series of steps", steps)
    if steps:
        return steps[0]
    if unfinished := [c for c in inside if c.is_dir() and layout.is_unfinished(c)]:
        cause = f"Orbax never finished writing {_some(unfinished)}, and there is no other step."
        raise file_error(folder, cause, "Use another run.")
    folders = trees or [child for child in inside if child.is_dir()]
    remedy = f"Name one inside it: {_some(folders)}." if folders else "Name a checkpoint's path."
    raise file_error(folder, "this folder holds no model file and no numbered step.", remedy)


def _ambiguous(folder: Location, what: str, candidates: list[Location]) -> TreeError:
    return file_error(folder, f"this folder holds {what}.", f"Name one: {_some(candidates)}.")


def _some(paths: list[Location]) -> str:
    return ", ".join(path.name for path in paths[:8]) + (", …" if paths[8:] else "")


def _missing(path: Location) -> TreeError:
    remedy, hint = "Check the path.", ""
    if not isinstance(path, pathlib.Path):
        pass
    elif path.is_symlink():
        hint = f" It is a link to {path.readlink()}."
    elif path.parent.is_dir():
        hint = nearest(path.name, os.listdir(path.parent)[:2000])
    return file_error(path, f"no such file or folder.{hint}", remedy, MissingFileError)


def _model_files(inside: list[Location]) -> list[Location]:
    files = [
        child
        for child in inside
        if (child.name.lower().endswith(_MODEL_SUFFIXES) or _INDEX_NAME.fullmatch(child.name))
        and child.name != "training_args.bin"
        and not child.is_dir()
    ]
    return [file for file in files if not _TRAINER_FILE.fullmatch(file.name)] or files


def _without_shards(folder: Location, files: list[Location]) -> list[Location]:
    # What an interrupted overwrite leaves beside a whole file.
    for one in [file for file in files if not _SHARD_NAME.fullmatch(file.name)]:
        index = shards.index_of(one)
        files = [f for f in files if f != index and not shards.is_shard_of(one, f.name)]
    whole = [file for file in files if not _SHARD_NAME.fullmatch(file.name)]
    indexes = [file for file in whole if _INDEX_NAME.fullmatch(file.name)]
    if len(whole) < len(files) and not indexes:
        cause = "this folder has shards, but their index (*.index.json) is missing."
        raise file_error(folder, cause, "Put the index beside them, or name a single shard.")
    if len(indexes) != 1 or whole == indexes:
        return whole
    listed = read_json(indexes[0])["weight_map"].values()  # They may have any names.
    return [file for file in whole if file.name not in listed]


def _step(name: str) -> tuple[str, float] | None:
    """The prefix and the number of `10`, `checkpoint-10` or, as Flax allows, `ckpt1.5`."""
    if not (match := _STEP_NAME.fullmatch(name)) or layout.UNFINISHED in name:
        return None
    return match[1], int(match[2]) if match[2].isdigit() else float(match[2])


def _competes(file: Location, latest: Location) -> bool:
    """Whether a model file beside a run's steps could be what the user means."""
    if _TRAINER_FILE.fullmatch(file.name):
        return False
    own, step = _step(file.stem), _step(latest.name)
    if own and step and own[0] == step[0]:
        return own[1] > step[1]
    return not _BY_PRODUCT.fullmatch(file.name.lower())


def _is_rival_folder(folder: Location, latest: Location) -> bool:
    """As `final` is beside a trainer's steps, or `unet` beside a pipeline's `text_encoder_2`."""
    if _step(folder.name) or not folder.is_dir() or real(folder) == real(latest):
        return False
    prefix, _ = _step(latest.name) or ("", 0)
    is_run = _STEP_PREFIX.fullmatch(prefix) or _is_jax_step(latest)
    return bool(not is_run or _FINAL_NAME.fullmatch(folder.name)) and _rank(folder) == 2


def _are_peers(prefix: str, latest: Location) -> bool:
    found = _PEER_PREFIX.fullmatch(prefix.lower())
    return found is not None and not (found[3] and _is_jax_step(latest))


def _latest_steps(inside: list[Location]) -> tuple[list[Location], bool]:
    """The last finished step of each likeliest series, and whether those hold checkpoints."""
    series: dict[str, Series] = {}
    for child in inside:
        if step := _step(child.name):
            series.setdefault(step[0], []).append((step[1], child))
    ranked: dict[int, list[Location]] = {}
    for prefix, steps in series.items():
        steps.sort(key=lambda step: -step[0])
        paths = [path for _, path in steps]
        finished = (  # Lazily, since each look into a step may be a request to a server.
            (number, path)
            for number, path in steps
            if _is_step(path, prefix) and not layout.was_cut_short(path, paths)
        )
        if latest := next(finished, None):
            rank = _rank(latest[1]) or next(filter(None, (_rank(s) for _, s in finished)), 0)
            are_peers = _are_peers(prefix, latest[1])
            tied = [path for number, path in steps if are_peers or number == latest[0]]
            ranked.setdefault(rank, []).extend(path for path in tied if _is_step(path, prefix))
    best = max(ranked, default=0)
    return ranked.get(best, []), best > 0


def _is_step(path: Location, prefix: str) -> bool:
    is_usual = layout.is_step_name(path.name)
    if not path.is_dir():  # Flax's older API saves a step as one msgpack file, with no suffix.
        return (is_usual and prefix.startswith("checkpoint")) or starts_as_msgpack(path)
    is_named = is_usual or bool(prefix and _STEP_PREFIX.fullmatch(prefix))
    if not (is_named or _is_flax_step(path)) or layout.is_unfinished(path):
        return False
    # A trainer makes a step's folder before it has finished anything in it.
    names = [child.name for child in path.iterdir()]
    return any(not n.startswith(".") and layout.UNFINISHED not in n for n in names)


def _is_flax_step(folder: Location) -> bool:
    whole = folder / layout.OLD_TREE_FILE
    return layout.is_tree(folder) or (whole.is_file() and starts_as_msgpack(whole))


def _is_jax_step(step: Location) -> bool:
    """Whether Flax or Orbax saved it. They let a run's steps have any prefix."""
    return not step.is_dir() or layout.is_checkpoint(step) or _is_flax_step(step)


def _rank(step: Location) -> int:
    """2 for a checkpoint, 1 for arrays that may be results, and 0 for a logger's `version_0`."""
    if _is_jax_step(step):
        return 2
    inside = children(step)
    files = _model_files(inside)
    if any(not _BY_PRODUCT.fullmatch(file.name.lower()) for file in files) or any(
        layout.is_tree(child) if child.is_dir() else child.suffix == ".distcp" for child in inside
    ):
        return 2
    return 1 if files else 0


def open(path: StrPath, *, at: At = None, storage_options: StorageOptions = None) -> Checkpoint:
    """A checkpoint's names, each with a `shape`, a `dtype` and `read()`. It reads no data.

    >>> tk.checkpoint.save("opened.npz", {"dense": {"w": np.ones((2, 3), np.float32)}})
    >>> entry = tk.checkpoint.open("opened.npz")["dense.w"]
    >>> entry.shape, entry.dtype, float(entry.read().sum())
    ((2, 3), dtype('float32'), 6.0)

    `path` is a file, a shard index, a model's folder, or an Orbax run, step or item. It may be
    a URL such as `hf://openai-community/gpt2`, whose file system is given `storage_options`. `at`
    opens only the part under that name, such as `"state.params"`.
    """
    found = location(path, storage_options)
    with reading(found):
        found = locate(_or_its_index(found))
    return subtree(read(found), at)


def _or_its_index(path: Location) -> Location:
    """A model that was saved in shards opens by the path that it was saved to."""
    is_root = isinstance(path, Url) and path.is_root
    if path.suffix and not is_root and not is_there(path):
        with contextlib.suppress(OSError):
            if (index := shards.index_of(path)).is_file():
                return index
        if isinstance(path, Url) and path.store.has_conditions:
            path.current_stamp()  # If access was refused, that is the error.
    return path


def read(path: Location, format: str | None = None, *, is_shard: bool = False) -> Checkpoint:
    with reading(path):
        format = format or ("orbax" if path.is_dir() else recognise(path))
        if format == "index" and is_shard:
            raise ValueError("it is named as a shard, but holds JSON")
        if format == "index":
            return shards.read(path, lambda shard: read(shard, is_shard=True))
        checkpoint = FORMATS[format].read(path)
        check_names(checkpoint)
        return dataclasses.replace(checkpoint, format=format, paths=(path,))


def check_names(checkpoint: Checkpoint) -> None:
    """Against treekit's limits."""
    check_limit(len(checkpoint), MAX_ENTRIES, "its number of entries")
    for name in checkpoint:
        if len(name) >= MAX_DEPTH:  # A shorter one is within them all.
            nesting.check_name(name)
