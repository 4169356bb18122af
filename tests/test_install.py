"""treekit installs outside its checkout, with its base dependencies only."""

import shutil
import subprocess
import sys

import pytest

from tests.support import EXAMPLES, ROOT

pytestmark = pytest.mark.any_jax


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url_each_run_the_quick_start(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "treekit", source / "treekit", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "source"]):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    shutil.copy(EXAMPLES / "quickstart.py", tmp_path)

    pins = ("-c", ROOT / "constraints" / "py.txt")
    for package in (*tmp_path.glob("treekit-*.whl"), f"git+{source.as_uri()}"):
        run(python, "-m", "pip", "install", "--no-compile", *pins, package, cwd=tmp_path)
        assert "Both came back exactly." in run(python, "-I", "quickstart.py", cwd=tmp_path)
        assert "convert" in run(python.with_name("treekit"), "--help", cwd=tmp_path)
        assert list(tmp_path.glob("venv/lib/*/site-packages/treekit/py.typed"))
        run(python, "-m", "pip", "uninstall", "--yes", "treekit", cwd=tmp_path)
