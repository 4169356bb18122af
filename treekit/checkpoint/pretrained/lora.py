"""A LoRA's matrices as an adapter for peft.

Rules are written for the weights that a LoRA adapts. So they are run on a stand-in for each of
those, whose elements are their own positions. A few lines of each result then show which rows of
`a` and columns of `b` it takes, however the rules unstack, split, join or reorder it.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit._core.selection import Selector
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Shape, Window
from treekit.checkpoint.pretrained.adapters import WRAPPERS
from treekit.checkpoint.pretrained.base import HEAD, TABLE, Base, Names, is_float
from treekit.checkpoint.reading.transform import transform
from treekit.checkpoint.rules.apply import apply_rules
from treekit.checkpoint.rules.groups import Applier, Match
from treekit.checkpoint.rules.rule import Rule, listed, parts
from treekit.checkpoint.rules.rules import Rules, passes_of

_MATRIX = re.compile(
    r"(?P<module>.+?)(\.lora)?[._]lora_(?P<table>embedding_)?(?P<part>[abAB])(\.default)?"
    r"(?P<leaf>\.weight|\.kernel)?(?P<value>\.value)?"
)
# What a layer may call its weight. NNX's LoRA holds the layer that it wraps as `base_module`.
_WEIGHTS = [
    inner + leaf
    for leaf in (".kernel", ".embedding", ".weight", ".w", "")
    for inner in ("", ".base_module")
]
_EMBEDDING = re.compile(r"(.*\.)?(wpe|embed_positions|\w+_embeddings?)\.weight")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_POSITION = np.dtype(np.int64)
_NEW_HEAD = re.compile(r"(score|(pre_)?classifier|qa_outputs)\..*")
_ONLY_TRAINED = (
    "An adapter holds LoRA matrices, and other layers whole. Pass only what was trained, such as "
    "nnx.state(model, nnx.LoRAParam), or leave this out with skip= (--skip)."
)
_MERGE_IT = "Add the LoRA to the weights, and export the whole model."


class _Pair(NamedTuple):
    """One layer's matrices, or a stack of layers'. It adds `x @ a @ b` to its output."""

    module: str
    a: Lazy  # [layers, inputs, rank]
    b: Lazy  # [layers, rank, outputs]
    axes: tuple[Shape, Shape, Shape]  # What `layers`, `inputs` and `outputs` stand for.
    is_table: bool
    variable: str  # ".value", if its matrices are NNX variables.


class Lora(NamedTuple):
    pairs: list[_Pair]
    whole: Checkpoint  # What else was trained, under the base's names.
    rules: Rules  # From the names of the weights that they adapt to the base's.
    alpha: float | None


class _Block(NamedTuple):
    """For each input and output of one of the base's weights, that of a layer; or -1 for none."""

    pair: _Pair
    layer: int
    inputs: Array
    outputs: Array


class _Adapted(NamedTuple):
    blocks: list[_Block]
    is_table: bool
    inputs_first: bool


def has_matrices(checkpoint: Checkpoint) -> bool:
    return any("lora_" in name and _MATRIX.fullmatch(name) for name in checkpoint)


def read_lora(source: Checkpoint, rules: Rules, skip: Selector, alpha: float | None) -> Lora:
    is_number = isinstance(alpha, numbers.Real) and not isinstance(alpha, bool)
    if alpha is not None and not (is_number and 0 < alpha < math.inf):
        raise tree_error(None, f"lora_alpha is {show_value(alpha)}.", "Give a positive number.")
    faults: list[Fault] = []
    given = transform(source, rules, skip, None, faults).result
    if has_matrices(source) and (faults or not all(map(_MATRIX.fullmatch, given))):
        faults = []  # These are rules for the weights, not for the matrices.
        given = transform(source, None, skip, None, faults).result
    else:
        rules = Rules()
    raise_faults(faults)
    pairs = _pairs(given, alpha is not None)
    whole = Checkpoint({n: e for n, e in given.items() if not _MATRIX.fullmatch(n)})
    for each in passes_of(rules):
        used = sorted({applier.number - 1 for _, applier, _ in _winners(whole, each.rules)})
        whole, _, faults, *_ = apply_rules(whole, Rules(each.rules[number] for number in used))
        raise_faults(faults)
    return Lora(pairs, whole, rules, alpha)


