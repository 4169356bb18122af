"""`dequantize`: float8 and MXFP4 weights, times their scales."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import DType, bit_width, dtype_kind
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.formats import gguf
from treekit.checkpoint.model import casts, lazy, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.model.lazy import Array, Lazy, Shape, Window
from treekit.checkpoint.pretrained.configs import Config, config_beside
from treekit.checkpoint.pretrained.rows import WorkedOut, runs_of_rows
from treekit.checkpoint.reading.scales import scale_names

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_FLOAT4 = np.array([sign * x for sign in (1, -1) for x in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], _FLOAT32)
_MX_BLOCK = 32
# These say how to quantise a layer's inputs, which a model in floats doesn't do.
_ACTIVATION_SCALES = re.compile(r"[._](input_scale(_ub)?|activation_scale|qscale_act)$")
_SCALES = re.compile(r"(_scale_inv|weight_(scale(_2)?|zero_point)|qscale_weight|_proj_scales)$")
_KNOWN = (
    "treekit dequantises float8 (quant_method fp8, mxfp8, fbgemm_fp8 or compressed-tensors) and "
    "mxfp4. Load other kinds with their own library, and save them in floats."
)
_ONE_MODEL = "The weights, their scales and config.json must come from one model."


class _Scheme(NamedTuple):
    """What a config allows."""

    blocks: tuple[Shape, ...] = ()  # The sizes of a block along the last two axes.
    by_tensor: bool = False
    by_channel: bool = False
    has_float4: bool = False


def dequantized(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    if checkpoint.format == "gguf":  # Its quantised tensors read as float32 already.
        cast = {
            name: Entry(casts.Cast(dtype, name).of(entry.data))
            for name, entry in checkpoint.items()
            if dtype and isinstance(entry.data, gguf.Dequantized)
        }
        return dataclasses.replace(checkpoint, entries=checkpoint.entries | cast)
    config = config_beside(checkpoint, "config.json")
    # One scale for a tensor or for each channel can mean only one thing. Blocks need their size.
    scheme = _scheme(config) if config else _Scheme(by_tensor=True, by_channel=True)
    entries, faults = checkpoint.entries, list[Fault]()
    made: dict[str, Lazy] = {}
    new_names: dict[str, str | None] = {}
    for name, entry in entries.items():
        if scheme.has_float4 and name.endswith("_blocks") and entry.dtype == np.uint8:
            weight = name.removesuffix("_blocks")
            scales, build = [f"{weight}_scales"], _mxfp4
        elif _is_quantised(entry) or (scheme.has_float4 and entry.dtype == np.int8):
            weight, scales, build = name, scale_names(name), _scaled
        else:
            continue
        found = [scale for scale in scales if scale in entries]
        if len(found) != 1 or (weight != name and weight in entries):
            cause = f"it has two scales, {' and '.join(found)}." if found[1:] else ""
            cause = cause or (f"{weight} is there too." if found else f"{scales[0]} is missing.")
            faults.append(Fault(name_path(name), f"this is {entry}, and {cause}", _ONE_MODEL))
            continue
        new_names |= {name: weight, found[0]: None}
        if data := build(weight, entry.data, entries[found[0]].data, scheme):
            made[name] = casts.Cast(dtype, weight).of(data) if dtype else data
        else:
            cause = (
                f"this is {entry}, and {found[0]}, {entries[found[0]]}, does not fit it "
                f"{f'as {config.path} describes it' if config else 'as a scale for each channel'}."
            )
            remedy = _ONE_MODEL if config else "Put the model's config.json beside its weights."
            faults.append(Fault(name_path(name), cause, remedy))
    for name in filter(_SCALES.search, entries):
        if name not in new_names:
            faults.append(
                Fault(name_path(name), "no quantised weight takes this scale.", _ONE_MODEL)
            )
    raise_faults(faults)
    if not made:
        cause = f"{checkpoint.origin} has no quantised tensor that treekit knows."
        raise tree_error(None, cause, f"If it is in floats, use it as it is. {_KNOWN}")
    layers = {*made, *(name.rpartition(".")[0] for name in made)}
    for name in entries:
        if (end := _ACTIVATION_SCALES.search(name)) and name[: end.start()] in layers:
            new_names[name] = None
    result = {
        new: Entry(made[name]) if name in made else entry
        for name, entry in entries.items()
        if (new := new_names.get(name, name)) is not None
    }
    containers = nesting.renest(checkpoint.nesting, result, lambda name: new_names.get(name, name))
    return dataclasses.replace(checkpoint, entries=result, nesting=containers)


def _is_quantised(entry: Entry) -> bool:
    is_narrow = dtype_kind(entry.dtype) == "float" and entry.dtype.itemsize == 1
    return is_narrow and "e8m0" not in entry.dtype.name  # That is a scale.


def quantization_config(model: Config) -> Config | None:
    places = (model, model.section("text_config"))
    return next((x for p in places for k in QUANTIZATION_KEYS if (x := p.section(k)).values), None)


def _scheme(model: Config) -> _Scheme:
    config = quantization_config(model)
    if config is None:
        remedy = "If the model is in floats, use it as it is. If not, restore its own config.json."
        raise model.error("it has no quantization_config.", remedy)
    method = config.get("quant_method", str, "").lower()
    if method == "mxfp4":
        return _Scheme(has_float4=True)
    if method == "fbgemm_fp8":
        return _Scheme(by_channel=True)
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if method not in ("fp8", "mxfp8"):
        name = method or "with no quant_method"
        raise config.error(f"the quantisation {name!r} is unknown.", _KNOWN)
    has_float4 = config.get("expert_dtype", str) == "fp4"
    if config.get("weight_block_size", list) is not None:
        has_tables = bool(config.values.get("modules_to_convert"))  # Each has one scale.
        return _Scheme((_block(config, "weight_block_size"),), has_tables, False, has_float4)
    # transformers takes an absent size for its usual one, and vLLM for no blocks at all.
    usual = (1, _MX_BLOCK) if method == "mxfp8" else (128, 128)
    return _Scheme(() if "weight_block_size" in config.values else (usual,), True, True, has_float4)


def _compressed_tensors(config: Config) -> _Scheme:
    scheme, groups = _Scheme(), config.section("config_groups")
    for weights in (groups.section(name).section("weights") for name in groups.values):
        if not weights.values:
            continue
        kind = f"{weights.get('type', str, 'int')}{weights.get('num_bits', int, 8)}"
        strategy = weights.get("strategy", str, "tensor")
        if kind != "float8" or not weights.get("symmetric", bool, True):
            kind = f"{'asymmetric ' * (kind == 'float8')}{kind}"
            raise config.error(f"compressed-tensors' {kind} weights are unknown.", _KNOWN)
        if strategy == "tensor":
            scheme = scheme._replace(by_tensor=True)
        elif strategy == "channel":
            scheme = scheme._replace(by_channel=True)
        elif strategy == "block":
            scheme = scheme._replace(blocks=(*scheme.blocks, _block(weights, "block_structure")))
        elif strategy == "group" and weights.get("actorder", str) not in ("group", "dynamic"):
            size = max(1, weights.get("group_size", int, 1))
            scheme = scheme._replace(blocks=(*scheme.blocks, (1, size)))
        else:
            raise config.error(f"compressed-tensors' strategy {strategy!r} is unknown.", _KNOWN)
    if config.values.get("transform_config"):
        raise config.error("compressed-tensors' transform_config is unknown.", _KNOWN)
    return scheme


def _block(config: Config, key: str) -> Shape:
    sizes = config.get(key, list, [])
    if len(sizes) != 2 or not all(type(n) in (int, float) and n >= 1 and n % 1 == 0 for n in sizes):
        raise config.error(f"{key} is {show_value(sizes)}.", "Give two sizes, such as [128, 128].")
    return tuple(map(int, sizes))


def _scaled(name: str, weight: Lazy, scale: Lazy, scheme: _Scheme, /) -> Lazy | None:
    """None if the scale doesn't fit."""
    if weight.dtype == np.int8 or bit_width(weight.dtype) == 4:
        scheme = _Scheme(((1, _MX_BLOCK),))
        weight = lazy.nibbles(weight, _BYTE) if weight.dtype == np.int8 and weight.shape else weight
    shape, grid = weight.shape, scale.shape
    if not (dtype_kind(scale.dtype) == "float" or scale.dtype == np.uint8):
        return None
    for block in scheme.blocks if len(shape) > 1 else ():
        block = (1,) * (len(shape) - 2) + block
        if grid == tuple(-(-length // size) for length, size in zip(shape, block)):
            return _Scaled(name, weight, scale, block).computed()
    grid = (1,) * len(shape) if scale.size == 1 else grid + (1,) * (len(shape) - len(grid))
    if len(grid) != len(shape) or any(n not in (1, length) for n, length in zip(grid, shape)):
        return None
    varying = sum(n > 1 for n in grid[-2:])  # Stacked experts are each a tensor.
    is_by_channel = varying == 1 or (1 in shape[-2:] and not varying)
    if (scheme.by_tensor and not varying) or (scheme.by_channel and is_by_channel):
        block = tuple(1 if n > 1 else max(length, 1) for n, length in zip(grid, shape))
        return _Scaled(name, weight, lazy.reshaped(scale, grid), block).computed()
    return None


def _mxfp4(name: str, blocks: Lazy, scales: Lazy, scheme: _Scheme, /) -> Lazy | None:
    """gpt-oss stores `[experts, outputs, blocks, 16]` bytes, and multiplies by their transpose."""
    is_exponent = scales.dtype == np.uint8 or "e8m0" in scales.dtype.name
    if blocks.shape != (*scales.shape, _MX_BLOCK // 2) or len(scales.shape) < 2 or not is_exponent:
        return None
    *experts, outputs, count = scales.shape
    codes = lazy.nibbles(lazy.reshaped(blocks, (*experts, outputs, count * _MX_BLOCK // 2)), _BYTE)
    scaled = _Scaled(name, codes, scales, (1,) * (len(experts) + 1) + (_MX_BLOCK,))
    order = (0, 2, 1) if len(experts) == 1 else range(len(scales.shape))
    return casts.Computed(
        lazy.transposed(scaled, order), lambda dtype: lazy.transposed(scaled.to(dtype), order)
    )


class _Scaled(WorkedOut):
    """Each scale is for a `block` of the weight. A window starts at `origin` of its first block."""

    def __init__(
        self, name: str, weight: Lazy, scale: Lazy, block: Shape, origin: Shape = ()
    ) -> None:
        super().__init__(name, weight, _FLOAT32, scale)
        self._scale, self._block, self._origin = scale, block, origin or (0,) * len(block)

    def narrow(self, window: Window) -> Lazy:
        ends = [(at + part.start, at + part.stop) for at, part in zip(self._origin, window)]
        grid = [slice(a // size, -(-b // size)) for (a, b), size in zip(ends, self._block)]
        origin = tuple(a % size for (a, _), size in zip(ends, self._block))
        weight, scale = self.weight.window(window), self._scale.window(grid)
        return _Scaled(self.name, weight, scale, self._block, origin).like(self)

    def rows(self) -> Iterator[Array]:
        scales, table = self._scale.read(), _values(self.weight.dtype)
        axes = zip(self.shape, self._block, self._origin) if self.shape else [(1, 1, 0)]
        places = [(np.arange(length) + at) // min(size, 2**62) for length, size, at in axes]
        row_of = np.arange(math.prod(scales.shape[:-1])).reshape(scales.shape[:-1])
        row_of = row_of[np.ix_(*places[:-1])].reshape(-1)
        widths = np.bincount(places[-1])
        is_even, scales = widths.min() == widths.max(), scales.reshape(-1, len(widths))
        for rows, codes in runs_of_rows(self.weight, len(places) - 1):
            values = table.take(codes.view(np.uint8), mode="wrap").astype(self.work, copy=False)
            factors = _factors(scales[row_of[rows]], self.work)
            if is_even:
                values = values.reshape(len(values), len(widths), -1)
            values *= factors[..., None] if is_even else factors.repeat(widths, axis=1)
            yield values


@functools.lru_cache(maxsize=16)
def _values(dtype: DType) -> Array:
    """What each byte stands for. A table is several times as fast as NumPy's cast."""
    if dtype == np.uint8 or bit_width(dtype) == 4:
        return np.tile(_FLOAT4, 16)
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(_FLOAT32)


def _factors(scales: Array, dtype: DType) -> Array:
    if scales.dtype != np.uint8:
        return scales.astype(dtype)
    return np.asarray(np.ldexp(dtype.type(1), scales.astype(np.int32) - 127))  # They are exponents.
