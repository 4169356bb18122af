"""`explain_nans` and `diff_runs`: run a function an operation at a time, and name a line of it."""

from treekit._debug.runs.departure import diff_runs, record
from treekit._debug.runs.nans import explain_nans

__all__ = ["diff_runs", "explain_nans", "record"]
