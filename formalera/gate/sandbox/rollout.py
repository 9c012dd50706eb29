"""What happens inside a sandbox: the rollout runs, and is traced. Nothing that it returns is trusted."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from types import CodeType, ModuleType
from typing import Any, Literal

import torch

from formalera import frontends
from formalera.domains.core.primitives import Location
from formalera.engine.ir import serial
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Compute, Halt, Plan, Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Code
from formalera.frontends.host.histories import GOES_ON
from formalera.frontends.kernelbench import harness
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.questions import Question, ask
from formalera.frontends.standins.base.recording import Halted, origin_of
from formalera.frontends.standins.environment.device import stand_in_device
from formalera.frontends.standins.environment.state import watch_attributes
from formalera.gate.messages import FILE, MODULE, Refused, RolloutTask
from formalera.gate.sandbox import libraries, tasks
from formalera.gate.sandbox.steady import is_steady
from formalera.gate.screen.allowed import SCRIPT_ADVICE
from formalera.gate.screen.program import RolloutProgram
from formalera.gate.screen.runtime_checks import Instrument, NoRandomTensors, RuntimeChecks, raised_by_rollout
from formalera.gate.screen.source import RolloutSource, located
from formalera.runtime.errors import UsageError, describe
from formalera.targets.calls import bind, by_name
from formalera.targets.suites.definitions import Passing

_TRAINING = Question("the module's training mode", (True, False))


@dataclass(frozen=True, slots=True)
class RolloutJob:
    program: RolloutProgram
    task: RolloutTask
    signature: Signature
    is_problem: bool
    device: str
    passing: Passing | None = None  # If the task is a benchmark suite's.


def _load(program: RolloutProgram, code: CodeType, checks: RuntimeChecks) -> ModuleType:
    source = program.source
    lines = [line + "\n" for line in source.text.split("\n")]
    linecache.cache[FILE] = len(source.text), None, lines, FILE  # Triton reads a kernel's text from here.
    module = sys.modules[MODULE] = ModuleType(MODULE)
    vars(module).update(__file__=FILE, __builtins__=checks.builtins())
    with NoRandomTensors(checks):
        exec(code, vars(module))
    for name in sorted(program.exposed.keys() & vars(module).keys()):
        if not is_steady(vars(module)[name], is_looked_into=program.exposed[name]):
            raise Unsupported(f"the code that runs on import may change `{name}`; {SCRIPT_ADVICE}")
    return module


def _instance(found: Any, request: RolloutJob, checks: RuntimeChecks) -> Callable[..., Any]:
    """A module as a function, in whichever mode its caller has put it."""
    name = request.program.entry
    if isinstance(found, type):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise Refused(f"`{name}` cannot be made with no arguments: {error}") from None
        with stand_in_device(request.device), NoRandomTensors(checks):
            found = found()
    if len(harness.moves(found)) > 1 or not harness.has_plain_mode(found, found.training):
        raise Unsupported(f"`{name}` may change as it is moved to the GPU or put in a mode")

    def call(*values: Any, **named: Any) -> Any:
        for part in found.modules():
            watch_attributes(part)
        training = ask(_TRAINING)
        with patched((vars(part), "training", training) for part in found.modules()):
            return found(*values, **named)

    call.__wrapped__ = found.forward  # type: ignore[attr-defined]
    return call


def _function(request: RolloutJob, code: CodeType, checks: RuntimeChecks) -> Callable[..., Any]:
    """The entry, taking the signature's parameters by position."""
    entry = request.program.entry
    problem = tasks.problem_of(request.task, request.device) if request.is_problem else None
    with stand_in_device(request.device):
        module = _load(request.program, code, checks)
    try:
        found: Any = reduce(getattr, entry.split("."), module)
    except AttributeError:
        raise Refused(f"does not define `{entry}`") from None

    def build(*arguments: Any) -> Any:
        try:
            inspect.signature(found).bind(*arguments)
        except TypeError as error:
            raise Refused(f"`{entry}` cannot be made from the problem's `get_init_inputs()`: {error}") from None
        return found(*arguments)

    if problem and isinstance(found, type) and issubclass(found, torch.nn.Module):
        build.__wrapped__ = found  # type: ignore[attr-defined]
        return problem.solution(build)
    if problem and request.task.entry is None:
        raise Refused(f"`{entry}` must be a subclass of torch.nn.Module")
    if issubclass(found if isinstance(found, type) else type(found), torch.nn.Module):
        found = _instance(found, request, checks)
    if not callable(found) or isinstance(found, type) or type(found).__module__.startswith("triton."):
        raise Refused(f"`{entry}` must be a Python function that launches the kernel")
    signature = request.signature
    if request.passing:
        return frontends.as_called(found, signature.parameters, *request.passing)
    # A reference's parameters go by name if the rollout has those names, and otherwise by position, as a spec's do.
    for by_position in (0,) * (request.task.spec is None) + (len(signature.parameters),):
        try:
            call = bind(found, signature, by_position, ())
        except UsageError:
            continue
        return by_name(call.positional(found), call.signature, signature)
    names = ", ".join(parameter.name for parameter in signature.parameters)
    raise Refused(f"`{entry}` cannot be called with ({names})")


