"""Read, write and convert checkpoints: safetensors, Orbax, msgpack, npz, .eqx, PyTorch, GGUF."""

from treekit.checkpoint._api import convert, export, load, open, save
from treekit.checkpoint.inference.infer import infer
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import Rules

__all__ = ["Rule", "Rules", "convert", "export", "infer", "load", "open", "save"]
