"""`merge_adapter`: a model's weights with a LoRA that peft saved added to them."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.model import casts, lazy, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Window
from treekit.checkpoint.pretrained.base import Base
from treekit.checkpoint.pretrained.configs import Config, config_beside
from treekit.checkpoint.pretrained.names import HEAD, TABLE, Names
from treekit.checkpoint.pretrained.rows import WorkedOut, runs_of_rows

WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")
# peft names each variant of LoRA use_... or ..._config. These do nothing else to a merge.
_KNOWN_OPTIONS = ("use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config")
_OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
# The others, such as PiSSA, change the base model's weights before training starts.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal")
# Elements at a time. BLAS's threads meet after each product, which is slow on a busy machine.
_PRODUCT = 1 << 23
_USE_PEFT = "treekit merges LoRA, rsLoRA and DoRA. Merge this one with peft's merge_and_unload."
_ONE_MODEL = "Check that the adapter was trained on this model, and has its own config."


def merged(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    config = config_beside(adapter, "adapter_config.json")
    if config is None:
        cause = f"there is no adapter_config.json beside {adapter.origin}."
        raise tree_error(
            None, cause, "It has the adapter's scale. Name the folder that peft saved."
        )
    _check_kind(config)
    try:
        entries = _Merge(base, config, {}).entries(adapter)
    except TreeError:  # Asking transformers takes seconds, and few models need it.
        if not (in_files := _names_in_files(base)):
            raise
        entries = _Merge(base, config, in_files).entries(adapter)
    return dataclasses.replace(
        base,
        entries=entries,
        nesting=nesting.renest(base.nesting, entries, lambda name: name),
        paths=base.paths + adapter.paths,
    )


def _names_in_files(base: Checkpoint) -> dict[str, str]:
    """peft saves the names of a loaded model, and transformers renames some as it loads."""
    try:
        return {new: old for old, new in Base(base).renames.items() if new}
    except TreeError:  # A merge needs no config beside the base.
        return {}


def _check_kind(config: Config) -> None:
    if (kind := config.get("peft_type", str, "LORA")).upper() != "LORA":
        raise config.error(f"this is an adapter of the kind {kind}.", _USE_PEFT)
    for key, value in config.values.items():
        is_variant = key.startswith("use_") or key.endswith("_config") or key in _OTHER_VARIANTS
        if value and is_variant and key not in _KNOWN_OPTIONS:
            raise config.error(f"this adapter has {key}, which is {show_value(value)}.", _USE_PEFT)
    if str(start := config.values.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        cause = f"init_lora_weights is {show_value(start)}, which changes the base model too."
        raise config.error(cause, _USE_PEFT)


class _Merge:
    """Works out, from names and shapes, what each of an adapter's tensors does to the base."""

    def __init__(self, base: Checkpoint, config: Config, in_files: Mapping[str, str]) -> None:
        self._base, self._config, self._in_files = base, config, in_files
        self._entries = dict(base.entries)
        self._names, self._loaded = Names(base.entries), Names(in_files)
        self._faults: list[Fault] = []
        self._replaced: set[str] = set()

    def entries(self, adapter: Checkpoint) -> dict[str, Entry]:
        layers: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
        whole: dict[str, Entry] = {}
        for stored, entry in adapter.items():
            name = WRAPPERS.sub("", stored)
            found = _PART.fullmatch(name)
            home, key = (
                (layers[found["module"]], found["part"] + (found["bias"] or ""))
                if found
                else (whole, name)
            )
            if entry.form != "array" or key in home:
                self._fault(stored, f"the adapter's {entry} here would go unused.")
            home[key] = entry
        if not adapter:
            raise tree_error(None, f"{adapter.origin} has no tensors.", "Save the adapter again.")
        raise_faults(self._faults)
        ties = self._ties()
        for name, entry in whole.items():
            self._replace(name, entry, ties)
        ties = self._untie(ties)
        self._orientations = self._find_orientations(layers)
        for module, parts in layers.items():
            try:
                self._add(module, parts, ties)
            except TreeError as error:
                self._faults += error.faults
        raise_faults(list(dict.fromkeys(self._faults)))
        return self._entries

    def _find(self, name: str) -> str | None:
        if loaded := self._loaded.find(name):
            return self._in_files[loaded]
        return self._names.find(name)

    def _fault(self, name: str, cause: str) -> None:
        self._faults.append(Fault(name_path(name), cause, _ONE_MODEL))

    def _ties(self) -> list[str]:
        """The names of the table of tokens and of the head, if they are one array in the model."""
        tables = [name for name in self._base if TABLE.fullmatch(name)]
        heads = [name for name in self._base if HEAD.fullmatch(name)]
        if not heads:  # Safetensors holds it once, and then only a language model has a head.
            return tables[:1] if len(tables) == 1 else []
        try:
            model = config_beside(self._base, "config.json")
        except TreeError:  # A merge needs none.
            model = None
        is_tied = model and model.values.get("tie_word_embeddings") is True
        return tables + heads if is_tied and len(tables) == len(heads) == 1 else []

    def _is_saved_whole(self, name: str) -> bool:
        modules = self._config.get("modules_to_save", list, [])
        return any(f"{module}." in name for module in modules)

    def _is_new_head(self, name: str) -> bool:
        """A classifier is in no block, and the base has no part of it."""
        layer = name.rpartition(".")[0]
        is_known = any(self._find(f"{layer}.{leaf}") for leaf in ("weight", "bias"))
        return not is_known and self._is_saved_whole(_block_of(name))

    def _replace(self, name: str, entry: Entry, ties: list[str]) -> None:
        """With a tensor that was trained whole, such as a new head, a bias or a grown table."""
        place = self._find(name)
        old = self._base.entries[place] if place else None
        if old is None and HEAD.fullmatch(name) and ties:
            old = self._base.entries[ties[0]]
            if not self._is_saved_whole(name):
                return  # peft saves a tied head beside its table.
        if old is None and not self._is_new_head(name):
            return self._fault(
                name, f"the adapter's {entry} would go unused: the base has no such tensor."
            )
        may_resize = self._is_saved_whole(name) or TABLE.fullmatch(name) or HEAD.fullmatch(name)
        if old and old.shape[bool(may_resize) :] != entry.shape[bool(may_resize) :]:
            return self._fault(name, f"the adapter has {entry}, and the base {old}.")
        data = entry.data
        if old and _is_float(old) and _is_float(entry) and old.dtype != entry.dtype:
            data = _Trained(place or name, data, old.dtype).computed()
        self._entries[place or name] = Entry(data)
        self._replaced.update([place or name] if self._is_saved_whole(name) else [])
        return None

    def _untie(self, ties: list[str]) -> list[str]:
        """`modules_to_save` gives the table or the head a copy of its own."""
        heads = [name for name in self._replaced if HEAD.fullmatch(name)]
        if not ties or not (heads or ties[0] in self._replaced):
            return ties
        is_language_model = str(self._config.values.get("task_type")).upper().endswith("_LM")
        if not heads and not ties[1:] and is_language_model:
            stays_tied = self._config.get("ensure_weight_tying", bool, False)
            if not stays_tied:
                self._entries["lm_head.weight"] = self._base.entries[ties[0]]
        return []

    def _find_orientations(self, layers: Mapping[str, Mapping[str, Entry]]) -> dict[str, set[bool]]:
        """For each block, whether its matrices have their inputs first, as GPT-2's do.

        peft goes by each layer's class, whatever `fan_in_fan_out` says. Only shapes show that here.
        """
        outputs = {
            name.removesuffix("bias") + "weight": entry.data.size
            for name, entry in self._base.items()
            if name.endswith(".bias")
        }
        for module, parts in layers.items():
            if "B" in parts and parts["B"].shape and (name := self._find(f"{module}.weight")):
                outputs[name] = parts["B"].shape[0]
        found = collections.defaultdict(set)
        for name, count in outputs.items():
            shape = self._base.entries[name].shape if name in self._base.entries else ()
            if len(shape) == 2 and shape.count(count) == 1:
                found[_block_of(name)].add(shape[1] == count)
        return found

    def _add(self, module: str, parts: Mapping[str, Entry], ties: list[str]) -> None:
        name = self._find(f"{module}.weight")
        if name is None and ties and HEAD.fullmatch(f"{module}.weight"):
            name = ties[0]
        if name is None:
            cause = f"the adapter's LoRA would go unused: the base has no {module}.weight."
            return self._fault(module, cause)
        weight = self._entries[name]
        if not _is_float(weight):
            cause = f"the base has {weight}, which can't take an adapter."
            raise tree_error(
                name_path(name), cause, "Call dequantize() first, or add --dequantize."
            )
        is_table = "embedding_A" in parts or "embedding_B" in parts
        a, b = ("embedding_A", "embedding_B") if is_table else ("A", "B")
        wanted = {a, b, *["magnitude_vector"] * self._config.get("use_dora", bool, False)}
        wanted.update(["B.bias"] * self._config.get("lora_bias", bool, False))
        if parts.keys() != wanted:
            extra = [f"lora_{part} would go unused" for part in parts if part not in wanted]
            absent = [f"lora_{part} is missing" for part in sorted(wanted - parts.keys())]
            return self._fault(
                module, f"by its config, the adapter's {', and '.join(extra + absent)}."
            )
        rank, scale = self._rank_and_scale(module)
        shape, first, second = weight.shape, parts[a].shape, parts[b].shape
        fits = {
            inputs_first
            for inputs_first, each in ((False, shape), (True, shape[::-1] * (len(shape) == 2)))
            if len(each) > 1 and first == (rank, *each[1:])
            if second == (each[0], rank, *(1,) * (len(each) - 2))
        }
        outputs = {parts[x].data.size for x in wanted - {a, b}} | set(second[:1])
        fits &= {True} if is_table else {False} if name in ties else fits
        if not fits or len(outputs) != 1 or not all(map(_is_float, parts.values())):
            shown = ", ".join(f"lora_{part} {entry}" for part, entry in parts.items())
            return self._fault(
                name, f"the base's {weight} doesn't fit a rank of {rank} with {shown}."
            )
        for hint in (
            self._orientations.get(_block_of(name)),
            {self._config.get("fan_in_fan_out", bool, False)},
        ):
            fits = hint if len(fits) == 2 and hint and len(hint) == 1 else fits
        magnitude = parts["magnitude_vector"].data if "magnitude_vector" in parts else None
        update = _Update(
            lazy.reshaped(parts[a].data, (rank, math.prod(first[1:]))),
            lazy.reshaped(parts[b].data, second[:2]),
            scale,
            fits.pop(),
            magnitude,
        )
        for each in ties if name in ties else [name]:
            self._entries[each] = Entry(_Merged(each, weight.data, update).computed())
        if "B.bias" in parts:
            self._add_bias(module, parts["B.bias"].data, scale)
        return None

    def _add_bias(self, module: str, bias: Lazy, scale: float) -> None:
        name = self._find(f"{module}.bias")
        if name is None or self._entries[name].shape != bias.shape:
            return self._fault(
                module, "the adapter's lora_B.bias has no bias of the base's to go to."
            )
        one = lazy.InMemory(np.ones((1, 1), np.float32))
        update = _Update(one, lazy.reshaped(bias, (bias.size, 1)), scale, False, None)
        self._entries[name] = Entry(_Merged(name, self._entries[name].data, update).computed())
        return None

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        """The defaults are peft's."""
        rank = self._setting(module, "rank_pattern", "r", int)
        alpha = self._setting(module, "alpha_pattern", "lora_alpha", float)
        if rank < 1:
            raise self._config.error(f"the rank is {rank}.", "It must be 1 or more.")
        return int(rank), alpha / (
            math.sqrt(rank) if self._config.get("use_rslora", bool) else rank
        )

    def _setting(self, module: str, patterns: str, key: str, kind: type) -> float:
        config, exceptions = self._config, self._config.section(patterns)
        for pattern in exceptions.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    config, key = exceptions, pattern
                    break
            except re.error as error:
                cause = f"{patterns} has {pattern!r}, which is no regular expression: {error}."
                raise config.error(cause, "Correct it.") from None
        if config.values.get(key, 0) is None:
            raise config.error(f"{key} is null.", "Make it a number.")
        return float(config.get(key, kind, 8))


