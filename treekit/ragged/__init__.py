"""Arrays whose rows differ in length, for `jit`, `grad` and `vmap`."""

from treekit.ragged._array import Ragged

__all__ = ["Ragged"]
