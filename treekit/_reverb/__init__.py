"""The insides of `treekit.reverb`. Importing any of them first checks that reverb is there."""

import importlib.util


def require(module: str, package: str) -> None:
    """Installed by name, these packages get versions that don't work together: name the pins."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"{package} isn't installed. To get dm-reverb and dm-acme, on Python 3.11 and Linux "
            "x86-64, run in treekit's checkout: pip install --no-deps -r reverb-requirements.txt"
        )


require("reverb", "dm-reverb")
