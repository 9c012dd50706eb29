"""Each kind of carried state is proved in floats, and none of its unstable siblings is."""

from dataclasses import replace

import pytest
from state_cases import CASES

from formalera import frontends
from formalera.domains.core.budget import deep_recursion
from formalera.engine.checks.floats import check_floats
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.verdict import FloatBound
from formalera.engine.prove.driver import analyses
from formalera.engine.prove.results import check_results
from formalera.targets.shapes import parse_signature


@pytest.mark.sweep(keep=lambda name: name not in ("across_programs", "gated_chunks_fault_2"))
@pytest.mark.parametrize("name", CASES)
def test_only_the_unstable_form_is_left_open(name):
    case = CASES[name]
    signature = parse_signature(list(case.args), list(case.where))
    spec = frontends.lower(case.reference, signature, name).spec
    with deep_recursion():
        runs = [run for plan in frontends.trace(case.run, signature).plans for run in analyses(plan, signature, spec)]
        assert runs and not any(run.stopped or run.plan.halt for run in runs)
        assert not any(isinstance(note, Obligation) for run in runs for note in check_results(run))
        notes = [note for run in runs for note in check_floats(replace(run, outputs_valid=True))]
    assert any(isinstance(note, FloatBound) for note in notes)
    assert any(isinstance(note, Obligation) for note in notes) != case.right
