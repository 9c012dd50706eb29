"""A worker checks one request after another, and never runs a rollout's code or a reference's."""

from __future__ import annotations

import resource
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from formalera.domains.core.budget import OutOfTime, check_deadline, deadline
from formalera.domains.terms import TRUE, const, substitute
from formalera.domains.terms.printing import show
from formalera.engine import judge
from formalera.engine.checks.share import kernel_share, too_small
from formalera.engine.explain.unmodelled import unmodelled
from formalera.engine.ir import serial
from formalera.engine.ir.compiler import Backend
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt, Trace
from formalera.engine.ir.verdict import Code, Verdict
from formalera.frontends import Tf32
from formalera.frontends.backend.builds import BUILDS, Builds
from formalera.gate.messages import FILE, GateReply, GateRequest, Refused, out_of_time, undecided
from formalera.gate.sandbox import compiling, plans, rollout
from formalera.gate.sandbox.confinement import limit_memory
from formalera.gate.sandbox.processes import SandboxEnded, Sandboxes, SandboxSetup
from formalera.gate.sandbox.references import Goals
from formalera.gate.sandbox.tasks import Goal, definition_in
from formalera.gate.screen import allowed
from formalera.gate.screen.entries import SOLUTION, WantedEntry
from formalera.gate.screen.program import program_of
from formalera.gate.service import stages
from formalera.gate.service.definitions import answer_to
from formalera.runtime.errors import UsageError, describe
from formalera.runtime.pool import Last, WorkerLost
from formalera.targets.references import unless_cut, unless_failed, warned

_MEMORY = 6 << 30  # Bytes of address space, beyond what is inherited.
_MOST_GROWTH = 256 << 10  # KiB. The verifier's caches grow, so a worker makes way for a fresh one.

Sandboxed = Callable[[object, float], bytes]  # Runs one of `jobs`, within so many seconds.


def judged(
    message: bytes, goal: Goal, request: GateRequest, backend: Backend | None = None, *, tf32: bool = False
) -> GateReply:
    """The verdict, from what a sandbox sent and nothing else. With `tf32`, the rollout turns that on for torch."""
    signature = goal.spec.signature
    try:
        with Tf32(conv=True, matmul=tf32).held():
            trace = plans.validated(message, signature, request.settings.device)
    except serial.FormatError as error:
        return GateReply(Verdict("UNKNOWN", reason=f"its trace is not accepted: {error}"))
    if isinstance(trace, Halt):
        if trace.kind == "contract":
            raise Refused(trace.message, trace.location)
        raise Unsupported(trace.message, trace.location)
    trace = _without_paths(trace, goal, backend)
    if (gap := goal.unsupported) and not goal.spec.has_only_calls:
        safety = judge.judge(trace, signature, None, backend, first_fault=True)
        return GateReply(unless_failed(safety, trace, gap.message, gap.location))
    spec = replace(goal.spec, claim=request.task.claim)  # Never the claim that a reference's sandbox sent.
    verdict = judge.judge(trace, signature, spec, backend, first_fault=True)
    verdict = unless_cut(verdict, trace, gap.message, gap.location) if gap else verdict
    if verdict.result != "PASSED":
        return GateReply(_with_all_unmodelled(verdict, trace))
    for halt in filter(None, (plan.halt for plan in trace.plans)):
        raise Unsupported(halt.message, halt.location)
    share = kernel_share(trace, spec)
    if share.value < (request.task.min_kernel_share or 0):
        return GateReply(too_small(share, request.task.min_kernel_share or 0), kernel_share=share.value)
    verdict = verdict if goal.whole else replace(verdict, level="BOUNDED")
    verdict = warned(verdict, goal.spec) if goal.is_problem else verdict
    return GateReply(verdict, timed=_to_time(trace, goal, request), kernel_share=share.value)


def _without_paths(trace: Trace, goal: Goal, backend: Backend | None) -> Trace:
    """A sandbox may leave a path out, so one counts only if it is proved to be taken."""
    decided = judge.decided(trace, goal.spec.signature, backend).plans
    return replace(trace, plans=tuple(replace(plan, paths=()) for plan in decided))


def _with_all_unmodelled(verdict: Verdict, trace: Trace) -> Verdict:
    """So that the next answer need not find them one at a time."""
    if "not modelled" not in (verdict.reason or "") or len(found := unmodelled(trace, FILE)) < 2:
        return verdict
    listed = ", ".join(f"{name} (line {line})" for name, line in found.items())
    return replace(verdict, reason=f"{verdict.reason}; in all, these are not: {listed}")


def _with_all_missing(verdict: Verdict, missing: Mapping[str, int]) -> Verdict:
    """The compiler stops at the first function that the answer has made up."""
    first, *others = verdict.faults
    if not (missing and first.code is Code.RAISES and "has no attribute" in first.message):
        return verdict
    return replace(verdict, faults=(replace(first, notes=(allowed.absences(missing),)), *others))


def _to_time(trace: Trace, goal: Goal, request: GateRequest) -> str | None:
    if request.task.time_at is None:
        return None
    signature, sizes = goal.spec.signature, dict(request.task.time_at)
    point = {size: const(sizes[size.data]) for size in signature.sizes}
    there = [plan for plan in trace.plans if substitute(plan.region, point) is TRUE]
    return serial.dumps((there[0], signature, sizes, tuple(sorted(allowed.BUILTINS)))) if there else None


