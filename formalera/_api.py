"""`formalera.analyze` and `formalera.verify`, and the path that they share with the command line."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from formalera._errors import UsageError, strings
from formalera._requests import Options, Target, gather
from formalera._results import Report

Strings = str | Sequence[str]


def analyze(
    *target: Target,
    spec: str | None = None,
    args: Strings = (),
    where: Strings = (),
    mutates: Strings = (),
    targets: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    no_cache: bool = False,
) -> Report:
    """Checks memory safety, overflow and races for every size. A spec supplies only the shapes and the domain.

    Each target is a function, or what the command line takes; so are the options. Raises UsageError.
    """
    return _warn(*check(False, target, spec, args, where, mutates, targets, timeout, jobs, no_cache))


def verify(
    *target: Target,
    spec: str | None = None,
    args: Strings = (),
    where: Strings = (),
    mutates: Strings = (),
    targets: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    no_cache: bool = False,
) -> Report:
    """Checks all that `analyze` does, and that the function equals its spec over the reals.

    Each target is a function, or what the command line takes; so are the options. Raises UsageError.
    """
    return _warn(*check(True, target, spec, args, where, mutates, targets, timeout, jobs, no_cache))


def _warn(report: Report, problems: list[str]) -> Report:
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    return report


def check(
    verifying: bool,
    target: Sequence[Target],
    spec: str | None,
    args: Strings,
    where: Strings,
    mutates: Strings,
    targets: str | os.PathLike[str] | None,
    timeout: float | None,
    jobs: int | None,
    no_cache: bool,
) -> tuple[Report, list[str]]:
    """The report, and what went wrong with the store."""
    if not isinstance(spec, str | None):
        raise UsageError(f"`spec` must be a spec id, not {spec!r}")
    if not isinstance(targets, str | os.PathLike | None):
        raise UsageError(f"`targets` must be the path of a targets file, not {targets!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"the timeout must be a positive number of seconds, not {timeout!r}")
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise UsageError(f"the number of jobs must be a positive integer, not {jobs!r}")
    options = Options(spec, strings(args, "`args`"), strings(where, "`where`"), strings(mutates, "`mutates`"))
    requests = gather(target, None if targets is None else Path(targets), options, verifying=verifying)

    from formalera._run import run  # Imports torch, which a slip above need not wait for.

    limit = None if timeout == math.inf else timeout
    return run(requests, verifying=verifying, timeout=limit, jobs=jobs, cached=not no_cache)
