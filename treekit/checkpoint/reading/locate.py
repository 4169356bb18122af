"""From what a user names to an opened checkpoint. It never guesses between candidates."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import pathlib
import re
from typing import cast

from treekit._core.errors import TreeError, nearest, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.formats import FORMATS, SUFFIXES, msgpack, named_by, shards
from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.model import metadata
from treekit.checkpoint.model.entry import At, Checkpoint, at_name, subtree
from treekit.checkpoint.reading.from_tree import from_tree
from treekit.checkpoint.reading.scales import scale_names
from treekit.checkpoint.storage.disk import SET_ASIDE_SUFFIX, surviving
from treekit.checkpoint.storage.limits import (
    MissingFileError,
    StrPath,
    check_names,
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

# A hub's model folder has one model in several formats, under these names. The best is first.
_HUB_NAMES = ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
_TORCH_NAMES = ("model.pt", "model.pth", "model.bin", "pytorch_model.pt")
_MODEL_SUFFIXES = (*SUFFIXES, ".ckpt", ".pth.tar")
# A variant, such as fp16, goes before the last suffix of an index.
_INDEX_NAME = re.compile(r".*\.index(\.[^.]+)?\.json", re.IGNORECASE)
# What transformers' Trainer and accelerate keep beside a model.
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
# What a run makes from its steps, and so never competes with them.
_BY_PRODUCT = re.compile(r"export.*|metrics.*|(?!.*(model|weight|param|state|ckpt)).*\.npz")
_STEP_NAME = re.compile(r"(.*?)((?:(?<![^_-])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")
_STEP_PREFIX = re.compile(r"|.*(checkpoint|ckpt|step|epoch|iter).*", re.IGNORECASE)
# These number things that stand side by side, so the highest is no later than the rest.
_PEER_PREFIX = re.compile(r"(.*[_-])?(rank|shard|worker|host|process|seed|fold|trial|(run))[_-]")
_FINAL_NAME = re.compile(r".*(final|last|latest).*", re.IGNORECASE)

_AGAIN = "Download or copy it again."
_UNPACK = "Unpack it, and open what is inside."
# Files that are often taken for a checkpoint: how each starts, what it is, and what to do.
_OTHER_FILES = (
    (rb"\Z", "an empty file", _AGAIN),
    (rb"version https://git-lfs", "a Git LFS pointer, not the weights", "Run `git lfs pull`."),
    (rb"(?i)\s*<(!doctype|html)", "a web page, not the weights", "Download the raw file."),
    (rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"[\w./].{256}ustar(\x0000|  \x00)", "a tar archive", _UNPACK),
    (rb"\x89HDF\r\n", "an HDF5 file", "Save its weights as safetensors with its own library."),
)


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def open_source(
    source: object, at: At = None, storage_options: StorageOptions = None, registry: str = "auto"
) -> Checkpoint:
    """What is under `at` in a path, an opened checkpoint, or a tree that may hold some."""
    if isinstance(source, str | bytes | os.PathLike | Url):
        whole = _open_path(location(cast(StrPath, source), storage_options))
    elif isinstance(source, Checkpoint):
        whole = source
    elif source is None or isinstance(source, int | float | io.IOBase):
        cause = f"expected a path or a tree, got {type(source).__name__}."
        raise tree_error(None, cause, "Pass a str, a Path, or a tree of arrays.")
    else:
        whole = from_tree(source, registry)
    if not (name := at_name(at)):
        return whole
    if whole.format_state is not None:
        whole = FORMATS[whole.format].respell(whole, [name])
    scales = tuple(scale for scale in scale_names(name) if scale in whole.entries)
    return dataclasses.replace(subtree(whole, name), lost_scales=scales or whole.lost_scales)


def _open_path(path: Location) -> Checkpoint:
    def look() -> Checkpoint:
        with reading(path):
            is_plain = isinstance(path, pathlib.Path) and named_by(path) and path.is_file()
            return read(path if is_plain else locate(_or_its_index(surviving(path))))

    with contextlib.suppress(MissingFileError):
        return look()
    # Between the looks for a file and for its index, a writer may have replaced one by the other.
    if isinstance(path, Url):
        path.forget()
    return look()


def read(path: Location, format: str | None = None, *, is_shard: bool = False) -> Checkpoint:
    with reading(path):
        format = format or ("orbax" if path.is_dir() else _recognise(path))
        if format == "index" and is_shard:
            raise ValueError("it is named as a shard, but holds JSON")
        if format == "index":
            return shards.read(path, lambda shard: read(shard, is_shard=True))
        checkpoint = FORMATS[format].read(path)
        check_names(checkpoint.entries)
        return dataclasses.replace(checkpoint, format=format, paths=checkpoint.paths or (path,))


def _recognise(path: Location) -> str:
    """A format's name, or "index". The first bytes decide, since a hub's cache has no suffixes."""
    if path.suffix == ".distcp":
        raise _distributed_torch_error(path)
    head = Source(path).read(0, 512)
    if found := next((name for name, row in FORMATS.items() if row.recognises(path, head)), None):
        return found
    claimed = named_by(path)
    for start, what, remedy in _OTHER_FILES:
        if re.match(start, head, re.DOTALL):
            raise file_error(path, f"this is {what}.", remedy)
    if path.suffix.lower() == ".json" or (head.startswith(b"{") and not claimed):
        return "index"
    if claimed and re.fullmatch(rb"[\t\n\r -~]{2,}", head):
        text = show_value(head.decode().strip(), 200)
        raise file_error(path, f"this file holds text, not weights: {text}.", _AGAIN)
    if claimed in (None, "torch") and re.match(rb"\x80[\x03-\x05]", head):
        remedy = "If you trust it, load it with pickle.load, and pass the tree in place of a path."
        raise file_error(path, "this is a Python pickle, and loading that could run code.", remedy)
    if not claimed:
        remedy = f"treekit reads {', '.join(row.title for row in FORMATS.values())}."
        raise file_error(path, "this is not a checkpoint of a known format.", remedy)
    return claimed  # Its reader can say best what is wrong.


def _distributed_torch_error(path: Location) -> TreeError:
    return file_error(
        path,
        "this was written by torch.distributed.checkpoint, which keeps its names in a pickle.",
        "Make one file of the folder with "
        "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'model.pt').",
    )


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


def locate(path: Location) -> Location:
    if path.is_file():
        return locate(path.parent) if not named_by(path) and layout.is_part_of_tree(path) else path
    if not path.exists():
        raise _missing(path)
    if not path.is_dir():
        raise file_error(path, "this is neither a regular file nor a folder.", "Save it to a file.")
    if layout.is_unfinished(path):
        raise file_error(path, "Orbax never finished writing this.", "Use an earlier step.")
    if layout.is_checkpoint(path):
        return path
    inside = [child for child in children(path) if not child.name.startswith(".")]
    inside = [child for child in inside if _is_current(child)]
    found = _candidates(inside)
    if len(found) > 1:
        remedy = f"Name one: {_some(found)}."
        raise file_error(path, "this folder holds several checkpoints.", remedy)
    if not found:
        raise _holds_nothing(path, inside)
    return locate(found[0])


def _is_current(path: Location) -> bool:
    """False for an old version that an overwrite has set aside, once the new one is there."""
    name = path.name.removesuffix(SET_ASIDE_SUFFIX)
    return name == path.name or not path.with_name(name).exists()


def _candidates(inside: list[Location]) -> list[Location]:
    """The latest steps with whatever competes with them; or else the models."""
    steps, are_checkpoints = _latest_steps(inside)
    if are_checkpoints:
        rivals = [file for file in _model_files(inside) if _competes(file, steps[0])]
        return steps + rivals + [child for child in inside if _is_rival_folder(child, steps[0])]
    files = {child.name: child for child in inside if not child.is_dir()}
    named = (files.get(name) or files.get(f"{name}.index.json") for name in _HUB_NAMES)
    if hub := [file for file in named if file]:
        hub += [files[name] for name in _TORCH_NAMES if name in files and _is_treekits(files[name])]
        return [hub[0], *(file for file in hub[1:] if _may_supersede(file, hub[0]))]
    if models := _without_shards(_model_files(inside)):
        return models + [c for c in inside if c.is_dir() and layout.is_checkpoint(c)]
    whole = files.get(layout.OLD_TREE_FILE)  # Flax once had Orbax put a whole tree in this file.
    return [whole] if whole and _is_msgpack(whole) else steps


def _may_supersede(file: Location, other: Location) -> bool:
    """Whether it may be a later save than `other`, and not the hub's copy of the same model."""
    if _is_from_hub(file):  # Then its time says nothing.
        return _is_treekits(file)
    times = [p.modified or 0 if isinstance(p, Url) else p.stat().st_mtime_ns for p in (file, other)]
    return times[0] >= times[1]


