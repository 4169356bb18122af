"""The examples in the README, in docs/ and in docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import pathlib
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.replay.servers import server_python
from tests.support import ROOT, require

pytestmark = pytest.mark.standard_promotion

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```(python|pycon)\n(.*?)^```", re.M | re.S)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "treekit").rglob("*.py"))
    if ">>> " in file.read_text()
]


def assert_passes(test):
    report = []
    for example in test.examples:
        example.want = example.want.replace("cpu:0", f"{jax.default_backend()}:0")
    doctest.DocTestRunner(optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    assert not report, "".join(report)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for package in re.findall(r"<!-- requires: (\w+) -->", text):
        require(package)
    if 'python=".venv-reverb/bin/python"' in text:
        (tmp_path / ".venv-reverb").symlink_to(pathlib.Path(server_python()).absolute().parents[1])
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for block in BLOCK.finditer(text):
        skipped, language, code = block.groups()
        line = text.count("\n", 0, block.start(3))
        if skipped:
            continue
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), vars(module))
        else:
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            test.globs = vars(module)
            assert_passes(test)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    if "reverb" in name:
        require("cramjam")
    if "acme" in name:
        importlib.import_module("tests.replay.common")  # repairs Acme, or skips
    monkeypatch.chdir(tmp_path)
    scope = {"tk": tk, "jax": jax, "jnp": jnp, "np": np}
    module, finder = importlib.import_module(name), doctest.DocTestFinder()
    tests = finder.find(module, globs=scope)
    for cls in re.findall(r"^class (\w+)", inspect.getsource(module), re.M):
        if getattr(module, cls).__module__ != name:  # it goes by its public name, for pickles
            tests += finder.find(getattr(module, cls), module=False, globs=scope)
    assert any(test.examples for test in tests)
    for test in tests:
        assert_passes(test)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
