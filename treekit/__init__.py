"""See any JAX pytree, convert it for other tools, and get the original back."""

import importlib
from types import ModuleType

from treekit._core.errors import TreeError
from treekit._core.paths import Path

__all__ = ["Path", "TreeError"]


def __getattr__(name: str) -> ModuleType:
    if name in ("acme", "checkpoint", "ragged", "reverb"):
        return importlib.import_module(f"treekit.{name}")
    raise AttributeError(f"module 'treekit' has no attribute {name!r}")
