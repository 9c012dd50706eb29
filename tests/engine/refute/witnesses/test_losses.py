"""An obligation in floats gets a witness if the kernel is unstable, and none if it is not, whatever hazard it names."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import formalera
from formalera import frontends
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.hazards import Hazard
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.placement import is_unusual
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.ir.verdict import Code
from formalera.engine.prove.driver import analyses
from formalera.engine.refute.floats.search import LossSearch
from formalera.targets.shapes import parse_signature

KERNELS = frontends.load_module(Path(__file__).with_name("loss_kernels.py"))
PRODUCTS = frontends.load_module(Path(__file__).with_name("precision_kernels.py"))
LANES = ("lanes", ["x=f32[N]", "y=f32[N]"], ["2 <= N <= 100000"])
ROWS = ("rows", ["x=f32[M,N]", "y=f32[M,N]"], ["2 <= M <= 64", "2 <= N <= 256"])
KINDS = {
    "softplus": (Hazard.OVERFLOW, *LANES),
    "roots": (Hazard.CANCELLATION, *LANES),
    "log ratio": (Hazard.CANCELLATION, *LANES),
    "late": (Hazard.CANCELLATION, *LANES),
    "bucket": (Hazard.JUMP, *LANES),
    "phase": (Hazard.FORMAT, *LANES),
    "elapsed": (Hazard.FORMAT, "lanes", ["x=i32[N] in 0..1000000000", "y=i32[N] in 0..1000000000"], LANES[2]),
    "covariance": (Hazard.CANCELLATION, *ROWS),
    "all but first": (Hazard.CANCELLATION, *ROWS),
    "floor": (Hazard.UNDERFLOW, *ROWS),
    "gap": (Hazard.FORMAT, *ROWS),
    "layer": (Hazard.OVERFLOW, "layer", ["x=f32[1024,8192]", "w=f32[8192,8192]", "b=f32[8192]"], []),
}


def search(module, name, args, where, hazard, claim=None, work=60_000):
    spec = frontends.lower(getattr(module, f"{name}_reference"), parse_signature(args, where), "reference").spec
    spec = replace(spec, claim=claim or Claim())
    plan = next(plan for plan in frontends.trace(getattr(module, name), spec.signature).plans if not is_unusual(plan))
    *_, analysis = analyses(plan, spec.signature, spec, Compiler(frontends.BUILDS), BUILT_IN_ONLY)
    assert not analysis.stopped
    ((_, view, output),) = analysis.outputs()
    loss = FloatLoss(view, output, hazard)
    obligation = Obligation(Code.UNSTABLE, "a loss", None, analysis.facts.condition, loss)
    found = LossSearch(obligation, analysis, loss, work).run()
    return found and found[1]


def witness(kind, stable, hazard=None, **options):
    own, name, args, where = KINDS.get(kind, (Hazard.JUMP, *LANES))
    return search(KERNELS, name, [*args, f"kind={kind!r}", f"stable={stable}"], where, hazard or own, **options)


@pytest.mark.sweep(one_in=12, keep=lambda kind: kind != "layer")
@pytest.mark.parametrize("kind", KINDS)
def test_an_unstable_kernel_has_a_glaring_witness(kind):
    found = witness(kind, False)
    assert found.seen.glaring
    ours, band = float(re.search(r"kernel (\S+),", found.seen.text)[1]), found.seen.bands[0]
    assert not band.least <= ours <= band.greatest


@pytest.mark.sweep(one_in=4)
@pytest.mark.parametrize("kind", KINDS)
def test_it_has_one_even_if_the_proof_names_another_hazard(kind):
    assert witness(kind, False, Hazard.DEPTH, work=LIMITS.precision_search_work)


@pytest.mark.sweep(one_in=24)
@pytest.mark.parametrize("hazard", Hazard)
@pytest.mark.parametrize("kind", [*KINDS, "reciprocal"])
def test_a_stable_kernel_has_none(kind, hazard):
    assert not witness(kind, True, hazard)


@pytest.mark.parametrize("bias_first", [False, True])
def test_a_large_bias_makes_no_witness_against_two_passes(bias_first):
    args = ["x=f16[16,8192]", "w=f16[64,8192]", "b=f32[64]", f"bias_first={bias_first}"]
    assert not search(KERNELS, "normed_layer", args, [], Hazard.CANCELLATION)


def test_a_loss_within_the_tolerance_is_no_fault():
    assert not witness("roots", False, claim=Claim(tolerance=0.5))


@pytest.mark.parametrize(
    ("a", "b", "allowed", "is_fault"),
    [
        ("f32", "f32", False, True),
        ("f32", "f32", True, False),
        ("f32", "bf16", False, True),
        ("f16", "f16", False, False),
    ],
)
def test_a_rounding_that_the_claim_excuses_is_no_fault(a, b, allowed, is_fault):
    args, where = [f"a={a}[M,K]", f"b={b}[K,N]", "form='plain'"], ["2 <= M <= 8", "2 <= N <= 8", "2 <= K <= 40"]
    assert bool(search(PRODUCTS, "matmul", args, where, Hazard.FORMAT, Claim(allow_tf32=allowed))) == is_fault


def test_a_counterexample_shows_by_more_than_a_rounding():
    options = {"reference": KERNELS.guarded_reference, "args": ["x=f32[N]"], "where": ["N <= 64"]}
    assert [f.inputs for f in formalera.verify(KERNELS.guarded, **options).findings] == ["extreme"]
    options["args"] = ["x=f32[N] in 0.1..0.2"]
    assert formalera.verify(KERNELS.guarded, **options).result != "FAILED"
