"""Reads what a sandbox sent, as if the rollout had written every byte of it.

What is left of a Plan afterwards is a program for the device, and no claim about it: formulas, `arithmetic` flags,
coverage and the release of Triton are worked out here.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from triton.runtime.jit import ConstexprFunction, JITFunction

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ONE, TRUE, Sort, Term, TermOp, any_of, const, substitute
from formalera.domains.terms.logic import conjuncts
from formalera.engine.checks.raising import RAISING
from formalera.engine.ir import serial
from formalera.engine.ir.operators import RESEEDS
from formalera.engine.ir.placement import ALIGNMENT, RULED_OUT, freedoms, is_unusual, widened
from formalera.engine.ir.plan import (
    HOST_DESCRIPTOR,
    HOST_FLOAT,
    HOST_TENSOR,
    Argument,
    Builtin,
    Compute,
    Function,
    Halt,
    Kernel,
    KernelLaunch,
    Plan,
    Trace,
    View,
)
from formalera.engine.ir.rewriting import terms_in
from formalera.engine.ir.serial import FormatError
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.vocabulary import Vocabulary
from formalera.frontends.launches.capture import BUILTINS
from formalera.frontends.launches.compiling import RELEASE
from formalera.frontends.launches.launches import TUNING
from formalera.frontends.pytorch.steps import formulas
from formalera.frontends.standins.base.profiles import profile_of
from formalera.frontends.standins.sizes.guards import GUARDS, Guards
from formalera.gate.messages import Refused
from formalera.gate.screen import allowed, source
from formalera.gate.screen.names import screen

_MOST_TRACES = 8  # That differ: under other answers to what it asks, and after its caches fill.
_HIGHEST_POWER = 64

# A Plan needs only arithmetic on the sizes. It cannot spell a read, a binder, or a term that asserts a fact.
_ARITHMETIC = {
    TermOp[name]: sorts
    for sorts, names in (
        ((), "CONST VAR TRUE FALSE LITERAL"),
        ((Sort.INT,), "POLYNOMIAL MONOMIAL FLOORDIV MOD MIN MAX BITWISE NONNEGATIVE ZERO"),
        ((Sort.BOOL,), "NOT AND OR"),
        ((Sort.INT, Sort.REAL), "ADD MULTIPLY NEGATIVE EXP LOG POWER ROUNDED"),
    )
    for name in names.split()
}
_LONGEST_TEXT = 300
_PATH = re.compile(r"\w+(\.\w+)*")
_TRITONS_OWN = {f.src for f in BUILTINS.values() if isinstance(f, JITFunction | ConstexprFunction)}


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise FormatError(complaint)


class _Checker:
    def __init__(self, plan: Plan, signature: Signature) -> None:
        self._plan, self._signature = plan, signature
        self._dtypes = {tensor.name: tensor.dtype for tensor in (*signature.tensors, *plan.buffers)}
        self._facts = Facts.of(signature.domain & plan.region)

    def steps(self) -> tuple[KernelLaunch | Compute, ...]:
        plan = self._plan
        _require(len(plan.steps) <= LIMITS.plan_steps, "it has too many steps")
        _require(len(self._dtypes) == len(self._signature.tensors) + len(plan.buffers), "two buffers share a name")
        for buffer in plan.buffers:
            _require(buffer.name.isidentifier(), "a buffer's name is not a name")
            _require(buffer.layout == "contiguous" and buffer.contents is None, "a new buffer has contents or gaps")
            self._extents(buffer.sizes)
        for kernel in plan.kernels.values():
            self._kernel(kernel)
        for view in (*plan.outputs, *(seen.view for seen in plan.observed)):
            self._view(view)
        for seen in plan.observed:
            _require(0 <= seen.steps <= len(plan.steps) and {*seen.view.sizes} <= {ONE}, "a test is of no element")
        return tuple(self._launch(s) if isinstance(s, KernelLaunch) else self._compute(s) for s in plan.steps)

    def _integers(self, values: Iterable[Term]) -> None:
        _require(all(value.sort is Sort.INT for value in values), "a size, stride or grid is not an integer")

    def _extents(self, sizes: Sequence[Term]) -> None:
        self._integers(sizes)
        _require(all(self._facts.proves(size >= 0) for size in sizes), "a size may be negative")

    def _view(self, view: View) -> None:
        _require(view.buffer in self._dtypes and len(view.sizes) == len(view.strides), "a view is of no buffer")
        self._integers((view.offset, *view.strides))
        self._extents(view.sizes)

    def _argument(self, value: Argument, markers: tuple[Builtin, ...] = (), *, views: bool = True) -> None:
        match value:
            case View():
                _require(views, "a kernel's global is a tensor")
                self._view(value)
            case Function(key):
                _require(key in self._plan.kernels, "a function has no source")
            case Builtin(name) if value not in markers:
                is_withheld = name.startswith("python.") and name.removeprefix("python.") not in allowed.BUILTINS
                _require(name in BUILTINS and not is_withheld, f"a kernel may not use `{name[:40]}`")
            case tuple() if value[:1] == (HOST_FLOAT,):
                _require(len(value) == 2 and isinstance(value[1], View) and not value[1].sizes, "a float is not one")
                self._argument(value[0], markers)
                self._argument(value[1], views=views)
            case tuple():
                for part in value:
                    self._argument(part, markers, views=views)

    def _kernel(self, kernel: Kernel) -> None:
        for path, value in kernel.globals.items():
            _require(_PATH.fullmatch(path), "a global's name is not a name")
            self._argument(value, views=False)
        try:
            tree = source.parse(kernel.source)
            if kernel.source not in _TRITONS_OWN:
                screen(source.RolloutSource(kernel.source, tree), kernel.globals)
        except Refused as refusal:
            raise FormatError(f"in a kernel, {refusal}") from None
        match tree.body:
            case [ast.FunctionDef(name, formal, decorator_list=[]) as definition] if name == kernel.name:
                _require(not any(isinstance(n, ast.Import | ast.ImportFrom) for n in ast.walk(definition)), "an import")
                names = [a.arg for a in (*formal.posonlyargs, *formal.args, formal.vararg, *formal.kwonlyargs) if a]
                names += [formal.kwarg.arg] if formal.kwarg else []
                declared = [p.name for p in kernel.parameters]
                _require(names == declared, "a kernel's parameters are not those it declares")
            case _:
                raise FormatError("a kernel is not one function")

    def _launch(self, launch: KernelLaunch) -> KernelLaunch:
        _require(launch.kernel in self._plan.kernels and launch.variants, "a launch runs nothing")
        _require(launch.zeroed | launch.restored <= self._dtypes.keys(), "a tuner resets what is no buffer")
        for variant in launch.variants:
            _require(all(name in TUNING for name in variant.options), "a launch option is unknown")
            _require(len(variant.arguments) == len(self._plan.kernels[launch.kernel].parameters), "wrong arguments")
            self._integers(variant.grid)
            self._argument(variant.arguments, (HOST_DESCRIPTOR, HOST_FLOAT))
        return replace(launch, key=None)  # Without it, every launch is proved in every config.

    def _compute(self, step: Compute) -> Compute:
        if step.call is None:
            raise FormatError("a torch operation has no call")
        self._argument((step.target, *step.call.arguments.values()), (HOST_TENSOR,))
        example = {size: self._plan.example[size.name] for size in self._signature.sizes}
        guards = Guards(Facts.of(self._signature.domain), example, {})
        token = GUARDS.set(guards)
        try:
            bare = Compute(step.name, step.target, (), (), None, step.location, call=step.call)
            derived = formulas.derived(bare, self._dtypes)
        except Exception:  # The rules expect calls that torch has accepted.
            raise FormatError(f"the call of {step.name[:40]} is not modelled") from None
        finally:
            GUARDS.reset(token)
        _require(all(map(self._facts.proves, guards.conditions)), f"{step.name} differs within its region")
        shapes = [view.sizes for view in (derived.target, *derived.sources)]
        _require(not step.raises or (step.name in RAISING and shapes == [(), ()]), "Python computes no such thing")
        return replace(derived, raises=step.raises)


def _checked(plan: Plan, signature: Signature, device: str) -> Plan:
    signature = widened(signature, plan.example)
    _require(plan.region.sort is Sort.BOOL, "a region is not a condition")
    _require(plan.example.keys() == {size.name for size in signature.sizes}, "its sizes are not the task's")
    example = {size: const(plan.example[size.name]) for size in signature.sizes}
    _require(substitute(signature.domain & plan.region, example) is TRUE, "it was traced outside its region")
    known = (profile_of(device).assumption, f"inputs are aligned to {ALIGNMENT} bytes", RESEEDS)
    assumptions = tuple(text for text in known if text in plan.assumptions)
    assumptions += tuple(text[:_LONGEST_TEXT] for text in plan.assumptions if text.startswith(RULED_OUT))
    _require(all(term.free <= {*example} for term in terms_in(plan)), "it names a size that it was not traced with")
    steps = _Checker(plan, signature).steps()
    # Built anew, so that a field which is not checked here has its default.
    parts = plan.region, plan.example, plan.buffers, plan.kernels, steps, plan.outputs, plan.halt
    return Plan(
        *parts,
        triton=RELEASE,
        target=profile_of(device).target,
        assumptions=assumptions,
        circumstances=plan.circumstances,
        starts=plan.starts,
        kept=plan.kept,
    )


def _with_paths(plan: Plan, signature: Signature, device: str) -> Plan:
    """A path counts only once the worker has proved that it is taken. It is then a Plan like any other."""
    _require(len(plan.paths) <= LIMITS.value_paths, "it has too many paths")
    paths = []
    for path in plan.paths if plan.halt else ():
        checked = _checked(replace(path, region=plan.region, example=plan.example), signature, device)
        observed = tuple(replace(seen, name=seen.name[:_LONGEST_TEXT], item=None) for seen in path.observed)
        paths.append(replace(checked, region=TRUE, observed=observed))
    return replace(_checked(replace(plan, paths=(), observed=()), signature, device), paths=tuple(paths))


def _uncovered(domain: Term, regions: Sequence[Term]) -> Term:
    """Takes each region out of what is left, which stays a list of conjunctions."""
    cells = [Facts.of(domain)]
    for region in regions:
        remaining = []
        for cell in cells:
            check_deadline()
            if len(cells) > 1 and cell.assume(region).is_empty():
                remaining.append(cell)
                continue
            for part in conjuncts(region):
                if part not in conjuncts(cell.condition) and not (outside := cell.assume(~part)).is_empty():
                    remaining.append(outside)
                    cell = cell.assume(part)
        cells = remaining
    return any_of(cell.condition for cell in cells)


def validated(message: bytes, signature: Signature, device: str) -> Trace | Halt:
    """Raises FormatError."""
    arithmetic = Vocabulary(_ARITHMETIC, {*signature.sizes, *freedoms(signature)}, _HIGHEST_POWER)
    sent = serial.loads_untrusted(message, Trace | Halt, arithmetic, "a trace")
    if isinstance(sent, Halt):
        return sent
    assert isinstance(sent, Trace)
    most = _MOST_TRACES * (LIMITS.regions + LIMITS.sampled_sizes)
    _require(0 < len(sent.plans) <= most, "it has no regions, or too many")
    plans = tuple(_with_paths(plan, signature, device) for plan in sent.plans)
    # A Plan that claims some leeway covers nothing, and a Gap is believed since it can only cost the rollout.
    strict = (plan for plan in plans if not (plan.circumstances.may_fall_back or plan.circumstances.may_narrow))
    uncovered = _uncovered(signature.domain, [*dict.fromkeys(plan.region for plan in strict if not is_unusual(plan))])
    if sent.gap:
        _require(sent.uncovered.sort is sent.gap.covered.sort is Sort.BOOL, "a region is not a condition")
    return Trace(plans, sent.uncovered if sent.gap and uncovered is FALSE else uncovered, sent.gap)
