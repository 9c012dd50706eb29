"""From a task to a Spec. This runs the task's reference, if it has one, so `references` calls it in a sandbox."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType, ModuleType

from formalera import frontends
from formalera.domains.terms import TRUE, Term, const, substitute
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt
from formalera.engine.ir.spec import Spec
from formalera.frontends.standins.environment.device import stand_in_device
from formalera.gate.messages import RolloutTask
from formalera.runtime.errors import UsageError, describe
from formalera.targets.calls import by_name, like
from formalera.targets.jobs import jobs_for
from formalera.targets.options import Options
from formalera.targets.sources import Function
from formalera.targets.suites import documents
from formalera.targets.suites.definitions import ENTRY, SuiteDefinition, definition_of
from formalera.targets.vacuity import require_defined

_MODULE, _FILE = "reference", "reference.py"


@dataclass(frozen=True, slots=True)
class Goal:
    spec: Spec
    is_problem: bool = False
    whole: bool = True  # Otherwise the reference is modelled at some sizes only, and the spec's domain is those.
    mode: str = ""  # Of a problem's modules.
    unsupported: Halt | None = None  # Why the reference is not modelled. Then the spec has at most its calls.


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"loading the reference raised {describe(error)}") from None


def _load(text: str, device: str) -> ModuleType:
    linecache.cache[_FILE] = len(text), None, text.splitlines(keepends=True), _FILE
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = _FILE
    with _running(), stand_in_device(device):
        exec(compile(text.removeprefix("\ufeff"), _FILE, "exec", dont_inherit=True), vars(module))
    return module


def definition_in(task: RolloutTask) -> SuiteDefinition | None:
    """This runs none of the task's code."""
    return _definition(task.reference, task.args, task.where) if documents.is_object(task.reference or "") else None


@lru_cache(maxsize=64)
def _definition(text: str, args: tuple[str, ...], where: tuple[str, ...]) -> SuiteDefinition:
    with documents.within("the definition"):
        return definition_of(documents.parsed(text), args, where)


def _reference(task: RolloutTask, device: str) -> frontends.Problem | Function:
    if definition := definition_in(task):
        if not callable(run := getattr(_load(definition.reference, device), ENTRY, None)):
            raise UsageError(f"the definition's reference does not define `{ENTRY}`")
        return frontends.returning(run, definition.outputs)
    module = _load(task.reference or "", device)
    if frontends.is_problem(module):
        with _running():
            return frontends.Problem(module, training=not task.eval, device=device, copy_weights=task.copy_weights)
    own = {name: f for name, f in vars(module).items() if isinstance(f, FunctionType) and f.__module__ == _MODULE}
    if "reference" not in vars(module) and len(own) != 1:
        raise UsageError(
            "`reference` must be source text with one function, a function named `reference`, "
            "or Model, get_inputs and get_init_inputs"
        )
    function: Function = vars(module).get("reference") or own.popitem()[1]
    return function


def problem_of(task: RolloutTask, device: str) -> frontends.Problem:
    problem = _reference(task, device)
    assert isinstance(problem, frontends.Problem)
    return problem


@lru_cache(maxsize=64)
def goal_of(task: RolloutTask, device: str) -> Goal:
    """Raises UsageError for a bad task, and Unsupported for a problem whose inputs are not modelled."""
    if device not in frontends.DEVICES:
        raise UsageError(f"there is no device {device!r}; the devices are {', '.join(frontends.DEVICES)}")
    try:
        allow_torch = frontends.operators_named(task.allow_torch)
    except KeyError as error:
        raise UsageError(f"`allow_torch`: {error.args[0]}") from None
    reference = None if task.reference is None else _reference(task, device)
    problem = reference if isinstance(reference, frontends.Problem) else None
    for key in (key for key in ("eval", "copy_weights") if getattr(task, key) and not problem):
        raise UsageError(f"`{key}` is for a reference that is a KernelBench problem")
    if definition := definition_in(task):
        task = replace(task, args=definition.args, where=definition.where)
    if not (task.spec or problem or task.args):
        raise UsageError("a reference that is a function needs `args`, such as ['x=f32[M,N]']")
    # The rollout has no say in the signature, so a function that takes anything stands in for it.
    options = Options(task.spec, task.args, task.where, task.mutates)
    job, *others = jobs_for(lambda *values: None, None, options, problem.signature if problem else None)
    if others:
        raise UsageError(f"`args` has a choice, such as {job.chosen}; a task is one call, so make one for each")
    signature = job.call.signature
    if task.time_at is not None:
        _check_sizes(dict(task.time_at), signature.sizes, signature.domain)
    if job.spec:
        require_defined(job.spec)
        return Goal(replace(job.spec, allow_torch=allow_torch))
    if problem:
        function = by_name(problem.reference, problem.signature, signature)
    else:
        assert callable(reference)
        function = like(reference, signature)
    mode = problem.mode if problem else ""
    try:
        lowered = frontends.lower(function, signature, "the reference", device)
        require_defined(lowered.spec)
    except Unsupported as error:
        calls = frontends.by_calls(function, signature, "the reference", device)
        blank = calls or Spec("the reference", frontends.with_writes_of(function, signature, device), ())
        blank = replace(blank, allow_torch=allow_torch)
        return Goal(blank, bool(problem), mode=mode, unsupported=Halt("unsupported", error.reason, error.location))
    signature = replace(lowered.spec.signature, domain=lowered.spec.signature.domain & lowered.covered)
    programs = frontends.programs_of(function, signature, device) if lowered.may_be_cut else ()
    spec = replace(lowered.spec, signature=signature, allow_torch=allow_torch, programs=programs)
    return Goal(spec, bool(problem), lowered.covered is TRUE, mode)


def _check_sizes(given: dict[str, int], sizes: tuple[Term, ...], domain: Term) -> None:
    if given.keys() != {size.data for size in sizes}:
        raise UsageError(f"`time_at` must give just these sizes: {', '.join(size.data for size in sizes) or 'none'}")
    if substitute(domain, {size: const(given[size.data]) for size in sizes}) is not TRUE:
        raise UsageError("`time_at` lies outside the task's domain")
