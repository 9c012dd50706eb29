"""The rules that every proof has. They hold over the reals."""

from __future__ import annotations

from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.core import rebuild, unbind
from formalera.domains.terms.formats import rounds_to
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import factors, monomials

_PARITY = {"erf": -1, "sin": -1, "cos": 1}


def _whole_turns(prover: Prover, facts: Facts, form: Term) -> Term | None:
    """sin(y - p * floor(y / p)) is sin(y) if p is whole turns, and so for cos.

    Any other multiple of p would magnify the error of the literal that was read as pi.
    """
    (angle,) = form.args
    for monomial, c in monomials(angle).items() if form.data in ("sin", "cos") else ():
        for count in (a for a in factors(monomial) if a.op is TermOp.FUNCTION and a.data in ("floor", "rint")):
            if c % 2 == 0 and monomial is count * reals.PI:
                rest = angle - monomial * c
                if set(monomials(rest + powers.times(count.args[0], reals.PI * c))) <= {reals.PI}:
                    return rebuild(form, [rest])
    return None


def _parity(prover: Prover, facts: Facts, form: Term) -> Term | None:
    """f(-x) is f(x) or -f(x), so the argument gets a standard sign."""
    if form.op is not TermOp.FUNCTION:  # An earlier rule has made a number of it.
        return None
    parity = -1 if rounds_to(form) and not form.name.endswith(("rd", "ru")) else _PARITY.get(form.name)
    is_negative = next(iter(monomials(form.args[0]).values()), 0) < 0
    return rebuild(form, [-form.args[0]]) * parity if parity and is_negative else None


def _held_constant(prover: Prover, facts: Facts, form: Term) -> Term | None:
    if not (dtype := rounds_to(form)) or (value := form.args[0]).op is not TermOp.CONST:
        return None
    is_held = -dtype.largest <= value.number <= dtype.largest and value.number == float(
        dtype.round(float(value.number))
    )
    return value if is_held else None


def _greatest_term(prover: Prover, facts: Facts, maximum: Term) -> Term | None:
    """exp(max(x)) <= sum(exp(x)), over a set that is not empty."""
    variables, where, body = unbind(maximum, facts.free)
    if not facts.proves(exists(variables, where)):
        return None
    return reals.compare("<=", reals.exp(maximum), reals.total(variables, where, powers.exp(facts, body)))


ALGEBRA = (
    Rule("a cast is exact over the reals", TermOp.ROUNDED, lambda prover, facts, term: term.args[0]),
    Rule("drop whole turns", TermOp.FUNCTION, _whole_turns, phase=Phase.NORMAL),
    Rule("a number of the format rounds to itself", TermOp.FUNCTION, _held_constant, phase=Phase.NORMAL),
    Rule("even or odd function", TermOp.FUNCTION, _parity, phase=Phase.NORMAL),
    Rule("a sum is at least its greatest term", TermOp.MAX_OVER, _greatest_term, phase=Phase.SOLVER),
)
