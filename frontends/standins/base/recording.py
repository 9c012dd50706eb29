"""What one call of a host function has done so far."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any, Literal, NoReturn

from formalera.domains.core.budget import spend_tracing
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.terms import Term
from formalera.engine.ir.plan import Compute, Halt, KernelLaunch, Observation, Start, View, buffers_in
from formalera.engine.ir.verdict import Code

PLAIN_FOLDER = "_folder_"  # Starts the package name of a file that is in no package.
_NOT_USERS = sys.stdlib_module_names | {"formalera", "torch", "triton", "numpy", "sympy", "mpmath", "islpy"}
_NOT_USERS |= {"_frozen_importlib", "_frozen_importlib_external"}
_STEP_COST = 4  # Of recording a torch operation or one config of a launch, in steps of the budget.


class Halted(BaseException):
    """Ends the call. The Recording keeps the reason, so it does not help a wrapper to catch this."""


@dataclass(eq=False)
class Recording:
    entry: FrameType  # The frame that calls the host function.
    most_steps: int
    steps: list[KernelLaunch | Compute] = field(default_factory=list)
    observed: list[Observation] = field(default_factory=list)
    given: set[str] = field(default_factory=set)
    starts: tuple[Start, ...] = ()
    kept: set[str] = field(default_factory=set)
    assumptions: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)  # The user's packages whose code has run.
    inputs: dict[str, Any] = field(default_factory=dict)  # The tensors, by name.
    differentiates: bool = False  # Whether the call is for a backward pass, which settles autograd's flags and mode.
    negated: set[str] = field(default_factory=set)  # Inputs said to have torch's lazy negation.
    narrowed: set[int] = field(default_factory=set)  # Storages that autocast would make half precision.
    compared: dict[str, object] = field(default_factory=dict)  # The reading of each amount that has decided something.
    files: dict[str, bool] = field(default_factory=dict)  # Whether each was written, or read.
    reseeds: bool = False  # Whether it has set the state of the GPU's random generator.
    halt: Halt | None = None
    doubt: Halt | None = None  # Why the call cannot be trusted if it goes on to return.
    loops: Callable[..., Iterator[Any] | None] | None = None  # Has the first say on each `range`.
    is_reference: bool = False  # Whether the values of its tensors are known, as formulas.
    in_host_code: bool = True  # False while torch, Triton or the tracer works on its behalf.

    def note(
        self,
        kind: Literal["contract", "unsupported"],
        message: str,
        location: Location | None,
        code: Code = Code.RAISES,
    ) -> None:
        """Only the first reason counts: what follows it is no longer the real program."""
        self.halt = self.halt or Halt(kind, message, location, code)

    def add(self, step: KernelLaunch | Compute) -> None:
        if len(self.steps) >= self.most_steps:
            refuse(LIMITS.more_than("plan_steps", "launches and torch operations in one call are not modelled"))
        variants = step.variants if self.negated and isinstance(step, KernelLaunch) else ()
        if any(self.negated.intersection(buffers_in(variant.arguments)) for variant in variants):
            refuse("a launch on the memory of a negated view is not modelled; call `resolve_neg()` first")
        self.steps.append(step)
        spend_tracing(_STEP_COST * max(len(step.variants) if isinstance(step, KernelLaunch) else 0, 1), step.location)

    def observe(self, name: str, view: View, answer: bool | None = None, item: Term | None = None) -> None:
        self.observed.append(Observation(name, view, len(self.steps), answer, item))

    @contextmanager
    def running(self, *, host_code: bool) -> Iterator[None]:
        before, self.in_host_code = self.in_host_code, host_code
        try:
            yield
        finally:
            self.in_host_code = before


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def active_recording() -> Recording:
    """For code that runs only during a traced call."""
    recording = ACTIVE.get()
    assert recording is not None
    return recording


def in_host_code() -> bool:
    recording = ACTIVE.get()
    return recording is None or recording.in_host_code


def refuse(reason: str, fault: Code | None = None) -> NoReturn:
    """Stops the call: at a `fault` of the wrapper's, or else at a limit of the tracer."""
    recording = ACTIVE.get()
    if recording is None:
        raise RuntimeError(reason)
    recording.note("contract" if fault else "unsupported", reason, here(), fault or Code.RAISES)
    raise Halted


@contextmanager
def describing(what: object) -> Iterator[None]:
    """An error in the tracer's own work is not the wrapper's fault, and is not for it to catch."""
    try:
        yield
    except Exception as error:
        refuse(f"{what} could not be described ({type(error).__name__}: {error})")


def package_of(namespace: Mapping[str, Any]) -> str:
    """Files that share only a folder count as apart."""
    return _package(str(namespace.get("__name__", "")))


@cache
def _package(name: str) -> str:
    return name if name.startswith(PLAIN_FOLDER) else name.partition(".")[0]


def is_users(namespace: Mapping[str, Any]) -> bool:
    return _package(str(namespace.get("__name__", ""))) not in _NOT_USERS  # It runs for every frame that is entered.


def is_installed(namespace: Mapping[str, Any]) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(str(namespace.get("__file__")).split(os.sep))


def users_frames() -> Iterator[FrameType]:
    """The user's part of the stack, from the inside out, as far as the call or import that we began."""
    recording = ACTIVE.get()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (recording and frame is recording.entry):
        if frame.f_globals.get("__name__") == "formalera.frontends.loading":
            return
        if is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


def line_at(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).strip())


def here() -> Location:
    """The line of the user's that is running."""
    for frame in users_frames():
        return line_at(frame.f_code.co_filename, frame.f_lineno)
    return Location("<host>", 0)


def origin_of(error: BaseException) -> Location | None:
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_globals)]
    return line_at(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None


def one_line(text: object, most: int | None = 300) -> str:
    return " ".join(str(text).split())[:most]
