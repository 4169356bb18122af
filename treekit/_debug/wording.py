"""Short, safe text for whatever a tree can hold. Nothing here raises on a user's object."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import types
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import jax
from jax.sharding import Sharding

from treekit._core.leaves import LeafType, show_array
from treekit._core.paths import key_text, printable, show_path, show_value
from treekit._debug.arrays import array_type
from treekit._debug.tree import UNKNOWN, Cycle

LONGEST_REPR = 10_000


def show_type(cls: type) -> str:
    return "None" if cls is type(None) else printable(cls.__name__, 40)


def show_error(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {key_text(error)}", 200)


def show_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@functools.lru_cache(maxsize=1024)
def show_scaled(number: int, units: Sequence[str] = ("", "K", "M", "G", "T")) -> str:
    value, power = float(number), 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}{units[power]}"


def show_bytes(nbytes: int) -> str:
    return show_scaled(nbytes, (" B", " kB", " MB", " GB", " TB"))


def show_brief(value: object, limit: int = 40) -> str:
    """`show_value`, except that arrays go by their type, and functions and classes by name."""
    if type(value) not in (int, float, bool, str, type(None)):
        if array := array_type(value):
            return show_array(array.shape, array.dtype)
        if issubclass(type(value), type) or callable(value):
            name = name_of(value)
            if name is not None:
                return printable(name, limit)
        if type(value).__repr__ is object.__repr__:  # an address tells a reader nothing
            return f"<{show_type(type(value))}>"
        if " at 0x" in show_value(value, LONGEST_REPR):
            return f"{show_type(type(value))}(…)"
    return show_value(value, limit)


def name_of(function: object) -> str | None:
    if isinstance(function, functools.partial):
        return f"partial({name_of(function.func) or '…'})"
    try:
        name = getattr(function, "__name__", None)
    except Exception:
        return None
    return name if isinstance(name, str) else None


def parameters_of(function: Callable[..., object]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # not everything has a signature
        return ()


def argument_names(function: Callable[..., object], count: int) -> list[str]:
    """For a call with `count` positional arguments."""
    parameters = parameters_of(function)
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}.{i}" for i in range(count - len(names)))][:count]


def show_stand_in(value: object) -> str:
    """`show_brief`, which also knows what stands in a `Tree` where there is no leaf to show."""
    if type(value) is Cycle:
        return f"a cycle back to {show_path(value.ancestor)}"
    if type(value) is LeafType:
        return show_array(value.shape, value.dtype)
    return "a leaf" if value is UNKNOWN else show_brief(value)


def show_sharding(sharding: Sharding) -> str:
    devices = devices_of(sharding)
    memory = "" if not devices or _in_default_memory(sharding) else sharding.memory_kind
    if len(devices) == 1:
        text = f"{devices[0].platform}:{devices[0].id}"
    elif isinstance(sharding, jax.sharding.NamedSharding):
        mesh = ",".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        spec = ",".join(map(_show_axes, sharding.spec))
        text = f"P({spec}) over {mesh}" if any(sharding.spec) else f"replicated over {mesh}"
    else:
        how = "replicated" if sharding.is_fully_replicated else "sharded"
        text = f"{how} over {len(devices)} devices"
    return printable(f"{text} in {memory}" if memory else text, 100)


def _in_default_memory(sharding: Sharding) -> bool:
    device = next(iter(sharding.addressable_devices), None)  # another process's won't say
    return device is None or sharding.memory_kind in (None, device.default_memory().kind)


def _show_axes(axes: object) -> str:
    return f"({','.join(map(str, axes))})" if isinstance(axes, tuple) else str(axes)


def full_text(value: object, limit: int = LONGEST_REPR) -> str:
    """A repr with enough in it to tell the value from one that differs."""
    if type(value) is types.FunctionType:
        code = value.__code__
        where = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return printable(f"{value.__name__} ({where})")
    if type(value) is types.MethodType and not isinstance(value.__self__, type):
        return printable(f"{type(value.__self__).__name__}.{name_of(value)}")
    if callable(value) and not isinstance(value, (type, functools.partial, types.MethodType)):
        return printable(name_of(value) or "") or show_value(value, limit)
    return show_value(value, limit)


def contrast(left: str, right: str, width: int = 60) -> tuple[str, str]:
    """Two texts, cut down to the stretch where they start to differ."""
    if max(len(left), len(right)) <= width:
        return left, right
    first = next((i for i, (a, b) in enumerate(zip(f"{left}\n", f"{right}\n")) if a != b), 0)
    start = max(0, first - width // 2)

    def window(text: str) -> str:
        stop = start + width
        return ("…" if start else "") + text[start:stop] + ("…" if len(text) > stop else "")

    return window(left), window(right)


def contrast_types(left: type, right: type) -> tuple[str, str]:
    names = show_type(left), show_type(right)
    if names[0] != names[1]:
        return names
    first, second = (printable(f"{c.__module__}.{c.__qualname__}", 100) for c in (left, right))
    return (first, second) if first != second else (names[0], f"another class named {names[1]}")


def contrast_shardings(left: Sharding, right: Sharding) -> tuple[str, str]:
    texts = show_sharding(left), show_sharding(right)
    if texts[0] != texts[1]:
        return texts
    first, second = show_devices(left), show_devices(right)
    return (first, second) if first != second else contrast(full_text(left), full_text(right))


def devices_of(sharding: Sharding) -> list[Any]:
    """In the mesh's order. An abstract mesh has none."""
    mesh = getattr(sharding, "mesh", None)
    if mesh is None:
        return sorted(sharding.device_set, key=attrgetter("id"))
    return list(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else []


def show_devices(sharding: Sharding) -> str:
    """`show_sharding`, with what tells two meshes of one shape apart."""
    ids = [device.id for device in devices_of(sharding)]
    return show_sharding(sharding) + (f" on devices {show_value(ids, 60)}" if len(ids) > 1 else "")


def show_line(line: str) -> str:
    file, _, number = line.rpartition(":")
    code = linecache.getline(file, int(number)).strip()
    return printable(f"  {os.path.basename(file)}:{number}   {code}".rstrip(), 160)


def show_number(number: float) -> str:
    digits, _, power = f"{number:.1e}".partition("e")
    return f"{float(digits):g}e{int(power)}" if 0 < number < 0.01 else f"{number:.2g}"


def show_iterations(iterations: Sequence[int]) -> str:
    return f" in iteration {' of '.join(map(str, reversed(iterations)))}" if iterations else ""
