"""From a path as a user gives it to the file or folder that it means. It never guesses."""

from __future__ import annotations

import os
import pathlib
import re

from treekit._core.errors import TreeError, nearest
from treekit.checkpoint._recognising import distributed_torch_error, starts_as_msgpack
from treekit.checkpoint.formats import SUFFIXES, orbax_layout
from treekit.checkpoint.storage import uploading
from treekit.checkpoint.storage.atomic import SET_ASIDE_SUFFIX
from treekit.checkpoint.storage.files import MissingFileError, file_error
from treekit.checkpoint.storage.locations import Location, children, real
from treekit.checkpoint.storage.sources import read_json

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
        return locate(path.parent) if orbax_layout.is_part_of_tree(path) else path
    if not path.exists():
        raise _missing(path)
    if not path.is_dir():
        raise file_error(path, "this is neither a regular file nor a folder.", "Save it to a file.")
    if orbax_layout.is_unfinished(path):
        raise file_error(path, "Orbax never finished writing this.", "Use an earlier step.")
    if orbax_layout.is_checkpoint(path):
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
    trees = [child for child in inside if child.is_dir() and orbax_layout.is_checkpoint(child)]
    if models and len(models + trees) > 1:
        raise _ambiguous(folder, "several checkpoints", models + trees)
    if models:
        return models[0]
    # Flax once had Orbax put a whole tree in this one file.
    if (whole := files.get(orbax_layout.OLD_TREE_FILE)) and starts_as_msgpack(whole):
        return whole
    if any(name.endswith(".distcp") for name in files):
        raise distributed_torch_error(folder)
    if len(steps) > 1:
        raise _ambiguous(folder, "several series of steps", steps)
    if steps:
        return steps[0]
    if unfinished := [c for c in inside if c.is_dir() and orbax_layout.is_unfinished(c)]:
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
    elif os.path.lexists(aside := f"{os.path.realpath(path)}{SET_ASIDE_SUFFIX}"):
        remedy = f"An overwrite was interrupted. The old checkpoint is whole, at {aside}."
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
    whole = [file for file in files if not _SHARD_NAME.fullmatch(file.name)]
    indexes = [file for file in whole if _INDEX_NAME.fullmatch(file.name)]
    if len(whole) < len(files) and not indexes:
        cause = "this folder has shards, but their index (*.index.json) is missing."
        raise file_error(folder, cause, "Put the index beside them, or name a single shard.")
    if len(indexes) != 1 or whole == indexes:
        return whole
    shards = read_json(indexes[0])["weight_map"].values()  # They may have any names.
    return [file for file in whole if file.name not in shards]


def _step(name: str) -> tuple[str, float] | None:
    """The prefix and the number of `10`, `checkpoint-10` or, as Flax allows, `ckpt1.5`."""
    if not (match := _STEP_NAME.fullmatch(name)) or orbax_layout.UNFINISHED in name:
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
            if _is_step(path, prefix) and not orbax_layout.was_cut_short(path, paths)
        )
        if latest := next(finished, None):
            rank = _rank(latest[1]) or next(filter(None, (_rank(s) for _, s in finished)), 0)
            are_peers = _are_peers(prefix, latest[1])
            tied = [path for number, path in steps if are_peers or number == latest[0]]
            ranked.setdefault(rank, []).extend(path for path in tied if _is_step(path, prefix))
    best = max(ranked, default=0)
    return ranked.get(best, []), best > 0


def _is_step(path: Location, prefix: str) -> bool:
    is_usual = orbax_layout.is_step_name(path.name)
    if not path.is_dir():  # Flax's older API saves a step as one msgpack file, with no suffix.
        return (is_usual and prefix.startswith("checkpoint")) or starts_as_msgpack(path)
    is_named = is_usual or bool(prefix and _STEP_PREFIX.fullmatch(prefix))
    if not (is_named or _is_flax_step(path)) or orbax_layout.is_unfinished(path):
        return False
    # A trainer makes a step's folder before it has finished anything in it.
    names = [child.name for child in path.iterdir()]
    if uploading.UNFINISHED in names:
        return False
    return any(not n.startswith(".") and orbax_layout.UNFINISHED not in n for n in names)


def _is_flax_step(folder: Location) -> bool:
    whole = folder / orbax_layout.OLD_TREE_FILE
    return orbax_layout.is_tree(folder) or (whole.is_file() and starts_as_msgpack(whole))


def _is_jax_step(step: Location) -> bool:
    """Whether Flax or Orbax saved it. They let a run's steps have any prefix."""
    return not step.is_dir() or orbax_layout.is_checkpoint(step) or _is_flax_step(step)


def _rank(step: Location) -> int:
    """2 for a checkpoint, 1 for arrays that may be results, and 0 for a logger's `version_0`."""
    if _is_jax_step(step):
        return 2
    inside = children(step)
    files = _model_files(inside)
    if any(not _BY_PRODUCT.fullmatch(file.name.lower()) for file in files) or any(
        orbax_layout.is_tree(child) if child.is_dir() else child.suffix == ".distcp"
        for child in inside
    ):
        return 2
    return 1 if files else 0