def _is_float(entry: Entry) -> bool:
    return dtype_kind(entry.dtype) == "float" and entry.dtype.itemsize > 1


def _block_of(name: str) -> str:
    """The outermost numbered module that a tensor is in; or else, its own layer."""
    found = re.match(r"(.*?\.)??[0-9]+\.", name)
    return found[0] if found else name


@dataclasses.dataclass(frozen=True)
class _Update:
    """`scale * (b @ a)`. DoRA then gives each output's weights the norm in `magnitude`."""

    a: Lazy
    b: Lazy
    scale: float
    inputs_first: bool
    magnitude: Lazy | None


class _Trained(WorkedOut):
    """A tensor that takes the place of one of the base's, and so its dtype."""

    def rows(self) -> Iterator[Array]:
        return (block.astype(self.work) for block in self.weight.blocks())


class _Merged(WorkedOut):
    def __init__(self, name: str, weight: Lazy, update: _Update) -> None:
        parts = filter(None, (update.a, update.b, update.magnitude))
        super().__init__(name, weight, weight.dtype, *parts)
        self._update = update

    @property
    def can_narrow(self) -> bool:
        return self.weight.can_narrow and len(self.shape) == 2 and self._update.magnitude is None

    def narrow(self, window: Window) -> Lazy:
        if not self.can_narrow:
            return super().narrow(window)
        update = self._update
        outputs, inputs = window[::-1] if update.inputs_first else window
        a, b = update.a.window([slice(None), inputs]), update.b.window([outputs])
        weight = casts.unrounded(self.weight, self.work).window(window)
        part = _Merged(self.name, weight, dataclasses.replace(update, a=a, b=b))
        part.dtype, part.is_named = self.dtype, self.is_named
        return part

    def rows(self) -> Iterator[Array]:
        update, work = self._update, self.work
        a, b = (part.read().astype(work) for part in (update.a, update.b))
        magnitude = update.magnitude.read().astype(work).ravel() if update.magnitude else None
        left, right = (a.T.copy(), b.T.copy()) if update.inputs_first else (b, a)
        left *= update.scale
        buffer = np.empty((min(len(left), _PRODUCT // right.shape[1] or 1), right.shape[1]), work)

        def sums(weight: Lazy) -> Iterator[tuple[slice, Array]]:
            start, product = 0, left[:0]
            for rows, values in runs_of_rows(weight, 1):
                if rows.stop > start + len(product):
                    start, some = rows.start, left[rows.start :][: len(buffer)]
                    product = np.matmul(some, right, out=buffer[: len(some)])
                result = values.astype(work)
                result += product[rows.start - start : rows.stop - start]
                yield rows, result

        weight = casts.unrounded(self.weight, work)
        if magnitude is None:
            yield from (values for _, values in sums(weight))
        elif update.inputs_first:  # An output's norm needs every row.
            weight = lazy.InMemory(weight.read())
            squares = sum(np.square(x).sum(0, dtype=np.float64) for _, x in sums(weight))
            factors = (magnitude / np.sqrt(squares)).astype(work)
            yield from (values * factors for _, values in sums(weight))
        else:
            for rows, values in sums(weight):
                yield values * (magnitude[rows] / np.linalg.norm(values, axis=1))[:, None]
