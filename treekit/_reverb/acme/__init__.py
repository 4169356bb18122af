"""The insides of `treekit.acme`. Importing any of them first checks that Acme is there."""

import importlib.util

# Installed by name, Acme gets versions that don't work together, so the error names the pins.
if importlib.util.find_spec("acme") is None:
    raise ImportError(
        "dm-acme isn't installed. To get it, on Python 3.11 and Linux x86-64, run in treekit's "
        "checkout: pip install --no-deps -r reverb-requirements.txt"
    )
try:
    import acme  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "launchpad":
        raise
    raise ImportError(
        "Acme imports launchpad, which has no wheel for Python 3.11. First import a copy of "
        "docs/examples/acme_repairs.py from treekit's checkout, which stands in for it."
    ) from error
