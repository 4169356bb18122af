"""The checkpoint that `open` gives, with the steps that make a model's plain weights of it."""

from __future__ import annotations

import dataclasses

from jax.typing import DTypeLike

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import tree_error
from treekit.checkpoint.model import casts
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.pretrained import adapters, quantization
from treekit.checkpoint.reading import locate
from treekit.checkpoint.storage.limits import StrPath, reading
from treekit.checkpoint.storage.url import StorageOptions, location


class OpenedCheckpoint(Checkpoint):
    """Each step checks names and shapes, reads no tensor, and gives another checkpoint."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> OpenedCheckpoint:
        return cls(**{x.name: getattr(checkpoint, x.name) for x in dataclasses.fields(checkpoint)})

    def dequantize(self, dtype: DTypeLike | None = None) -> OpenedCheckpoint:
        """Its float8 and MXFP4 weights times their scales, as its `config.json` describes them.

        They become float32, or `dtype`, and the scales go. Other tensors stay as they are.
        A GGUF file's quantised tensors read as float32 anyway, so only `dtype` changes them.
        """
        wanted = None if dtype is None else casts.parse_dtype(dtype)
        if wanted is not None and dtype_kind(wanted) != "float":
            raise tree_error(None, f"{wanted} is no float.", 'Name one such as "bfloat16".')
        return self.of(quantization.dequantized(self, wanted))

    def merge_adapter(
        self, adapter: StrPath | Checkpoint, *, storage_options: StorageOptions = None
    ) -> OpenedCheckpoint:
        """Its weights with a LoRA added, as by peft's `merge_and_unload`.

        Args:
            adapter: The folder that peft saved, with its `adapter_config.json`. It may be a URL.
            storage_options: Options for that URL's fsspec file system, such as credentials.
        """
        if not isinstance(adapter, Checkpoint):
            path = location(adapter, storage_options)
            with reading(path):  # A trainer saves its own state in the same folder.
                files = [path / name for name in adapters.WEIGHTS_FILES if path.is_dir()]
                path = next((file for file in files if file.is_file()), path)
            adapter = locate.open_source(path)
        return self.of(adapters.merged(self, adapter))
