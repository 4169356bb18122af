"""The `treekit` command."""

from treekit._cli.entry import main

__all__ = ["main"]
