"""The insides of `treekit.acme`. Importing any of them first checks that Acme is there."""

from treekit._reverb import require

require("acme", "dm-acme")
try:
    import acme  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "launchpad":
        raise
    raise ImportError(
        "Acme imports launchpad, which has no wheel for Python 3.11. First import a copy of "
        "docs/examples/acme_repairs.py from treekit's checkout, which stands in for it."
    ) from error
