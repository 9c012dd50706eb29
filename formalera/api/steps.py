"""The two steps that run the user's code: find a source's jobs, and decide one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from formalera import frontends
from formalera.api.importer import marked_functions
from formalera.api.tasks import SourceUnit, TaskResult, unknown
from formalera.domains.core.budget import OutOfTime, check_deadline
from formalera.domains.terms import TRUE, Term
from formalera.engine import judge
from formalera.engine.cuts.proof import has_stages
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Verdict
from formalera.runtime.cache import recall, remember, verdict_key
from formalera.runtime.errors import UsageError
from formalera.targets.calls import Binding, by_name, like
from formalera.targets.jobs import Job, check_is_host, jobs_for
from formalera.targets.policy import unless_assumed, unless_bounded
from formalera.targets.references import against, unless_cut, unless_failed, warned
from formalera.targets.scripts import recorded_script
from formalera.targets.sources import Function, Module, ReferenceSource, Script
from formalera.targets.vacuity import require_defined

_SOLUTION = "ModelNew"
_Judge = Callable[[Trace, Signature, Spec | None], Verdict]


def find(unit: SourceUnit, result: TaskResult[list[Job]]) -> list[Job]:
    source, attribute, options, registry, importer, suite = unit
    if isinstance(source, Script):
        launches = recorded_script(source.path, source.argv, importer.device)
        return [Job(launch.name, Binding(launch.signature, ()), recorded=launch.trace) for launch in launches]
    try:
        frontends.operators_named(options.allow_torch or ())
    except KeyError as error:
        raise UsageError(f"--allow-torch: {error.args[0]}") from None
    reference = importer.reference(options.reference, options) if options.reference else None
    if suite:
        check_is_host(importer.function(source, attribute))
        return jobs_for(lambda *values: None, attribute, options, registry=registry)
    if isinstance(reference, frontends.Problem):
        attribute = attribute or (None if callable(source) else _SOLUTION)
        solution = importer.solution(source, attribute, reference)
        jobs = jobs_for(solution, attribute, options, reference.signature, registry)
        is_class = isinstance(importer.function(source, attribute, classes=True), type)
        return [replace(job, is_class=is_class, mode=reference.mode) for job in jobs]
    if options.eval or options.copy_weights:
        flag = "--eval" if options.eval else "--copy-weights"
        raise UsageError(f"{flag} is for a --reference that is a KernelBench problem")
    if callable(source) or attribute is not None:
        jobs = jobs_for(importer.function(source, attribute), attribute, options, registry=registry)
        if reference:
            like(reference, jobs[0].call.signature)  # So that a mismatch is found before any verdict.
        return jobs
    jobs = []
    for name, function in marked_functions(importer.module(source)):
        try:
            jobs += jobs_for(function, name, options, registry=registry)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    return jobs


def decide(unit: SourceUnit, result: TaskResult[Verdict], job: Job) -> Verdict:
    source, options, judged = unit.source, unit.options, partial(_judged, unit, result)
    if options.verifying and job.compared_with is None:
        return unknown("verify needs a spec: mark the function with @formalera.implements, or run analyze")
    signature, spec = job.call.signature, job.spec if options.verifying else None
    if spec and options.backward:
        raise UsageError("--backward needs a --reference: a spec describes one forward call")
    if spec:
        require_defined(spec)
    if isinstance(source, Script):
        assert job.recorded is not None
        verdict = judged(job.recorded, signature, None)
    elif options.reference:
        verdict = _against_reference(unit, source, job, options.reference, judged)
    else:
        load = partial(_function, unit, source, job)
        verdict = judged(
            _trace(unit, lambda: job.call.positional(load()), signature, options.backward), signature, spec
        )
    if unit.suite:
        verdict = unit.suite.definition.qualified(verdict, unit.suite.passing)
    if not options.bounded:
        verdict = unless_bounded(verdict, "narrow the sizes with --where, or accept that with --bounded")
    return unless_assumed(verdict, frontends.operators_named(options.allow_torch or ())) if options.strict else verdict


def _function(unit: SourceUnit, source: Path | Module | Function, job: Job) -> Function:
    found = unit.importer.function(source, job.attribute)
    return frontends.as_called(found, job.call.signature.parameters, *unit.suite.passing) if unit.suite else found


def _trace(unit: SourceUnit, load: Callable[[], Function], signature: Signature, backward: bool) -> Trace:
    return frontends.trace(
        load(), signature, backward, unit.importer.device, reload=partial(unit.importer.afresh, load)
    )


def _against_reference(
    unit: SourceUnit, source: Path | Module | Function, job: Job, named: ReferenceSource, judged: _Judge
) -> Verdict:
    signature, backward, importer = job.call.signature, unit.options.backward, unit.importer
    found = importer.reference(named, unit.options)
    if isinstance(found, frontends.Problem):
        reference = by_name(found.reference, found.signature, signature)
        load = partial(importer.solution, source, job.attribute, found)
    else:
        if unit.suite:
            found = frontends.returning(found, unit.suite.definition.outputs)
        reference, load = like(found, signature), partial(_function, unit, source, job)

    def target() -> Function:
        return job.call.positional(load())

    def with_gradients() -> Function:
        return frontends.through(target(), len(signature.parameters))

    def lowered(part: Term) -> frontends.Reference:
        narrowed = replace(signature, domain=signature.domain & part)
        with importer.tf32_of(named.source).held():
            return frontends.lower(reference, narrowed, named.text, importer.device, backward)

    def traced(spec: Spec) -> Trace:
        return _trace(unit, with_gradients if backward else target, spec.signature, False)

    try:
        whole = lowered(TRUE)
        require_defined(whole.spec)
    except Unsupported as error:
        with importer.tf32_of(named.source).held():
            calls = None if backward else frontends.by_calls(reference, signature, named.text, importer.device)
        if calls:
            trace = traced(calls)
            return unless_cut(judged(trace, calls.signature, calls), trace, error.reason, error.location)
        signature = frontends.with_writes_of(reference, signature, importer.device)
        trace = _trace(unit, target, signature, backward)
        return unless_failed(judged(trace, signature, None), trace, error.reason, error.location)

    def verdict_against(spec: Spec) -> Verdict:
        trace = traced(spec)
        if spec is whole.spec and whole.may_be_cut and has_stages(trace):  # The first trace of a layer takes seconds.
            with importer.tf32_of(named.source).held():
                spec = replace(spec, programs=frontends.programs_of(reference, spec.signature, importer.device))
        return judged(trace, spec.signature, spec)

    verdict = against(whole, lowered, traced, verdict_against)
    return warned(verdict, whole.spec) if isinstance(found, frontends.Problem) else verdict


def _judged(
    unit: SourceUnit, result: TaskResult[Verdict], trace: Trace, signature: Signature, spec: Spec | None
) -> Verdict:
    options = unit.options
    spec = spec and replace(spec, claim=options.claim)
    if spec and options.allow_torch is not None:
        spec = replace(spec, allow_torch=frontends.operators_named(options.allow_torch))
    result.judged.append((trace, signature, spec))
    thorough = options.baseline is not None  # Findings may be accepted, so none may hide another.
    # A plug-in is code that may read anything, so no key could cover it.
    uncached = options.no_cache or unit.registry.names or options.dump or options.proof
    key = None if uncached else verdict_key(trace, signature, spec, thorough=thorough)
    if key and (known := recall(key)):
        return known
    verdict = judge.judge(
        trace,
        signature,
        spec,
        frontends.BUILDS,
        thorough=thorough,
        registry=unit.registry,
        dump=options.dump,
        proof=options.proof,
    )
    try:
        with suppress(OutOfTime):
            check_deadline()  # A verdict that the clock cut short says nothing about the next run.
            if key:
                remember(key, verdict)
    except OSError as error:
        cause = error.strerror or error
        result.warnings.append(f"cannot cache verdicts: {cause}; set XDG_CACHE_HOME to a folder of your own")
    return verdict
