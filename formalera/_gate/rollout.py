"""What happens inside a sandbox: the rollout runs, and is traced. Nothing that it returns is trusted."""

from __future__ import annotations

import ast
import builtins
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from types import ModuleType
from typing import Any

import torch

from formalera import frontends
from formalera._calls import bind, by_name
from formalera._errors import UsageError, describe
from formalera._gate import allowed, tasks
from formalera._gate.messages import FILE, Refused, Task
from formalera._gate.source import Source, located
from formalera.domains.primitives import Location
from formalera.engine import serial
from formalera.engine.errors import Unsupported
from formalera.engine.plan import Compute, Halt, Plan, Trace
from formalera.engine.signature import Signature
from formalera.frontends.device import stand_in_device
from formalera.frontends.recording import ACTIVE, refuse
from formalera.frontends.tracing import origin_of

_MODULE, _GUARD = "rollout", "__own__"
_KEEPS_STATE = "so a later call may do something else"


@dataclass(frozen=True, slots=True)
class Request:
    source: Source
    entry: str
    task: Task
    signature: Signature
    is_problem: bool
    device: str


class _Patching(BaseException):
    """Not an Exception, which the rollout could catch by name."""


class _GuardStores(ast.NodeTransformer):
    """Turns `a.b = c` into `__own__(a).b = c`. The text alone does not say what `a` is."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            guard = ast.copy_location(ast.Name(_GUARD, ast.Load()), node)
            node.value = ast.copy_location(ast.Call(guard, [node.value], []), node)
        return node


def _own(value: Any) -> Any:
    made_here = getattr(value, "__module__", None) == _MODULE and type(value).__module__ in (_MODULE, "builtins")
    if made_here or isinstance(value, torch.Tensor | torch.nn.Module | torch.autograd.function.FunctionCtx):
        return value
    message = f"changing an attribute of `{getattr(value, '__name__', type(value).__name__)}` is not allowed"
    if ACTIVE.get():
        refuse(message, "contract")
    raise _Patching(message)


def _load(source: Source) -> ModuleType:
    lines = [line + "\n" for line in source.text.split("\n")]
    linecache.cache[FILE] = len(source.text), None, lines, FILE  # Triton reads a kernel's text from here.
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    names = {name: value for name, value in vars(builtins).items() if name in allowed.BUILTINS}
    names.update({"__import__": __import__, "__build_class__": builtins.__build_class__, _GUARD: _own})
    vars(module).update(__file__=FILE, __builtins__=names)
    # The tree came by pickle, so it is ours to change.
    exec(compile(_GuardStores().visit(source.tree), FILE, "exec", dont_inherit=True), vars(module))
    return module


def _function(request: Request) -> Callable[..., Any]:
    """The entry, taking the signature's parameters by position."""
    problem = tasks.problem_of(request.task, request.device) if request.is_problem else None
    with stand_in_device(request.device):
        module = _load(request.source)
    try:
        found: Any = reduce(getattr, request.entry.split("."), module)
    except AttributeError:
        raise Refused(f"does not define `{request.entry}`") from None
    if problem and isinstance(found, type):
        return problem.solution(found)
    if not callable(found) or isinstance(found, type) or type(found).__module__.startswith("triton."):
        raise Refused(f"`{request.entry}` must be a Python function that launches the kernel")
    signature = request.signature
    # A reference's parameters go by name if the rollout has those names, and otherwise by position, as a spec's do.
    for by_position in (0,) * (request.task.spec is None) + (len(signature.parameters),):
        try:
            call = bind(found, signature, by_position, ())
        except UsageError:
            continue
        return by_name(call.positional(found), call.signature, signature)
    names = ", ".join(parameter.name for parameter in signature.parameters)
    raise Refused(f"`{request.entry}` cannot be called with ({names})")


def _place(error: BaseException, source: Source) -> Location | None:
    found = origin_of(error)
    return located(source.text, found.line) if found and found.file == FILE else None


def _raised_by_rollout(error: BaseException) -> bool:
    """A library may raise only because there is no GPU here."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    return isinstance(error, SyntaxError) or bool(frames and frames.tb_frame.f_code.co_filename == FILE)


def _lean(plan: Plan) -> Plan:
    """Without what the worker would not believe."""
    steps = (replace(s, sources=(), indices=(), formula=None) if isinstance(s, Compute) else s for s in plan.steps)
    halt = plan.halt
    if halt and halt.message.endswith(_KEEPS_STATE):
        halt = replace(halt, kind="contract", message=f"keeps state: {halt.message}")
    if halt and halt.message.startswith("raises MemoryError"):
        halt = replace(halt, kind="unsupported", message="ran out of memory")
    return replace(plan, steps=tuple(steps), paths=(), halt=halt)


def _traced(request: Request) -> Trace | Halt:
    try:
        function = _function(request)
    except Refused as error:
        return Halt("contract", str(error), None)
    except Unsupported as error:
        return Halt("unsupported", error.reason, error.location)
    except _Patching as error:
        return Halt("contract", str(error), _place(error, request.source))
    except (Exception, SystemExit) as error:
        certain = _raised_by_rollout(error) and not isinstance(error, MemoryError)
        message = f"raises {describe(error)[:300]} as it is loaded"
        return Halt("contract" if certain else "unsupported", message, _place(error, request.source))
    try:
        trace = frontends.trace(function, request.signature, False, request.device)
    except Exception as error:
        return Halt("unsupported", f"could not be traced ({describe(error)[:300]})", None)
    return Trace(tuple(map(_lean, trace.plans)))


def run(request: Request) -> str:
    return serial.dumps(_traced(request))
