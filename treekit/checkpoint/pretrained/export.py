"""`export`: the weights and the files of a folder that transformers or peft loads."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jax.typing import DTypeLike

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import Fault, Suggester, TreeError, raise_faults, tree_error
from treekit._core.names import short_names
from treekit._core.selection import Selector, pick_names
from treekit.checkpoint.formats import named_by
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path, same_value
from treekit.checkpoint.pretrained import adapters, lora
from treekit.checkpoint.pretrained.base import HEAD, SIDE_FILE, TABLE, Base, Names, is_float
from treekit.checkpoint.pretrained.configs import json_bytes, read_config
from treekit.checkpoint.pretrained.quantization import QUANTIZATION_KEYS
from treekit.checkpoint.reading.transform import is_nothing, unmatched_faults
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.storage.limits import file_error, reading
from treekit.checkpoint.storage.url import Location, children, is_there
from treekit.checkpoint.writing.convert import converted
from treekit.checkpoint.writing.write import Target

T = TypeVar("T")
SHARD_SIZE = "5GB"
# Constants, which some versions of transformers save and others make afresh.
_BUFFER = re.compile(
    r"(.*\.)?((original_)?inv_freq|position_ids|token_type_ids|num_batches_tracked"
    r"|relative_position_index|causal_mask|masked_bias)"
)
_MASK = re.compile(r".*\.(attn|attention|crossattention)\.(masked_)?bias")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPES = ("float16", "bfloat16", "float32", "float64")
_OLD_SPELLINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_NOT_IN_BASE = "Give it the base's name with rules, or leave it out with skip= (--skip)."
_NOT_GIVEN = "Give it that name with rules, or take the base's own with keep= (--keep)."
_ONE_MODEL = "Correct the rules, or name a base of this size, since its config is copied."


class ExportPlan(NamedTuple):
    weights: Checkpoint
    target: Target
    files: dict[str, bytes]


def plan_export(
    source: Checkpoint,
    folder: Location,
    stored: Checkpoint,
    rules: Rules,
    *,
    lora_alpha: float | None,
    dtype: DTypeLike | None,
    keep: Selector,
    skip: Selector,
    overwrite: bool,
    max_shard_size: int | str,
) -> ExportPlan:
    """It reads no tensor but tied ones, to compare them once all names and shapes are right."""
    if named_by(folder):
        remedy = f"Name one such as {folder.with_name(folder.stem)}, or use convert for one file."
        raise file_error(folder, "export writes a folder, and this is a file's name.", remedy)
    base = Base(stored)
    if lora_alpha is not None or (lora.has_matrices(source) and not lora.has_matrices(stored)):
        if not is_nothing(keep):
            raise tree_error(None, "an adapter takes nothing from its base.", "Leave out keep.")
        target = Target.of(folder / adapters.WEIGHTS_FILES[0], None, overwrite)
        pairs = lora.read_lora(source, rules, skip, lora_alpha)
        entries, config = _fitted(base, lambda each: lora.as_adapter(pairs, each))
        base.check_renames_are_known()
        entries = converted(Checkpoint(entries), "safetensors", Rules(), dtype).result.entries
        files = {"adapter_config.json": json_bytes(config)}
    else:
        target = Target.of(folder / "model.safetensors", None, overwrite, None, max_shard_size)
        given = converted(source, "safetensors", rules, dtype, skip).result
        entries, config = _fitted(
            base, lambda each: _WholeModel(given, each, keep, dtype)
        ).complete()
        files = {"config.json": json_bytes(config), **base.side_files()}
    _check_nothing_stale(folder, files, base)
    extra = {**source.extra, "format": "pt"}  # transformers takes "flax" for other layouts.
    weights = Checkpoint(entries, extra=extra, format=source.format, paths=source.paths)
    return ExportPlan(weights, target, files)


def _fitted(base: Base, fit: Callable[[Base], T]) -> T:
    """To the names in the base's files, or else to those that it has once it is loaded."""
    errors = []
    for named in (lambda: base, base.as_loaded):
        try:
            if each := named():
                return fit(each)
        except TreeError as error:
            errors.append(error)
    raise min(errors, key=lambda error: len(error.faults))


