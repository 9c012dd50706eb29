"""A loaded rule, from `--domain` to the verdict."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera.extend import Phase, Rule, TermOp, const, reals
from formalera.testing import check_rule

EXAMPLE = Path(__file__).parents[3] / "examples" / "rule"
DOUBLE_ANGLE = runpy.run_path(str(EXAMPLE / "double_angle.py"))["DOUBLE_ANGLE"]
sin = reals.FUNCTIONS["sin"]


def test_the_example_is_short_and_keeps_the_laws():
    assert len((EXAMPLE / "double_angle.py").read_text().splitlines()) < 100
    assert check_rule(DOUBLE_ANGLE)


def test_the_example_is_proved_only_under_trust(formalera_command):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__", ".formalera"))
    verify = ["verify", "hann.py", "--reference", "hann.py::reference", "--reals"]
    load, trust = ["--domain", "double_angle.py"], ["--trust", "double_angle"]
    trusted = formalera_command(*verify, *load, *trust, "--proof")
    assert trusted.status == 0 and "PROVED" in trusted.out and "by rule double_angle" in trusted.out
    assert "`double_angle` is trusted" in trusted.out
    for words in (load, []):
        assert formalera_command(*verify, "--json", *words).results[0]["result"] == "UNKNOWN"


@triton.jit
def kernel(X, Y, HOW: tl.constexpr):
    i = tl.arange(0, 8)
    x = tl.load(X + i)
    if HOW == "loop":
        y = tl.zeros([8], tl.float32)
        for _ in range(20):
            y = y * (tl.sin(x) * tl.sin(x) + tl.cos(x) * tl.cos(x)) + x
    elif HOW == "pole":
        y = x + (tl.sin(x) - tl.sin(1 / (x - 0.375) * (x - 0.375) * x))
    else:
        y = x * (tl.sin(x) * tl.sin(x) + tl.cos(x) * tl.cos(x))
    tl.store(Y + i, y)


def verdict(*rules, how="plain", reference=lambda x: x * 1, trust=True, reals=True):
    def run(x):
        kernel[(1,)](x, y := torch.empty_like(x), how)
        return y

    names = [rule.name for rule in rules] * trust
    options = {"domains": rules, "trust": names, "reals": reals, "no_cache": True}
    return formalera.verify(run, reference=reference, args="x=f32[8]", **options)


def _pythagoras(prover, facts, term):
    (a, b), one = term.args, const(1)
    return reals.subtract(one, reals.power(sin(a.args[0]), 2)) if a is b and a.data == "cos" else None


PYTHAGORAS = Rule("pythagoras", TermOp.MULTIPLY, _pythagoras)


def test_nothing_of_a_trusted_proof_is_left_for_the_next():
    assert [verdict(PYTHAGORAS, trust=trust).result for trust in (True, False)] == ["PASSED", "UNKNOWN"]


def test_an_assumption_is_listed_only_if_the_rule_fired():
    used = Rule("used", TermOp.MULTIPLY, _pythagoras, "squares add up")
    idle = Rule("idle", TermOp.LOG, _pythagoras, "logarithms add up")
    report = verdict(used, idle)
    assert report.level == "PROVED" and used.assumption in report.assumptions
    assert idle.assumption not in report.assumptions


def test_a_rule_reaches_a_loop():
    assert verdict(PYTHAGORAS, how="loop", reference=lambda x: x * 20).level == "PROVED"


def test_a_trusted_rule_does_not_vouch_for_floats():
    def rewrite(prover, facts, term):
        return sin(prover.normalise(facts, term.args[0])) if TermOp.POWER in term.ops else None

    report = verdict(
        Rule("cancel", TermOp.FUNCTION, rewrite, "no divisor is 0", Phase.WRITTEN), how="pole", reals=False
    )
    assert report.result == "UNKNOWN" and "not proved in floats" in report.reason


def test_a_rule_may_ask_about_its_own_term():
    def rewrite(prover, facts, term):
        assert prover.equal(facts, term, prover.normalise(facts, term)) and prover.signs(facts, term)
        return _pythagoras(prover, facts, term)

    assert verdict(Rule("curious", TermOp.MULTIPLY, rewrite)).level == "PROVED"


def test_a_rule_that_drops_an_operand_does_not_hide_its_pole():
    def rewrite(prover, facts, term):
        return sin(prover.normalise(facts, term.args[0])) if TermOp.POWER in term.ops else None

    assert verdict(Rule("cancel", TermOp.FUNCTION, rewrite), how="pole").result != "PASSED"


def test_a_rule_on_the_written_term_may_hide_a_pole_and_the_pass_says_so():
    def rewrite(prover, facts, term):
        return sin(prover.normalise(facts, term.args[0])) if TermOp.POWER in term.ops else None

    report = verdict(Rule("cancel", TermOp.FUNCTION, rewrite, "no divisor is 0", Phase.WRITTEN), how="pole")
    assert "no divisor is 0" in report.assumptions


def _raises(prover, facts, term):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("rewrite", "phase", "reason"),
    [
        (_raises, Phase.FINITE, "KeyError"),
        (lambda prover, facts, term: 1.0, Phase.FINITE, "must return a numeric term"),
        (lambda prover, facts, term: const(1) > 0, Phase.NORMAL, "must return a numeric term"),
        (lambda prover, facts, term: reals.INFINITY, Phase.FINITE, "must be finite"),
        (lambda prover, facts, term: reals.negative(reals.add(term, const(1))), Phase.FINITE, "does not settle"),
        (lambda prover, facts, term: prover.normalise(facts, sin(term)), Phase.FINITE, "does not settle"),
        (lambda prover, facts, term: const(0), Phase.WRITTEN, "must state an assumption"),
    ],
)
def test_a_broken_rule_gives_unknown_with_its_name(rewrite, phase, reason):
    report = verdict(Rule("broken", TermOp.FUNCTION, rewrite, phase=phase))
    assert report.result == "UNKNOWN" and "broken" in report.reason and reason in report.reason


@pytest.mark.parametrize("wrong", [{"name": ""}, {"op": "add"}, {"rewrite": None}, {"assumption": ""}, {"phase": 1}])
def test_a_malformed_rule_is_refused_where_it_is_made(wrong):
    with pytest.raises(TypeError, match="must be"):
        Rule(**{"name": "rule", "op": TermOp.ADD, "rewrite": _pythagoras, **wrong})


def test_the_dump_shows_the_signs_of_a_tile():
    @triton.jit
    def squares(X, Y):
        x = tl.load(X)
        square = x * x
        tl.store(Y, square)

    def run(x):
        squares[(1,)](x, y := torch.empty_like(x))
        return y

    assert '"0 or > 0"' in formalera.analyze(run, args="x=f32[1]", dump=True, no_cache=True).to_json()
