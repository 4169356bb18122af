"""The table of formats. A format is a row here, and a module beside this one, which has:

    recognises(path, head)  whether a file that starts so is of this format. A folder needs none
    read(path)              a `Checkpoint` of lazy entries
    prepare(checkpoint)     if treekit writes it: refuses what it can't store, and returns the
                            function that writes a path. That takes the entries in their order,
                            which keeps the outputs of one rule together

It may also have `respell`, `align` and `order`, which `Format`'s methods describe.

A path is local or a URL. A module reads it through `Source` and writes it through `create`, and so
doesn't need to know which.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import cast

from treekit._core.errors import Fault
from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.model.entry import Checkpoint, Like
from treekit.checkpoint.storage.url import Location

Writer = Callable[[Location], None]


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    title: str  # As messages name it.
    suffixes: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()  # If it is a folder, the files that say that it is whole.
    may_replace: Callable[[Location], None] = layout.may_replace  # It refuses a folder, or returns.
    is_writable: bool = True
    can_shard: bool = False
    nests_names: bool = False  # Its library has no dotted names, so `load` nests them.
    keeps_names_whole: bool = False  # Its library wants the names that rules make as they are.
    finds_its_shards: bool = False  # They have no index, and any one opens them all.
    module: str = ""  # If it isn't the format's name.

    @property
    def is_folder(self) -> bool:
        return bool(self.marks)

    def recognises(self, path: Location, head: bytes) -> bool:
        return not self.is_folder and bool(self._module.recognises(path, head))

    def read(self, path: Location) -> Checkpoint:
        return cast(Checkpoint, self._module.read(path))

    def prepare(self, checkpoint: Checkpoint) -> Writer:
        return cast(Writer, self._module.prepare(checkpoint))

    def respell(self, checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
        """Where its names can be spelt in several ways, in the way that the user's `names` are."""
        hook = getattr(self._module, "respell", None)
        return hook(checkpoint, names) if hook else checkpoint

    def align(self, checkpoint: Checkpoint, like: Like | None, faults: list[Fault]) -> Checkpoint:
        """After the rules, under names that `like` can find. It may add to `like.kept`."""
        hook = getattr(self._module, "align", None)
        respelt = self.respell(checkpoint, like.names) if like else checkpoint
        return hook(respelt, like, faults) if hook else respelt

    def order(self, checkpoint: Checkpoint, tree: object) -> Checkpoint:
        """In the order in which its library will read `tree`, which is None if it isn't known."""
        hook = getattr(self._module, "order", None)
        return hook(checkpoint, tree) if hook else checkpoint

    @functools.cached_property
    def _module(self) -> ModuleType:
        """On first use, since importing Orbax takes seconds."""
        return importlib.import_module(f"{__name__}.{self.module or self.name}")


FORMATS = {
    row.name: row
    for row in (
        Format("safetensors", "safetensors", (".safetensors",), can_shard=True),
        Format("orbax", "Orbax", marks=layout.MARKS, nests_names=True, module="orbax.read"),
        Format(
            "orbax-step",
            "an Orbax step",
            marks=layout.MARKS,
            may_replace=layout.step_may_replace,
            module="orbax.steps",
        ),
        Format("msgpack", "Flax msgpack", (".msgpack",), nests_names=True),
        Format("torch", "PyTorch", (".pt", ".pth", ".bin"), keeps_names_whole=True),
        Format("npz", "npz", (".npz",)),  # After PyTorch, whose files are zips too.
        Format("eqx", ".eqx", (".eqx",)),
        Format("gguf", "GGUF", (".gguf",), is_writable=False, finds_its_shards=True),
    )
}
SUFFIXES = {suffix: row.name for row in FORMATS.values() for suffix in row.suffixes}
WRITABLE = tuple(row.name for row in FORMATS.values() if row.is_writable)


def named_by(path: Location) -> str | None:
    """The format that a path's suffix names."""
    return SUFFIXES.get(path.suffix.lower())
