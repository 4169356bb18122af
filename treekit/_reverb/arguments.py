"""What callers pass, checked before a server sees it: it answers some mistakes by aborting."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from treekit._convert.codec import Codec, Wire, wire_of
from treekit._core.dtypes import HostArray
from treekit._core.errors import Fault, TreeError, check_argument, raise_faults, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.paths import show_value

Length = int | Literal["episode"] | None
_LONGEST_WAIT = 2e6  # Seconds. Locks and gRPC overflow on far longer ones.


class Varying(NamedTuple):
    """An axis of steps whose size differs from item to item."""

    longest: int | None
    """None for whole episodes."""


Axes = tuple[int | Varying | None, ...]
"""The axes that an item adds to a step's shape. None is a size that another tool left open."""


def bad_argument(name: str, value: object, wanted: str) -> TreeError:
    return tree_error(None, f"{name} is {show_value(value)}.", f"Pass {wanted}.")


def item_axes(length: Length, partial: bool) -> Axes:
    """What the arguments `length` and `partial` mean."""
    check_argument("partial", partial, bool, "True or False")
    if isinstance(length, str) and length != "episode":
        raise bad_argument("length", length, 'a number of steps, or "episode" for whole episodes')
    if length is None or isinstance(length, str):
        if partial:
            cause = f"partial=True is given with length={length!r}, so no item can be short."
            raise tree_error(None, cause, "Pass a number of steps as length=, or drop partial=.")
        return () if length is None else (Varying(None),)
    steps = check_count("length", length)
    return (Varying(steps) if partial else steps,)


def varying(axes: Axes) -> Varying | None:
    return axes[0] if axes and isinstance(axes[0], Varying) else None


def checked_wire(codec: object) -> Wire:
    if not isinstance(codec, Codec):
        raise tree_error(None, f"codec is {show_leaf(codec)}.", "Pass treekit.Codec(example).")
    wire = wire_of(codec)
    if not wire.columns:
        cause = "The codec has no array or number, and reverb stores no empty item."
        raise tree_error(None, cause, "Build it from an example that has some.")
    return wire


def check_count(name: str, count: object, most: float = math.inf, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
        raise bad_argument(name, count, f"an integer of {least} or more")
    if int(count) > most:
        raise bad_argument(name, count, f"at most {most:,}")
    return int(count)


def check_timeout(timeout: object) -> float:
    """The timeout in seconds; infinite for None."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise bad_argument(
            "timeout", timeout, "a positive number of seconds, or None to wait for ever"
        )
    return float(timeout) if float(timeout) < _LONGEST_WAIT else math.inf


def check_priority(priority: Any, is_weighted: Callable[[], bool]) -> float:
    """A bad weight would stop the table for every client. Other tables take any number."""
    if type(priority) is float and 0 <= priority < math.inf:
        return priority
    is_scalar = hasattr(priority, "__float__") and not getattr(priority, "shape", ())
    number = float(priority) if is_scalar else math.nan
    if not 0 <= number < math.inf and (math.isnan(number) or is_weighted()):
        wanted = "one number, not NaN" if math.isnan(number) else "a finite number of 0 or more"
        raise bad_argument("priority", priority, wanted)
    return number


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def encode_step(wire: Wire, step: object) -> list[HostArray]:
    """An array for each column. Unlike `encode`, this takes no leading axes."""
    arrays, leading = wire.encode(step)
    if leading:
        cause = f"the leading axes {leading} make this a batch, not one step."
        remedy = "Pass one step at a time, or give a writer's extend the batch."
        raise_faults([Fault(column.path, cause, remedy) for column in wire.columns])
    return arrays
