"""Where a piece is not proved, it points to a config and a property. A replay of the uncut Plan may show the fault."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from formalera.domains.terms import TermOp, reals
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import rewritten
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.cuts.matching import whole
from formalera.engine.cuts.pieces import PlanPiece
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.operators import elements
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.stage import Stage
from formalera.engine.refute.refuter import Refuter
from formalera.engine.refute.smoke import SmokeRun
from formalera.engine.tally import Tally


def shortcut(piece: PlanPiece, analysis: Analysis) -> dict[int, Compute]:
    """By its position, a step that does what a proved premise's last launch does, if that has a formula of the inputs.

    numpy makes a layer's sums far faster than its programs are replayed. The formula stands for the launch only in
    the search for a fault after it, and has none of its roundings.
    """
    (view,), (output,), launch = piece.plan.outputs, piece.spec.outputs, piece.plan.steps[-1]
    signature, tensor = analysis.signature, analysis.memory.buffers[view.buffer]
    inputs = [t for t in signature.tensors if t.name in tensors_read(output.evaluated) - signature.mutable]
    written = {access.buffer for access in analysis.accesses[-1] if access.kind != READ}
    is_whole = view == whole(tensor, view.sizes) and elements(view.sizes) is elements(tensor.sizes)
    if not (isinstance(launch, KernelLaunch) and is_whole and written == {view.buffer} and output.formula.height):
        return {}
    if signature.sizes or len(inputs) < len(tensors_read(output.evaluated)):
        return {}
    numbers = {tensor.name: str(number) for number, tensor in enumerate(inputs)}
    formula = rewritten(
        output.evaluated, TermOp.READ, lambda read: reals.read(numbers[read.name], read.args, read.sort)
    )
    step = Compute("a proved launch", view, tuple(map(whole, inputs)), output.indices, formula, launch.location, True)
    return {piece.positions[-1]: step}


def uncut(
    analysis: Analysis,
    piece: PlanPiece,
    plan: Plan,
    signature: Signature,
    spec: Spec | None,
    shortcuts: Mapping[int, Compute],
) -> Analysis:
    """For replays only: its stages are the Plan's own, but its memory still reads the cuts' inputs."""

    def restored(stage: Stage, position: int, is_added: bool) -> Stage:
        if position in shortcuts and not is_added:
            return Stage(shortcuts[position])
        if not isinstance(step := stage.step, Compute):
            return stage
        idle = replace(step, sources=(step.target,), formula=reals.read("0", step.indices))
        return Stage(idle if is_added else plan.steps[position])

    positions = piece.positions
    added = (number > 0 and positions[number - 1] == position for number, position in enumerate(positions))
    stages = tuple(map(restored, analysis.stages, positions, added))
    own = {name: tensor for name, tensor in analysis.memory.buffers.items() if name not in piece.plan.given}
    accesses = tuple(tuple(access for access in each if access.buffer in own) for each in analysis.accesses)
    memory = replace(analysis.memory, buffers=own, inputs=analysis.memory.inputs - piece.plan.given)
    plan = replace(plan, steps=tuple(stage.step for stage in stages))
    return replace(analysis, plan=plan, signature=signature, spec=spec, memory=memory, stages=stages, accesses=accesses)


def shown(analysis: Analysis, doubts: list[Obligation], *, first_fault: bool) -> Tally | None:
    """`analysis` is `uncut`. A doubt about values has the piece's formula, so only its kind aims the runs."""
    tally = Tally(Refuter(first_fault=first_fault), [analysis])
    known = analysis.memory.buffers.keys()
    plain = [doubt for doubt in doubts if not doubt.about_values and tensors_read(doubt.condition) <= known]
    losses = [doubt.symptom.hazard for doubt in doubts if isinstance(doubt.symptom, FloatLoss)]
    if tally.add(analysis, plain, urgent=not analysis.spec):
        return tally
    if losses:
        tally.refuter.search_unaimed(analysis, losses)
    elif found := SmokeRun().run_both(analysis):
        tally.refuter.search(*found)
    return tally if tally.refuter.failed else None
