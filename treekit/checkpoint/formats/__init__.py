"""The table of formats. A format is a row here, and a module beside this one.

A module has `read(path)`, and `prepare(checkpoint)` if treekit writes the format. `prepare` refuses
what the format can't store, and returns the function that writes a path. That function takes the
entries in their order, which keeps the outputs of one rule together.

A path is local or a URL. A module reads it through `Source` and writes it through `create`, and so
doesn't need to know which.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType

from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.storage.url import Location

Writer = Callable[[Location], None]


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    title: str  # As messages name it.
    suffixes: tuple[str, ...] = ()
    is_folder: bool = False
    is_step: bool = False  # A folder of items, which may replace another.
    is_writable: bool = True
    can_shard: bool = False
    module: str = ""  # If it isn't the format's name.

    def read(self, path: Location) -> Checkpoint:
        checkpoint: Checkpoint = self._module().read(path)
        return checkpoint

    def prepare(self, checkpoint: Checkpoint) -> Writer:
        write: Writer = self._module().prepare(checkpoint)
        return write

    def _module(self) -> ModuleType:
        # On first use, since importing Orbax takes seconds.
        return importlib.import_module(f"{__name__}.{self.module or self.name}")


FORMATS = {
    row.name: row
    for row in (
        Format("safetensors", "safetensors", (".safetensors",), can_shard=True),
        Format("orbax", "Orbax", is_folder=True, module="orbax.read"),
        Format("orbax-step", "an Orbax step", is_folder=True, is_step=True, module="orbax.steps"),
        Format("msgpack", "Flax msgpack", (".msgpack",)),
        Format("npz", "npz", (".npz",)),
        Format("eqx", ".eqx", (".eqx",)),
        Format("torch", "PyTorch", (".pt", ".pth", ".bin"), is_writable=False),
    )
}
SUFFIXES = {suffix: row.name for row in FORMATS.values() for suffix in row.suffixes}
WRITABLE = tuple(row.name for row in FORMATS.values() if row.is_writable)
