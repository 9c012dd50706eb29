"""The built-in rules, signs and magnitudes agree with evaluation, and the law suite catches false ones."""

import dataclasses
import operator
from fractions import Fraction

import numpy as np
import pytest

from formalera.domains.core.dtypes import F16
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.algebra import ALGEBRA
from formalera.domains.rules.guards import GUARDS
from formalera.domains.rules.positions import PICKING, POSITIONS
from formalera.domains.rules.rewriter import Rewriter
from formalera.domains.rules.underflow import Underflow
from formalera.domains.terms import ONE, ZERO, equal, scans, substitute, var
from formalera.domains.terms.core import replace, subterms
from formalera.domains.terms.formats import rounding
from formalera.domains.terms.integers import within
from formalera.domains.values.magnitudes import MAGNITUDES
from formalera.domains.values.signs import SIGNS
from formalera.extend import Domain, Phase, Rule, TermOp, const, reals, select
from formalera.testing import check_domain, check_rule, check_term_transfers

sin, cos, floor = (reals.FUNCTIONS[name] for name in ("sin", "cos", "floor"))
I, J = var("i"), var("j")  # noqa: E741
X, ROW, IN_ROW = reals.read("x", [I]), reals.read("x", [I + J]), (J >= 0) & (J < 3)
TURN = reals.multiply(const(2), reals.PI)


