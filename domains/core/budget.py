"""A cooperative deadline. Long loops check it; the caller backs it with a process that it can kill."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from formalera.domains.core.context import scoped
from formalera.domains.core.limits import LIMITS

_LONGEST_WAIT = 1e6  # Seconds.
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)
_STEPS_LEFT: ContextVar[list[int] | None] = ContextVar("steps left", default=None)


class OutOfTime(BaseException):
    """Not an Exception, so that no `except Exception` in traced code can swallow it."""


def deadline(seconds: float | None) -> AbstractContextManager[None]:
    end = math.inf if seconds is None else time.monotonic() + seconds
    return scoped(_DEADLINE, min(end, _DEADLINE.get()))


def work_limit(steps: int) -> AbstractContextManager[None]:
    """A deadline that does not depend on the machine or its load. It counts the calls of `check_deadline`."""
    return scoped(_STEPS_LEFT, [steps])


@contextmanager
def deep_recursion(frames: int = LIMITS.recursion_depth) -> Iterator[None]:
    """Terms are walked recursively, and are as deep as the longest chain of operations in a kernel."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, frames))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def seconds_left() -> float | None:
    """For waiting on another process. None if the deadline is too far for a timer to hold."""
    left = _DEADLINE.get() - time.monotonic()
    return max(left, 0.0) if left < _LONGEST_WAIT else None


def spend(steps: int) -> bool:
    """Whether the work limit still holds. One step is about a query of isl."""
    if left := _STEPS_LEFT.get():
        left[0] -= steps
    return not left or left[0] >= 0


def check_deadline() -> None:
    if not spend(1) or time.monotonic() > _DEADLINE.get():
        raise OutOfTime
