"""The share of a spec's arithmetic that is not left to torch. A kernel cannot raise it by computing more."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import floor

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, Term, const, equal, substitute
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.checks.work import NO_ARITHMETIC
from formalera.engine.ir.cost import cost
from formalera.engine.ir.operators import elements, operations
from formalera.engine.ir.placement import is_unusual
from formalera.engine.ir.plan import Compute, Plan, Trace, views_in
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Code, Fault, Verdict

_Point = Mapping[Term, int]


@dataclass(frozen=True, slots=True)
class KernelShare:
    value: float = 1.0
    largest: str = ""  # The operation in which torch does the most,
    location: Location | None = None  # and its line.


def _largest_point(plan: Plan, spec: Spec) -> _Point:
    """Each size in turn, as large as the region lets it be."""
    sizes, region = spec.signature.sizes, spec.signature.domain & plan.region
    example = {size: plan.example[size.name] for size in sizes}
    point, facts = dict(example), Facts.of(region)
    for size in sizes:
        top = facts.bounds(size).hi
        point[size] = int(top) if abs(top) < 2**63 else example[size]
        facts = facts.assume(equal(size, point[size]))
    return point if substitute(region, {size: const(n) for size, n in point.items()}) is TRUE else example


def _of_step(step: Compute, point: _Point) -> int:
    """An operation has a step for each of its results, and counts at the first."""
    if step.call is None or step.call.result not in (0, None):
        return 0
    operands = [view.sizes for view in views_in(tuple(step.call.arguments.values()))]
    name, transposed = step.name.removeprefix("aten.").removesuffix("_"), step.call.arguments.get("transposed") is True
    return int(evaluate(operations(name, operands, step.target.sizes, transposed=transposed), point))


def _of_spec(spec: Spec, point: _Point) -> int:
    if spec.operations is not None:
        return int(evaluate(spec.operations, point))
    for plan in (program.plan for program in spec.programs if evaluate(program.plan.region, point)):
        return sum(_of_step(step, point) for step in plan.steps if isinstance(step, Compute) and step.arithmetic)
    shapes = [tensor.sizes for tensor in spec.signature.tensors] + [output.sizes for output in spec.outputs]
    return cost(spec, point).operations + max(int(evaluate(elements(sizes), point)) for sizes in shapes)


def _in(plan: Plan, spec: Spec) -> KernelShare:
    paths = plan.paths or (plan,)
    steps = [[step for step in path.steps if isinstance(step, Compute) and step.arithmetic] for path in paths]
    if not any(steps):
        return KernelShare()
    point = _largest_point(plan, spec)
    counted = max(([(_of_step(step, point), step) for step in path] for path in steps), key=_total)
    if not _total(counted):
        return KernelShare()
    largest = max(counted, key=lambda pair: pair[0])[1]
    return KernelShare(max(1 - _total(counted) / max(_of_spec(spec, point), 1), 0.0), largest.name, largest.location)


def _total(counted: list[tuple[int, Compute]]) -> int:
    return sum(count for count, _ in counted)


def kernel_share(trace: Trace, spec: Spec) -> KernelShare:
    """The least over the regions, each at its largest sizes. A Plan that may leave the work to torch does not count."""
    plans = (plan for plan in trace.plans if not (plan.circumstances.may_fall_back or is_unusual(plan)))
    return min((_in(plan, spec) for plan in plans), key=lambda share: share.value, default=KernelShare())


def _failed(message: str, location: Location | None, *notes: str) -> Verdict:
    """The Plan itself shows it, so there is nothing to replay."""
    return Verdict(
        "FAILED", faults=(Fault("CONTRACT", message, location, (), notes=notes, code=Code.TORCH_DOES_THE_WORK),)
    )


def too_small(share: KernelShare, least: float) -> Verdict:
    done = f"the kernels do {floor(1000 * share.value) / 10:g}% of it, and the task asks for {100 * least:g}%"
    return _failed(
        "torch does the work, or too much of it", share.location, done, f"its largest part is {share.largest}"
    )


def without_kernels(trace: Trace) -> Verdict | None:
    """A failure that needs no spec: at no size is there a launch, and torch computes."""
    steps = [step for plan in trace.plans for step in plan.steps]
    computed = [step for step in steps if isinstance(step, Compute) and step.arithmetic]
    is_whole = trace.uncovered is FALSE and not any(plan.halt for plan in trace.plans)
    if is_whole and computed and all(isinstance(step, Compute) for step in steps):
        return _failed(NO_ARITHMETIC, computed[-1].location)
    return None