def _place(error: BaseException, source: RolloutSource) -> Location | None:
    found = origin_of(error)
    return located(source.text, found.line) if found and found.file == FILE else None


def _without_claims(plan: Plan) -> Plan:
    """Drops the formulas, which the worker works out itself, and the paths that it could not prove to be taken."""
    steps = (replace(s, sources=(), indices=(), formula=None) if isinstance(s, Compute) else s for s in plan.steps)
    halt = plan.halt
    if halt and GOES_ON in halt.message:
        halt = replace(halt, kind="contract", message=f"keeps state: {halt.message}", code=Code.KEEPS_STATE)
    if halt and halt.message.startswith("raises MemoryError"):
        halt = replace(halt, kind="unsupported", message="ran out of memory")
    paths = (path for path in plan.paths if all(seen.answer is not None for seen in path.observed))
    return replace(plan, steps=tuple(steps), paths=tuple(map(_without_claims, paths)), halt=halt)


def _trace(function: Callable[..., Any], request: RolloutJob, code: CodeType) -> Trace:
    def reload() -> Callable[..., Any]:
        with suppress(Exception, SystemExit, Halted), libraries.checked(checks := RuntimeChecks()):
            loaded = _function(request, code, checks)
            if checks.halt is None:
                return loaded
        raise Unsupported("it cannot be loaded")

    # A forward pass is run without gradients. State that goes on changing is refused, so no later call is tried.
    with torch.no_grad():
        trace = frontends.trace(function, request.signature, False, request.device, reload=reload, most_calls=0)
    return replace(trace, plans=tuple(map(_without_claims, trace.plans)))


def _traced(request: RolloutJob, checks: RuntimeChecks) -> Trace | Halt:
    program = request.program
    try:
        # The tree came by pickle, so it is ours to change.
        code = compile(Instrument(program.counters).visit(program.source.tree), FILE, "exec", dont_inherit=True)
        function = _function(request, code, checks)
    except Refused as error:
        return checks.halt or Halt("contract", str(error), None)
    except Unsupported as error:
        return checks.halt or Halt("unsupported", error.reason, error.location)
    except (Exception, SystemExit, Halted) as error:
        certain = raised_by_rollout(error) and not isinstance(error, MemoryError)
        message = f"raises {describe(error)[:200]} as it is loaded"
        advice = f"; {SCRIPT_ADVICE}" if "CUDA" in message else ""
        kind: Literal["contract", "unsupported"] = "contract" if certain else "unsupported"
        return checks.halt or Halt(kind, message + advice, _place(error, program.source))
    try:
        return checks.halt or _trace(function, request, code)
    except Exception as error:
        return Halt("unsupported", f"could not be traced ({describe(error)[:300]})", None)


def run(request: RolloutJob) -> str:
    with libraries.checked(checks := RuntimeChecks()):
        return serial.dumps(_traced(request, checks))