def named(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


def on_machine(relation, a, b):
    return reals.compare(relation, a, b, on_machine=True)


@named(ALGEBRA)
def test_algebra(rule):
    shapes = [
        lambda a, b: cos(reals.subtract(a, reals.multiply(TURN, floor(reals.divide(a, TURN))))),
        lambda a, b: reals.rounded(a, F16),
        lambda a, b: rounding(reals.subtract(a, b), F16),
        lambda a, b: reals.add(rounding(const(3), F16), a),
        lambda a, b: sin(reals.subtract(a, b)),
        lambda a, b: reals.max_over([J], IN_ROW, ROW),
    ]
    assert check_rule(rule, shapes=shapes, terms=160) > 3


@named(GUARDS)
def test_guards(rule):
    shapes = [
        lambda a, b: select(on_machine("==", b, ZERO), ZERO, reals.divide(a, b)),
        lambda a, b: reals.divide(a, select(on_machine("==", b, ZERO), ONE, b)),
        lambda a, b: reals.log(select(on_machine("<", ZERO, a), a, b)),
    ]
    assert check_rule(rule, shapes=shapes, terms=60) > 3


@named(PICKING)
def test_picking(rule):
    def best(row):
        return within(scans.first_greatest(J, IN_ROW, row), 0, 2)

    def in_blocks(width, way):
        k, block = var("k"), var("block")
        row = reals.read("x", [I + 3 * block + J])
        tops = substitute(reals.max_over([J], IN_ROW, row), {block: k})
        won = within(scans.first_greatest(k, (k >= 0) & (k < 2), tops), 0, 1)
        return substitute(width * block + way * best(row), {block: won})

    shapes = [lambda a, b, s=s: in_blocks(*s) for s in ((3, 1), (3, -1), (1, 1), (-3, 1))]
    shapes += [lambda a, b, s=s: reals.total([J], IN_ROW, select(equal(J + s, best(ROW)), ROW, ZERO)) for s in (0, 1)]
    assert check_rule(rule, shapes=shapes, terms=60)


@named([rule for rule in POSITIONS if rule not in PICKING])
def test_positions_with_a_small_number_put_in(rule):
    def rewrite(prover, facts, term):
        result = rule.rewrite(prover, facts, term)
        return None if result is None else replace(result, dict.fromkeys(subterms(result, TermOp.OPAQUE), const(-8)))

    shapes = [lambda a, b: scans.first_greatest(J, IN_ROW, ROW)]
    assert check_rule(dataclasses.replace(rule, rewrite=rewrite), shapes=shapes, terms=4)


@pytest.mark.parametrize("which", [0, 1])
def test_underflow_where_it_is_justified(which):
    def rewrite(prover, facts, form):
        underflow = Underflow({"x": 40, "y": 40})
        result = underflow.rules[which].rewrite(prover, facts, form)
        return result if underflow.is_justified else None

    shapes = [
        lambda a, b: reals.exp(reals.subtract(a, const(400))),
        lambda a, b: reals.power(reals.exp(reals.add(a, const(400))), -1),
    ]
    rule = dataclasses.replace(Underflow({}).rules[which], rewrite=rewrite)
    assert check_rule(rule, shapes=shapes, tolerance=1e-40, terms=100) > 3


def _root_of_square(prover, facts, term):
    base = term.args[0]
    return base.args[0] if (term.number, base.op, base.data) == (Fraction(1, 2), TermOp.POWER, 2) else None


def _split_log(prover, facts, term):
    return reals.add(*map(reals.log, term.args[0].args)) if term.args[0].op is TermOp.MULTIPLY else None


SHAPES = [lambda a, b: reals.power(reals.power(a, 2), Fraction(1, 2)), lambda a, b: reals.log(reals.multiply(a, b))]


@named(
    [
        Rule("false for a negative number", TermOp.POWER, _root_of_square),
        Rule("undefined for two negative numbers", TermOp.LOG, _split_log),
        Rule("slightly off", TermOp.EXP, lambda prover, facts, t: reals.multiply(t, const(Fraction(1000001, 1000000)))),
        Rule("a false bound", TermOp.FUNCTION, lambda p, f, t: reals.compare("<", t, ONE), phase=Phase.SOLVER),
    ]
)
def test_a_false_rule_is_caught(rule):
    with pytest.raises(AssertionError, match=rf"{rule.name}: .* but the rule gives .*\n  at i = "):
        check_rule(rule, shapes=SHAPES)


def test_a_side_condition_makes_it_true():
    def rewrite(prover, facts, term):
        is_positive = all(prover.signs(facts, factor) == {1} for factor in term.args[0].args)
        return _split_log(prover, facts, term) if is_positive else None

    assert check_rule(Rule("split", TermOp.LOG, rewrite), shapes=SHAPES[1:])


@pytest.mark.parametrize(("result", "message"), [(None, "never fired"), (1, "must return a term")])
def test_a_rule_that_checks_nothing_is_not_passed(result, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(Rule("idle", TermOp.ADD, lambda prover, facts, term: result), terms=30)


def has_sign(value, number):
    return np.sign(number) in value


def test_signs_of_terms():
    checked = check_term_transfers(SIGNS, has_sign, terms=400)
    unmade = (None, TermOp.PI, TermOp.GROUP, TermOp.LOG, TermOp.READ)  # Only a bound in floats reads a magnitude.
    assert all(checked[op] for op in SIGNS.term_transfers if op not in unmade)


def test_signs_of_tiles():
    def contains(value, tile, registers):
        return bool(value) and set(np.sign(tile.astype(float)[tile == tile]).ravel()) <= value

    checked = check_domain(SIGNS, contains, programs=60)
    assert all(checked[primitive] for primitive in SIGNS.transfers)


def test_magnitudes_of_terms():
    ranges = {"x": 40, "y": 40}
    checked = check_term_transfers(MAGNITUDES, lambda bound, x: abs(x) <= bound * (1 + 1e-9), context=ranges, terms=400)
    assert all(checked[op] for op in MAGNITUDES.term_transfers if op)
    check_domain(MAGNITUDES, lambda bound, tile, registers: bound == np.inf, values=[0.0, 1.0, 40.0], programs=0)


def test_a_false_transfer_function_is_caught():
    domain = Domain("hasty", SIGNS.top, SIGNS.bottom, operator.le, operator.or_, operator.or_)
    domain.term(TermOp.POWER)(lambda of, term: frozenset({1}) if term.number == 2 else None)
    with pytest.raises(AssertionError, match=r"hasty: .* but is 0"):
        check_term_transfers(domain, has_sign)


def test_a_proof_needs_the_bound_on_a_sum_of_exponentials():
    weights = reals.total([J], IN_ROW, reals.exp(reals.subtract(ROW, reals.max_over([J], IN_ROW, ROW))))
    facts, clamped = Facts.of(I >= 0), reals.maximum(weights, ONE)
    for rules, is_proved in ((ALGEBRA, True), ((), False), (ALGEBRA, True)):
        normal = Normaliser(weights, facts, Rewriter(built_in=rules))
        assert (not Comparison(facts, clamped, weights, normal).open_cases()) == is_proved
