"""`torch.load(weights_only=True)`, for a file that holds other objects beside its tensors.

PyTorch refuses a whole file if its pickle names a class that it doesn't trust. Here each such name
is bound to a stand-in that only remembers its arguments. Nothing that the file names is imported
or called.
"""

from __future__ import annotations

import collections
import pathlib
import pickle
import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from treekit._core.errors import TreeError
from treekit.checkpoint._entry import named_dtype
from treekit.checkpoint.storage.files import file_error
from treekit.checkpoint.storage.locations import Location

SAVE_TENSORS = "Save tensors only, as torch.save(model.state_dict(), path) does."
_MAX_STAND_INS = 64
_lock = threading.Lock()  # PyTorch keeps what it trusts in one global set.


class StandIn:
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> StandIn:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __repr__(self) -> str:
        return self.name


def _stand_in(name: str, container: type | None = None) -> type:
    """`container` replaces a subclass of dict or list, which PyTorch would not fill."""
    fields: dict[str, object] = {"name": name}
    if container:
        fields["__new__"] = lambda *_: container()
    return type(name, (StandIn,), fields)


def load(torch: ModuleType, path: Location, call: Callable[[], object]) -> object:
    """What `call`, which is torch.load, gives once every name that it refuses has a stand-in."""
    stand_ins: dict[str, type] = {}
    for _ in range(2 * _MAX_STAND_INS):
        # PyTorch's messages leave out the name of the builtins module.
        bound = [(c, n if "." in n else f"builtins.{n}") for n, c in stand_ins.items()]
        try:
            with _lock, torch.serialization.safe_globals(bound):
                return call()
        except pickle.UnpicklingError as error:
            text = str(error)
        except (TypeError, AttributeError):
            if not stand_ins:
                raise
            break  # PyTorch needed the real class, as for a subclass of Tensor.
        needed = re.search(r"GLOBAL (\S+)", text)
        filled = re.search(rf"Can only (SET)?.*<class '{re.escape(__name__)}\.(\S+)'>", text)
        if needed and needed[1] not in stand_ins:
            stand_ins[needed[1]] = _stand_in(needed[1])
        elif filled:
            stand_ins[filled[2]] = _stand_in(
                filled[2], collections.OrderedDict if filled[1] else list
            )
        elif needed or stand_ins:
            raise needs_code(path, needed[1] if needed else list(stand_ins)[-1])
        else:  # PyTorch's own message advises turning the protection off.
            raise ValueError("PyTorch's restricted unpickler can't read it")
    raise needs_code(path, list(stand_ins)[-1])


def needs_code(path: Location, name: str) -> TreeError:
    return file_error(
        path, f"its pickle needs {name}, and loading that could run code.", SAVE_TENSORS
    )


def plain_value(value: object) -> object:
    """The data of a NumPy value, a Namespace or a path. Any other stand-in stays as it is."""
    if not isinstance(value, StandIn):
        return value
    try:
        match value.name.replace("._core.", ".core."), value.arguments, value.state:
            case "argparse.Namespace" | "types.SimpleNamespace", (), dict() | None as fields:
                return fields or {}
            case "pathlib.PosixPath" | "pathlib._local.PosixPath", parts, None:
                return str(pathlib.PurePosixPath(*parts))
            case "bytes", (), None:
                return b""
            case "numpy.core.multiarray.scalar", (dtype, data), None:
                return _array(data, dtype, (), False)
            case "numpy.core.multiarray._reconstruct", _, (1, shape, dtype, is_fortran, data):
                return _array(data, dtype, shape, is_fortran)
    except (TypeError, ValueError, AttributeError, IndexError):  # Such as an array of objects.
        pass
    return value


def _array(data: object, dtype: StandIn, shape: tuple[int, ...], is_fortran: bool) -> object:
    (code, *_), order, data = dtype.arguments, dtype.state[1], plain_value(data)
    if not isinstance(data, bytes) or not re.fullmatch(r"[biufcSU]\d+", code):
        raise TypeError
    flat = np.frombuffer(data, named_dtype(order + code))
    return flat.reshape(shape, order="F" if is_fortran else "C")
