"""Calls a host function on stand-in tensors, and returns what it does as Plans."""

from __future__ import annotations

import contextvars
import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from formalera.domains.dtypes import BF16
from formalera.domains.primitives import Location
from formalera.domains.terms import Term, const, substitute, var
from formalera.engine.plan import Function, Halt, Kernel, Plan, Trace
from formalera.engine.signature import Signature, Tensor, Value
from formalera.frontends.host import crosscheck, gradients
from formalera.frontends.host.regions import cover
from formalera.frontends.host.results import returned
from formalera.frontends.launching.compiling import RELEASE
from formalera.frontends.launching.launches import Launches
from formalera.frontends.standins import interpreted
from formalera.frontends.standins.device import ASKED_AT_IMPORT, CALL_PATCHES, current, stand_in_device
from formalera.frontends.standins.guards import GUARDS, Guards
from formalera.frontends.standins.memory import Memory, Storage, stand_in, storage_of
from formalera.frontends.standins.patching import patched
from formalera.frontends.standins.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.readings import MOST_PATHS, UNREAD, Readings
from formalera.frontends.standins.recording import ACTIVE, Halted, Recording, is_users, line_at, refuse
from formalera.frontends.standins.state import State
from formalera.frontends.standins.symbolic import number_for
from formalera.frontends.torch_ops.operations import AsCuda, Writes

ONE_AT_A_TIME = threading.RLock()  # The patches are seen by every thread.


def trace(
    function: Callable[..., Any], signature: Signature, backward: bool = False, device: str = DEFAULT_DEVICE
) -> Trace:
    """Plans that say what `function` does, region by region, over the signature's domain.

    With `backward` they go on through the backward pass, and the inputs' gradients are further outputs.
    """
    with ONE_AT_A_TIME, stand_in_device(device), interpreted.as_compiled(), uncompiled(), _no_gc_callbacks():
        return cover(signature, _Tracer(function, signature, backward).plan)


def uncompiled() -> AbstractContextManager[Any]:
    """Makes `torch.compile` run the function as written."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def _no_gc_callbacks() -> Iterator[None]:
    """One would run in the middle of the call, and the globals that it changes would pass for the call's own."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    try:
        yield
    finally:
        gc.callbacks[:0] = callbacks


