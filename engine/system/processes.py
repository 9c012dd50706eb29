"""Child processes that cannot outlive their parent, however it ends."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Callable

LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """For a new child. The kernel kills it when the thread that made it ends, even if it is stuck in C code."""
    if sys.platform == "linux":
        LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(0)


def forked(life: Callable[[], object]) -> int:
    """Runs `life` in a child, and returns the child's id."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        die_with(parent)
        life()
        os._exit(0)
    finally:
        os._exit(1)  # Never return into the parent's stack, nor run its exit handlers.
