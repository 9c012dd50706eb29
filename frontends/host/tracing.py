"""Calls a host function on stand-in tensors, and returns what it does as Plans."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from formalera.domains.core.budget import OutOfWork, spend_tracing, tracing_budget
from formalera.domains.core.context import scoped
from formalera.domains.core.dtypes import BF16
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, Term, const, var
from formalera.engine.ir.operators import DROPOUT, RESEEDS
from formalera.engine.ir.plan import Compute, Halt, Kernel, Plan, Trace
from formalera.engine.ir.signature import Buffer, Scalar, Signature
from formalera.engine.ir.verdict import Code
from formalera.frontends.host import crosscheck, gradients
from formalera.frontends.host.answering import FirstCallAnswers, merged, reloaded, with_every_answer
from formalera.frontends.host.histories import History, OtherCalls, after_any_calls
from formalera.frontends.host.placements import PlacementUse, Repeat, with_every_placement
from formalera.frontends.host.regions import cover
from formalera.frontends.host.results import returned
from formalera.frontends.launches.compiling import RELEASE
from formalera.frontends.launches.launches import LaunchRecorder
from formalera.frontends.pytorch.steps.operations import AsCuda, Writes
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE, current_gpu
from formalera.frontends.standins.base.questions import ANSWERS, Answers, current_answers, unnoted
from formalera.frontends.standins.base.recording import ACTIVE, Halted, Recording, line_at, one_line, origin_of, refuse
from formalera.frontends.standins.environment import autograd, interpreted
from formalera.frontends.standins.environment.device import CALL_PATCHES, check_imports, stand_in_device
from formalera.frontends.standins.environment.state import WATCHING
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.sizes.guards import GUARDS, Guards
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.frontends.standins.tensors.memory import DeviceMemory, Storage, scalar_for, stand_in, storage_of
from formalera.frontends.standins.tensors.placement import QUERIES, LayoutQueries
from formalera.frontends.standins.tensors.readings import UNMEASURED, UNREAD, Readings

ONE_AT_A_TIME = threading.RLock()  # The patches are seen by every thread.
_CALL_COST = 10  # Of one traced call without its launches, in steps of the budget.


def trace(
    function: Callable[..., Any],
    signature: Signature,
    backward: bool = False,
    device: str = DEFAULT_DEVICE,
    *,
    reload: Callable[[], Callable[..., Any]] | None = None,
    most_calls: int = LIMITS.later_calls,
) -> Trace:
    """Plans that say what `function` does, region by region, over the signature's domain.

    With `backward` they go on through the backward pass, and the inputs' gradients are further outputs. `reload`
    gives the function anew, for other answers to what was asked as it was loaded. State that goes on changing is
    followed for `most_calls`.
    """

    first_answers = FirstCallAnswers()

    def traces_with(answers: Answers) -> Iterable[Trace]:
        loaded = reloaded(function, reload, answers)
        if isinstance(loaded, Halt):
            return [cover(signature, lambda guards, _: Plan(signature.domain, guards.named, halt=loaded))]
        before = first_answers.before(answers)
        usual, later = History(loaded), list[Trace]()

        def over(usage: PlacementUse) -> Trace:
            history, other = usual if usage.signature is signature else History(loaded), None
            tracer = partial(_HostTracer, loaded, backward, before, history)
            if history is not usual:
                other = OtherCalls(tracer(PlacementUse(signature)), signature, usual.starts, usual.left, later)
            traces = [*after_any_calls(tracer(usage), usage.signature, most_calls, other)]
            if history is usual:
                first_answers.offer(answers, history.left)
            return merged(traces, usage.signature.domain)

        return [with_every_placement(signature, over), *later]

    try:
        with isolated(device), interpreted.as_compiled(), tracing_budget():
            return merged(with_every_answer(traces_with), signature.domain)
    except OutOfWork as error:
        halt = Halt("unsupported", error.reason, error.location)
        return cover(signature, lambda guards, _: Plan(signature.domain, guards.named, halt=halt))


@contextmanager
def single_calls(
    function: Callable[..., Any], signature: Signature, device: str
) -> Iterator[Callable[[Guards, int], Plan]]:
    """For code that is trusted to keep no state and to ask nothing: traces one call at some sizes."""
    with isolated(device), torch.no_grad():
        history = History(_stateless)
        history.context.run(WATCHING.set, None)
        yield _HostTracer(function, False, None, history, PlacementUse(signature)).once


def _stateless() -> None:
    """What is watched in place of a function that is trusted. Watching a network takes as long as tracing it."""


@contextmanager
def isolated(device: str) -> Iterator[None]:
    """Where a user's function is traced: alone, on the stand-in device, and as written despite `torch.compile`."""
    with ONE_AT_A_TIME, stand_in_device(device), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A callback would run in the middle of the call, and the globals that it changes would pass for the call's own.
        callbacks, gc.callbacks[:] = gc.callbacks[:], []
        try:
            yield
        finally:
            gc.callbacks[:0] = callbacks


