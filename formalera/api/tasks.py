"""Runs one step on one source, in a worker or in this process. Whatever goes wrong in it becomes a value."""

from __future__ import annotations

import functools
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from formalera import frontends
from formalera.api.importer import Importer, surroundings
from formalera.domains.core.budget import OutOfTime, WorkPhase, deadline
from formalera.domains.core.errors import PluginError
from formalera.domains.core.primitives import Location
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.verdict import Verdict
from formalera.engine.plugins.checks import raised_at
from formalera.reports.results import Judged
from formalera.runtime.cache import verifier_digest
from formalera.runtime.errors import DEBUG, UsageError, internal
from formalera.runtime.workers import rare_collections
from formalera.targets.options import Options
from formalera.targets.sources import Source
from formalera.targets.suites.unpacking import SuiteTask

T = TypeVar("T")


class SourceUnit(NamedTuple):
    """One file, module, script or function of a request, with all that it takes to check it."""

    source: Source
    attribute: str | None
    options: Options
    registry: Registry
    importer: Importer
    suite: SuiteTask | None = None


class RunState(NamedTuple):
    """What a run's tasks share. A worker inherits it, so a function that cannot be pickled is no obstacle."""

    units: list[SourceUnit]
    forked: bool
    keep: bool  # Whether a result says what was judged.


@dataclass(slots=True)
class TaskResult(Generic[T]):
    """A step adds to the lists as it goes, so they outlast a timeout."""

    value: T | Verdict | UsageError | InternalError | None = None
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    judged: list[Judged] = field(default_factory=list)


class InternalError(RuntimeError):
    """Carries a worker's traceback to the parent, for developers."""


@functools.cache
def warm_up() -> None:
    """Pays once, before any fork and any clock, for what every target needs."""
    verifier_digest()
    frontends.warm_up()


def unknown(reason: str, location: Location | None = None) -> Verdict:
    return Verdict("UNKNOWN", reason=reason, location=location)


def out_of_time(timeout: float | None, phase: WorkPhase | None = None, location: Location | None = None) -> Verdict:
    when = ("" if timeout is None else f" after {timeout:g} s") + (f" in {phase.activity}" if phase else "")
    return unknown(f"timed out{when}; raise --timeout, or narrow the sizes with --where", location)


def attempt(run: RunState, step: Callable[..., T], number: int, seconds: float | None, *args: object) -> TaskResult[T]:
    start, unit, result = time.perf_counter(), run.units[number], TaskResult[T]()
    try:
        with surroundings(unit.source), deadline(seconds), rare_collections():
            result.value = step(unit, result, *args)
    except UsageError as error:
        result.value = error
    except OutOfTime as error:
        result.value = out_of_time(unit.options.timeout, error.phase, error.location)
    except Unsupported as error:
        result.value = unknown(error.reason, error.location)
    except PluginError as error:
        result.value = unknown(str(error), raised_at(error.cause))
    except SystemExit as error:
        result.value = unknown(f"the function called sys.exit({error.code!r})", raised_at(error))
    except Exception as error:
        if not os.environ.get(DEBUG):
            result.value = unknown(internal(error))
        elif run.forked:
            result.value = InternalError(traceback.format_exc())
        else:
            raise
    return TaskResult(result.value, time.perf_counter() - start, result.warnings, result.judged if run.keep else [])
