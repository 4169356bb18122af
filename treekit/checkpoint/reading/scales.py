"""A quantised weight is only codes. Cast to a float without its scale, it would be wrong."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from treekit._core.dtypes import DType, dtype_kind
from treekit._core.errors import Fault
from treekit.checkpoint.model.entry import name_path
from treekit.checkpoint.rules.apply import Applied

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_REMEDY = (
    "Apply the scales first, with tk.checkpoint.open(path).dequantize() (--dequantize) or a rule's "
    "compute. For the bare codes, give a rule a dtype."
)


def scale_names(weight: str) -> list[str]:
    """The names that a weight's scale may have."""
    names = [weight + suffix for suffix in _SCALE_SUFFIXES]
    if f".{weight}".endswith(".weight"):
        names += [weight.removesuffix("weight") + own for own in ("scale", "qscale_weight")]
    return names


def unscaled_faults(
    applied: Applied, dtypes: Mapping[str, DType], kept: Collection[str] = ()
) -> list[Fault]:
    """`dtypes` has the dtype that each of the result's entries is to get, if that is another.

    Whoever gets a scale too, as one of `kept`, can apply it.
    """
    entries = applied.result.entries
    codes = [n for n, to in dtypes.items() if n in entries and _are_codes(entries[n].dtype, to)]
    if not codes:
        return []
    source, origins = applied.source, applied.origins()
    at_hand = {origin for name in kept for origin in origins.get(name, ())}
    faults = []
    for name in codes:
        have, dtype, weights = entries[name].dtype, dtypes[name], sorted(origins.get(name, ()))
        scales = [s for weight in weights for s in scale_names(weight) if s in source.entries]
        scales += source.lost_scales if "" in weights else ()
        if scales and at_hand.isdisjoint(scales):
            cause = f"these are {have} codes, which mean nothing in {dtype} without {scales[0]}."
            faults.append(Fault(name_path(name), cause, _REMEDY))
    return faults


def _are_codes(have: DType, want: DType) -> bool:
    is_narrow = have.itemsize == 1 and dtype_kind(have) in ("float", "integer")
    return is_narrow and dtype_kind(want) == "float"