def as_adapter(lora: Lora, base: Base) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The tensors of adapter_model.safetensors, and adapter_config.json."""
    alpha, tracer = lora.alpha, _Tracer(base, lora.rules, lora.pairs)
    adapted = tracer.follow()
    whole = tracer.whole_layers(lora.whole, adapted)
    whole = {tracer.as_loaded(name): entry for name, entry in whole.items()}
    adapted = {tracer.as_loaded(name).removesuffix(".weight"): x for name, x in adapted.items()}
    entries, ranks, alphas = {}, {}, {}
    for module, (blocks, is_table, _) in adapted.items():
        own = [block.pair.a.shape[-1] for block in blocks]
        ranks[module] = sum(own)
        alphas[module] = sum(own) if alpha is None else float(alpha) * sum(own) / own[0]
        scales = [1 if alpha is None else own[0] / rank for rank in own]
        for part, data in zip("AB", _matrices(blocks, scales)):
            leaf = f"lora_embedding_{part}" if is_table else f"lora_{part}.weight"
            entries[f"base_model.model.{module}.{leaf}"] = Entry(data)
    (rank, usual), _ = collections.Counter(zip(ranks.values(), alphas.values())).most_common(1)[0]
    entries |= {f"base_model.model.{name}": entry for name, entry in whole.items()}
    is_causal = base.architecture.endswith(("ForCausalLM", "LMHeadModel"))
    is_causal = is_causal and not any(map(_NEW_HEAD.fullmatch, whole))
    return entries, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_causal else None,
        "base_model_name_or_path": base.name_or_path,
        "target_modules": _shortest(list(adapted), tracer.modules()),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "r": rank,
        "lora_alpha": _plain(usual),
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: _plain(own) for module, own in alphas.items() if own != usual},
        "fan_in_fan_out": any(x.inputs_first and not x.is_table for x in adapted.values()),
        "bias": "none",
        "inference_mode": True,
    }


def _plain(number: float) -> float:
    return int(number) if number % 1 == 0 else number


def _shortest(modules: list[str], every: set[str]) -> list[str]:
    """`q_proj`, where all that are so named are meant. peft matches the ends of names."""
    others = every.difference(modules)
    taken = {".".join(x.split(".")[n:]) for x in others for n in range(x.count(".") + 1)}
    ends = (module.rpartition(".")[2] for module in modules)
    return sorted({x if end in taken or end.isdigit() else end for x, end in zip(modules, ends)})


def _pairs(given: Checkpoint, has_alpha: bool) -> list[_Pair]:
    layers: dict[str, dict[str, tuple[re.Match[str], Entry]]] = collections.defaultdict(dict)
    faults, pairs = [], []
    for name, entry in given.items():
        found = _MATRIX.fullmatch(WRAPPERS.sub("", name))
        if found and is_float(entry) and found["part"].lower() not in layers[found["module"]]:
            layers[found["module"]][found["part"].lower()] = found, entry
        elif found:
            cause = f"{entry} here is no float, or its layer has another like it."
            faults.append(Fault(name_path(name), cause, _ONLY_TRAINED))
    for module, own in layers.items():
        if len(own) == 2 and (pair := _pair(module, *own["a"], own["b"][1])):
            pairs.append(pair)
        elif own:
            shown = " and ".join(f"lora_{x['part']} {entry}" for x, entry in own.values())
            remedy = "A LoRA has lora_a [inputs, rank] and lora_b [rank, outputs]."
            faults.append(Fault(name_path(module), f"it has {shown}.", remedy))
    raise_faults(faults)
    if not pairs:
        cause = f"{given.origin} has no lora_a or lora_b."
        raise tree_error(None, cause, "Pass the LoRA's matrices.")
    spelt = (x for each in layers.values() for x, _ in each.values())
    if not has_alpha and any(x["part"].isupper() or x["leaf"] for x in spelt):
        remedy = "Give the lora_alpha (--lora-alpha) that it was trained with."
        raise tree_error(None, "a LoRA's matrices don't say how it is scaled.", remedy)
    return pairs


def _pair(module: str, spelling: re.Match[str], first: Entry, second: Entry) -> _Pair | None:
    a, b = first.data, second.data
    if min(len(a.shape), len(b.shape)) < 2 or not a.size or not b.size:
        return None
    if spelling["leaf"] == ".weight" or (spelling["part"].isupper() and not spelling["leaf"]):
        a, b = map(_last_two_swapped, (a, b))
    rank = a.shape[-1]
    for depth in reversed(range(min(len(a.shape), len(b.shape)) - 1)):
        if b.shape[: depth + 1] == (*a.shape[:depth], rank):
            axes = a.shape[:depth], a.shape[depth:-1], b.shape[depth + 1 :]
            layers, inputs, outputs = map(math.prod, axes)
            a = lazy.reshaped(a, (layers, inputs, rank))
            b = lazy.reshaped(b, (layers, rank, outputs))
            return _Pair(module, a, b, axes, bool(spelling["table"]), spelling["value"] or "")
    return None


def _last_two_swapped(data: Lazy) -> Lazy:
    *others, rows, columns = range(len(data.shape))
    return lazy.transposed(data, (*others, columns, rows))


def _matrices(blocks: Sequence[_Block], scales: Sequence[float]) -> tuple[Lazy, Lazy]:
    """peft's A and B. LoRAs on the parts of one weight are one of their ranks' sum."""
    dtypes = {x.dtype for block in blocks for x in (block.pair.a, block.pair.b)}
    is_exact = len(dtypes) == 1 and set(scales) == {1}
    dtype = dtypes.pop() if is_exact else np.dtype(np.float32)

    def picked(matrix: Array, columns: Array) -> Array:
        result = matrix[:, columns].astype(dtype)
        result[:, columns < 0] = 0
        return result

    def first(*each: Array) -> Array:
        return np.concatenate([picked(a[0].T, x.inputs) for a, x in zip(each, blocks)])

    def second(*each: Array) -> Array:
        rows = [picked(b[0], x.outputs) * dtype.type(s) for b, x, s in zip(each, blocks, scales)]
        return np.concatenate(rows).T

    rank = sum(x.pair.a.shape[-1] for x in blocks)
    a = [x.pair.a.window([slice(x.layer, x.layer + 1)]) for x in blocks]
    b = [x.pair.b.window([slice(x.layer, x.layer + 1)]) for x in blocks]
    return (
        lazy.Derived((rank, len(blocks[0].inputs)), dtype, first, *a),
        lazy.Derived((len(blocks[0].outputs), rank), dtype, second, *b),
    )


class _Positions(Lazy):
    """Counts up from `start`, by `strides`. Zero stands for an element that no LoRA changes."""

    has_cheap_rows = True

    def __init__(self, shape: Shape, start: int, strides: Shape) -> None:
        super().__init__(shape, _POSITION)
        self._start, self._strides = start, strides

    def read(self) -> Array:
        result = np.full(self.shape, self._start, _POSITION)
        for indices, stride in zip(np.indices(self.shape, sparse=True), self._strides):
            result += indices * stride
        return result

    def narrow(self, window: Window) -> Lazy:
        skipped = sum(part.start * stride for part, stride in zip(window, self._strides))
        return _Positions(lazy.lengths(window), self._start + skipped, self._strides)


class _Tracer:
    """Finds which of the base's weights each pair adapts, and how."""

    def __init__(self, base: Base, rules: Rules, pairs: list[_Pair]) -> None:
        self._base, self._passes, self._pairs = base, passes_of(rules), pairs
        self._weights = dict(base.plain().entries)
        self._names = Names(self._weights)
        self._prefix = base.prefix(self._names.roots)
        sizes = (math.prod(map(math.prod, pair.axes)) for pair in pairs)
        self._starts = list(itertools.accumulate(sizes, initial=1))

    def modules(self) -> set[str]:
        renames = self._base.renames
        names = [(renames.get(name) or self._in_memory(name)).split(".") for name in self._weights]
        return {".".join(name[:n]) for name in names for n in range(1, len(name))}

    def as_loaded(self, name: str) -> str:
        if new := self._base.renames.get(self._names.find(name) or name, name):
            return new
        cause = "transformers joins or splits this weight as it loads, so peft has no such layer."
        raise tree_error(name_path(name), cause, _MERGE_IT)

    def _in_memory(self, name: str) -> str:
        """peft goes by the names of a model that is loaded, not by its file's."""
        return name if HEAD.fullmatch(name) else self._prefix + name

    def follow(self) -> dict[str, _Adapted]:
        left, result = dict(enumerate(self._pairs)), dict[str, _Adapted]()
        tried: dict[int, str] = {}
        for is_spelt_alike, weight in itertools.product((True, False), _WEIGHTS):
            names = {
                pair.module + weight + ".value" * (bool(pair.variable) == is_spelt_alike): number
                for number, pair in left.items()
            }
            made = list(self._through_rules(names, weight)) if names else []
            places = {name: self._place(name, data, weight) for name, data, _ in made}
            found = {number for name, _, origins in made if places[name] for number in origins}
            tables = {n for name, _, origins in made if TABLE.fullmatch(name) for n in origins}
            for name, data, origins in made:
                if found.isdisjoint(origins):
                    if name not in names and f"{name}.value" not in names:
                        tried = dict.fromkeys(origins, self._misfit(name, data)) | tried
                elif not (HEAD.fullmatch(name) and origins <= tables):  # A tied head's copy.
                    place = places[name]
                    if place is None or place in result:
                        cause = "two LoRAs adapt this." if place else self._misfit(name, data)
                        raise tree_error(name_path(name), cause, "Correct the rules.")
                    result[place] = self._adapted(place, data, weight)
            left = {number: pair for number, pair in left.items() if number not in found}
        remedy = "Give the rules that export the model, or leave this out with skip= (--skip)."
        unknown = "no rule takes this layer's weight to one of the base's."
        raise_faults(
            [Fault(name_path(x.module), tried.get(n, unknown), remedy) for n, x in left.items()]
        )
        return result

    def whole_layers(self, given: Checkpoint, adapted: Collection[str]) -> dict[str, Entry]:
        """peft's `modules_to_save`, each of which replaces a layer that has no LoRA."""
        result, causes = {}, {}
        for name, entry in given.items():
            name = WRAPPERS.sub("", name).removesuffix(".value")
            stored = self._stored(name)
            if _NEW_HEAD.fullmatch(name):
                result[name] = entry
            elif stored and self._weights[stored].shape == entry.shape and is_float(entry):
                result[name if HEAD.fullmatch(name) else self._in_memory(stored)] = entry
            else:
                has = self._weights[stored] if stored else "no such tensor"
                causes[name] = f"this is {entry}, and the base has {has}."
        layers = {name.rpartition(".")[0] for name in result}
        for name in [*map(self._in_memory, self._weights), *adapted]:
            steps = name.split(".")
            if layers.isdisjoint(".".join(steps[:n]) for n in range(len(steps))):
                continue
            if f"{name.rpartition('.')[0]}.weight" in adapted:
                causes[name] = "its layer has a LoRA, and is given whole too."
            elif name not in result:
                causes[name] = "this is missing, and the rest of its layer is there."
        has_own_head = any(map(HEAD.fullmatch, result))
        is_tied = self._base.is_tied or not any(map(HEAD.fullmatch, self._weights))
        may_have_head = re.search("LM|Generation", self._base.architecture or "LM")
        if is_tied and not has_own_head and may_have_head:
            cause = "peft would untie this from the head, so the adapter needs the head too."
            causes |= dict.fromkeys(filter(TABLE.fullmatch, result), cause)
        raise_faults([Fault(name_path(name), x, _ONLY_TRAINED) for name, x in causes.items()])
        return result

    def _stored(self, name: str) -> str | None:
        """A tied head is stored as its table."""
        is_tied = HEAD.fullmatch(name) and self._base.is_tied is not False
        tables = filter(TABLE.fullmatch, self._weights if is_tied else ())
        return self._names.find(name) or next(tables, None)

    def _misfit(self, name: str, data: Lazy) -> str:
        stored = self._stored(name)
        has = self._weights[stored] if stored else "no such tensor"
        return f"the LoRA is for {name} of shape {list(data.shape)}, and the base has {has}."

    def _place(self, name: str, data: Lazy, weight: str) -> str | None:
        stored = self._stored(name)
        if not stored or not stored.endswith(".weight") or len(data.shape) != 2:
            return None
        # Which way round a `weight` is depends on its layer's class, which a tree doesn't show.
        shapes = [data.shape, *[data.shape[::-1]] * weight.endswith(".weight")]
        if self._weights[stored].shape not in shapes:
            return None
        if name in (f"model.{stored}", f"transformer.{stored}"):
            self._prefix = name.removesuffix(stored)
        is_tied_head = HEAD.fullmatch(name) and not HEAD.fullmatch(stored)
        return name if is_tied_head else self._in_memory(stored)

    def _stand_in(self, number: int, weight: str) -> Entry:
        _, inputs, outputs = axes = self._pairs[number].axes
        shape = sum(axes, ())
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        data = _Positions(shape, self._starts[number], strides)
        is_outputs_first = weight.endswith(".weight") and len(inputs) == len(outputs) == 1
        return Entry(_last_two_swapped(data) if is_outputs_first else data)

    def _through_rules(
        self, names: Mapping[str, int], weight: str
    ) -> Iterator[tuple[str, Lazy, set[int]]]:
        """What the rules make of the stand-ins of these pairs, and from which of them."""
        entries = {name: self._stand_in(number, weight) for name, number in names.items()}
        origins = {name: {number} for name, number in names.items()}
        for each in self._passes:
            rules, absent = _for_stand_ins(Checkpoint(entries), each.rules)
            if rules:
                applied = apply_rules(Checkpoint(entries | absent), rules)
                raise_faults(applied.faults)
                entries = applied.result.entries
                origins = {
                    new: {number for name in olds for number in origins.get(name, ())}
                    for new, olds in applied.origins().items()
                }
        return ((n.removesuffix(".value"), e.data, origins[n]) for n, e in entries.items())

    def _adapted(self, place: str, data: Lazy, weight: str) -> _Adapted:
        for inputs_first in (False, True):
            if blocks := self._blocks(lazy.transposed(data, (1, 0)) if inputs_first else data):
                break
        else:
            cause = "the rules mix this weight's inputs and outputs, so its update is no LoRA."
            raise tree_error(name_path(place), cause, _MERGE_IT)
        is_table = weight.endswith(".embedding") or blocks[0].pair.is_table
        is_table = is_table or bool(TABLE.fullmatch(place) or _EMBEDDING.fullmatch(place))
        if weight.endswith(".weight"):
            inputs_first = self._base.model_type in _CONV1D_MODELS and not HEAD.fullmatch(place)
            if data.shape[0] != data.shape[1]:
                shape = self._weights[self._stored(place) or place].shape
                inputs_first = shape[0] == len(blocks[0].inputs)
        return _Adapted(blocks, is_table and not HEAD.fullmatch(place), inputs_first)

    def _blocks(self, data: Lazy) -> list[_Block] | None:
        """If each row is one output of a layer, and a layer's rows have their inputs alike."""
        column = data.window([slice(None), slice(0, 1)]).read().reshape(-1)
        blocks, is_left = [], column > 0
        while is_left.any():
            first = int(column[is_left.argmax()])
            number = bisect.bisect(self._starts, first) - 1
            pair = self._pairs[number]
            height, width = pair.a.shape[1], pair.b.shape[2]
            layer, within = divmod(first - self._starts[number], height * width)
            start = self._starts[number] + layer * height * width
            is_own = (start <= column) & (column < start + height * width)
            if ((column[is_own] - start) // width != within // width).any():
                return None
            lines = []
            for index in map(int, np.flatnonzero(is_own)[[0, -1]]):
                row = data.window([slice(index, index + 1)]).read().reshape(-1)
                inputs, output = np.divmod(row - start, width)
                is_right = (inputs >= 0) & (inputs < height) & (output == output[0])
                if not (is_right | (row == 0)).all():
                    return None
                lines.append(np.where(row > 0, inputs, -1))
            if not np.array_equal(lines[0], lines[1]):
                return None
            outputs = np.where(is_own, (column - start) % width, -1)
            blocks.append(_Block(pair, layer, lines[0], outputs))
            is_left &= ~is_own
        return blocks


def _winners(part: Checkpoint, rules: Sequence[Rule]) -> Iterator[tuple[str, Applier, Match]]:
    """The rule that takes each name. With only a part of a model, the others would be errors."""
    appliers = [Applier("", number, rule) for number, rule in enumerate(rules, 1)]
    short = {name: short for short, name in part.long_names.items()}
    for name in part:
        for applier in appliers:
            if match := applier.match((name, short.get(name, name))):
                yield name, applier, match
                break


def _for_stand_ins(stand_ins: Checkpoint, rules: Sequence[Rule]) -> tuple[Rules, dict[str, Entry]]:
    """Those of a pass that take one of the stand-ins, and zeros for the parts that they lack."""
    used, absent = set[int](), dict[str, Entry]()
    for name, applier, match in _winners(stand_ins, rules):
        rule = applier.rule
        if rule.compute:
            cause = f"{applier.label} computes with this weight, which a LoRA can't follow."
            raise tree_error(name_path(name), cause, _MERGE_IT)
        used.add(applier.number - 1)
        if not (concat := parts(rule.concat)):
            continue
        for position, part in enumerate(concat.names):
            other = applier.sources[match.source].fill({**match.values, concat.variable: part})
            other += name.removeprefix(match.name)
            shape = list(stand_ins[name].shape)
            if concat.sizes:
                shape[_leading_axis(rule, len(shape))] = concat.sizes[position]
            if other not in stand_ins.entries:
                absent[other] = Entry(_Positions(tuple(shape), 0, (0,) * len(shape)))
    # A cast would round the positions.
    return Rules(dataclasses.replace(rules[n], dtype=None) for n in sorted(used)), absent


def _leading_axis(rule: Rule, count: int) -> int:
    """The first that the rule doesn't unstack."""
    depth, axis = len(listed(rule.unstack)), rule.axis or 0
    if isinstance(axis, int):
        axis = range(axis - depth + 1, axis + 1) if axis < 0 else range(axis, axis + depth)
    taken = {position % count for position in axis} if depth else set()
    return next((position for position in range(count) if position not in taken), 0)
