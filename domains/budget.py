"""A cooperative deadline. Long loops check it; the caller backs it with a process that it can kill."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Not an Exception, so that no `except Exception` in traced code can swallow it."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    end = math.inf if seconds is None else time.monotonic() + seconds
    token = _DEADLINE.set(min(end, _DEADLINE.get()))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def check_deadline() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise OutOfTime
