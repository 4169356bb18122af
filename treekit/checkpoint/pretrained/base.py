"""The model that an export is a version of: its tensors' names, its config and other files."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import tree_error
from treekit._core.libraries import tensor_dtype
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.pretrained.configs import config_beside
from treekit.checkpoint.pretrained.quantization import dequantized, quantization_config
from treekit.checkpoint.storage.limits import reading
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Url, children

HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|proj_out|output_projection|predictions\.decoder"
    r"|vocab_projector|generator_lm_head)\.weight"
)
TABLE = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight")
# By name, since a working folder may hold anything else, and an export may be made public.
SIDE_FILE = re.compile(
    r"(generation|(video_|audio_)?(pre)?processor|audio_tokenizer)_config\.json"
    r"|(tokenizer|special_tokens|added_tokens|chat_template|merges|\w*vocab)[\w.-]*"
    r"\.(json|txt|jinja|model(\.v\w+)?)"
    r"|.*(piece|spm).*\.model|.*\.(spm|tiktoken)|tiktoken\.model"
    r"|(tekken|normalizer)\.json|bpe\.codes|dict\.txt"
)
_COPIED = re.compile(rf"{SIDE_FILE.pattern}|(LICEN[CS]E|NOTICE)[\w.-]*")
_MORE_TEMPLATES = "additional_chat_templates"
# transformers loads these under the names in their files. A test asks it.
NEVER_RENAMED = frozenset(
    """bloom cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neo gptj granite llama mt5
    mistral olmo olmo2 opt phi phi3 qwen2 qwen3 roberta smollm3 stablelm starcoder2 t5""".split()
)
_TABLES = re.compile(r"MODEL_(FOR_\w+_)?MAPPING")
_HAS_HEAD = re.compile(r".*(For[A-Z]|Heads?Model).*")


class Names:
    """A model with a head has a prefix such as `transformer.`, and its body alone has none."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.roots = {name.partition(".")[0] for name in names}
        self._by_ending = collections.defaultdict(list)
        for name in names:
            self._by_ending[name.partition(".")[2]].append(name)

    def find(self, name: str) -> str | None:
        """Its name among these, with or without the prefix."""
        root, _, rest = name.partition(".")
        if name in self._names:
            return name
        if root in self.roots:
            return None
        if rest in self._names:
            return rest
        longer = self._by_ending.get(name, [])
        return longer[0] if len(longer) == 1 else None