class _Tracer:
    def __init__(self, function: Callable[..., Any], signature: Signature, backward: bool) -> None:
        self._function, self._signature, self._backward = function, signature, backward
        self._compiled: dict[int, tuple[Any, Kernel]] = {}

    def plan(self, guards: Guards, most_steps: int) -> Plan:
        def attempt(readings: Readings | None) -> Plan:
            # In a context of its own, so that what it sets (Triton's allocator, say) does not outlive it.
            return contextvars.copy_context().run(self._plan, guards, most_steps, readings)

        plan = attempt(None)
        if not (plan.halt and plan.halt.message.startswith(UNREAD)):
            return plan
        paths: list[Plan] = []
        scripts: list[tuple[bool, ...]] = [()]
        while scripts and len(paths) < MOST_PATHS:
            path = attempt(readings := Readings(scripts.pop()))
            if path.halt and path.halt.kind == "unsupported":
                return replace(plan, halt=path.halt)
            paths.append(replace(path, region=readings.bounds))
            scripts += readings.alternatives()
        return plan if scripts else replace(plan, paths=tuple(paths))

    def _plan(self, guards: Guards, most_steps: int, readings: Readings | None) -> Plan:
        """The first call gives the Plan. A second looks for state, and one with plain sizes for a gap in our model."""
        GUARDS.set(guards)
        call, inputs = partial(self._call, guards, most_steps), self._inputs(guards.sizes)
        plan, raised = call(*inputs, readings)
        if plan.halt and not raised:
            return plan
        state = State()  # The first call may fill a cache. Every later one must leave things as they are.
        if not raised and not crosscheck.repeats(plan, call(*inputs, readings and Readings(readings.script), state)[0]):
            message = "keeps state: a second call on the same tensors does something else"
            return replace(plan, outputs=(), halt=Halt("contract", message, self._definition()))
        for change in state.changes():
            reason = f"{change}, so a later call may do something else"
            return replace(plan, outputs=(), halt=Halt("unsupported", reason, self._definition()))
        constants = {size: const(value) for size, value in guards.example.items()}
        GUARDS.set(replace(guards, conditions={}, pinned=set()))  # The Plan does not rest on this call.
        plain, _ = call(*self._inputs(constants), readings and Readings(readings.script, plain=True))
        if raised and plain.halt and plain.halt.kind == "contract":
            return replace(plan, halt=plain.halt)
        if not raised and crosscheck.agree_at(guards.values, plan, plain):
            return plan
        message = "behaves differently when its sizes are symbolic, or keeps state"
        if plan.halt:
            return replace(plan, halt=Halt("unsupported", f"{message}: it {plan.halt.message}", plan.halt.location))
        return replace(plan, outputs=(), halt=Halt("unsupported", message, self._definition()))

    def _inputs(self, sizes: Mapping[Term, Term]) -> tuple[list[Any], list[Storage]]:
        arguments, storages = [], []
        for p in self._signature.parameters:
            if isinstance(p, Value):
                arguments.append(number_for(substitute(p.value, sizes)) if isinstance(p.value, Term) else p.value)
            else:
                arguments.append(stand_in(p, sizes))
                storages.append(storage_of(arguments[-1], p))
        return arguments, storages

    def _call(
        self,
        guards: Guards,
        most_steps: int,
        arguments: Sequence[Any],
        inputs: Sequence[Storage],
        readings: Readings | None,
        state: State | None = None,
    ) -> tuple[Plan, bool]:
        """The Plan of one call, and whether its Halt is an exception that the function let out."""
        recording = Recording(sys._getframe(), most_steps)
        memory, substitutions = Memory(recording, inputs), Substitutions(recording, state)
        launches = Launches(recording, memory, substitutions)
        outputs, raised = [], False
        token = ACTIVE.set(recording)
        try:
            with ExitStack() as stack:
                if interpreted.left_patched():
                    refuse("Triton's interpreter has run in this process and left `tl` patched; verify in another one")
                if self._backward:
                    stack.enter_context(gradients.enabled())
                leaves = gradients.attach(arguments) if self._backward else []
                stack.enter_context(patched([*CALL_PATCHES, *launches.patches()]))
                stack.enter_context(Writes(recording, memory))
                stack.enter_context(AsCuda(recording, memory, readings))
                stack.enter_context(substitutions.installed())
                results = [*returned(self._function(*arguments))]
                if self._backward:
                    results += gradients.backward(results, leaves, recording, memory, self._definition())
            outputs = [*map(memory.view, results)]
            recording.halt = recording.halt or recording.doubt
            self._check_globals(recording, launches)
        except Halted:
            pass
        except (Exception, SystemExit) as error:
            raised = recording.halt is None
            text = " ".join(str(error).split())[:300]
            recording.note("contract", f"raises {type(error).__name__}{': ' if text else ''}{text}", origin_of(error))
        finally:
            ACTIVE.reset(token)
        _check_imports(recording)
        halt = recording.halt
        if halt and (halt.location is None or not halt.location.line):
            halt = replace(halt, location=self._definition())
        plan = Plan(
            region=self._signature.domain,
            example={size.data: value for size, value in guards.example.items()},
            buffers=memory.allocated,
            kernels=launches.capture.kernels,
            steps=tuple(recording.steps),
            outputs=() if halt else tuple(outputs),
            halt=halt,
            triton=RELEASE,
            assumptions=tuple(sorted(recording.assumptions)),
            observed=tuple(recording.observed),
            given=frozenset(recording.given),
            starts=recording.starts,
            kept=frozenset(recording.kept),
        )
        return plan, raised

    def _check_globals(self, recording: Recording, launches: Launches) -> None:
        """Triton compiles a kernel once, and refuses to launch it after a global has changed."""
        for key, kernel in launches.capture.kernels.items():
            function = launches.capture.functions[key]
            _, first = self._compiled.setdefault(id(function), (function, kernel))
            if _constants(first) != _constants(kernel):
                message = f"keeps state: the source or a global of `{kernel.name}` changes between calls"
                recording.note("contract", message, line_at(kernel.file, kernel.line))

    def _definition(self) -> Location | None:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return line_at(code.co_filename, code.co_firstlineno) if code else None


def _check_imports(recording: Recording) -> None:
    for package in sorted(recording.packages & ASKED_AT_IMPORT.keys()):
        recording.assumptions.add(current().assumption)
        if ASKED_AT_IMPORT[package] != {current()}:
            reason = "the code asked about another device when it was imported; use a process for each device"
            recording.halt = Halt("unsupported", reason, None)


def _constants(kernel: Kernel) -> str:
    return repr((kernel.source, [value for value in kernel.globals.values() if not isinstance(value, Function)]))


def origin_of(error: BaseException) -> Location | None:
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_globals)]
    return line_at(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None


def warm_up() -> None:
    """Pays for the imports and tables that torch and Triton leave to first use."""

    @triton.jit  # type: ignore[untyped-decorator]
    def total(source, target, width: tl.constexpr):  # type: ignore[no-untyped-def]
        tl.store(target, tl.sum(tl.load(source + tl.arange(0, width))))

    def host(x: torch.Tensor) -> torch.Tensor:
        y = torch.zeros(1, dtype=x.dtype, device=x.device)
        total[(1,)](x.view(-1), y, 2)
        return y

    rows = var("rows")
    trace(host, Signature((Tensor("x", BF16, (rows, const(2))),), (rows,), (rows >= 1) & (rows <= 2)))
