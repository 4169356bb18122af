"""Read, write and convert checkpoints: safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch."""

from treekit.checkpoint._load import load
from treekit.checkpoint._open import open
from treekit.checkpoint._rule import Rule
from treekit.checkpoint._rules import Rules
from treekit.checkpoint._write import convert, save

__all__ = ["Rule", "Rules", "convert", "load", "open", "save"]
