"""See any JAX pytree, convert it for other tools, and get the original back."""

import importlib
from types import ModuleType

from treekit._convert.builtins import from_builtins, to_builtins
from treekit._convert.codec import Codec
from treekit._convert.flat import from_flat, to_flat
from treekit._core.editing import get, replace, select
from treekit._core.errors import TreeError
from treekit._core.paths import Path
from treekit._core.patterns import is_inexact_array
from treekit._core.stacking import stack, unstack
from treekit._core.walker import Node, walk

__all__ = [
    "Codec",
    "Node",
    "Path",
    "TreeError",
    "from_builtins",
    "from_flat",
    "get",
    "is_inexact_array",
    "replace",
    "select",
    "stack",
    "to_builtins",
    "to_flat",
    "unstack",
    "walk",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("acme", "checkpoint", "ragged", "reverb"):
        return importlib.import_module(f"treekit.{name}")
    raise AttributeError(f"module 'treekit' has no attribute {name!r}")
