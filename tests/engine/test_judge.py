"""Obligations have codes and can be replayed, loaded checks join the built-in ones, and trust is listed."""

import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera import frontends
from formalera.domains.core.budget import OutOfTime, check_deadline, spend, work_limit
from formalera.domains.core.errors import blaming
from formalera.domains.core.limits import LIMITS
from formalera.engine import judge as judging
from formalera.engine.ir.obligations import Symptom
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.verdict import Code
from formalera.engine.refute.witnesses.confirm import CONFIRMERS
from formalera.extend import Check, Doubt, Note, Suspicion
from formalera.targets.shapes import parse_signature

SIGNATURE = parse_signature(["x=f32[N]"], ["N <= 256"])


@triton.jit
def halve_kernel(X, Y, n, SLIP: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i, mask=i < n + (SLIP == "out-of-bounds"))
    if SLIP == "narrow-format":
        x = x.to(tl.bfloat16).to(tl.float32)
    if SLIP == "changed-input":
        tl.store(X + i, x + 1, mask=i < n)
    at = i % 64 if SLIP == "race-between-programs" else i
    tl.store(Y + at, x * (0.25 if SLIP == "wrong-value" else 0.5), mask=i < n - (SLIP == "unwritten-output"))


def halving(slip):
    def halve(x):
        if slip == "raises":
            raise ValueError("no")
        y = torch.empty_like(x, dtype=torch.float64 if slip == "wrong-output-type" else None)
        halve_kernel[(triton.cdiv(len(x), 64),)](x, y, len(x), slip)
        return y

    return halve


def judged(slip="", **registry):
    spec = frontends.lower(lambda x: x / 2, SIGNATURE, "halve").spec
    return judging.judge(frontends.trace(halving(slip), SIGNATURE), SIGNATURE, spec, registry=Registry(**registry))


@pytest.mark.parametrize(
    "code",
    [
        *(Code.OUT_OF_BOUNDS, Code.RACE_BETWEEN_PROGRAMS, Code.WRONG_VALUE, Code.UNWRITTEN_OUTPUT),
        *(Code.NARROW_FORMAT, Code.CHANGED_INPUT, Code.WRONG_OUTPUT_TYPE, Code.RAISES),
    ],
)
def test_a_fault_has_its_code(code):
    fault = judged(code.value).faults[0]
    assert (fault.code, fault.kind) == (code, code.kind)


def test_every_symptom_can_be_replayed():
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}

    assert {kind.__name__ for kind in kinds(Symptom) - CONFIRMERS.keys()} == {"CompiledRace"}  # Only a base.


def test_a_check_needs_no_domain():
    report = formalera.analyze(
        halving(""), args="x=f32[N]", where="N <= 8", domains=Check("hi", lambda _: [Note("there")])
    )
    assert (report.result, [(note.domain, note.message) for note in report.notes]) == ("PASSED", [("hi", "there")])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _: [Doubt("not sure")], "mine: not sure"),
        (lambda _: 1 / 0, "the plug-in `mine` raised ZeroDivisionError"),
    ],
)
def test_a_check_takes_a_pass_away(function, reason):
    verdict = judged(checks=(Check("mine", function),))
    assert (verdict.result, verdict.code) == ("UNKNOWN", Code.PLUGIN) and verdict.reason.startswith(reason)


def test_a_checks_suspicion_is_replayed():
    def negative(subject):
        yield Suspicion("is negative", output=subject.outputs()[0], wrong=lambda value, expected: value < 0)

    (fault,) = judged(checks=(Check("mine", negative),)).faults
    assert (fault.code, fault.message) == (Code.PLUGIN, "mine: is negative")


def test_a_check_has_a_name_and_a_function():
    with pytest.raises(TypeError, match="takes a name and a function"):
        Check(print, "mine")


def test_a_pass_lists_what_is_trusted():
    assert judged(trusted=frozenset({"mine"})).assumptions == ("the plug-in `mine` is trusted",)


def test_a_plugin_that_raises_in_a_proof_gives_unknown(monkeypatch):
    def check_results(analysis):
        with blaming("outer"), blaming("mine"):
            raise KeyError("k")

    monkeypatch.setattr(judging, "check_results", check_results)
    verdict = judged()
    assert (verdict.result, verdict.reason) == ("UNKNOWN", "the plug-in `mine` raised KeyError: 'k'")
    assert verdict.location.file == __file__


def test_running_out_of_patience_changes_no_verdict(monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "steps_before_replay", -1)
    assert [judged(slip).result for slip in ("", "wrong-value")] == ["PASSED", "FAILED"]


def test_a_work_limit_counts_steps_and_ends_with_its_block():
    with work_limit(3):
        check_deadline()
        assert spend(2)
        with pytest.raises(OutOfTime):
            check_deadline()
    check_deadline()
