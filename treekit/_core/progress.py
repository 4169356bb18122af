"""A progress bar for long work. It shows only on a terminal, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

Advance = Callable[[int], None]
DELAY = 2.0  # Seconds. Work that ends sooner shows nothing.
_terminal = threading.Lock()  # Work within other work has no bar of its own.


@contextlib.contextmanager
def progress(
    verb: str, total: int | None, *, of_bytes: bool = True, delay: float | None = None
) -> Iterator[Advance | None]:
    """Gives a function to call with each amount that is done; or None, if no bar can show."""
    is_terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    if total == 0 or not is_terminal or not _terminal.acquire(blocking=False):
        yield None
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_terminal.release)
        bar = _Bar(verb, total, of_bytes, stack.enter_context(contextlib.ExitStack()))
        if delay == 0:
            bar.show()
        else:
            timer = threading.Timer(delay or DELAY, bar.show)
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        yield bar.advance


class _Bar:
    """It only counts until it is shown, since most work ends before rich would be imported."""

    def __init__(
        self, verb: str, total: int | None, of_bytes: bool, stack: contextlib.ExitStack
    ) -> None:
        self._verb, self._total, self._of_bytes, self._stack = verb, total, of_bytes, stack
        self._done, self._lock = 0, threading.Lock()
        self._draw: Advance = lambda done: None

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            self._draw(self._done)

    def show(self) -> None:
        from rich import console, progress

        figures = [progress.MofNCompleteColumn()] if self._total else []
        bar = progress.Progress(
            self._verb,
            progress.BarColumn(),
            *(
                [progress.TaskProgressColumn(), progress.TransferSpeedColumn()]
                if self._of_bytes
                else figures
            ),
            progress.TimeRemainingColumn() if self._of_bytes else progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(self._verb, total=self._total, completed=self._done)
        self._draw = lambda done: bar.update(task, completed=done)
        self._stack.enter_context(bar)
