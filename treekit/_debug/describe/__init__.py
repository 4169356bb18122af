"""`describe`: a picture of a tree."""

from treekit._debug.describe.description import Description, describe

__all__ = ["Description", "describe"]
