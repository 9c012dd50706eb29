"""What stops an analysis: a budget of work for each phase, and behind that a deadline. Long loops check both.

Work is counted in steps, each about a query of isl. The caller backs the deadline with a process that it can kill.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from formalera.domains.core.context import scoped
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.memo import clear_caches

if TYPE_CHECKING:
    from formalera.domains.core.primitives import Location

T = TypeVar("T")


class WorkPhase(Enum):
    """Each has its name in a reason, and its field of `Limits`."""

    TRACING = "tracing the host code", "tracing_steps"
    SAFETY = "the proof of safety", "safety_steps"
    EQUALITY = "the proof of values", "equality_steps"
    FLOATS = "the proof in floats", "float_steps"
    SEARCH = "the search for a witness", "search_steps"
    EXPLAINING = "explaining the verdict", "explaining_steps"

    @property
    def activity(self) -> str:
        return str(self.value[0])

    @property
    def limit(self) -> int:
        return int(getattr(LIMITS, self.value[1]))

    @property
    def ran_out(self) -> str:
        return f"{self.activity} ran out of work {LIMITS.cite(self.value[1])}"


class OutOfTime(BaseException):
    """Not an Exception, so that no `except Exception` in traced code can swallow it."""

    def __init__(self, account: Account | None = None) -> None:
        super().__init__()
        self.phase: WorkPhase | None = account.phase if account else None
        self.location: Location | None = account.location if account else None


class OutOfWork(OutOfTime):
    """A phase has spent its budget. Each further step in it raises this again."""

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.reason = account.phase.ran_out


class Account:
    """The work of one phase, and the line that it is at."""

    __slots__ = ("left", "location", "phase")

    def __init__(self, phase: WorkPhase) -> None:
        self.phase: WorkPhase = phase
        self.left = phase.limit
        self.location: Location | None = None

    def charge(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise OutOfWork(self)


class Meter:
    """The work on one target."""

    def __init__(self) -> None:
        self.accounts = {phase: Account(phase) for phase in WorkPhase}

    @property
    def spent(self) -> dict[WorkPhase, int]:
        return {phase: phase.limit - account.left for phase, account in self.accounts.items()}


@dataclass(slots=True)
class _Alarm:
    left: float
    action: Callable[[], float]


_LONGEST_WAIT = 1e6  # Seconds.
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)
_STEPS_LEFT: ContextVar[list[int] | None] = ContextVar("steps left", default=None)
_METER: ContextVar[Meter | None] = ContextVar("meter", default=None)
_ACCOUNT: ContextVar[Account | None] = ContextVar("account", default=None)
_ALARM: ContextVar[_Alarm | None] = ContextVar("alarm", default=None)
_TRACING: ContextVar[Account | None] = ContextVar("tracing", default=None)
_in_caches = 0  # The steps since the caches were last empty. They can spare a later target no more than these.


def metered(task: Callable[[], T], is_decided: Callable[[T], bool]) -> T:
    """Runs a task under a new budget. It is decided only if it would be with empty caches.

    What caches spare it is not counted. If that might have taken a phase past its limit, it runs again without them.
    """
    if _in_caches > LIMITS.cached_steps:
        _forget()
    while True:
        spared, meter = _in_caches, Meter()
        with scoped(_METER, meter), in_phase(WorkPhase.SAFETY):
            result = task()
        deciding = (account for account in meter.accounts.values() if account.phase is not WorkPhase.EXPLAINING)
        is_close = any(account.left < min(spared, account.phase.limit) for account in deciding)
        if not (spared and is_close and is_decided(result)) or _is_late():
            return result
        _forget()


def _forget() -> None:
    global _in_caches
    clear_caches()
    _in_caches = 0


def in_phase(phase: WorkPhase, location: Location | None = None) -> AbstractContextManager[None]:
    """Its steps are charged to this phase and no other. It must not span a `yield`."""
    account = meter.accounts[phase] if (meter := _METER.get()) else None
    if account:
        account.location = location
    return scoped(_ACCOUNT, account)


def has_run_out(phase: WorkPhase) -> bool:
    return (meter := _METER.get()) is not None and meter.accounts[phase].left < 0


def working_on(location: Location | None) -> None:
    """The line to name if the phase runs out."""
    if location and (account := _ACCOUNT.get()):
        account.location = location


@contextmanager
def tracing_budget() -> Iterator[None]:
    """User code cannot run again as if for the first time. So this counts only what it does, which no cache spares."""
    with scoped(_TRACING, account := Account(WorkPhase.TRACING)):
        yield
    account.charge(0)  # The code may have swallowed it.


def spend_tracing(steps: int, location: Location | None = None) -> None:
    if account := _TRACING.get():
        account.location = location or account.location
        account.charge(steps)


def deadline(seconds: float | None) -> AbstractContextManager[None]:
    end = math.inf if seconds is None else time.monotonic() + seconds
    return scoped(_DEADLINE, min(end, _DEADLINE.get()))


def work_limit(steps: int) -> AbstractContextManager[None]:
    """For an attempt that has another to fall back on. Its steps also count for the phase."""
    return scoped(_STEPS_LEFT, [steps])


def after_steps(steps: int, action: Callable[[], float]) -> AbstractContextManager[None]:
    """Calls `action` if the block takes more steps than these, and again after as many as that returns.

    It runs as if outside the block, and may raise.
    """
    return scoped(_ALARM, _Alarm(steps, partial(copy_context().run, action)))


def expect_long_work() -> None:
    """Before work that may be slow and counts no steps as it goes: what `after_steps` holds back happens now."""
    while (alarm := _ALARM.get()) and alarm.left < math.inf:
        alarm.left = -1
        check_deadline(0)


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


def _is_late() -> bool:
    return time.monotonic() > _DEADLINE.get()


def spend(steps: int, *, cached: bool = True) -> bool:
    """Counts work that is done, and says whether the `work_limit` holds. It is not `cached` if nothing keeps it."""
    global _in_caches
    _in_caches += steps * cached
    if account := _ACCOUNT.get():
        account.left -= steps
    if alarm := _ALARM.get():
        alarm.left -= steps
    if left := _STEPS_LEFT.get():
        left[0] -= steps
    return not left or left[0] >= 0


def check_deadline(steps: int = 1) -> None:
    is_within = spend(steps)
    if (account := _ACCOUNT.get()) and account.left < 0:
        raise OutOfWork(account)
    if not is_within or time.monotonic() > _DEADLINE.get():
        raise OutOfTime(account)
    if (alarm := _ALARM.get()) and alarm.left < 0:
        alarm.left = math.inf
        alarm.left = alarm.action()
