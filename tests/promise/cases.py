"""Awkward leaves and nodes. Each is a function of `n`, which is 1 for the data and 2 for `like`."""

import collections
import dataclasses
import enum
import functools
import importlib.util

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np


def values(n):
    return np.array([n, 0.5, 3], np.float32)


class Phase(enum.IntEnum):
    FIRST = 1
    LAST = 2


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Tagged(np.ndarray):
    pass


class Measured(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class Metres(float):
    pass


class Model:
    def __init__(self, n):
        self.weights = values(n)

    def __call__(self, x):
        return x * self.weights


class Slotted:
    __slots__ = ("weights",)

    def __repr__(self):
        return f"Slotted({self.weights})"


@dataclasses.dataclass
class Variable:
    weights: object


@dataclasses.dataclass
class Averaged:
    weights: object

    def __post_init__(self):
        self.ema = np.zeros(2, np.float32)


@dataclasses.dataclass
class RegisteredAveraged(Averaged):
    pass


@dataclasses.dataclass(frozen=True)
class Static:
    weights: object
    table: object


class Bag(dict):
    pass


jax.tree_util.register_dataclass(RegisteredAveraged, ["weights"], [])
jax.tree_util.register_dataclass(Static, ["weights"], ["table"])


def having(thing, **attributes):
    for name, value in attributes.items():
        setattr(thing, name, value)
    return thing


def deleted(n):
    array = jnp.asarray(values(n))
    array.delete()
    return array


def closure(weights):
    return lambda x: x * weights


def of_dtype(dtype, convert):
    """Values that even one bit holds, in an order that depends on `n`."""
    one = -1 if dtype.name == "int1" else 1
    other = 2 if "e8m0" in dtype.name else 0
    return lambda n: convert(np.array([one, other, other][:: 3 - 2 * n], np.float32).astype(dtype))


EXTENSION_DTYPES = [
    np.dtype(cls)
    for cls in vars(ml_dtypes).values()
    if isinstance(cls, type) and issubclass(cls, np.generic)
]
_IN_EVERY_JAX = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int4")

PLAIN = {
    "float32": values,
    "jax float16": lambda n: jnp.asarray(values(n), jnp.float16),
    "big-endian": lambda n: values(n).astype(">f4"),
    "transposed": lambda n: np.arange(6, dtype=np.float32).reshape(2, 3).T * n,
    "reversed": lambda n: values(n)[::-1],
    "broadcast": lambda n: np.broadcast_to(values(n), (2, 3)),
    "unaligned": lambda n: np.frombuffer(b"\0" + values(n).tobytes(), np.float32, offset=1),
    "not finite": lambda n: np.array([n, np.nan, np.inf, -0.0], np.float32),
    "jax bfloat16": lambda n: jnp.asarray(values(n), jnp.bfloat16),
}
"""Every entry point must carry these exactly."""

AWKWARD = {
    **{dtype.name: of_dtype(dtype, np.asarray) for dtype in EXTENSION_DTYPES},
    **{f"jax {name}": of_dtype(np.dtype(name), jnp.asarray) for name in _IN_EVERY_JAX[1:]},
    "int64": lambda n: np.array([2**40 + n, -1]),
    "uint64": lambda n: np.array([2**63 + n], np.uint64),
    "large int32": lambda n: jnp.array([2**24 + 2 * n - 1]),
    "float64": lambda n: np.array([1766000000.0 + n, 1e-60]),
    "complex": lambda n: np.array([n + 2j], np.complex64),
    "long double": lambda n: np.array([n], np.longdouble) + np.finfo(np.longdouble).eps * 2,
    "dates": lambda n: np.array([n], "datetime64[s]"),
    "text array": lambda n: np.array(["a" * n, "é"], "U2"),
    "object array": lambda n: np.array([n, None]),
    "structured array": lambda n: np.array([(n, 0.5)], [("a", "i4"), ("b", "f4")]),
    "PRNG keys": lambda n: jax.random.split(jax.random.key(n)),
    "NumPy scalar": lambda n: np.float16(n),
    "timestamp": lambda n: 1766000000.0 + n,
    "tiny float": lambda n: n * 1e-60,
    "huge float": lambda n: n * 1e60,
    "huge int": lambda n: 2**70 + n,
    "complex number": lambda n: complex(1, n),
    "IntEnum": Phase,
    "enum": Colour,
    "text": lambda n: "é\0" * n,
    "lone surrogate": lambda n: "\ud800" * n,
    "bytes": lambda n: b"\xff" * n + b"\0",
    "masked array": lambda n: np.ma.array(values(1), mask=[n == 1, False, n == 2]),
    "array subclass": lambda n: values(n).view(Tagged),
    "array with a unit": lambda n: having(values(1).view(Measured), unit="m" * n),
    "array with an attribute": lambda n: having(values(1).view(Tagged), unit="m" * n),
    "float subclass": Metres,
    "deleted array": deleted,
    "callable object": Model,
    "object with slots": lambda n: having(Slotted(), weights=values(n)),
    "bound method": lambda n: Model(n).__call__,
    "closure": lambda n: closure(values(n)),
    "partial": lambda n: functools.partial(np.add, values(n)),
    "tied": lambda n: [Variable(values(n))] * 2,
    "extra attribute": lambda n: having(Averaged(values(1)), ema=values(n)),
    "unflattened attribute": lambda n: having(RegisteredAveraged(values(1)), ema=values(n)),
    "static array": lambda n: Static(values(1), values(n)),
    "dict with an attribute": lambda n: having(Bag(a=values(1)), ema=values(n)),
    "shadowed array": lambda n: collections.ChainMap({"a": values(1)}, {"a": values(n + 1)}),
    "dotted keys": lambda n: {"a.b": values(n), "c/d": values(n + 1)},
    "clashing names": lambda n: {"a.b": values(n), "a": {"b": values(n + 1)}},
    "clashing keys": lambda n: {1: values(n), "1": values(n + 1)},
    "empty key": lambda n: {"": values(n), " ": values(n + 1)},
    "unsortable keys": lambda n: {None: values(n), (1, 2): values(n + 1), 0.5: values(n + 2)},
    "control characters in a key": lambda n: {"a\0\n\x1b[0m": values(n)},
    "lone surrogate in a key": lambda n: {"\ud800": values(n)},
}

if importlib.util.find_spec("torch"):

    def _tensor(make):
        def case(n):
            import torch

            return make(torch, torch.tensor(values(n)))

        return case

    AWKWARD |= {
        "tensor": _tensor(lambda torch, x: x),
        "parameter": _tensor(lambda torch, x: torch.nn.Parameter(x)),
        "bfloat16 tensor": _tensor(lambda torch, x: x.to(torch.bfloat16)),
        "conjugate tensor": _tensor(lambda torch, x: (x * (1 + 1j)).conj()),
        "sparse tensor": _tensor(lambda torch, x: x.to_sparse()),
        "meta tensor": _tensor(lambda torch, x: x.to("meta")),
    }

CASES = PLAIN | AWKWARD
UNREADABLE = {"meta tensor", "sparse tensor"}
"""NumPy can't read these."""
ONLY_IN_SOME_JAX = {dtype.name for dtype in EXTENSION_DTYPES} - set(_IN_EVERY_JAX)
TROUBLE_FOR_JIT = {
    *("int64", "uint64", "float64", "timestamp", "tiny float", "huge float"),
    *("array with a unit", "array with an attribute", "unflattened attribute"),
    *("big-endian", "masked array", "deleted array"),
}
"""`jit` silently changes these, or refuses them only where it uses them."""


def tree(case, n):
    return {"w": jnp.asarray(values(n)), "x": CASES[case](n)}