def _check_nothing_stale(folder: Location, files: Mapping[str, bytes], base: Base) -> None:
    """`from_pretrained` reads whatever a folder has, so what stays there must belong."""
    with reading(folder):
        if is_there(folder) and folder.is_file():
            raise file_error(folder, "this is a file.", "Name a folder.")
        config, adapter = folder / "config.json", folder / "adapter_config.json"
        stale = [file for file in (config, adapter) if file.name not in files and is_there(file)]
        if not stale and is_there(config):
            old, new = read_config(config).values, base.config.values
            if any(old.get(key) != new.get(key) for key in ("model_type", "vocab_size")):
                stale = [x for x in children(folder) if SIDE_FILE.fullmatch(x.name)]
    if stale := [file for file in stale if file.name not in files]:
        cause = f"it has {stale[0].name}, which from_pretrained would read with this export."
        raise file_error(folder, cause, "Export to another folder, or delete that file.")


class _WholeModel:
    """A whole model's tensors, under the base's names."""

    def __init__(
        self, given: Checkpoint, base: Base, keep: Selector, dtype: DTypeLike | None
    ) -> None:
        self._base, self._faults, self._is_untied = base, list[Fault](), False
        short, names = short_names(given), Names(base.stored.entries)
        entries = {short.get(name, name): entry for name, entry in given.items()}
        self._is_quantised = any(
            (code := base.codes.get(names.find(name) or "")) and code.dtype == entry.dtype
            for name, entry in entries.items()
        )
        self._wanted = (base.stored if self._is_quantised else base.plain()).entries
        self._names = Names(self._wanted)
        self._entries: dict[str, Entry] = {}
        for name, entry in entries.items():
            self._place(name, entry)
        if not is_nothing(keep):
            picked = pick_names(self._wanted, keep)
            self._faults += unmatched_faults(picked, "keep", self._wanted)
            kept = Checkpoint(dict(itertools.compress(self._wanted.items(), picked.marks)))
            self._entries |= converted(kept, "safetensors", Rules(), dtype).result.entries
        raise_faults([*self._faults, *self._unpaired()])

    def _place(self, name: str, entry: Entry) -> None:
        spellings = [name, *(name.replace(*pair) for pair in _OLD_SPELLINGS.items())]
        place = next(filter(None, map(self._names.find, spellings)), name)
        old = self._wanted.get(place)
        if _is_mask(place, entry) or (_BUFFER.fullmatch(place) and not old):
            return
        if place in self._entries:
            cause = f"two tensors, one of them {name}, would get this name."
            self._faults.append(Fault(name_path(place), cause, _NOT_IN_BASE))
        elif old and not self._fits(entry, old):
            cause = f"this is {entry}, and the base has {old}."
            self._faults.append(Fault(name_path(place), cause, _ONE_MODEL))
        self._entries[place] = entry

    def _fits(self, entry: Entry, old: Entry) -> bool:
        are_plain = all(is_float(x) and x.dtype.name in _DTYPES for x in (entry, old))
        kinds = {dtype_kind(entry.dtype), dtype_kind(old.dtype)}
        are_counts = not self._is_quantised and kinds == {"integer"}
        return entry.shape == old.shape and (are_plain or are_counts or entry.dtype == old.dtype)

    def complete(self) -> tuple[dict[str, Entry], dict[str, Any]]:
        """With what the base adds and without tied copies; and the config that is true of it."""
        entries, wanted = self._entries, self._wanted
        self._settle_ties()
        for name, entry in wanted.items():
            if _BUFFER.fullmatch(name) and not _is_mask(name, entry):
                entries.setdefault(name, entry)
        config = self._true(self._base.config.values, self._dtype())
        if config.keys().isdisjoint(_DTYPE_KEYS):
            config |= dict.fromkeys(_DTYPE_KEYS, self._dtype())
        if self._is_untied:
            config["tie_word_embeddings"] = False
            prefix = self._base.prefix(self._names.roots)
            entries = {n if HEAD.fullmatch(n) else prefix + n: e for n, e in entries.items()}
        return entries, config

    def _partner(self, name: str, entry: Entry) -> str | None:
        """The base's name for the array that this may be tied to."""
        if self._base.is_tied is False and HEAD.fullmatch(name):
            return None
        return next(iter(self._base.tied_to(name, entry.shape)), None)

    def _unpaired(self) -> Iterator[Fault]:
        entries, suggest = self._entries, Suggester()
        extra = {n: self._partner(n, e) for n, e in entries.items() if n not in self._wanted}
        absent = {
            name: entry
            for name, entry in self._wanted.items()
            if name not in entries and name not in extra.values()
            if not _BUFFER.fullmatch(name) and not _is_mask(name, entry)
            if self._partner(name, entry) not in entries
        }
        for name, partner in extra.items():
            if partner is None:
                cause = f"the base has no such tensor.{suggest(name, absent)}"
                yield Fault(name_path(name), cause, _NOT_IN_BASE)
        for name, entry in absent.items():
            yield _missing(name, entry)

    def _settle_ties(self) -> None:
        entries, wanted = self._entries, self._wanted
        for name in [name for name in entries if name not in wanted]:
            partner = self._partner(name, entries[name])
            assert partner
            if _is_same(entries[name], entries.setdefault(partner, entries[name])):
                del entries[name]
            else:
                self._untie(name, partner)
        for name, old in wanted.items():
            partner = self._partner(name, old)
            if partner is None or partner not in entries:
                continue
            # Without the config's word, a file that has both may be an untied model's.
            is_implied = self._base.is_tied and HEAD.fullmatch(name) and TABLE.fullmatch(partner)
            if name in entries and _is_same(entries[name], entries[partner]):
                if is_implied:
                    del entries[name]
            elif not _is_same(old, wanted[partner]):
                raise_faults([] if name in entries else [_missing(name, old)])
            elif name not in entries:
                entries |= {} if is_implied else {name: entries[partner]}
            elif not HEAD.fullmatch(partner):
                self._untie(name, partner)

    def _untie(self, name: str, partner: str) -> None:
        """Only a decoder's head can be: in T5, for one, the setting also scales the logits."""
        config = self._base.config
        has_encoder = config.get("is_encoder_decoder", bool) or "text_config" in config.values
        if has_encoder or name not in ("lm_head.weight", "embed_out.weight"):
            cause = f"it differs from {partner}, and in this model they are one array."
            remedy = "Tie them in your model, or leave this one out with skip= (--skip)."
            raise tree_error(name_path(name), cause, remedy)
        self._is_untied = True

    def _dtype(self) -> str:
        """transformers casts every weight to it, so it must hold them all."""
        counts = collections.Counter[str]()
        is_as_base = True
        for name, entry in self._entries.items():
            if entry.dtype.name in _DTYPES and not _BUFFER.fullmatch(name):
                counts[entry.dtype.name] += entry.data.size
                old = self._base.stored.entries.get(name)
                is_as_base &= old is not None and old.dtype == entry.dtype
        said = next(filter(None, map(self._base.config.values.get, _DTYPE_KEYS)), None)
        # A model whose own files mix dtypes knows which few of its tensors to keep wide.
        if is_as_base and counts and (self._is_quantised or said == counts.most_common(1)[0][0]):
            return str(said or counts.most_common(1)[0][0])
        if len(counts) == 1:
            return next(iter(counts))
        return "float64" if "float64" in counts else "float32"

    def _true(self, values: Mapping[str, Any], dtype: str) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in values.items():
            if key in QUANTIZATION_KEYS:
                result |= {key: value} if self._is_quantised else {}
            elif isinstance(value, dict):
                result[key] = self._true(value, dtype)
            else:
                result[key] = dtype if key in _DTYPE_KEYS else value
        return result


def _missing(name: str, entry: Entry) -> Fault:
    return Fault(name_path(name), f"the base has {entry} here, and the source nothing.", _NOT_GIVEN)


def _is_mask(name: str, entry: Entry) -> bool:
    return bool(_MASK.fullmatch(name)) and len(entry.shape) in (0, 4)


def _is_same(left: Entry, right: Entry) -> bool:
    return left.data is right.data or same_value(left, right)