class Base:
    def __init__(self, stored: Checkpoint) -> None:
        config = config_beside(stored, "config.json")
        if config is None:
            cause = f"there is no config.json beside the base, {stored.origin}."
            remedy = "Name the model's folder, or its URL: hf://owner/model."
            raise tree_error(None, cause, remedy)
        self.stored, self.config, self.folder = stored, config, config.path.parent
        inner = config.section("text_config").get("tie_word_embeddings", bool)
        self.is_tied: bool | None = config.get("tie_word_embeddings", bool, inner)
        self.model_type: str = config.get("model_type", str, "")
        self._named = str(next(iter(config.get("architectures", list, [])), ""))

    @property
    def architecture(self) -> str:
        return self._named or (type(self._model).__name__ if self._model is not None else "")

    @functools.cached_property
    def codes(self) -> dict[str, Entry]:
        """Its quantised tensors."""
        if quantization_config(self.config) is None:
            return {}
        return {
            name: entry
            for name, entry in self.stored.items()
            if entry.dtype.itemsize == 1 or (entry.dtype.itemsize == 4 and not is_float(entry))
            if dtype_kind(entry.dtype) != "bool"
        }

    def plain(self) -> Checkpoint:
        return dequantized(self.stored, None) if self.codes else self.stored

    @functools.cached_property
    def _classes(self) -> list[Any]:
        """The class that the config names; or else all that transformers has for its model type."""
        if not (self._named or self.model_type) or not _has_transformers():
            return []
        transformers = importlib.import_module("transformers")
        if hasattr(transformers, self._named):
            return [getattr(transformers, self._named)]
        if self.model_type not in transformers.CONFIG_MAPPING:
            return []
        config = transformers.CONFIG_MAPPING[self.model_type]
        tables = [getattr(transformers, x) for x in dir(transformers) if _TABLES.fullmatch(x)]
        found = (table[config] for table in tables if config in table)
        return list(dict.fromkeys(cls for cls in found if isinstance(cls, type)))

    @functools.cached_property
    def _model(self) -> Any:
        """transformers' model that is most like the files, with no weights; or None."""

        def traits(tensors: Mapping[str, Any]) -> collections.Counter[object]:
            shapes = [tuple(tensor.shape) for tensor in tensors.values()]
            return collections.Counter([*shapes, *Names(tensors).roots, *tensors])

        def distance(model: Any) -> int:
            ours, theirs = traits(self.stored.entries), traits(dict(model.named_parameters()))
            return ((ours - theirs) + (theirs - ours)).total()

        models = []
        for cls in self._classes:
            with contextlib.suppress(Exception), importlib.import_module("torch").device("meta"):
                models.append(cls(cls.config_class.from_dict(copy.deepcopy(self.config.values))))
        return min(models, key=distance, default=None)

    @functools.cached_property
    def renames(self) -> dict[str, str | None]:
        """What transformers renames as it loads; to None, if it joins or splits the tensor."""
        model = None if self.model_type in NEVER_RENAMED else self._model  # It takes seconds.
        if model is None or not importlib.util.find_spec("transformers.conversion_mapping"):
            return {}  # Before version 5, it renames nothing.
        mapping = importlib.import_module("transformers.conversion_mapping")
        loading = importlib.import_module("transformers.core_model_loading")
        steps, state = mapping.get_model_conversion_mapping(model), model.state_dict()
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        result = {}
        for name in self.stored.entries.keys() - state.keys():
            new, converter = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, state
            )
            if new in state:
                result[name] = None if converter else new
        return result

    def check_renames_are_known(self) -> None:
        is_known = self.model_type in ("", *NEVER_RENAMED) or "auto_map" in self.config.values
        if not is_known and (not _has_transformers() or (self._classes and self._model is None)):
            cause = f"transformers may rename a {self.model_type} model's layers as it loads them."
            remedy = "pip install transformers torch, in versions that can build this config."
            raise self.config.error(cause, f"peft looks for the new names, so {remedy}")

    def as_loaded(self) -> Base | None:
        """With the names of its `state_dict`, for transformers renames some models as it loads."""
        if (model := self._model) is None:
            return None

        def refuse(name: str) -> NoReturn:
            cause = "the base's files have this under another name."
            raise tree_error(name_path(name), cause, "Put it in the source.")

        entries, seen = {}, set()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:
                kind = tuple(tensor.shape), tensor_dtype(tensor.dtype)
                own = None if self.codes else self.stored.entries.get(name)
                entries[name] = own or Entry(lazy.Derived(*kind, functools.partial(refuse, name)))
            seen.add(id(tensor))
        return Base(dataclasses.replace(self.stored, entries=entries))

    def prefix(self, roots: set[str]) -> str:
        """What a model with a head puts before the names of a file that has only its body."""
        if not _HAS_HEAD.fullmatch(self.architecture):
            return ""
        if "h" in roots:
            return "transformer."
        if "layers" in roots or roots == {"decoder"}:
            return "model."
        is_encoder = {"embeddings", "encoder"} <= roots
        return f"{self.model_type.rpartition('-')[2]}." if is_encoder else ""

    def tied_to(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The tensors that transformers may make one array with this, the stored one first."""
        if HEAD.fullmatch(name) or TABLE.fullmatch(name):
            others = self._tables_and_heads
        else:  # BERT's head shares its bias too.
            others = [name.replace(".decoder.bias", ".bias")]
        entries = self.stored.entries
        return [x for x in others if x != name and x in entries and entries[x].shape == shape]

    @functools.cached_property
    def _tables_and_heads(self) -> list[str]:
        tables = sorted(filter(TABLE.fullmatch, self.stored), key=lambda x: "shared" not in x)
        return [*tables, *filter(HEAD.fullmatch, self.stored)]

    def side_files(self) -> dict[str, bytes]:
        """Its tokenizer, its other configs, its licence, and the code that they name."""
        with reading(self.folder):
            inside = {child.name: child for child in children(self.folder)}
            more = children(inside[_MORE_TEMPLATES]) if _MORE_TEMPLATES in inside else []
            paths = {f"{_MORE_TEMPLATES}/{x.name}": x for x in more if x.suffix == ".jinja"}
            inside = {name: child for name, child in inside.items() if not child.is_dir()}
            paths |= {name: child for name, child in inside.items() if _COPIED.fullmatch(name)}
            files = {name: Source(path).read_whole() for name, path in paths.items()}
            configs = [text for name, text in files.items() if name.endswith("_config.json")]
            if "auto_map" in self.config.values or any(b'"auto_map"' in text for text in configs):
                files |= {n: Source(x).read_whole() for n, x in inside.items() if x.suffix == ".py"}
        return files

    @property
    def name_or_path(self) -> str | None:
        """What `from_pretrained` finds it by, if anything."""
        if not isinstance(self.folder, Url):
            return os.path.abspath(self.folder)
        repository = self.folder.store.repository
        return repository.arguments["repo_id"] if repository and self.folder.is_root else None


def _has_transformers() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def is_float(entry: Entry) -> bool:
    return entry.form == "array" and dtype_kind(entry.dtype) == "float"
