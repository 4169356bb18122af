"""`describe`."""

from __future__ import annotations

import numbers
import os
import shutil
import sys
from collections.abc import Sequence

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._debug.describe.notebook import render_html
from treekit._debug.describe.outline import Row, outline
from treekit._debug.describe.profiles import Profiler
from treekit._debug.describe.terminal import render_text
from treekit._debug.tree import Tree
from treekit._debug.wording import show_bytes, show_count

_WIDTH = 80


class Description:
    """What `describe` returns. It holds text only, and none of the tree.

    `str` is in colour, and as wide as the window, if standard output is a terminal. `repr` is
    always plain, in 80 columns. A notebook shows it as HTML.
    """

    def __init__(self, rows: Sequence[Row], footer: str) -> None:
        self._rows, self._footer = rows, footer

    def __str__(self) -> str:
        if not (hasattr(sys.stdout, "isatty") and sys.stdout.isatty()):
            return repr(self)
        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = max(shutil.get_terminal_size().columns, 60)
        return render_text(self._rows, self._footer, width, colour)

    def __repr__(self) -> str:
        return render_text(self._rows, self._footer, _WIDTH, colour=False)

    def _repr_html_(self) -> str:
        return render_html(self._rows, self._footer)


def describe(
    tree: object, depth: int | None = None, stats: bool = False, *, registry: str = "auto"
) -> Description:
    """A picture of `tree`, to print or to show in a notebook.

    >>> layer = {"w": jnp.zeros((64, 64)), "b": jnp.zeros(64)}
    >>> print(tk.describe({"layers": [layer] * 48, "step": 0}))
    dict                                  200K   799 kB
    ├─ layers.0 … 47: list of 48 × dict   200K   799 kB
    │  ├─ b: float32[64]                    64    256 B
    │  └─ w: float32[64,64]               4.1K  16.4 kB
    └─ step: int 0
    96 arrays, 199,680 elements, 799 kB, on cpu:0

    Layers that are alike share a row. `depth` is the number of levels to show below the root.
    `stats` adds each array's range, mean and norm, counts its NaNs and infinities, and says where
    the first NaN is. Without `stats` no array is read, so tracers and `jax.eval_shape` work too.
    """
    if depth is not None and (not isinstance(depth, numbers.Integral) or depth < 0):
        remedy = "Pass a number of levels, 0 or more, or None for all of them."
        raise tree_error(None, f"depth is {show_value(depth)}.", remedy)
    profiler = Profiler(Tree.of(tree, registry), bool(stats))
    root = profiler.run()
    totals = []
    if root.arrays:
        counts = show_count(root.arrays, "array"), show_count(root.size, "element")
        totals = [*counts, show_bytes(root.nbytes)]
    # One device for the whole tree is said once. Anything else is said of each array.
    places = list(profiler.places)
    on_one_device = len(places) == 1 and " " not in places[0]
    if on_one_device:
        totals.append(f"on {places[0]}")
    return Description(outline(root, depth, not on_one_device), ", ".join(totals))
