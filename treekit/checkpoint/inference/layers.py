"""Reads a model's names and shapes as layers: their tensors, their order, and their conventions."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from treekit._core.dtypes import Shape
from treekit._core.names import short_names
from treekit._core.numbered import natural_key
from treekit.checkpoint.inference import words as vocabulary
from treekit.checkpoint.inference.layouts import TensorSlice, squeezed
from treekit.checkpoint.inference.words import Words, words

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Segments = tuple[str, ...]
_NUMBER = re.compile(r"[0-9]+(?![0-9A-Za-z])")  # Those in `conv2d` and `T5Block` count nothing.
_COLLECTIONS = ("params", "batch_stats")
_AFFIXES = [
    re.compile(r"(?P<rest>.+)_(?P<leaf>weight|kernel|scale|bias|gamma|beta|w|b|g)"),
    re.compile(r"(?P<leaf>weight|kernel|bias|w|b)_(?P<rest>.+)"),
    re.compile(r"(?P<leaf>[wb])(?P<rest>[0-9]+|[qkvo]|qkv|kv)"),
]
# Haiku's and Equinox's running statistics.
_AVERAGE = re.compile(r"/~/(mean|var)_ema\.average$|\.\w*state_index\.init\.([01])$")


class Tensor(NamedTuple):
    """`kind` is "float", "string" (which `load` doesn't insist on), or another dtype's kind."""

    shape: Shape
    kind: str


class LayerShape(NamedTuple):
    """All that decides whether a layer could stand for another."""

    shape: Shape
    outputs_first: bool
    sizes: tuple[tuple[str, int], ...]
    is_bare: bool


# A large model has a few shapes many times over, and each object is work for the cycle collector.
shared_tensor = functools.lru_cache(maxsize=8192)(Tensor)
_shared_shape = functools.lru_cache(maxsize=8192)(LayerShape)


@dataclasses.dataclass(eq=False, slots=True)
class Layer:
    path: Segments
    tensors: dict[str, TensorSlice]  # By role: weight, bias, mean, var. The first is the main one.
    leaf: str  # What the main tensor is called, such as "kernel"; empty for a bare parameter.
    buffer: str = ""  # For what isn't a weight: its kind and its own name, which a partner shares.
    guessed: Words = frozenset()  # Words that its name doesn't have, but that probably apply.
    # What a norm keeps beside its weights, such as a count of batches. It goes where they go.
    buffers: dict[str, TensorSlice] = dataclasses.field(default_factory=dict)
    position: float = 0
    block: Segments = ()  # The outermost numbered module that it is in.
    outputs_first: bool = False
    is_orientation_sure: bool = False

    # These follow from the path and the tensors, and are read very often.
    main: TensorSlice = dataclasses.field(init=False)
    rank: int = dataclasses.field(init=False)  # Axes of length 1 don't count.
    path_pattern: Segments = dataclasses.field(init=False)  # The path, with `#` for each number.
    # The path without the numbers that count repeats. `fc1` and `fc2` stay apart.
    repeat_group: Segments = dataclasses.field(init=False)
    numbers: tuple[int, ...] = dataclasses.field(init=False)
    words: Words = dataclasses.field(init=False)
    own_words: Words = dataclasses.field(init=False)  # Those of its last segment.
    _shapes: LayerShape | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.move_to(self.path)
        self.hold(self.tensors)

    def __str__(self) -> str:
        name = self.main.name.removesuffix(".value").removesuffix(f".{self.leaf}")
        return name + "".join(f"[{each}]" for each in (*self.main.place, *self.guessed))

    def move_to(self, path: Segments) -> None:
        pattern, numbers = zip(*map(_folded, path)) if path else ((), ())
        self.path, self.numbers = path, sum(numbers, ())
        shared = _shared_names(pattern, path[-1:] if any(numbers[:-1]) else pattern[-1:], self.leaf)
        self.path_pattern, self.repeat_group, self.words, self.own_words = shared

    def hold(self, tensors: dict[str, TensorSlice]) -> None:
        self.tensors, self.main = tensors, next(iter(tensors.values()))
        self.rank, self._shapes = len(squeezed(self.main.shape)), None

    @property
    def shapes(self) -> LayerShape:
        """Kept from its first use, which comes after the layer is oriented and has its norm."""
        if self._shapes is None:
            sizes = tuple([(role, piece.size) for role, piece in self.tensors.items()])
            self._shapes = _shared_shape(self.main.shape, self.outputs_first, sizes, not self.leaf)
        return self._shapes

    @property
    def repeat_key(self) -> tuple[Segments, LayerShape]:
        """The same for its repeats that have the same shapes."""
        return self.repeat_group, self.shapes

    @property
    def repeat(self) -> tuple[int, ...]:
        """Which member of its repeat group it is."""
        return self.numbers[: "".join(self.repeat_group).count("#")]

    @property
    def named_parts(self) -> tuple[str, ...]:
        return vocabulary.fused_parts(self.own_words)

    @property
    def is_in_block(self) -> bool:
        """Whether it is inside a numbered module."""
        return "#" in "".join(self.path_pattern[:-1])

    def is_numbered_as_made(self, place: int) -> bool:
        """Whether linen or Haiku chose this segment's number, which then has no meaning."""
        segment, is_haiku = self.path_pattern[place], "/" in self.main.name or self.leaf == "w"
        return segment.endswith("_#") and (segment[0].isupper() or is_haiku)

    @property
    def is_table(self) -> bool:
        if self.leaf.startswith("embedding"):
            return True
        is_plain = self.leaf != "kernel" and "bias" not in self.tensors and self.rank <= 2
        return is_plain and not vocabulary.TABLES.isdisjoint(self.own_words)

    @property
    def is_norm(self) -> bool:
        named = bool(self.path) and vocabulary.names_a_norm(self.path_pattern[-1])
        return named or self.leaf in ("scale", "gamma") or "mean" in self.tensors


@functools.lru_cache(maxsize=8192)
def _folded(segment: str) -> tuple[str, tuple[int, ...]]:
    return _NUMBER.sub("#", segment), tuple(int(x[:18]) for x in _NUMBER.findall(segment))


@functools.lru_cache(maxsize=8192)
def _shared_names(
    pattern: Segments, own: Segments, leaf: str
) -> tuple[Segments, Segments, Words, Words]:
    found = words(*pattern) | (words(leaf) & {"embed"})
    return pattern, pattern[:-1] + own, found, words(*pattern[-1:])


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    found = collections.defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def columns(rows: Sequence[Sequence[T]]) -> list[list[T]]:
    """`zip(*rows)`, which would make an iterator for each of very many rows."""
    return [list(map(operator.itemgetter(k), rows)) for k in range(min(map(len, rows)))]


def read_layers(tensors: Mapping[str, Tensor]) -> list[Layer]:
    short = short_names(tensors)
    statistics = _equinox_statistics(tensors)
    layers: dict[Segments, Layer] = {}
    alone = []
    for name, (shape, kind) in tensors.items():
        if kind == "string":
            continue
        text = statistics.get(name) or short.get(name, name)
        text = _AVERAGE.sub(lambda m: f".{m[1] or ('mean', 'var')[int(m[2])]}", text)
        parts = [part for part in text.replace("/", ".").split(".") if part[:1] != "~"] or [""]
        *module, own = [part for part in parts[:-1] if part not in _COLLECTIONS] + parts[-1:]
        piece = TensorSlice(name, shape)
        is_mask = own == "bias" and len(shape) == 4 and shape[:2] == (1, 1) and shape[2] > 1
        is_quantised = kind == "integer" and len(shape) > 1 and own.endswith(("weight", "kernel"))
        if not (kind == "float" or is_quantised) or is_mask or vocabulary.BUFFER.search(text):
            alone.append(Layer((*module, own), {"weight": piece}, "", f"{kind} {own}"))
            continue
        if 0 in shape:  # It has no numbers to get wrong.
            alone.append(Layer((*module, own), {"weight": piece}, "", "empty"))
            continue
        rest, leaf = _role_in(own)
        path, role = (*module, *rest), vocabulary.ROLES.get(leaf, "weight")
        if (layer := layers.get(path)) is None:
            layers[path] = Layer(path, {role: piece}, leaf)
        elif role in layer.tensors:
            alone.append(Layer((*module, own), {role: piece}, ""))
        elif role == "weight":
            layers[path] = Layer(path, {role: piece, **layer.tensors}, leaf)
        else:
            layer.tensors[role] = piece
    found = [*_with_statistics(layers), *alone]
    firsts = unnumbered_firsts(layer.path for layer in found)
    for layer in found if firsts else ():
        layer.move_to(with_zeros(layer.path, firsts))
    _unnumber_the_only(found)
    _strip_tuple_prefix(found)
    return found


@functools.lru_cache(maxsize=8192)
def _role_in(own: str) -> tuple[Segments, str]:
    """`in_proj_weight` is the `weight` of a layer `in_proj`, and `w1` the `w` of a layer `1`."""
    if own.lower() in vocabulary.ROLES:
        return (), own.lower()
    for affix in _AFFIXES:
        if found := affix.fullmatch(own.lower()):
            return (found["rest"],), found["leaf"]
    return (own,), ""


def _equinox_statistics(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """An `eqx.nn.State` has only numbers for names: a mean and a variance for each BatchNorm."""
    norms = [name.removesuffix("axis_name") for name in tensors if name.endswith(".axis_name")]
    found = [re.fullmatch(r"((?:[^.]+\.)?[0-9]+\.)0", name) for name in tensors] if norms else []
    pairs = sorted((m[1] for m in found if m and f"{m[1]}1" in tensors), key=natural_key)
    if [tensors.get(f"{norm}weight") for norm in norms] != [tensors[f"{p}0"] for p in pairs]:
        return {}
    return {
        f"{pair}{place}": f"{norm}{role}"
        for norm, pair in zip(norms, pairs)
        for place, role in enumerate(("mean", "var"))
    }


def _with_statistics(layers: dict[Segments, Layer]) -> Iterator[Layer]:
    """Joins statistics that are in a tree of their own, as in `(params, state)`, to their norms."""
    norms = {
        tail: layer
        for path, layer in layers.items()
        if "weight" in layer.tensors and "mean" not in layer.tensors and layer.rank <= 1
        for tail in (path[1:], path)
    }
    for path, layer in layers.items():
        owner = norms.get(path[1:]) if layer.tensors.keys() == {"mean", "var"} else None
        if owner is not None and "mean" not in owner.tensors:
            owner.tensors |= layer.tensors
        else:
            yield layer


def unnumbered_firsts(paths: Iterable[Segments]) -> set[Segments]:
    """Haiku counts `linear`, `linear_1`, `linear_2`. These are the nodes like the first."""
    nodes, level = set[Segments](), set(paths)
    while level := level - nodes - {()}:
        nodes |= level
        level = {path[:-1] for path in level}
    seconds = (node for node in nodes if node[-1].endswith("_1"))
    firsts = ((*node[:-1], node[-1].removesuffix("_1")) for node in seconds)
    return {x for x in firsts if x in nodes and (*x[:-1], f"{x[-1]}_0") not in nodes}


def with_zeros(path: Segments, firsts: set[Segments]) -> Segments:
    return tuple(segment + "_0" * (path[:end] in firsts) for end, segment in enumerate(path, 1))


def _unnumber_the_only(layers: Sequence[Layer]) -> None:
    """Flax calls its only encoder `Encoder_0`, which is no repeat."""
    spellings = collections.defaultdict(set)
    for pattern, repeats in grouped(layers, lambda layer: layer.path_pattern).items():
        for end, segments in enumerate(columns([layer.path for layer in repeats]), 1):
            if pattern[end - 1].endswith("_#"):
                spellings[pattern[:end]].update(segments)
    only = {key for key, found in spellings.items() if len(found) == 1}
    for layer in layers if only else ():
        places = [layer.path_pattern[:end] in only for end in range(1, len(layer.path) + 1)]
        if any(places):
            path = (s.removesuffix("_0") if yes else s for s, yes in zip(layer.path, places))
            layer.move_to(tuple(path))


def _strip_tuple_prefix(layers: Sequence[Layer]) -> None:
    """In `(model, state)`, every weight is under `0`, which is no block."""
    if all(layer.buffer or (layer.path[:1] == ("0",) and layer.path[1:]) for layer in layers):
        for layer in layers:
            layer.move_to(layer.path[layer.path[0] == "0" and len(layer.path) > 1 :])


def put_in_order(layers: Iterable[Layer]) -> list[Layer]:
    """The order in which the layers probably run. Sorted keys hide it, so words count too."""
    ordered = list(_in_order(list(layers), 0))
    for position, layer in enumerate(ordered):
        layer.position = position
        ends = (end for end, segment in enumerate(layer.path_pattern[:-1], 1) if "#" in segment)
        layer.block = layer.path[: next(ends, 0)]
    return ordered


def _in_order(layers: list[Layer], depth: int) -> Iterator[Layer]:
    yield from (layer for layer in layers if len(layer.path) == depth)
    children = grouped((x for x in layers if len(x.path) > depth), lambda x: x.path[depth])
    stems = {segment: _folded(segment)[0] for segment in children}
    ranks = {stem: vocabulary.rank(stem) for stem in stems.values()}
    if list(ranks) == sorted(ranks) and any(len(below) > 3 for below in children.values()):
        # Beside a model's blocks, a convolution is its stem, and a norm or a matrix its end.
        for segment, (layer, *others) in children.items():
            is_plain = not vocabulary.has_a_place(segment) and stems[segment] != "#"
            if is_plain and not others and len(layer.path) == depth + 1:
                is_stem = (len(layer.main.shape) > 2 and layer.rank > 1) or "mean" in layer.tensors
                ranks[stems[segment]] = 0.5 if is_stem else 8.5
    keys = {stem: (rank, seen) for seen, (stem, rank) in enumerate(ranks.items())}
    for segment in sorted(children, key=lambda s: (keys[stems[s]], _folded(s)[1])):
        below = children[segment]
        yield from below if len(below) == 1 else _in_order(below, depth + 1)


def orient(layers: Sequence[Layer]) -> None:
    """Sets `outputs_first`. A layer that shows nothing follows the nearest ones of its kind."""
    votes: dict[tuple[str, Segments], list[bool]] = collections.defaultdict(list)
    shown = [_outputs_come_first(layer) for layer in layers]
    for layer, vote in zip(layers, shown):
        if vote is not None and len(layer.main.shape) == 2:
            for end in range(len(layer.path)):
                votes[layer.leaf, layer.path_pattern[:end]].append(vote)
    shares = {key: sum(cast) / len(cast) for key, cast in votes.items()}
    for layer, vote in zip(layers, shown):
        usual = layer.leaf == "weight"
        layer.outputs_first = usual if vote is None else vote
        layer.is_orientation_sure = vote is not None or layer.leaf in ("weight", "kernel", "w")
        if layer.is_table:
            layer.outputs_first = layer.is_orientation_sure = True
        elif vote is None and len(layer.main.shape) == 2:
            above = (layer.path_pattern[:end] for end in reversed(range(len(layer.path))))
            near = next((path for path in above if (layer.leaf, path) in shares), None)
            if near is not None:
                share = shares[layer.leaf, near]
                # GPT-2's blocks depart from PyTorch's convention, but its heads don't.
                is_apart = layer.leaf in ("weight", "kernel") and "#" not in "".join(near)
                layer.outputs_first = usual if is_apart or share == 0.5 else share > 0.5
                layer.is_orientation_sure = share == layer.outputs_first


def _outputs_come_first(layer: Layer) -> bool | None:
    shape, bias = layer.main.shape, layer.tensors.get("bias")
    if len(shape) < 2 or layer.is_table or "weight" not in layer.tensors:
        return None
    if bias is not None:
        is_first = bias.size == shape[0]
        is_last = any(bias.size == math.prod(shape[k:]) for k in range(1, len(shape)))
        is_transposed_convolution = layer.leaf == "weight" and len(shape) > 2
        return None if is_first == is_last or is_transposed_convolution else is_first
    own = layer.own_words & {"up", "down", "gateup"}
    # An expert may be narrower than the model, and an adapter goes down first.
    widens = "mlp" in layer.words and "expert" not in layer.words
    if own and widens and layer.leaf != "kernel" and len(shape) == 2 and shape[0] != shape[1]:
        return (shape[0] > shape[1]) != ("down" in own)
    return None


def outputs(layer: Layer) -> int:
    return layer.main.shape[0 if layer.outputs_first else -1] if layer.main.shape else 1


def fan_in(layer: Layer) -> int:
    return layer.main.size // max(1, outputs(layer))


def attach_buffers(layers: list[Layer]) -> None:
    norms = {layer.path: layer for layer in layers if layer.is_norm and not layer.buffer}
    attached = {x: norms[x.path[:-1]] for x in layers if x.buffer and x.path[:-1] in norms}
    for layer, norm in attached.items():
        norm.buffers = {**norm.buffers, layer.buffer: layer.main}
    layers[:] = [layer for layer in layers if layer not in attached]


def attach_norms(*models: list[Layer]) -> None:
    """Makes each norm part of its convolution, if in both models every norm plainly has one."""
    found = [_convolutions_of_norms(layers) for layers in models]
    if all(found) and len(set(map(len, found))) == 1:
        for layers, owners in zip(models, found):
            for norm, owner in owners.items():
                owner.tensors |= {f"norm {role}": piece for role, piece in norm.tensors.items()}
                owner.buffers = norm.buffers
            layers[:] = [layer for layer in layers if layer not in owners]


def _convolutions_of_norms(layers: Sequence[Layer]) -> dict[Layer, Layer]:
    norms = [layer for layer in layers if layer.rank <= 1 and not layer.buffer]
    norms = [layer for layer in norms if "mean" in layer.tensors] or norms
    convolutions = (layer for layer in layers if len(layer.main.shape) > 2 and layer.rank > 1)
    siblings = grouped(convolutions, lambda layer: layer.path[:-1])
    places = {layer: place for place, layer in enumerate(layers)}
    counts = collections.Counter(norm.path[:-1] for norm in norms)
    owners = {}
    for norm in norms:
        near = siblings.get(norm.path[:-1], [])
        if norm.path_pattern[-1:] == ("#",):  # In a list, it is the next item.
            before = (*norm.numbers[:-1], norm.numbers[-1] - 1)
            near = [layer for layer in near if layer.numbers == before]
        elif len(near) > 1:
            named = [x for x in near if (x.numbers, x.words) == (norm.numbers, norm.words)]
            # A convolution without a norm would put the two series of numbers out of step.
            named = named if len(near) == counts[norm.path[:-1]] else []
            near = named or [x for x in near if places[x] == places[norm] - 1]
        if len(near) != 1 or outputs(near[0]) != norm.main.size:
            return {}
        owners[norm] = near[0]
    return owners if len(set(owners.values())) == len(owners) else {}
