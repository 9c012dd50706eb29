"""From a chain's Trace to a Verdict. PASSED needs a proof in every region, and FAILED a run that shows the fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from formalera.domains.core.budget import OutOfWork, WorkPhase, deep_recursion, in_phase, metered
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import FALSE, TRUE, Term, all_of, equal
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.printing import show
from formalera.engine.chains.calls import Contract, calls_in
from formalera.engine.chains.claims import ChainClaim, entire
from formalera.engine.chains.flow import ChainFlow, FlowMismatch
from formalera.engine.chains.replay import INPUTS, ChainReplay
from formalera.engine.checks.safety import check_bounds
from formalera.engine.interpret.events import Site
from formalera.engine.interpret.memory import Memory
from formalera.engine.interpret.torch_steps import whole_view
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Plan, Trace
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.verdict import Code, Fault, Verdict, Witness


def judge_chain(trace: Trace, claim: ChainClaim, contracts: Sequence[Contract], home: Location | None) -> Verdict:
    """`home` is the function's own line, for what no step is to blame for."""
    with deep_recursion():
        verdict = metered(partial(_judged, trace, claim, contracts, home), lambda found: found.result != "UNKNOWN")
    return replace(verdict, domain=show(claim.signature.domain) if claim.signature.sizes else "")


def _judged(trace: Trace, claim: ChainClaim, contracts: Sequence[Contract], home: Location | None) -> Verdict:
    replay, verdicts = ChainReplay(claim), list[Verdict]()
    for plan in trace.plans:
        try:
            with in_phase(WorkPhase.EQUALITY, home):
                verdicts.append(_of_plan(plan, claim, contracts, replay, home))
        except (Unsupported, OutOfWork) as error:
            verdicts.append(Verdict("UNKNOWN", reason=error.reason, location=error.location or home))
        if verdicts[-1].result == "FAILED":
            return verdicts[-1]
    if unknown := next((verdict for verdict in verdicts if verdict.result == "UNKNOWN"), None):
        return unknown
    if trace.uncovered is not FALSE or not verdicts:
        reason, location = (trace.gap.reason, trace.gap.location) if trace.gap else ("it was not traced", None)
        return Verdict("UNKNOWN", reason=reason, location=location or home)
    assumptions = dict.fromkeys(text for verdict in verdicts for text in verdict.assumptions)
    return Verdict("PASSED", "PROVED", configs_passed=1, assumptions=(*assumptions,))


def _failed(plan: Plan, code: Code, message: str, at: Location | None, witness: Witness, *notes: str) -> Verdict:
    witnesses = (replace(witness, circumstances=plan.circumstances),)
    return Verdict("FAILED", faults=(Fault(code.kind, message, at, witnesses, notes=notes, code=code),))


def _of_plan(
    plan: Plan, claim: ChainClaim, contracts: Sequence[Contract], replay: ChainReplay, home: Location | None
) -> Verdict:
    if plan.halt and plan.halt.kind == "unsupported":
        raise Unsupported(plan.halt.message, plan.halt.location)
    if halt := plan.halt:  # The call was made at these sizes.
        return _failed(plan, halt.code, halt.message, halt.location, Witness("minimal", plan.example, halt.message))
    facts, buffers = Facts.of(plan.region), {b.name: b for b in (*claim.signature.tensors, *plan.buffers)}
    for message, where in _mistyped(plan, claim, buffers):
        if not facts.proves(~where):
            if (point := smallest_point(plan.region & where, claim.signature.sizes)) is None:
                raise Unsupported(f"it is not ruled out that {message}", home)
            witness = Witness("minimal", {size.name: point[size] for size in claim.signature.sizes}, message)
            return _failed(plan, Code.WRONG_OUTPUT_TYPE, message, home, witness)
    steps, flow = [*calls_in(plan, buffers, contracts)], ChainFlow(claim, facts, buffers)
    if not (mismatch := flow.mismatch(steps, plan.outputs)):
        _check_left(plan, claim, buffers)
        assumptions = (text for instance in flow.used for text in instance.contract.assumptions)
        return Verdict("PASSED", assumptions=(*plan.assumptions, *assumptions))
    at, outcome = mismatch.location or home, "no replay showed a difference"
    try:
        for seed, point in enumerate(_points(mismatch, plan, claim.signature.sizes)):
            if shows := replay.difference(steps, plan.outputs, buffers, point, seed):
                witness = Witness("typical", {size.name: n for size, n in point.items()}, shows, INPUTS)
                return _failed(plan, Code.WRONG_VALUE, mismatch.message, at, witness, *mismatch.notes)
    except NotEvaluable as error:
        outcome = f"it could not be replayed: {error}"
    return Verdict("UNKNOWN", reason=f"{mismatch.message}; {outcome}", location=at, code=Code.WRONG_VALUE)


