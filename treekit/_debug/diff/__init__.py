"""`diff` and `assert_same`: how two trees differ."""

from treekit._debug.diff.differences import Difference
from treekit._debug.diff.functions import assert_same, diff

__all__ = ["Difference", "assert_same", "diff"]
