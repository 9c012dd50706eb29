"""`formalera.analyze` and `formalera.verify`, and the path that they share with the command line."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from formalera import specs
from formalera.reports import baseline as baselines
from formalera.reports.results import Report
from formalera.runtime.errors import UsageError
from formalera.runtime.files import check_writable
from formalera.runtime.pool import Progress
from formalera.targets.options import Options, read_options
from formalera.targets.requests import gather, unpack
from formalera.targets.sources import Target

if TYPE_CHECKING:
    from formalera.targets.plugins import Plugin

    DomainSource = Plugin | str | os.PathLike[str]
    Domains = DomainSource | Sequence[DomainSource]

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
    baseline: str | os.PathLike[str] | None = None,
    device: str | None = None,
    backward: bool = False,
    script: str | os.PathLike[str] | None = None,
    script_args: Strings = (),
    strict: bool = False,
    bounded: bool = False,
    domains: Domains = (),
    installed_domains: bool = True,
    trust: Strings = (),
    dump: bool = False,
    proof: bool = False,
) -> Report:
    """Checks memory safety, overflow and races for every size. A spec supplies only the shapes and the domain.

    Each target is a function, or what the command line takes; so are the options. Raises UsageError.
    """
    return _from_python(locals(), verifying=False)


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
    baseline: str | os.PathLike[str] | None = None,
    device: str | None = None,
    reference: Target | None = None,
    backward: bool = False,
    allow_torch: Strings | None = None,
    strict: bool = False,
    eval: bool = False,
    copy_weights: bool = False,
    domains: Domains = (),
    installed_domains: bool = True,
    trust: Strings = (),
    nan: bool = False,
    dump: bool = False,
    proof: bool = False,
    bounded: bool = False,
    reals: bool = False,
    tolerance: float | None = None,
    allow_tf32: bool = False,
) -> Report:
    """Checks all that `analyze` does, and that the function equals its spec or reference and is as stable in floats.

    Each target is a function, or what the command line takes; so are the options. Raises UsageError.
    """
    return _from_python(locals(), verifying=True)


def _from_python(arguments: Mapping[str, Any], *, verifying: bool) -> Report:
    given = dict(arguments)
    report, problems = check(given.pop("target"), read_options(given, verifying=verifying))
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    return report


def check(
    targets: Sequence[Target],
    options: Options,
    progress: Progress | None = None,
    wanted: Callable[[str | None], bool] = lambda spec: True,
    *,
    keep: bool = False,
) -> tuple[Report, list[str]]:
    """The report, and what went wrong with the store. With `keep`, a result holds what the engine was given."""
    path = options.baseline
    accepted = baselines.read(path, may_be_absent=options.update_baseline) if path else None
    if path and options.update_baseline:
        check_writable(path)
    with ExitStack() as folders:
        with specs.limited(options.timeout):
            requests = [unpack(request, folders) for request in gather(targets, options)]
        if keep and any(request.suite for request in requests):
            raise UsageError("only analyze, verify and the gate take a benchmark suite's JSON")

        from formalera.api.run import run  # Imports torch, which a slip above need not wait for.

        report, problems = run(requests, options, progress, wanted, keep=keep)
    if path and options.update_baseline:
        accepted = baselines.update(path, report)
    return baselines.apply(accepted, report) if accepted else report, problems
