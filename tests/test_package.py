"""The package keeps the shape that its documentation gives it."""

import ast
import re

import pytest

import treekit as tk
from tests.support import ROOT

LEVELS = [
    {"_core"},
    {"_convert", "_ravel", "ragged"},
    {"_debug", "checkpoint", "reverb", "_reverb"},
    {"acme", "_cli"},
]


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_never_at_private_jax():
    level = {part: number for number, parts in enumerate(LEVELS) for part in parts}
    wrong = []
    for file in (ROOT / "treekit").glob("*/**/*.py"):
        own = file.relative_to(ROOT).parts[1]
        for module in imported_modules(file):
            package, part, *_ = [*module.split("."), ""]
            is_upward = package == "treekit" and part != own and level[part] >= level[own]
            if is_upward or (package == "jax" and part.startswith("_")):
                wrong.append((file.name, module))
    assert wrong == []


@pytest.mark.parametrize("module", [tk, tk.checkpoint, tk.ragged], ids=lambda m: m.__name__)
def test_the_reference_has_every_public_name(module):
    documented = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "api.md").read_text()))
    names = set(module.__all__)
    for cls in [
        value for name in module.__all__ if isinstance(value := getattr(module, name), type)
    ]:
        if cls.__name__ != "Rule":
            names |= {name for name in vars(cls) if not name.startswith("_")}
    assert names - documented == set()
