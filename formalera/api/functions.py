"""`formalera.analyze` and `formalera.verify`, and the path that they share with the command line."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formalera import specs
from formalera.reports import baseline as _baseline
from formalera.reports.results import Report
from formalera.runtime.errors import UsageError, strings
from formalera.runtime.files import check_writable
from formalera.runtime.pool import Progress
from formalera.targets.requests import (
    NAN_DOMAIN,
    Options,
    Script,
    Target,
    domain_sources,
    gather,
    referent,
    torch_names,
)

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
    given = target, spec, args, where, mutates, targets, timeout, jobs, no_cache, baseline, device
    options: dict[str, Any] = {"backward": backward, "script": script, "script_args": script_args, "strict": strict}
    options |= {"domains": domains, "installed_domains": installed_domains, "dump": dump, "proof": proof}
    return _warn(*check(False, *given, **options, bounded=bounded, trust=trust))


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
) -> Report:
    """Checks all that `analyze` does, and that the function equals its spec or reference over the reals.

    Each target is a function, or what the command line takes; so are the options. Raises UsageError.
    """
    given = target, spec, args, where, mutates, targets, timeout, jobs, no_cache, baseline, device
    options: dict[str, Any] = {"reference": reference, "backward": backward, "allow_torch": allow_torch, "eval": eval}
    options |= {"domains": domains, "installed_domains": installed_domains, "dump": dump, "proof": proof}
    return _warn(
        *check(True, *given, **options, strict=strict, nan=nan, copy_weights=copy_weights, bounded=bounded, trust=trust)
    )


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
    baseline: str | os.PathLike[str] | None,
    device: str | None,
    *,
    backward: bool = False,
    script: str | os.PathLike[str] | None = None,
    script_args: Strings = (),
    reference: Target | None = None,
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
    keep: bool = False,
    update_baseline: bool = False,
    progress: Progress | None = None,
    wanted: Callable[[str | None], bool] = lambda spec: True,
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
    if not isinstance(baseline, str | os.PathLike | None):
        raise UsageError(f"`baseline` must be the path of a baseline file, not {baseline!r}")
    if not isinstance(device, str | None):
        raise UsageError(f"`device` must be the name of a device, not {device!r}")
    if not isinstance(script, str | os.PathLike | None):
        raise UsageError(f"`script` must be the path of a script, not {script!r}")
    if script_args and script is None:
        raise UsageError("--script-arg needs --script FILE")
    if verifying and script is not None:
        raise UsageError("--script is for analyze: a spec describes one call")
    if not verifying and (reference is not None or allow_torch is not None):
        raise UsageError("--reference and --allow-torch are for verify: analyze compares with nothing")
    if nan and not verifying:
        raise UsageError("--nan is for verify: it asks where a NaN goes in the spec or reference")
    if update_baseline and baseline is None:
        raise UsageError("--update-baseline needs --baseline FILE")
    accepted = None if baseline is None else _baseline.read(Path(baseline), may_be_absent=update_baseline)
    if update_baseline and baseline is not None:
        check_writable(Path(baseline))
    lists = strings(args, "`args`"), strings(where, "`where`"), strings(mutates, "`mutates`")
    compared = None if reference is None else referent(reference, Path())
    allowed = None if allow_torch is None else torch_names(allow_torch)
    options = Options(spec, *lists, bool(backward), device, compared, allowed, bool(strict), bool(eval))
    options = replace(options, copy_weights=bool(copy_weights), bounded=bool(bounded))
    recorded = None if script is None else Script(Path(script), strings(script_args, "`script_args`"))
    with specs.limited(timeout):
        requests = gather(target, None if targets is None else Path(targets), options, recorded, verifying=verifying)
    shared = domain_sources(domains, Path()) + ((NAN_DOMAIN,) if nan else ())

    from formalera.api.run import run  # Imports torch, which a slip above need not wait for.

    limit = None if timeout == math.inf else timeout
    report, problems = run(
        requests,
        verifying=verifying,
        timeout=limit,
        jobs=jobs,
        cached=not no_cache,
        progress=progress,
        thorough=baseline is not None,
        wanted=wanted,
        domains=shared,
        trust=strings(trust, "`trust`"),
        installed_domains=bool(installed_domains),
        dump=bool(dump),
        proof=bool(proof),
        keep=keep,
    )
    if update_baseline and baseline is not None:
        accepted = _baseline.update(Path(baseline), report)
    return _baseline.apply(accepted, report) if accepted else report, problems