def _points(mismatch: FlowMismatch, plan: Plan, sizes: Sequence[Term]) -> Iterator[dict[Term, int]]:
    """The least sizes, and then some with more tokens: a single one hides what mixes them."""
    more = TRUE
    for _ in range(2):
        if (found := smallest_point(mismatch.where & more, sizes)) is None:
            return
        point = {size: found[size] for size in sizes}
        yield from [point] if evaluate(plan.region, point) else []
        more = all_of(size >= point[size] + 2 for size in sizes[:1])


def _mistyped(plan: Plan, claim: ChainClaim, buffers: Mapping[str, Buffer]) -> Iterator[tuple[str, Term]]:
    """Complaints, each with the sizes at which it is true."""
    if extra := len(plan.outputs) - len(claim.wanted) - len(claim.weights):
        yield f"it returns {len(claim.results) + extra} tensors, not {len(claim.results)}", TRUE
    for slot, view in zip(claim.wanted, plan.outputs, strict=False):
        tensor = slot.tensor
        is_alike = buffers[view.buffer].dtype == tensor.dtype and len(view.sizes) == len(tensor.sizes)
        message = f"{tensor.name} is not {tensor.dtype}[{', '.join(map(show, tensor.sizes))}]"
        yield message, ~all_of(map(equal, view.sizes, tensor.sizes)) if is_alike else TRUE


def _check_left(plan: Plan, claim: ChainClaim, buffers: Mapping[str, Buffer]) -> None:
    """The next call is proved for these weights, and for a cache whose entries each have memory of their own."""
    facts, results, wanted = Facts.of(plan.region), len(claim.results), len(claim.wanted)
    memory, nowhere = Memory(buffers, frozenset()), Site(None, Location("", 0))
    for slot, view in zip(claim.wanted, plan.outputs, strict=False):
        is_entire = view == entire(buffers[view.buffer])
        if not is_entire and any(
            check_bounds(facts, 0, whole_view(facts, memory, view, nowhere), buffers[view.buffer])
        ):
            raise Unsupported(f"{slot.tensor.name} is not proved to lie inside its memory", None)
    for slot, view in zip(claim.weights.values(), plan.outputs[wanted:], strict=True):
        if view != entire(slot.tensor):
            raise Unsupported(f"it replaces or reshapes {slot.tensor.name}, which a chain must leave as it is", None)
    taken = {view.buffer for view in plan.outputs[:results]}
    taken |= {slot.tensor.name for slot in (*claim.inputs, *claim.weights.values())}
    for slot, view in zip(claim.kept.values(), plan.outputs[results:wanted], strict=True):
        if view.buffer in taken:
            raise Unsupported(f"{slot.tensor.name} is left sharing its memory with another tensor; clone it", None)
        if not facts.proves(equal(view.offset, 0) & all_of(map(equal, view.strides, slot.tensor.strides))):
            raise Unsupported(f"{slot.tensor.name} is left with an offset or with other strides; clone it", None)
        taken.add(view.buffer)
