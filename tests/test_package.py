"""The package keeps the shape that its documentation gives it."""

import ast
import graphlib
import re

import pytest

import treekit as tk
from tests.support import ROOT

SOURCE = ROOT / "treekit"
FILES = sorted(SOURCE.rglob("*.py"))
LEVELS = [
    {"_core", "_pickles"},
    {"_convert", "_ravel", "ragged"},
    {"_fuse"},
    {"_debug", "checkpoint", "_reverb"},
    {"reverb", "acme", "_cli"},
    {"__init__", "__main__"},
]
CHECKPOINT_LEVELS = [
    {"storage"},
    {"model"},
    {"formats", "rules"},
    {"reading"},
    {"writing"},
    {"pretrained"},
    {"_api"},
    {"inference"},
    {"__init__"},
]


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_never_at_private_jax():
    level = {part: number for number, parts in enumerate(LEVELS) for part in parts}
    wrong = []
    for file in FILES:
        own = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        for module in imported_modules(file):
            package, part, *_ = [*module.split("."), ""]
            theirs = level.get(part, len(LEVELS))  # `import treekit` is above them all
            is_upward = package == "treekit" and part != own and theirs >= level[own]
            if is_upward or (package == "jax" and part.startswith("_")):
                wrong.append((file.name, module))
    assert wrong == []


def own_imports():
    """For each module, those of the package that it imports."""
    modules = {module_name(file): file for file in FILES}
    return {
        name: {m if m in modules else m.rpartition(".")[0] for m in imported_modules(file)}
        & modules.keys()
        for name, file in modules.items()
    }


def test_imports_point_one_way_among_the_folders_of_checkpoint():
    level = {part: number for number, parts in enumerate(CHECKPOINT_LEVELS) for part in parts}

    def part(module):
        return [*module.split("."), "__init__"][2]

    inside = re.compile(r"treekit\.checkpoint\b")
    imports = {name: found for name, found in own_imports().items() if inside.match(name)}
    assert {part(name) for name in imports} == set(level)
    wrong = [
        (name, module)
        for name, found in imports.items()
        for module in filter(inside.match, found)
        if part(module) != part(name) and level[part(module)] >= level[part(name)]
    ]
    assert wrong == []


def test_there_is_no_import_circle():
    imports = own_imports()
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


@pytest.mark.parametrize(
    ("owner", "pattern"),
    [
        (
            "_core/nodes/|_core/selection|_pickles",
            r"\.(branches|leaf_slots|slot_paths|slot_count)\b",
        ),
        ("_convert/", r"\._own_wire\b"),
        (
            "_core/libraries.py",
            r"""["'](equinox|flax)[.\w]*["']\)|__module__.*(equinox|flax|torch)""",
        ),
    ],
)
def test_insides_stay_with_their_owner(owner, pattern):
    users = [file for file in FILES if re.search(pattern, file.read_text())]
    assert users
    assert [str(file) for file in users if not re.search(owner, file.as_posix())] == []


def test_a_class_s_name_has_one_meaning():
    names = re.findall(r"^class _?(\w+)", "".join(file.read_text() for file in FILES), re.M)
    assert sorted({name for name in names if names.count(name) > 1}) == []


def test_constraints_hold_versions_only():
    files = set((ROOT / "constraints").glob("*.txt")) - {ROOT / "constraints" / "known-bad.txt"}
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert lines
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []


@pytest.mark.parametrize("module", [tk, tk.checkpoint, tk.ragged], ids=lambda m: m.__name__)
def test_the_reference_has_every_public_name(module):
    documented = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "api.md").read_text()))
    assert set(module.__all__) - documented == set()


@pytest.mark.parametrize("module", [tk, tk.checkpoint, tk.ragged], ids=lambda m: m.__name__)
def test_a_public_class_goes_by_its_public_name_so_that_pickles_outlast_moves(module):
    classes = [x for name in module.__all__ if isinstance(x := getattr(module, name), type)]
    assert {cls.__module__ for cls in classes} == {module.__name__}
