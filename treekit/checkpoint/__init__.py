"""Read, write and convert checkpoints: safetensors, Orbax, msgpack, npz, .eqx, PyTorch, GGUF."""

from typing import TYPE_CHECKING

from treekit.checkpoint._api import convert, export, load, open, save
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import Rules

__all__ = ["Rule", "Rules", "convert", "export", "infer", "load", "open", "save"]

if TYPE_CHECKING:
    from treekit.checkpoint.inference.infer import infer
else:

    def __getattr__(name: str) -> object:
        """`infer` is a third of the package's code, and loads on first use."""
        if name != "infer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from treekit.checkpoint.inference.infer import infer

        return globals().setdefault(name, infer)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
