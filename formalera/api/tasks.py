"""The two steps that run the user's code, in a worker or in this process: find the jobs, and decide one."""

from __future__ import annotations

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from formalera import frontends
from formalera.domains.core.budget import OutOfTime, check_deadline, deadline
from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, Term
from formalera.engine import judge
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Verdict
from formalera.engine.plugins.checks import raised_at
from formalera.engine.system.encoding import encoding_hint
from formalera.runtime.cache import recall, remember, verdict_key, verifier_digest
from formalera.runtime.errors import DEBUG, UsageError, describe, internal, suggestion
from formalera.runtime.store import Store
from formalera.targets.bounded import unless_bounded
from formalera.targets.calls import Binding, by_name, like
from formalera.targets.jobs import Job, jobs_for
from formalera.targets.marks import marks_of
from formalera.targets.references import against, strictly, unless_failed, warned
from formalera.targets.requests import Function, Module, Options, ReferenceSource, Script, Source
from formalera.targets.scripts import recorded_script

T = TypeVar("T")
Judged = tuple[Trace, Signature, Spec | None]
_SOLUTION = "ModelNew"


@dataclass(slots=True)
class RunState:
    """What a run's tasks share. A worker inherits it, so a function that cannot be pickled is no obstacle."""

    sources: list[Source]
    devices: list[str]  # For each source,
    registries: list[Registry]  # as are these.
    store: Store
    cached: bool
    verifying: bool
    timeout: float | None
    forked: bool
    thorough: bool = False  # Findings may be accepted, so none may hide another.
    dump: bool = False
    proof: bool = False
    keep: bool = False  # Whether an outcome says what was judged.
    # Only the latest: loading a file changes what `import helper` means inside the files before it.
    loaded: tuple[Path | Module, ModuleType] | None = None
    device: str = ""  # Of the step that is running. A worker serves only one.
    registry: Registry = BUILT_IN_ONLY  # Of that step.
    warnings: list[str] = field(default_factory=list)
    judged: list[Judged] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class TaskResult(Generic[T]):
    value: T | Verdict | UsageError | InternalError
    seconds: float
    warnings: tuple[str, ...] = ()
    judged: tuple[Judged, ...] = ()


class InternalError(RuntimeError):
    """Carries a worker's traceback to the parent, for developers."""


@functools.cache
def warm_up() -> None:
    """Pays once, before any fork and any clock, for what every target needs."""
    verifier_digest()
    frontends.warm_up()


def unknown(reason: str, location: Location | None = None) -> Verdict:
    return Verdict("UNKNOWN", reason=reason, location=location)


def out_of_time(timeout: float | None) -> Verdict:
    limit = "" if timeout is None else f" after {timeout:g} s"
    return unknown(f"timed out{limit}; raise --timeout, or narrow the sizes with --where")


def attempt(
    context: RunState, step: Callable[..., T], source: int, seconds: float | None, *args: object
) -> TaskResult[T]:
    """Runs a step. Whatever goes wrong in it becomes a value."""
    start, context.device, context.registry = time.perf_counter(), context.devices[source], context.registries[source]
    value: T | Verdict | UsageError | InternalError
    try:
        with _surroundings(context.sources[source]), deadline(seconds):
            value = step(context, context.sources[source], *args)
    except UsageError as error:
        value = error
    except OutOfTime:
        value = out_of_time(context.timeout)
    except Unsupported as error:
        value = unknown(error.reason, error.location)
    except SystemExit as error:
        value = unknown(f"the function called sys.exit({error.code!r})", raised_at(error))
    except Exception as error:
        if not os.environ.get(DEBUG):
            value = unknown(internal(error))
        elif context.forked:
            value = InternalError(traceback.format_exc())
        else:
            raise
    warnings, context.warnings = tuple(context.warnings), []
    judged, context.judged = tuple(context.judged), []
    return TaskResult(value, time.perf_counter() - start, warnings, judged)


@contextmanager
def _surroundings(source: Source) -> Iterator[None]:
    """One target's `os.chdir` or `sys.argv` must not be another's problem."""
    directory, arguments = os.getcwd(), sys.argv
    near = [str(source.near)] if isinstance(source, Module) else []
    sys.path[:0] = near
    if not callable(source):
        sys.argv = [source.name]
    try:
        yield
    finally:
        os.chdir(directory)
        sys.argv = arguments
        for entry in near:
            with suppress(ValueError):
                sys.path.remove(entry)


