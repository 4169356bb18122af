"""`merge_adapter`: a model's weights with a LoRA that peft saved added to them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.model import casts, lazy, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Window
from treekit.checkpoint.pretrained.base import HEAD, TABLE, Base, Names
from treekit.checkpoint.pretrained.configs import Config, config_beside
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


def merged(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    config = config_beside(adapter, "adapter_config.json")
    if config is None:
        cause = f"there is no adapter_config.json beside {adapter.origin}."
        raise tree_error(None, cause, "It has the scale. Name the folder that peft saved.")
    _check_kind(config)
    layers, whole = _sorted_out(adapter)
    model = None
    with contextlib.suppress(TreeError):  # A merge needs no config beside the base.
        model = Base(base)
    merge = functools.partial(_Merge, base, config, bool(model and model.is_tied))
    try:
        entries = merge({}).entries(layers, whole)
    except TreeError:
        # peft saves the names of a loaded model, and transformers renames some as it loads.
        # Asking it takes seconds, and few models need that.
        if not (renames := model.renames if model else {}):
            raise
        entries = merge({new: old for old, new in renames.items() if new}).entries(layers, whole)
    return dataclasses.replace(
        base,
        entries=entries,
        nesting=nesting.renest(base.nesting, entries, lambda name: name),
        paths=base.paths + adapter.paths,
    )


def _sorted_out(adapter: Checkpoint) -> tuple[dict[str, dict[str, Entry]], dict[str, Entry]]:
    """Each adapted layer's parts, and the tensors that were trained whole."""
    if not adapter:
        raise tree_error(None, f"{adapter.origin} has no tensors.", "Save the adapter again.")
    layers: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
    whole, faults = dict[str, Entry](), list[Fault]()
    for stored, entry in adapter.items():
        home, key = whole, WRAPPERS.sub("", stored)
        if found := _PART.fullmatch(key):
            home, key = layers[found["module"]], found["part"] + (found["bias"] or "")
        if entry.form != "array" or key in home:
            faults += _misfit(stored, f"the adapter's {entry} here would go unused.").faults
        home[key] = entry
    raise_faults(faults)
    return layers, whole


