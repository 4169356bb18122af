"""`check`: what jit, reverb or dm-tree would refuse or get wrong."""

from treekit._debug.check.problems import Problem
from treekit._debug.check.targets import check

__all__ = ["Problem", "check"]
