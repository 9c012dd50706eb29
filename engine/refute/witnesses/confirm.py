"""For each symptom, the function that looks for it in a concrete call. Only what these see is reported as FAILED."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from formalera.domains.terms.evaluate import evaluate
from formalera.engine.checks import symptoms
from formalera.engine.checks.compiled.builds import NoConfigBuilds
from formalera.engine.checks.compiled.threads import EarlyLoad, WarpCollision
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.obligations import Obligation, Symptom
from formalera.engine.refute.witnesses import accesses, losses, values
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault


def _at_sizes(symptom: symptoms.AtSizes, call: ConcreteCall) -> SeenFault | None:
    shown = ", ".join(str(evaluate(term, call.sizes)) for term in symptom.terms)
    text = f"{symptom.text} ({shown})" if symptom.terms else symptom.text
    return SeenFault(text) if evaluate(symptom.condition, call.sizes) else None


def _no_config_builds(symptom: NoConfigBuilds, call: ConcreteCall) -> SeenFault | None:
    try:
        builds = [fit.build(call.point) for fit in symptom.fits]
    except Unsupported:
        return None
    return SeenFault(str(builds[0].problem)) if all(build.problem for build in builds) else None


CONFIRMERS: Mapping[type[Symptom], Callable[[Any, ConcreteCall], SeenFault | None]] = {
    symptoms.AtSizes: _at_sizes,
    NoConfigBuilds: _no_config_builds,
    symptoms.UnsafeStatement: accesses.unsafe_statement,
    symptoms.Collision: accesses.collision,
    WarpCollision: accesses.warp_collision,
    EarlyLoad: accesses.early_load,
    symptoms.ChangedInput: values.changed_input,
    symptoms.UndefinedOutput: values.undefined_output,
    symptoms.WrongValue: values.wrong_value,
    symptoms.ChangedByTrials: values.changed_by_trials,
    symptoms.ChangedBySecondCall: values.changed_by_second_call,
    symptoms.StartMatters: values.start_matters,
    symptoms.IgnoredInput: values.ignored_input,
    symptoms.HostRaises: values.host_raises,
    symptoms.RejectedValue: values.rejected_value,
    symptoms.FloatLoss: losses.float_loss,
}


def confirm(obligation: Obligation, call: ConcreteCall) -> SeenFault | None:
    if obligation.steps is not None:
        call = call.running(range(len(call.analysis.stages))[: obligation.steps])
    return CONFIRMERS[type(obligation.symptom)](obligation.symptom, call) if obligation.symptom else None