def find(context: RunState, source: Source, attribute: str | None, options: Options) -> list[Job]:
    if isinstance(source, Script):
        launches = recorded_script(source.path, source.argv, context.device)
        return [
            Job(launch.name, Binding(launch.signature, ()), None, options, recorded=launch.trace) for launch in launches
        ]
    try:
        frontends.operators_named(options.allow_torch or ())
    except KeyError as error:
        raise UsageError(f"--allow-torch: {error.args[0]}") from None
    reference = _reference(context, options.reference, options) if options.reference else None
    if isinstance(reference, frontends.Problem):
        attribute = attribute or (None if callable(source) else _SOLUTION)
        jobs = jobs_for(
            _solution(context, source, attribute, reference), attribute, options, reference.signature, context.registry
        )
        is_class = isinstance(_function(context, source, attribute, classes=True), type)
        return [replace(job, is_class=is_class, mode=reference.mode) for job in jobs]
    if options.eval or options.copy_weights:
        flag = "--eval" if options.eval else "--copy-weights"
        raise UsageError(f"{flag} is for a --reference that is a KernelBench problem")
    if callable(source) or attribute is not None:
        jobs = jobs_for(_function(context, source, attribute), attribute, options, registry=context.registry)
        if reference:
            like(reference, jobs[0].call.signature)  # So that a mismatch is found before any verdict.
        return jobs
    jobs = []
    for name, function in _marked(_module(context, source)):
        try:
            jobs += jobs_for(function, name, options, registry=context.registry)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    return jobs


def decide(context: RunState, source: Source, job: Job) -> Verdict:
    if context.verifying and job.compared_with is None:
        return unknown("verify needs a spec: mark the function with @formalera.implements, or run analyze")
    signature, spec, options = job.call.signature, job.spec if context.verifying else None, job.options
    if spec and options.backward:
        raise UsageError("--backward needs a --reference: a spec describes one forward call")
    if isinstance(source, Script):
        assert job.recorded is not None
        verdict = _judged(context, job.recorded, signature, None, options)
    elif options.reference:
        verdict = _against_reference(context, source, job, options.reference)
    else:
        trace = _trace(
            context, lambda: job.call.positional(_function(context, source, job.attribute)), signature, options.backward
        )
        verdict = _judged(context, trace, signature, spec, options)
    if not options.bounded:
        verdict = unless_bounded(verdict, "narrow the sizes with --where, or accept that with --bounded")
    return strictly(verdict, options) if options.strict and verdict.result == "PASSED" else verdict


def _trace(context: RunState, load: Callable[[], Function], signature: Signature, backward: bool) -> Trace:
    def reload() -> Function:
        kept, context.loaded = context.loaded, None
        try:
            return load()
        finally:
            context.loaded = kept

    return frontends.trace(load(), signature, backward, context.device, reload=reload)


def _against_reference(
    context: RunState, source: Path | Module | Function, job: Job, referent: ReferenceSource
) -> Verdict:
    signature, options = job.call.signature, job.options
    reference = _reference(context, referent, options)
    problem = reference if isinstance(reference, frontends.Problem) else None
    if isinstance(reference, frontends.Problem):
        reference = by_name(reference.reference, reference.signature, signature)
    else:
        reference = like(reference, signature)

    def target() -> Function:
        attribute = job.attribute
        found = _solution(context, source, attribute, problem) if problem else _function(context, source, attribute)
        return job.call.positional(found)

    def function() -> Function:
        return frontends.through(target(), len(signature.parameters)) if options.backward else target()

    def lowered(part: Term) -> frontends.Reference:
        narrowed = replace(signature, domain=signature.domain & part)
        return frontends.lower(reference, narrowed, referent.text, context.device, options.backward)

    def traced(spec: Spec) -> Trace:
        return _trace(context, function, spec.signature, False)

    try:
        whole = lowered(TRUE)
    except Unsupported as error:
        signature = frontends.with_writes_of(reference, signature, context.device)
        trace = _trace(context, target, signature, options.backward)
        return unless_failed(_judged(context, trace, signature, None, options), error.reason, error.location)
    verdict = against(
        whole, lowered, traced, lambda spec: _judged(context, traced(spec), spec.signature, spec, options)
    )
    return warned(verdict, whole.spec) if problem else verdict


