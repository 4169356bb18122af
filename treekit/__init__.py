"""See any JAX pytree, convert it for other tools, and get the original back."""

import importlib
from typing import TYPE_CHECKING

from treekit._convert.builtins import from_builtins, from_flat, to_builtins, to_flat
from treekit._convert.codec import Codec
from treekit._core.editing import get, label, mask, replace, select, update
from treekit._core.errors import LossWarning, TreeError
from treekit._core.nodes.walker import Node, walk
from treekit._core.paths import Path
from treekit._core.selection import is_inexact_array
from treekit._core.stacking import stack, unstack
from treekit._fuse.fused import Fused, fuse
from treekit._fuse.jit import jit
from treekit._pickles import register_moved_modules as _register_moved_modules
from treekit._ravel.layout import Layout, ravel, ravel_bytes

if TYPE_CHECKING:
    from treekit import acme as acme
    from treekit import checkpoint as checkpoint
    from treekit import ragged as ragged
    from treekit import reverb as reverb
    from treekit._debug.check import Problem, check
    from treekit._debug.describe import describe
    from treekit._debug.diff import Difference, assert_same, diff
    from treekit._debug.recompiles import RecompileWarning, explain_recompiles
    from treekit._debug.runs import diff_runs, explain_nans, record

__all__ = [
    "Codec",
    "Difference",
    "Fused",
    "Layout",
    "LossWarning",
    "Node",
    "Path",
    "Problem",
    "RecompileWarning",
    "TreeError",
    "assert_same",
    "check",
    "describe",
    "diff",
    "diff_runs",
    "explain_nans",
    "explain_recompiles",
    "from_builtins",
    "from_flat",
    "fuse",
    "get",
    "is_inexact_array",
    "jit",
    "label",
    "mask",
    "ravel",
    "ravel_bytes",
    "record",
    "replace",
    "select",
    "stack",
    "to_builtins",
    "to_flat",
    "unstack",
    "update",
    "walk",
]


_register_moved_modules()

# These load on first use, so that `import treekit` costs little more than `import jax`.
_MODULES = ("acme", "checkpoint", "ragged", "reverb")
_DEBUG = {
    "check": "check",
    "describe": "describe",
    "assert_same": "diff",
    "diff": "diff",
    "Difference": "diff",
    "Problem": "check",
    "RecompileWarning": "recompiles",
    "explain_recompiles": "recompiles",
    "diff_runs": "runs",
    "explain_nans": "runs",
    "record": "runs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"treekit.{name}")
        if name in _DEBUG:
            module = importlib.import_module(f"treekit._debug.{_DEBUG[name]}")
            return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'treekit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
