"""What a model's own shapes say about it: which way round its matrices are, and whose a norm is."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from treekit.checkpoint.inference.layers import Layer, Segments


def orient(layers: Sequence[Layer]) -> None:
    """Sets `outputs_first`. A layer that shows nothing follows the nearest ones of its kind."""
    votes: dict[tuple[str, Segments], list[bool]] = collections.defaultdict(list)
    shown = [_outputs_come_first(layer) for layer in layers]
    for layer, vote in zip(layers, shown):
        if vote is not None and len(layer.main.shape) == 2:
            for end in range(len(layer.path)):
                votes[layer.leaf, layer.skeleton[:end]].append(vote)
    shares = {key: sum(cast) / len(cast) for key, cast in votes.items()}
    for layer, vote in zip(layers, shown):
        usual = layer.leaf == "weight"
        layer.outputs_first = usual if vote is None else vote
        layer.is_orientation_sure = vote is not None or layer.leaf in ("weight", "kernel", "w")
        if layer.is_table:
            layer.outputs_first = layer.is_orientation_sure = True
        elif vote is None and len(layer.main.shape) == 2:
            above = (layer.skeleton[:end] for end in reversed(range(len(layer.path))))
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
    siblings: dict[Segments, list[Layer]] = collections.defaultdict(list)
    for layer in layers:
        if len(layer.main.shape) > 2 and layer.rank > 1:
            siblings[layer.path[:-1]].append(layer)
    places = {layer: place for place, layer in enumerate(layers)}
    counts = collections.Counter(norm.path[:-1] for norm in norms)
    owners = {}
    for norm in norms:
        near = siblings[norm.path[:-1]]
        if norm.skeleton[-1:] == ("#",):  # In a list, it is the next item.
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