def _misfit(name: str, cause: str) -> TreeError:
    remedy = "Check that the adapter was trained on this model, and has its own config."
    return tree_error(name_path(name), cause, remedy)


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

    def __init__(
        self, base: Checkpoint, config: Config, is_tied: bool, in_files: Mapping[str, str]
    ) -> None:
        self._base, self._config, self._in_files = base, config, in_files
        self._entries = dict(base.entries)
        self._names, self._loaded = Names(base.entries), Names(in_files)
        self._faults, self._replaced = dict[Fault, None](), set[str]()
        tables, heads = ([name for name in base if x.fullmatch(name)] for x in (TABLE, HEAD))
        # Safetensors holds a tied head once, as its table, and only a language model has a head.
        is_one = len(tables) == 1 and (not heads or (is_tied and len(heads) == 1))
        self._ties = tables + heads if is_one else []
        """The names of the table of tokens and of the head, if they are one array in the model."""

    def entries(
        self, layers: Mapping[str, Mapping[str, Entry]], whole: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        for name, entry in whole.items():
            with self._collecting():
                self._replace(name, entry)
        self._untie()
        orientations = self._find_orientations(layers)
        for module, parts in layers.items():
            with self._collecting():
                self._add(module, parts, orientations)
        raise_faults(list(self._faults))
        return self._entries

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except TreeError as error:
            self._faults |= dict.fromkeys(error.faults)

    def _find(self, name: str) -> str | None:
        loaded = self._loaded.find(name)
        return self._in_files[loaded] if loaded else self._names.find(name)

    def _is_saved_whole(self, name: str) -> bool:
        modules = self._config.get("modules_to_save", list, [])
        return any(f"{module}." in name for module in modules)

    def _is_new_head(self, name: str) -> bool:
        """A classifier is in no block, and the base has no part of it."""
        layer = name.rpartition(".")[0]
        is_known = any(self._find(f"{layer}.{leaf}") for leaf in ("weight", "bias"))
        return not is_known and self._is_saved_whole(_block_of(name))

    def _replace(self, name: str, entry: Entry) -> None:
        """With a tensor that was trained whole, such as a new head, a bias or a grown table."""
        place, is_saved_whole = self._find(name) or name, self._is_saved_whole(name)
        old = self._base.entries.get(place)
        if old is None and HEAD.fullmatch(name) and self._ties:
            old = self._base.entries[self._ties[0]]
            if not is_saved_whole:
                return  # peft saves a tied head beside its table.
        if old is None and not self._is_new_head(name):
            cause = f"the adapter's {entry} would go unused: the base has no such tensor."
            raise _misfit(name, cause)
        may_resize = bool(is_saved_whole or TABLE.fullmatch(name) or HEAD.fullmatch(name))
        if old and old.shape[may_resize:] != entry.shape[may_resize:]:
            raise _misfit(name, f"the adapter has {entry}, and the base {old}.")
        data = entry.data
        if old and _is_float(old) and _is_float(entry) and old.dtype != entry.dtype:
            data = _Trained(place, data, old.dtype).computed()
        self._entries[place] = Entry(data)
        if is_saved_whole:
            self._replaced.add(place)

    def _untie(self) -> None:
        """`modules_to_save` gives the table or the head a copy of its own."""
        ties, has_head = self._ties, any(map(HEAD.fullmatch, self._replaced))
        if ties and (has_head or ties[0] in self._replaced):
            self._ties = []
            is_language_model = str(self._config.values.get("task_type")).upper().endswith("_LM")
            needs_head = is_language_model and not has_head and not ties[1:]
            if needs_head and not self._config.get("ensure_weight_tying", bool):
                self._entries["lm_head.weight"] = self._base.entries[ties[0]]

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

    def _add(
        self, module: str, parts: Mapping[str, Entry], orientations: Mapping[str, set[bool]]
    ) -> None:
        name, ties = self._find(f"{module}.weight"), self._ties
        if name is None and ties and HEAD.fullmatch(f"{module}.weight"):
            name = ties[0]
        if name is None:
            cause = f"the adapter's LoRA would go unused: the base has no {module}.weight."
            raise _misfit(module, cause)
        weight = self._entries[name]
        if not _is_float(weight):
            cause = f"the base has {weight}, which can't take an adapter."
            raise tree_error(name_path(name), cause, "Call dequantize() first (--dequantize).")
        is_table = "embedding_A" in parts or "embedding_B" in parts
        a, b = ("embedding_A", "embedding_B") if is_table else ("A", "B")
        wanted = {a, b, *["magnitude_vector"] * self._config.get("use_dora", bool, False)}
        wanted.update(["B.bias"] * self._config.get("lora_bias", bool, False))
        if parts.keys() != wanted:
            extra = [f"lora_{part} would go unused" for part in parts if part not in wanted]
            absent = [f"lora_{part} is missing" for part in sorted(wanted - parts.keys())]
            raise _misfit(module, f"by its config, the adapter's {', and '.join(extra + absent)}.")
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
            raise _misfit(name, f"the base's {weight} doesn't fit a rank of {rank} with {shown}.")
        if len(fits) == 2:  # It is square.
            alike = orientations.get(_block_of(name), fits)
            fits = alike if len(alike) == 1 else {self._config.get("fan_in_fan_out", bool, False)}
        magnitude = parts["magnitude_vector"].data if "magnitude_vector" in parts else None
        down = lazy.reshaped(parts[a].data, (rank, math.prod(first[1:])))
        up = lazy.reshaped(parts[b].data, second[:2])
        update = _Update(down, up, scale, True in fits, magnitude)
        for each in ties if name in ties else [name]:
            self._entries[each] = Entry(_Updated(each, weight.data, update).computed())
        if "B.bias" in parts:
            self._add_bias(module, parts["B.bias"].data, scale)

    def _add_bias(self, module: str, bias: Lazy, scale: float) -> None:
        name = self._find(f"{module}.bias")
        if name is None or self._entries[name].shape != bias.shape:
            raise _misfit(module, "the adapter's lora_B.bias has no bias of the base's to go to.")
        one = lazy.InMemory(np.ones((1, 1), np.float32))
        update = _Update(one, lazy.reshaped(bias, (bias.size, 1)), scale, False, None)
        self._entries[name] = Entry(_Updated(name, self._entries[name].data, update).computed())

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        """The defaults are peft's."""
        rank = self._setting(module, "rank_pattern", "r", int)
        alpha = self._setting(module, "alpha_pattern", "lora_alpha", float)
        if rank < 1:
            raise self._config.error(f"the rank is {rank}.", "It must be 1 or more.")
        is_stabilised = self._config.get("use_rslora", bool)
        return int(rank), alpha / (math.sqrt(rank) if is_stabilised else rank)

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


class _Update(NamedTuple):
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


class _Updated(WorkedOut):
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
        return _Updated(self.name, weight, update._replace(a=a, b=b)).like(self)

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
