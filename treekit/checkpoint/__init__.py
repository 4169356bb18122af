"""Read, write and convert checkpoints: safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch."""

from treekit.checkpoint._convert import convert
from treekit.checkpoint._load import load
from treekit.checkpoint._open import open
from treekit.checkpoint._write import save
from treekit.checkpoint.inference.infer import infer
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import Rules

__all__ = ["Rule", "Rules", "convert", "infer", "load", "open", "save"]
