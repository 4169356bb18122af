"""How transformers names a model's tensors."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection

HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|proj_out|output_projection|predictions\.decoder"
    r"|vocab_projector|generator_lm_head)\.weight"
)
TABLE = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight")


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
