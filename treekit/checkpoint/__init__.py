"""Read, write and convert checkpoints: safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch."""

from treekit.checkpoint.inference.infer import infer
from treekit.checkpoint.pretrained.opened import open
from treekit.checkpoint.reading.load import load
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.writing.convert import convert
from treekit.checkpoint.writing.write import save

__all__ = ["Rule", "Rules", "convert", "infer", "load", "open", "save"]
