"""Checks of what callers pass, made before reverb sees it: it answers some mistakes by aborting."""

from __future__ import annotations

import math
import numbers

from treekit._convert.codec import Codec, Wire, wire_of
from treekit._core.dtypes import HostArray
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.paths import show_value


def checked_wire(codec: object) -> Wire:
    if not isinstance(codec, Codec):
        raise tree_error(None, f"codec is {show_leaf(codec)}.", "Pass treekit.Codec(example).")
    wire = wire_of(codec)
    if not wire.columns:
        cause = "The codec has no array or number, and reverb stores no empty item."
        raise tree_error(None, cause, "Build it from an example that has some.")
    return wire


def check_count(name: str, count: object, most: float = math.inf) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
        raise tree_error(None, f"{name} is {show_value(count)}.", "Pass an integer of 1 or more.")
    if int(count) > most:
        raise tree_error(None, f"{name} is {show_value(count)}.", f"Pass at most {most:,}.")
    return int(count)


def check_timeout(timeout: object) -> float:
    """The timeout in seconds; infinite for None."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        remedy = "Pass a positive number of seconds, or None to wait for ever."
        raise tree_error(None, f"timeout is {show_value(timeout)}.", remedy)
    # reverb counts milliseconds in 32 bits.
    return float(timeout) if float(timeout) < 2**31 // 1000 else math.inf


def encode_step(wire: Wire, step: object) -> list[HostArray]:
    """An array for each column. Unlike `encode`, this takes no leading axes."""
    arrays, leading = wire.encode(step)
    if leading:
        cause = f"the leading axes {leading} make this a batch, not one step."
        remedy = "Pass one step at a time; unstack splits a batch."
        raise_faults([Fault(column.path, cause, remedy) for column in wire.columns])
    return arrays