def _reference(context: RunState, referent: ReferenceSource, options: Options) -> Function | frontends.Problem:
    source = referent.source
    with _surroundings(source):
        if callable(source) or referent.attribute not in (None, "Model"):
            return _function(context, source, referent.attribute)
        module = _module(context, source)
        if frontends.is_problem(module):
            with _running(f"building the problem in {source.name}"):
                return frontends.Problem(
                    module, training=not options.eval, device=context.device, copy_weights=options.copy_weights
                )
        if referent.attribute or not hasattr(module, "reference"):
            raise UsageError(
                f"{source.name} has neither a function `reference` nor Model, get_inputs and get_init_inputs; "
                "name the reference as file.py::function"
            )
        return _function(context, source, "reference")


def _solution(
    context: RunState, source: Path | Module | Function, attribute: str | None, problem: frontends.Problem
) -> Function:
    """A class is built as the problem's is. A function takes the inputs, and then the parameters."""
    found = _function(context, source, attribute, classes=True)
    with _running(f"building {getattr(found, '__name__', attribute)}"):
        return problem.solution(found) if isinstance(found, type) else found


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        raise Unsupported(f"{what} raised {describe(error)}", raised_at(error)) from None


def _judged(context: RunState, trace: Trace, signature: Signature, spec: Spec | None, options: Options) -> Verdict:
    if spec and options.allow_torch is not None:
        spec = replace(spec, allow_torch=frontends.operators_named(options.allow_torch))
    context.judged += [(trace, signature, spec)] if context.keep else []
    # A plug-in is code that may read anything, so no key could cover it.
    cached = context.cached and not (context.registry.names or context.dump or context.proof)
    key = verdict_key(trace, signature, spec, thorough=context.thorough) if cached else None
    if key and (known := recall(key)):
        return known
    verdict = judge.judge(
        trace,
        signature,
        spec,
        frontends.BUILDS,
        thorough=context.thorough,
        registry=context.registry,
        dump=context.dump,
        proof=context.proof,
    )
    try:
        with suppress(OutOfTime):
            check_deadline()  # A verdict that the clock cut short says nothing about the next run.
            if key:
                remember(key, verdict)
    except OSError as error:
        cause = error.strerror or error
        context.warnings.append(f"cannot cache verdicts: {cause}; set XDG_CACHE_HOME to a folder of your own")
    return verdict


def _module(context: RunState, source: Path | Module) -> ModuleType:
    if context.loaded is None or context.loaded[0] != source:
        context.loaded = None
        try:
            frontends.forget(source if isinstance(source, Path) else source.name)  # This is a forked worker.
            if isinstance(source, Path):
                loaded = frontends.load_module(source, context.device)
            else:
                loaded = frontends.import_module(source.name, context.device)
        except (Exception, SystemExit) as error:
            absent = f"{error.name}." if isinstance(error, ModuleNotFoundError) else None
            if absent and isinstance(source, Module) and f"{source.name}.".startswith(absent):
                raise UsageError(f"there is no module {absent[:-1]}") from None
            cause = describe(error) + encoding_hint(error, source if isinstance(source, Path) else None)
            raise Unsupported(f"importing {source.name} raised {cause}", raised_at(error)) from None
        context.loaded = source, loaded
    return context.loaded[1]


def _function(
    context: RunState, source: Path | Module | Function, attribute: str | None, *, classes: bool = False
) -> Function:
    if callable(source):
        return source
    found: object = _module(context, source)
    for part in str(attribute).split("."):
        if not hasattr(found, part):
            names = [name for name, value in getattr(found, "__dict__", {}).items() if callable(value)]
            kind = "class or function" if classes else "function"
            raise UsageError(f"{source.name} has no {kind} {attribute!r}{suggestion(part, names)}")
        found = getattr(found, part)
    if not callable(found) or (isinstance(found, type) and not classes):
        raise UsageError(f"{attribute} is not a function")
    return found


def _marked(module: ModuleType) -> Iterator[tuple[str, Function]]:
    """In the order of definition, each once. One that is imported already marked belongs to its own file."""
    members = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            members.update({f"{name}.{key}": getattr(value, key, None) for key in vars(value)})
    seen = set()
    for name, value in members.items():
        if id(value) in seen or not (marks := marks_of(value)):
            continue
        seen.add(id(value))
        home = module if marks[0].module == module.__name__ else sys.modules.get(marks[0].module, module)
        if home is module or all(value is not other for other in vars(home).values()):
            yield name, value
