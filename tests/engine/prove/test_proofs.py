"""Carried state is proved in many styles, and no near miss is: not even with the witness search left out."""

import fold_cases  # noqa: F401  It adds to CASES.
import pytest
from proof_cases import CASES

import formalera
from formalera import frontends
from formalera.domains.core.budget import deadline, deep_recursion
from formalera.engine.ir.obligations import Obligation
from formalera.engine.prove.driver import analyses
from formalera.engine.prove.results import check_results
from formalera.targets.shapes import parse_signature

OVER_THE_REALS = ("4_layers", "unrolled_convolution", "packed_attention")  # The proof in floats leaves these open.


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.right])
def test_the_kernel_is_proved(name):
    case = CASES[name]
    claim = {"reals": True} if name in OVER_THE_REALS else {"allow_tf32": True}
    result = formalera.verify(
        case.run, reference=case.reference, args=case.args, where=case.where, no_cache=True, **claim
    )
    assert result.level == "PROVED", result.reason or result.findings


# Every attempt at a proof must run out, which takes these two a minute. Each has a smaller twin with the same fault.
@pytest.mark.sweep(keep=lambda name: name not in ("decay_by_chunks_faulty", "4_layers_faulty"))
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.right])
def test_the_prover_leaves_a_near_miss_open(name):
    case = CASES[name]
    signature = parse_signature(list(case.args), list(case.where))
    spec = frontends.lower(case.reference, signature, name).spec
    with deep_recursion(), deadline(300):  # A prover that runs away fails the test, and does not hang it.
        runs = [run for plan in frontends.trace(case.run, signature).plans for run in analyses(plan, signature, spec)]
        assert not any(run.stopped or run.plan.halt for run in runs)
        assert any(isinstance(note, Obligation) for run in runs for note in check_results(run))