def _is_treekits(file: Location) -> bool:
    """Its mark is at the start of a msgpack file, and at the end of a PyTorch one."""
    source = Source(file)
    return any(metadata.MAGIC in source.read(at, 512) for at in {0, max(0, source.size - 512)})


def _is_from_hub(file: Location) -> bool:
    if isinstance(file, Url):
        return file.protocol == "hf"
    # What git and the hub's client write once they have fetched a file.
    receipts = (".git/index", f".cache/huggingface/download/{file.name}.metadata")
    return file.resolve().parent.name == "blobs" or any(
        receipt.is_file() and receipt.stat().st_mtime_ns >= file.stat().st_mtime_ns
        for receipt in map(file.parent.joinpath, receipts)
    )


def _holds_nothing(folder: Location, inside: list[Location]) -> TreeError:
    if any(child.suffix == ".distcp" for child in inside):
        return _distributed_torch_error(folder)
    folders = [child for child in inside if child.is_dir()]
    if unfinished := [child for child in folders if layout.is_unfinished(child)]:
        cause = f"Orbax never finished writing {_some(unfinished)}, and there is no other step."
        return file_error(folder, cause, "Use another run.")
    folders = [child for child in folders if layout.is_checkpoint(child)] or folders
    remedy = f"Name one inside it: {_some(folders)}." if folders else "Name a checkpoint's path."
    return file_error(folder, "this folder holds no model file and no numbered step.", remedy)