@dataclass(eq=False)
class _HostTracer:
    function: Callable[..., Any]
    backward: bool
    before: Answers | None  # Those of a call that comes before the traced ones.
    history: History
    usage: PlacementUse
    compiled: dict[int, tuple[Any, Kernel]] = field(default_factory=dict)  # Each kernel as it was first launched.
    routes: list[Hashable] = field(default_factory=list)  # Of the calls at this region. Empty for one that is too long.
    steady: set[Hashable] = field(default_factory=set)  # Routes that all three calls took, each with the calls before.

    def start(self, guards: Guards) -> None:
        def earlier_call() -> None:
            with scoped(ANSWERS, self.before):
                self._once(guards, LIMITS.plan_steps)

        self.history.restart()
        if self.before:
            self.history.context.run(earlier_call)

    def plan(self, guards: Guards, most_steps: int) -> Plan:
        def attempt(readings: Readings | None) -> Plan:
            return self.history.context.run(self._examined, guards, most_steps, readings)

        plan = attempt(None)
        if not (plan.halt and plan.halt.message.startswith((UNREAD, UNMEASURED))):
            return plan
        paths: list[Plan] = []
        scripts: list[tuple[bool, ...]] = [()]
        while scripts and len(paths) < LIMITS.value_paths:
            path = attempt(readings := Readings(scripts.pop()))
            if path.halt and path.halt.kind == "unsupported":
                return replace(plan, halt=path.halt)
            paths.append(replace(path, region=readings.bounds))
            scripts += readings.alternatives()
        return plan if scripts else replace(plan, paths=tuple(paths))

    def once(self, guards: Guards, most_steps: int) -> Plan:
        return self.history.context.run(self._once, guards, most_steps)

    def _once(self, guards: Guards, most_steps: int) -> Plan:
        self.routes.clear()
        GUARDS.set(guards)
        return self._call(guards, most_steps, *self._inputs(guards.sizes), None)[0]

    def _settle(self, plan: Plan, arguments: Sequence[Any], again: Callable[[], Plan]) -> bool:
        """The first few calls may fill a cache. False if the second does something else."""
        history = self.history
        kept = [vars(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        history.state.hold(kept, "changes an argument's attributes on every call")
        try:
            for number in range(LIMITS.settling_calls):
                repeats = crosscheck.repeats(plan, again())
                if (repeats and not history.has_changed) or (not repeats and not number):
                    return repeats
                if not repeats:
                    break
        finally:
            history.state.release(kept)
        history.never_settles = True
        return True

    def _examined(self, guards: Guards, most_steps: int, readings: Readings | None) -> Plan:
        def again(probing: Guards, arguments: list[Any], inputs: list[Storage]) -> Repeat:
            def call() -> Plan:
                return self._call(probing, most_steps, arguments, inputs, readings and readings.again())[0]

            has_filled = is_first and history.earlier and history.can_restart and not history.never_settles
            plan = history.as_first(call) if has_filled else call()
            return plan, [vars(number)["node"].term for number in history.state.numbers()]

        history, is_first = self.history, not self.history.earlier
        with scoped(QUERIES, asked := LayoutQueries()):
            plan = self._plan(guards, most_steps, readings)
        read = readings.bounds if readings else TRUE
        if not plan.halt or (readings and plan.halt.kind == "contract"):  # A path that raises may yet be safe.
            self.usage.examine(plan, guards, read, asked, partial(self._inputs, guards.sizes), again)
        self.usage.note_dependence(plan, guards, read)
        return plan

    def _plan(self, guards: Guards, most_steps: int, readings: Readings | None) -> Plan:
        """The first call gives the Plan. A second looks for state, and one with plain sizes for a gap in our model.

        Those two are spared where the first runs the very instructions that all three ran at another region,
        and leaves the state as they found it.
        """
        GUARDS.set(guards)
        call, inputs = partial(self._call, guards, most_steps), self._inputs(guards.sizes)
        attributes, earlier, self.routes = _attributes(inputs[0]), self.history.earlier, []
        plan, raised = call(*inputs, readings)
        keeps_nothing = not (raised or self.history.has_changed) and _attributes(inputs[0]) == attributes
        if (plan.halt and not raised) or (keeps_nothing and (self.routes[0], repr(earlier)) in self.steady):
            return plan
        if not raised and not self._settle(plan, inputs[0], lambda: call(*inputs, readings and readings.again())[0]):
            message = "keeps state: a second call on the same tensors does something else"
            return replace(plan, outputs=(), halt=Halt("contract", message, self._definition(), Code.KEEPS_STATE))
        if self.history.never_settles:  # It cannot pass, and another call would not compare.
            return plan
        constants = {size: const(value) for size, value in guards.example.items()}
        GUARDS.set(replace(guards, conditions={}, pinned=set()))  # The Plan does not rest on this call.
        fresh = [self._inputs(constants)]  # They are kept, so that none has the id of another.
        with unnoted():
            plain, _ = call(*fresh[0], readings and readings.again(plain=True))
            if self.history.has_changed:  # Once may be for the plain sizes. Twice is for every new tensor.
                fresh.append(self._inputs(constants))
                call(*fresh[1], readings and readings.again(plain=True))
                self.history.never_settles = self.history.has_changed
        if raised and plain.halt and plain.halt.kind == "contract":
            return replace(plan, halt=plain.halt)
        if not raised and crosscheck.agree_at(guards.values, plan, plain):
            if keeps_nothing and self.history.earlier is earlier and len({*self.routes}) == 1 and self.routes[0]:
                self.steady.add((self.routes[0], repr(earlier)))
            return plan
        message = "behaves differently when its sizes are symbolic, or keeps state"
        if plan.halt:
            return replace(plan, halt=Halt("unsupported", f"{message}: it {plan.halt.message}", plan.halt.location))
        return replace(plan, outputs=(), halt=Halt("unsupported", message, self._definition()))

    def _inputs(self, sizes: Mapping[Term, Term]) -> tuple[list[Any], list[Storage]]:
        arguments, storages = [], []
        for p in self.usage.signature.parameters:
            if isinstance(p, Scalar):
                arguments.append(scalar_for(p, sizes))
            else:
                arguments.append(stand_in(p, sizes))
                storages.append(storage_of(arguments[-1], p))
        autograd.set_types(current_answers(), self._named(arguments).values())
        if not self.backward:
            gradients.require(self._named(arguments), autograd.flagged(current_answers(), self.usage.signature.mutable))
        return arguments, storages

    def _named(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        pairs = zip(self.usage.signature.parameters, arguments, strict=True)
        return {parameter.name: argument for parameter, argument in pairs if isinstance(parameter, Buffer)}

    def _call(
        self, guards: Guards, most_steps: int, arguments: list[Any], inputs: list[Storage], readings: Readings | None
    ) -> tuple[Plan, bool]:
        """The Plan of one call, and whether its Halt is an exception that the function let out."""
        spend_tracing(_CALL_COST)
        recording = Recording(sys._getframe(), most_steps, inputs=self._named(arguments), differentiates=self.backward)
        memory, substitutions = DeviceMemory(recording, inputs), Substitutions(recording, self.history.state)
        launches = LaunchRecorder(recording, memory, substitutions, readings)
        outputs, raised = [], False
        token = ACTIVE.set(recording)
        try:
            with ExitStack() as stack:
                if interpreted.left_patched():
                    refuse("Triton's interpreter has run in this process and left `tl` patched; verify in another one")
                stack.enter_context(current_answers().holding())
                if self.backward:
                    stack.enter_context(gradients.enabled())
                leaves = gradients.attach(arguments) if self.backward else []
                stack.enter_context(patched([*CALL_PATCHES, *launches.patches()]))
                stack.enter_context(Writes(recording, memory))
                stack.enter_context(AsCuda(recording, memory, readings))
                stack.enter_context(substitutions.installed())
                pairs = zip(self.usage.signature.parameters, arguments, strict=True)
                passed = [ReadFloat(x, p.span) if isinstance(p, Buffer) and p.is_number else x for p, x in pairs]
                results = [*returned(self.function(*passed))]
                if self.backward:
                    results += gradients.backward(results, leaves, memory, self._definition())
            outputs = [*map(memory.view, results)]
            recording.halt = recording.halt or recording.doubt or launches.doubt
            launches.capture.check_unchanged(self.compiled, recording)
        except Halted:
            pass
        except (Exception, SystemExit) as error:
            raised = recording.halt is None
            text = one_line(error)
            if gradients.FORKED in str(error):
                recording.note("unsupported", gradients.CANNOT_FORK, self._definition())
            recording.note("contract", f"raises {type(error).__name__}{': ' if text else ''}{text}", origin_of(error))
        finally:
            ACTIVE.reset(token)
        check_imports(recording)
        self.routes.append(tuple(substitutions.route or ()))
        if recording.reseeds and any(isinstance(s, Compute) and s.name == DROPOUT for s in recording.steps):
            recording.assumptions.add(RESEEDS)
        halt = recording.halt
        if halt and (halt.location is None or not halt.location.line):
            halt = replace(halt, location=self._definition())
        plan = Plan(
            region=self.usage.signature.domain,
            example=guards.named,
            buffers=memory.allocated,
            kernels=launches.capture.kernels,
            steps=tuple(recording.steps),
            outputs=() if halt else tuple(outputs),
            halt=halt,
            triton=RELEASE,
            target=current_gpu().target,
            assumptions=tuple(sorted(recording.assumptions)),
            observed=tuple(recording.observed),
            given=frozenset(recording.given),
            starts=recording.starts,
            kept=frozenset(recording.kept),
        )
        plan = self.history.after(plan)
        if launches.has_used_a_warm_up and self.history.has_changed and not halt:  # It may have kept what it read.
            halt = Halt("unsupported", "using a compiled kernel and keeping state is not modelled", self._definition())
            return replace(plan, outputs=(), halt=halt), False
        return plan, raised

    def _definition(self) -> Location | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return line_at(code.co_filename, code.co_firstlineno) if code else None


def _attributes(arguments: Iterable[Any]) -> list[dict[str, int]]:
    """What a call may leave on its tensors for the next."""
    tensors = (value for value in arguments if isinstance(value, torch.Tensor))
    return [{name: id(value) for name, value in vars(tensor).items()} for tensor in tensors]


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
    trace(host, Signature((Buffer("x", BF16, (rows, const(2))),), (rows,), (rows >= 1) & (rows <= 2)))