def _on_the_task(goal: Goal) -> Verdict:
    """Its reason or its gap says why no rollout would pass, if that is known."""
    if (gap := goal.unsupported) and goal.spec.has_only_calls:
        return Verdict("UNKNOWN", assumptions=(f"warning: {gap.message}, so a rollout must share torch calls with it",))
    if gap := goal.unsupported:
        return Verdict("UNKNOWN", reason=gap.message, location=gap.location)
    partly = f"the reference is modelled only for {show(goal.spec.signature.domain)}", None
    warnings = warned(Verdict("PASSED"), goal.spec).assumptions
    return Verdict("UNKNOWN", gap=None if goal.whole else partly, assumptions=warnings)


def _graded(
    reply: GateReply, message: bytes, goal: Goal, request: GateRequest, backend: Backend, seconds: float
) -> GateReply:
    """Whatever happens here, the verdict stands."""
    if reply.verdict.level == "PROVED":
        return replace(reply, stage="equal" if request.task.reals else "stable")
    reply = replace(reply, stage="parses")
    try:
        with suppress(serial.FormatError, Unsupported), deadline(seconds):
            trace = plans.validated(message, goal.spec.signature, request.settings.device)
            if isinstance(trace, Trace) and reply.cacheable:
                for stage in stages.reached(reply.verdict, _without_paths(trace, goal, backend), goal, backend):
                    reply = replace(reply, stage=stage)
                check_deadline()
    except WorkerLost:
        raise
    except (OutOfTime, Exception):
        return replace(reply, cacheable=False)
    return reply


def check(request: GateRequest, sandboxed: Sandboxed, builds: Builds = BUILDS, goals: Goals | None = None) -> GateReply:
    """Raises only WorkerLost."""
    start, entry, domain, mode = time.monotonic(), request.task.entry or "", "", ""
    is_screened, message, suite = False, b"", None

    def run(job: object) -> bytes:
        return sandboxed(job, start + request.settings.timeout - time.monotonic())

    backend = replace(builds, stages=partial(compiling.sandboxed, run))
    try:
        with deadline(request.settings.timeout):
            goal = (goals or Goals()).of(request.task, request.settings.device, run)
            signature = goal.spec.signature
            mode = ", ".join(filter(None, (signature.promised, goal.mode)))
            domain = show(signature.domain) if signature.sizes else ""
            if request.answer is None:
                return GateReply(_on_the_task(goal))
            name = request.task.entry or (SOLUTION if goal.is_problem else None)
            answer, passing = request.answer, None
            if definition := definition_in(request.task):
                suite = answer_to(definition, answer)
                answer, name, passing = suite.code, suite.entry or name, suite.passing
            program = program_of(answer, WantedEntry(name, len(signature.parameters)))
            entry, is_screened = program.entry, True
            job = rollout.RolloutJob(program, request.task, signature, goal.is_problem, request.settings.device)
            job = replace(job, passing=passing)
            reply = judged(message := run(job), goal, request, backend, tf32=program.effects.tf32)
            if reply.verdict.result == "UNKNOWN":
                check_deadline()
            elif reply.verdict.result == "FAILED":
                reply = replace(reply, verdict=_with_all_missing(reply.verdict, program.missing))
            else:
                assumptions = (*reply.verdict.assumptions, *program.assumptions)
                reply = replace(reply, verdict=replace(reply.verdict, assumptions=assumptions), code=program.text())
    except UsageError as error:
        reply = undecided(str(error), blame="task")
    except Refused as refusal:
        reply = GateReply(refusal.verdict)
    except Unsupported as error:
        reply = GateReply(Verdict("UNKNOWN", reason=error.reason, location=error.location))
    except (OutOfTime, TimeoutError):
        reply = out_of_time(request.settings)
    except SandboxEnded as error:
        reply = undecided(str(error))
    except MemoryError:
        reply = undecided("checking it ran out of memory")
    except WorkerLost:
        raise
    except Exception as error:
        reply = undecided(f"internal error: {describe(error)}", blame="gate")
    reply = replace(reply, verdict=suite.reported(reply.verdict)) if suite else reply
    if request.task.graded and is_screened and not (reply.blame or stages.breaks_a_rule(reply.verdict)):
        reply = _graded(reply, message, goal, request, backend, start + request.settings.timeout - time.monotonic())
    sizes = domain and (reply.verdict.domain or domain)
    verdict = replace(reply.verdict, domain=", ".join(filter(None, (sizes, mode))))
    return replace(reply, verdict=verdict, entry=entry, seconds=time.monotonic() - start)


def _resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def checker(setup: SandboxSetup, channel: socket.socket) -> Iterator[Callable[[GateRequest, set[str]], object]]:
    """A worker's state: the function that answers the caller."""
    builds = Builds(confine=setup.assembler.restrict) if setup.assembler else BUILDS
    goals = Goals()

    def answer(request: GateRequest, accepted: set[str]) -> object:
        """A GateReply or a WorkerLost. Or else the gaps in this host's confinement, if one is not `accepted`."""
        if not accepted.issuperset(setup.confinement.gaps):
            return setup.confinement.gaps
        try:
            reply = check(request, sandboxes.run, builds, goals)
        except WorkerLost as error:
            return error
        return Last(reply) if _resident() > ceiling or reply.blame == "gate" else reply

    with closing(Sandboxes(setup, channel)) as sandboxes:
        limit_memory(_MEMORY)
        ceiling = _resident() + _MOST_GROWTH
        yield answer
