"""Whether a tree came back whole. It uses nothing of treekit's."""

import collections
import enum
import functools
import sys
import types

import jax
import numpy as np


def state_of(value, met=None):
    """Nested tuples that are equal only for the same classes, attributes, ties and values.

    Which library holds an array doesn't count, nor its byte order or strides. A scalar is only
    its value, since a Python number comes back from most places as an array.
    """
    met = {} if met is None else met
    below = functools.partial(state_of, met=met)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_meta or value.layout != torch.strided or value.is_nested:
            return "a tensor without plain values", id(value)
        dtype = np.dtype(str(value.dtype).removeprefix("torch."))
        return below(np.array(value.tolist()).astype(dtype))
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return str(value.dtype), below(jax.random.key_data(value))
        return ("deleted", id(value)) if value.is_deleted() else below(np.asarray(value))
    if isinstance(value, np.ndarray | np.generic):
        return _array_state(value, below)
    if isinstance(value, enum.Enum):
        return repr(int(value)) if isinstance(value, int) else value
    if type(value) in (bool, int, float, complex, str, bytes, type(None)):
        return repr(value)
    if isinstance(value, types.FunctionType):
        return value.__code__, [below(cell.cell_contents) for cell in value.__closure__ or ()]
    if isinstance(value, types.MethodType):
        return value.__func__, below(value.__self__)
    if isinstance(value, functools.partial):
        return type(value), below(value.args)
    attributes = getattr(value, "__dict__", None)
    if attributes and id(value) in met:
        return "the same object as", met[id(value)]
    if attributes:
        met[id(value)] = len(met)
    if isinstance(value, dict):
        items = [(repr(key), below(value[key])) for key in sorted(value, key=repr)]
    elif isinstance(value, list | tuple | collections.deque):
        items = list(map(below, value))
    else:
        items = repr(value) if attributes is None or isinstance(value, float) else None
    return type(value), items, below(dict(attributes)) if attributes else None


def _array_state(array, below):
    if type(array) not in (np.ndarray, np.memmap) and isinstance(array, np.ndarray):
        mask = below(np.ma.getmaskarray(array))
        return type(array), getattr(array, "unit", None), mask, below(np.asarray(array))
    if array.shape == ():
        return repr(array.item())
    if array.dtype.hasobject:
        return array.shape, list(map(below, array.flat))
    return array.dtype.newbyteorder("=").name, array.shape, repr(array.tolist())
