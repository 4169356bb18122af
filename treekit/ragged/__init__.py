"""Arrays whose rows differ in length, for `jit`, `grad` and `vmap`."""

from treekit.ragged._array import Ragged
from treekit.ragged._attention import attention
from treekit.ragged._concatenate import concatenate
from treekit.ragged._repack import repack
from treekit.ragged._trees import pack, split, unpack

__all__ = ["Ragged", "attention", "concatenate", "pack", "repack", "split", "unpack"]
