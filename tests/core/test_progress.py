"""The progress bar of long work, on a real terminal."""

import contextlib
import os
import pty
import threading
import time

import numpy as np
import pytest

from tests.infer.test_infer import structs, undecided
from treekit import checkpoint as ck
from treekit._core.progress import progress


@contextlib.contextmanager
def terminal():
    """What is drawn on standard error."""
    ours, theirs = pty.openpty()
    drawn = bytearray()

    def read():
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while more := screen.read(4096):
                drawn.extend(more)

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(theirs, "w") as file, contextlib.redirect_stderr(file):
        yield drawn
    reader.join()


@pytest.fixture(autouse=True)
def xterm(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")


def test_short_work_and_work_off_a_terminal_show_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("treekit._core.progress.DELAY", 600)
    with terminal() as drawn:
        ck.convert({"w": np.ones(3)}, tmp_path / "w.npz")
    assert drawn == b""
    with progress("Working", 1, delay=0) as advance:
        assert advance is None


def test_slow_scoring_shows_its_calls_and_no_other_bar(monkeypatch):
    monkeypatch.setattr("treekit._core.progress.DELAY", 0.01)
    source, target, wrong = undecided(1)

    def score(tree):
        deadline = time.monotonic() + 60
        while b"Scoring" not in drawn and time.monotonic() < deadline:
            time.sleep(0.01)
        return wrong(tree)

    with terminal() as drawn:
        assert ck.infer(source, structs(target), score).doubts == []
    assert b"4/200" in drawn
    assert b"Loading" not in drawn


def test_an_error_takes_the_bar_down():
    with terminal() as drawn:
        for verb in ("First", "Second"):
            with pytest.raises(ZeroDivisionError), progress(verb, 10, delay=0) as advance:
                advance(1 // 0)
    assert b"Second" in drawn
    assert drawn.count(b"\x1b[?25l") == drawn.count(b"\x1b[?25h") == 2  # The cursor is back.
