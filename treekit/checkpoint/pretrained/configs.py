"""The JSON files beside a model's weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from treekit._core.errors import TreeError
from treekit._core.paths import show_value
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint
from treekit.checkpoint.storage.limits import file_error, parse_json, reading
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Config(NamedTuple):
    """A JSON object, and the file that errors about it name."""

    path: Location
    values: Mapping[str, Any]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """`null` is as good as absent, and 16.0 as 16."""
        value = self.values.get(key)
        if value is None:
            return default
        if kind in (int, float):
            is_right = type(value) in (int, float) and abs(value) < 2**53 and kind(value) == value
        else:
            is_right = isinstance(value, kind)
        if not is_right:
            raise self.error(f"{key} is {show_value(value)}.", f"Make it {_KINDS[kind]}.")
        return kind(value)

    def section(self, key: str) -> Config:
        return Config(self.path, self.get(key, dict, {}))

    def error(self, cause: str, remedy: str) -> TreeError:
        return file_error(self.path, cause, remedy)


def config_beside(checkpoint: Checkpoint, name: str) -> Config | None:
    if checkpoint.format == IN_MEMORY or not checkpoint.paths:
        return None
    weights = checkpoint.paths[0]
    with reading(weights):
        paths = [weights.parent / name, *([weights / name] if weights.is_dir() else [])]
        return next((read_config(path) for path in paths[::-1] if path.is_file()), None)


def json_bytes(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def read_config(path: Location) -> Config:
    with reading(path):
        text = Source(path).read_whole()
        try:
            values = parse_json(text, dict)
        except ValueError as error:
            raise file_error(path, f"{error}.", "Correct it, or download it again.") from None
    if not isinstance(values, dict):
        raise file_error(path, "it holds no JSON object.", "Correct it, or download it again.")
    return Config(path, values)
