"""A progress bar. It has no thread of its own, since the process that draws it forks workers."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from formalera.runtime.pool import Progress

QUIET_SECONDS = 2.0  # A shorter run shows none.
_CELLS = 24
_ERASE = "\r\x1b[K"


class _Bar:
    def __init__(self) -> None:
        self.start, self.shown = time.monotonic(), False

    def __call__(self, activity: str, done: int, total: int) -> None:
        elapsed = time.monotonic() - self.start
        if elapsed < QUIET_SECONDS:
            return
        filled = "#" * (_CELLS * done // max(total, 1))
        line = f"{activity} [{filled:-<{_CELLS}}] {done}/{total}  {elapsed:.0f}s"
        with suppress(OSError):  # A line that wraps could not be erased.
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
        print(_ERASE + line, end="", file=sys.stderr, flush=True)
        self.shown = True


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """None unless standard error is a terminal that can erase a line."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    bar = _Bar()
    try:
        yield bar
    finally:
        print(_ERASE * bar.shown, end="", file=sys.stderr, flush=True)