def _some(paths: list[Location]) -> str:
    return ", ".join(path.name for path in paths[:8]) + (", …" if paths[8:] else "")


def _missing(path: Location) -> TreeError:
    hint = ""
    if isinstance(path, pathlib.Path) and path.is_symlink():
        hint = f" It is a link to {path.readlink()}."
    elif isinstance(path, pathlib.Path) and path.parent.is_dir():
        hint = nearest(path.name, os.listdir(path.parent)[:2000])
    return file_error(path, f"no such file or folder.{hint}", "Check the path.", MissingFileError)


def _model_files(inside: list[Location]) -> list[Location]:
    files = [
        child
        for child in inside
        if (child.name.lower().endswith(_MODEL_SUFFIXES) or _INDEX_NAME.fullmatch(child.name))
        and child.name != "training_args.bin"
        and not child.is_dir()
    ]
    return [file for file in files if not _TRAINER_FILE.fullmatch(file.name)] or files


def _without_shards(files: list[Location]) -> list[Location]:
    # What an interrupted overwrite leaves beside a whole file.
    for one in [file for file in files if shards.model_of(file.name) is None]:
        index = shards.index_of(one)
        files = [f for f in files if f != index and not shards.is_shard_of(one, f.name)]
    whole = [file for file in files if shards.model_of(file.name) is None]
    unindexed = [f for f in files if (name := named_by(f)) and FORMATS[name].finds_its_shards]
    parts = [file for file in unindexed if file not in whole]
    whole += {shards.model_of(part.name): part for part in parts}.values()  # One for each model.
    indexes = [file for file in whole if _INDEX_NAME.fullmatch(file.name)]
    if len({*whole, *parts}) < len(files) and not indexes:
        cause = "this folder has shards, but their index (*.index.json) is missing."
        remedy = "Put the index beside them, or name a single shard."
        raise file_error(files[0].parent, cause, remedy)
    if len(indexes) != 1 or whole == indexes:
        return whole
    listed = read_json(indexes[0])["weight_map"].values()  # They may have any names.
    return [file for file in whole if file.name not in listed]


def _step(name: str) -> tuple[str, float] | None:
    """The prefix and the number of `10`, `checkpoint-10` or, as Flax allows, `ckpt1.5`."""
    name = name.removesuffix(SET_ASIDE_SUFFIX)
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
    series: dict[str, list[tuple[float, Location]]] = {}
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
        return (is_usual and prefix.startswith("checkpoint")) or _is_msgpack(path)
    is_named = is_usual or bool(prefix and _STEP_PREFIX.fullmatch(prefix))
    if not (is_named or _is_flax_step(path)) or layout.is_unfinished(path):
        return False
    # A trainer makes a step's folder before it has finished anything in it.
    names = [child.name for child in path.iterdir()]
    return any(not n.startswith(".") and layout.UNFINISHED not in n for n in names)


def _is_flax_step(folder: Location) -> bool:
    return layout.is_tree(folder) or _is_msgpack(folder / layout.OLD_TREE_FILE)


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


def _is_msgpack(path: Location) -> bool:
    return path.is_file() and msgpack.recognises(path, Source(path).read(0, 8))
