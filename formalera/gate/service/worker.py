"""A worker's life: it rules on one order after another, and never runs a rollout's code or a reference's."""

from __future__ import annotations

import ast
import os
import pickle
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from formalera.api.references import unless_failed, warned
from formalera.domains.core.budget import OutOfTime, check_deadline, deadline
from formalera.domains.terms import TRUE, const, substitute
from formalera.domains.terms.printing import show
from formalera.engine import judge
from formalera.engine.ir import serial
from formalera.engine.ir.compiler import Backend
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt, Trace
from formalera.engine.ir.verdict import Verdict
from formalera.frontends.backend.builds import BUILDS, Builds
from formalera.gate.messages import GateReply, GateRequest, Refused, WorkerLost, out_of_time, undecided
from formalera.gate.sandbox import compiling, references, rollout
from formalera.gate.sandbox.confinement import limit_memory
from formalera.gate.sandbox.decoding import plans
from formalera.gate.sandbox.processes import Ended, Sandboxes, SandboxSetup
from formalera.gate.sandbox.tasks import Goal
from formalera.gate.screen import answers
from formalera.gate.screen.entries import SOLUTION, Wanted
from formalera.gate.screen.names import screen
from formalera.gate.screen.trimming import trimmed
from formalera.runtime import wire
from formalera.runtime.errors import UsageError, describe

_MEMORY = 6 << 30  # Bytes of address space, beyond what is inherited.
_MOST_GROWTH = 256 << 10  # KiB. The verifier's caches grow, so a worker makes way for a fresh one.

Sandboxed = Callable[[object, float], bytes]  # Runs a request of `jobs`, within so many seconds.


def judged(message: bytes, goal: Goal, order: GateRequest, backend: Backend | None = None) -> GateReply:
    """The verdict, from what a sandbox sent and nothing else."""
    signature = goal.spec.signature
    try:
        trace = plans.validated(message, signature, order.settings.device)
    except serial.FormatError as error:
        return GateReply(Verdict("UNKNOWN", reason=f"its trace is not accepted: {error}"))
    if isinstance(trace, Halt):
        if trace.kind == "contract":
            raise Refused(trace.message, trace.location)
        raise Unsupported(trace.message, trace.location)
    if gap := goal.unsupported:
        return GateReply(
            unless_failed(judge.judge(trace, signature, None, backend, sweep=False), gap.message, gap.location)
        )
    verdict = judge.judge(
        trace, signature, goal.spec, backend, sweep=False
    )  # Sweeps would triple the cost of a failure.
    if verdict.result != "PASSED":
        return GateReply(verdict)
    for halt in filter(None, (plan.halt for plan in trace.plans)):
        raise Unsupported(halt.message, halt.location)
    verdict = verdict if goal.whole else replace(verdict, level="BOUNDED")
    return GateReply(warned(verdict, goal.spec) if goal.is_problem else verdict, timed=_to_time(trace, goal, order))


def _to_time(trace: Trace, goal: Goal, order: GateRequest) -> str | None:
    if order.task.time_at is None:
        return None
    signature, sizes = goal.spec.signature, dict(order.task.time_at)
    point = {size: const(sizes[size.data]) for size in signature.sizes}
    there = [plan for plan in trace.plans if substitute(plan.region, point) is TRUE]
    return serial.dumps((there[0], signature, sizes)) if there else None


def rule(order: GateRequest, sandboxed: Sandboxed, builds: Builds = BUILDS) -> GateReply:
    """Raises only WorkerLost."""
    start, entry, domain, mode = time.monotonic(), order.task.entry or "", "", ""

    def run(request: object) -> bytes:
        return sandboxed(request, start + order.settings.timeout - time.monotonic())

    try:
        with deadline(order.settings.timeout):
            goal = references.goal_for(order.task, order.settings.device, run)
            signature, mode = goal.spec.signature, goal.mode
            domain = show(signature.domain) if signature.sizes else ""
            wanted = Wanted(order.task.entry or (SOLUTION if goal.is_problem else None), len(signature.parameters))
            code, entry = trimmed(answers.read(order.answer, wanted), wanted)
            screen(code)
            request = rollout.RolloutJob(code, entry, order.task, signature, goal.is_problem, order.settings.device)
            ruling = judged(run(request), goal, order, replace(builds, stages=partial(compiling.sandboxed, run)))
            if ruling.verdict.result == "UNKNOWN":
                check_deadline()
            elif ruling.verdict.result == "PASSED":
                ruling = replace(ruling, code=ast.unparse(code.tree) + "\n")
    except UsageError as error:
        ruling = undecided(str(error), blame="task")
    except Refused as refusal:
        ruling = GateReply(refusal.verdict)
    except Unsupported as error:
        ruling = GateReply(Verdict("UNKNOWN", reason=error.reason, location=error.location))
    except (OutOfTime, TimeoutError):
        ruling = out_of_time(order.settings)
    except Ended as error:
        ruling = undecided(str(error))
    except MemoryError:
        ruling = undecided("checking it ran out of memory")
    except WorkerLost:
        raise
    except Exception as error:
        ruling = undecided(f"internal error: {describe(error)}", blame="gate")
    verdict = replace(
        ruling.verdict, domain=", ".join(filter(None, (domain and (ruling.verdict.domain or domain), mode)))
    )
    return replace(ruling, verdict=verdict, entry=entry, seconds=time.monotonic() - start)


def _resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(channel: socket.socket, recipe: SandboxSetup) -> None:
    """Each reply is a GateReply or a WorkerLost, and whether it is this worker's last."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sandboxes = Sandboxes(recipe, channel)
    builds = Builds(confine=recipe.assembler.restrict) if recipe.assembler else BUILDS
    limit_memory(_MEMORY)
    wire.send(channel, b"%d" % os.getpid())
    ceiling, last = _resident() + _MOST_GROWTH, False
    try:
        while not last:
            order: GateRequest = pickle.loads(wire.receive(channel))
            reply: GateReply | WorkerLost
            try:
                reply = rule(order, sandboxes.run, builds)
            except WorkerLost as lost:
                reply = lost
            last = _resident() > ceiling or (isinstance(reply, GateReply) and reply.blame == "gate")
            wire.send(channel, pickle.dumps((reply, last)))
    finally:
        sandboxes.close()
