"""Rewrites of integer terms whose side conditions the facts prove.

Splitting an address into a tensor's coordinates is no more than `//` and `%` by its sizes, followed
by these rules: (row * N + col) // N is row once 0 <= col < N is proved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from formalera.domains import proof_log
from formalera.domains.core.memo import memoised
from formalera.domains.polyhedra.conjunction import Conjunction
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, const, equal, select, var
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import BINDERS, ordered, rebind, rebuild, replace, subterms, unbind
from formalera.domains.terms.integers import congruent, floordiv, mod, wrap
from formalera.domains.terms.logic import conjuncts, exists, truth
from formalera.domains.terms.polynomials import add_up, atoms, divide, factors, monomials
from formalera.domains.theories.distinct import indices_of, is_distinct, is_unique
from formalera.domains.theories.offsets import bounds_in, with_known_ends


def _constant_quotient(facts: Conjunction, n: Term, d: Term) -> int | None:
    """n // d for d > 0, if it is the same small number everywhere."""
    quick = facts.box.bounds(n).floordiv(facts.box.bounds(d))
    if quick.lo == quick.hi:
        return int(quick.lo)
    if facts.proves(n >= 0):
        return 0 if facts.proves(n < d) else 1 if facts.proves(n >= d) and facts.proves(n < 2 * d) else None
    return -1 if facts.proves(n < 0) and facts.proves(n >= -d) else None


def _top_digits(facts: Conjunction, n: Term, radix: Term) -> Term | None:
    """n // radix, if n is evidently a multiple of it plus one digit."""
    q, r = divide(n, radix)
    carry = _constant_quotient(facts, r, radix) if q is not ZERO and facts.proves(radix > 0) else None
    return None if carry is None else q + carry


def _by_one_factor(facts: Conjunction, op: TermOp, n: Term, d: Term) -> Term | None:
    """n // (a * b) is n // a // b, and n % (a * b) is a * (n // a % b) + n % a."""
    if d.op is TermOp.CONST:
        weights = sorted({int(c) for m, c in monomials(n).items() if m is not ONE and c > 1 and d.integer % c == 0})
        candidates = [*map(const, reversed(weights))]
    else:
        candidates = atoms(d) if len(monomials(d)) == 1 and TermOp.MONOMIAL in n.ops else []
    for a in candidates if d.op is not TermOp.CONST or op is TermOp.FLOORDIV else ():
        b = divide(d, a)[0]
        if b is not ONE and (high := _top_digits(facts, n, a)) is not None:
            return simplify(facts, high // b) if op is TermOp.FLOORDIV else a * simplify(facts, high % b) + n - a * high
    return None


def _without_floor(part: Term) -> Term:
    """n // d >= 0 and n - n % d >= 0 both say n >= 0, for d > 0."""
    for atom in monomials(part.args[0]) if part.op is TermOp.NONNEGATIVE else ():
        if atom.op in (TermOp.FLOORDIV, TermOp.MOD) and atom.args[1].op is TermOp.CONST and atom.args[1].data > 0:
            n = atom.args[0]
            if part.args[0] is (atom if atom.op is TermOp.FLOORDIV else n - atom):
                return n >= 0
    return part


def by_digits(facts: Conjunction, condition: Term) -> Term:
    """q * d + r >= 0 is q >= 0 when 0 <= r < d. It rids the parts of a conjunction of products."""
    parts = tuple(map(_without_floor, conjuncts(condition)))
    condition = all_of(parts)
    for part in (part for part in parts if part.op is TermOp.NONNEGATIVE and TermOp.MONOMIAL in part.ops):
        others = all_of(other for other in parts if other is not part)
        plain = facts.assume(all_of(other for other in conjuncts(others) if TermOp.MONOMIAL not in other.ops))
        products = [factors(m) for m in monomials(part.args[0]) if m.op is TermOp.MONOMIAL]
        for radix in ordered({atom for exponents in products for atom in exponents if atom.free <= facts.free}):
            if (high := _top_digits(plain, part.args[0], radix)) is not None:
                return by_digits(facts, others & (high >= 0))
    return condition


def take_digit(facts: Conjunction, term: Term) -> Term:
    """(q * d + r) // d is q + r // d, and (q * d + r) % d is r % d, when d > 0."""
    n, d = term.args
    if not facts.proves(d > 0):
        return term
    q, r = divide(n, d)
    if term.op is TermOp.MOD and d.op is not TermOp.CONST:  # (a + b % d) % d is (a + b) % d.
        r += add_up((m.args[0] - m) * c for m, c in monomials(r).items() if m.op is TermOp.MOD and m.args[1] is d)
    if term.op is TermOp.MOD and d.op is TermOp.CONST:  # isl cannot see that row * N is a multiple of d when N is.
        products = ((m, c) for m, c in monomials(r).items() if m.op is TermOp.MONOMIAL)
        r -= add_up(m * c for m, c in products if any(facts.proves(equal(a * c % d, 0)) for a in m.args))
    carry = _constant_quotient(facts, r, d)
    if (
        carry is None and d.op is TermOp.CONST
    ):  # A step along a diagonal, such as 17 * i in rows of 16, is in both digits.
        whole = add_up(m * (c // d.integer) for m, c in monomials(r).items() if m is not ONE and c > d.integer)
        if whole is not ZERO and (carry := _constant_quotient(facts, r - whole * d, d)) is not None:
            q, r = q + whole, r - whole * d
    if carry is None and (stepwise := _by_one_factor(facts, term.op, r, d)) is not None:
        return stepwise + q if term.op is TermOp.FLOORDIV else stepwise
    if term.op is TermOp.FLOORDIV:
        if carry is None and r.op is TermOp.FLOORDIV and facts.proves(r.args[1] > 0):  # n // a // b is n // (a * b).
            return q + floordiv(r.args[0], r.args[1] * d)
        return q + (floordiv(r, d) if carry is None else carry)
    return mod(r, d) if carry is None else r - carry * d


def joined_digits(poly: Term) -> Term:
    """b * (n // (a * b)) + (n % (a * b) + r) // a is (n + r) // a, for constants a, b > 0."""
    parts = monomials(poly)
    for low, c in parts.items():
        is_digit = low.op is TermOp.MOD and (radix := low.args[1]).op is TermOp.CONST and radix.integer > 0
        if is_digit and parts.get(high := floordiv(*low.args)) == c * radix.integer:  # And b * (n // b) + n % b is n.
            return joined_digits(poly + (low.args[0] - high * radix - low) * c)
        for digit, k in monomials(low.args[0]).items() if low.op is TermOp.FLOORDIV else ():
            if digit.op is TermOp.MOD and (radix := digit.args[1]).op is (a := low.args[1]).op is TermOp.CONST:
                high, (b, left) = floordiv(digit.args[0], radix), divmod(k * radix.integer, a.integer or 1)
                if min(radix.integer, a.integer) > 0 and not left and parts.get(high) == b * c:
                    whole = floordiv(low.args[0] + (digit.args[0] - digit) * k, a)
                    return joined_digits(poly + (whole - high * b - low) * c)
    return poly


def truncation_is_floor(facts: Conjunction, term: Term) -> Term:
    """C's division is Python's when n >= 0 and d > 0."""
    n, d = term.args
    if facts.proves(d > 0) and facts.proves(n >= 0):
        return simplify(facts, floordiv(n, d) if term.op is TermOp.TRUNCDIV else mod(n, d))
    return term


def _with_divisors(facts: Conjunction, term: Term) -> Conjunction:
    """The same facts, but the intervals learn which divisors are positive. They cannot bound a quotient otherwise."""
    divisors = (t.args[1] for t in subterms(term, TermOp.FLOORDIV, TermOp.MOD) if t.free <= term.free)
    return facts.assume(all_of(d > 0 for d in divisors if not facts.box.decide(d > 0) and facts.proves(d > 0)))


def no_overflow(facts: Conjunction, term: Term) -> Term:
    """A value that fits its machine type does not wrap. One that may is wrapped once, however it was computed."""
    (value,), (least, greatest) = term.args, term.data
    box = _with_divisors(facts, value).box
    if all(box.decide(bound) or facts.proves(bound) for bound in (value >= least, value <= greatest)):
        return value
    plain = congruent(value, greatest - least + 1)
    return term if plain is value else simplify(facts, wrap(plain, term.data))


def known_extreme(facts: Conjunction, term: Term) -> Term:
    """min(a, b) is a when a <= b."""
    for a, b in (term.args, term.args[::-1]):
        if facts.proves(a <= b):
            return a if term.op is TermOp.MIN else b
    return term


def disjoint_bits(facts: Conjunction, term: Term) -> Term:
    """a | b and a ^ b are a + b when a is a multiple of a power of two that exceeds b >= 0."""
    for a, b in (term.args, term.args[::-1]) if term.data != "and" else ():
        common = math.gcd(*map(int, monomials(a).values()))
        if a is ZERO or facts.proves((b >= 0) & (b < (common & -common))):
            return a + b
    return term


def own_position(facts: Conjunction, term: Term) -> Term:
    """The value of a distinct element lies where that element does."""
    dim: int = term.data.dim
    element, size = term.args[0], term.args[1].args[3 + dim]
    if facts.box.decide(size <= 1):
        return ZERO
    if is_distinct(element) and term in indices_of(element, element) and facts.proves(is_unique(element)):
        return element.args[0].args[dim]
    return term


def known_by_intervals(facts: Conjunction, term: Term) -> Term:
    for flag in monomials(term.args[0]) if TermOp.SELECT in term.ops else ():
        if flag.op is TermOp.SELECT and flag.args[1:] == (ONE, ZERO) and term in (flag >= 1, flag <= 0, equal(flag, 0)):
            return flag.args[0] if term is (flag >= 1) else ~flag.args[0]
    outcome = facts.box.decide(term)
    return _without_count(facts, term) if outcome is None else truth(outcome)


def _without_count(facts: Conjunction, test: Term) -> Term:
    """A count is at least 1 if something is counted."""
    for count in monomials(test.args[0]) if TermOp.SUM_OVER in test.ops else ():
        total = count.args[0] if count.op is TermOp.BOUNDED else count
        if total.op is TermOp.SUM_OVER and total.sort is Sort.INT and test in (count >= 1, count <= 0, equal(count, 0)):
            variables, where, body = unbind(total, facts.free)
            is_mask = body.op is TermOp.SELECT and body.args[1:] == (ONE, ZERO) and is_integer_only(body)
            if is_mask or (body is ONE and TermOp.READ not in where.ops and is_integer_only(where)):
                some = simplify(facts, exists(variables, where & body.args[0] if is_mask else where))
                return some if test is (count >= 1) else ~some
    return test


RULES: dict[TermOp, Callable[[Conjunction, Term], Term]] = {
    TermOp.FLOORDIV: take_digit,
    TermOp.MOD: take_digit,
    TermOp.TRUNCDIV: truncation_is_floor,
    TermOp.TRUNCMOD: truncation_is_floor,
    TermOp.WRAP: no_overflow,
    TermOp.BITWISE: disjoint_bits,
    TermOp.LOCATED: own_position,
    TermOp.MIN: known_extreme,
    TermOp.MAX: known_extreme,
    TermOp.NONNEGATIVE: known_by_intervals,
    TermOp.ZERO: known_by_intervals,
}
_TRUNCATING = (TermOp.TRUNCDIV, TermOp.TRUNCMOD)
_DIVIDEND = var("?dividend")
_REWRITTEN = frozenset(RULES)
_OF_VARIABLES = frozenset({TermOp.ZERO, TermOp.NONNEGATIVE, TermOp.POLYNOMIAL, TermOp.VAR, TermOp.CONST})
_COSTLY = _REWRITTEN - {TermOp.NONNEGATIVE, TermOp.ZERO}  # Their definitions make isl sets larger.


def _either_way(test: Term, divisions: Sequence[Term]) -> Term:
    """It holds if each division may truncate or floor. Compiled code may do either with a negative dividend."""
    if test.op in (TermOp.AND, TermOp.OR):
        return rebuild(test, [_either_way(part, divisions) for part in test.args])
    for division in divisions:
        test |= replace(test, {division: (floordiv if division.op is TermOp.TRUNCDIV else mod)(*division.args)})
    return test


def _signs_implied(facts: Conjunction, parts: Sequence[Term]) -> Iterator[Term]:
    """n % 2 == 0 and n / 2 >= 0 say that n >= 0, however they round. That guard then makes both of them floors."""
    divisions: dict[Term, list[Term]] = {}
    for division in dict.fromkeys(t for part in parts for t in subterms(part, *_TRUNCATING) if not t.height):
        divisions.setdefault(division.args[0], []).append(division)
    for n, own in divisions.items():
        tests = [part for part in parts if not part.height and any(t in own for t in subterms(part, *_TRUNCATING))]
        if len(tests) > 1 and (n >= 0) not in parts and not facts.box.decide(n >= 0):
            is_positive = all(facts.proves(division.args[1] > 0) for division in own)
            if is_positive and _fails_if_negative(facts, n, _either_way(all_of(tests), own)):
                yield n >= 0


def _fails_if_negative(facts: Conjunction, n: Term, test: Term) -> bool:
    """The digits in n seldom matter, and are slow to reason about. So n first becomes a variable."""
    for atom, c in [(atom, c) for atom, c in monomials(n).items() if c in (1, -1) and atom is not ONE][:1]:
        if facts.assume(_DIVIDEND < 0).proves(~replace(test, {atom: (_DIVIDEND - n + atom * c) * c})):
            return True
    return facts.assume(simplify(facts, n) < 0).proves(~test)


def _conjunction(facts: Conjunction, term: Term) -> Term:
    """Each part matters only where the plainer parts before it hold."""
    signs = () if term.ops.isdisjoint(_TRUNCATING) else _signs_implied(facts, term.args)
    parts = sorted((*signs, *term.args), key=lambda part: len(part.ops & _COSTLY))
    done: list[Term] = []
    for part in parts:
        done.append(simplify(facts.assume(all_of(done)) if part.ops & _COSTLY else facts, part))
    return all_of(done)


def _choice(facts: Conjunction, term: Term) -> Term:
    condition, then, otherwise = term.args
    condition = simplify(facts, condition)
    outcome = facts.decide(condition)
    if outcome is not None:
        return simplify(facts, then if outcome else otherwise)
    arms = simplify(facts.assume(condition), then), simplify(facts.assume(~condition), otherwise)
    if (general := _without_first_case(facts, condition, *arms)) is not None:
        return general
    return select(condition, *arms)


def _without_first_case(facts: Conjunction, condition: Term, then: Term, otherwise: Term) -> Term | None:
    """`0 if b == 0 else offsets[b]` is `offsets[b]`."""
    if condition.op is TermOp.NOT:
        return _without_first_case(facts, ~condition, otherwise, then)
    is_case = then.op is TermOp.CONST and condition.ops <= _OF_VARIABLES and bounds_in(otherwise) == [otherwise]
    return otherwise if is_case and with_known_ends(simplify(facts.assume(condition), otherwise)) is then else None


def flag_as_choice(facts: Conjunction, product: Term) -> Term:
    """select(c, 1, 0) * n is select(c, n, 0), which is linear if n is."""
    for flag in product.args if product.sort is Sort.INT and is_integer_only(product) else ():
        if flag.op is TermOp.SELECT and {*flag.args[1:]} == {ZERO, ONE} and TermOp.UNKNOWN not in product.ops:
            return select(flag.args[0], *(replace(product, {flag: arm}) for arm in flag.args[1:]))
    return product


def _reduction(facts: Conjunction, term: Term) -> Term:
    variables, where, body = unbind(term, facts.free)
    where = simplify(facts, where)
    if term.op is TermOp.EXISTS:
        result = exists(variables, where)
        return {True: TRUE, False: FALSE, None: result}[facts.decide(result)]
    return rebind(term, variables, where, simplify(facts.assume(where), body))


@memoised(1 << 15)
def simplify(facts: Conjunction, term: Term) -> Term:
    if _REWRITTEN.isdisjoint(term.ops) and facts.pinned.isdisjoint(term.free) and term.free.isdisjoint(facts.defined):
        return term
    if term.op is TermOp.VAR:
        return const(int(facts.box.bounds(term).lo)) if term in facts.pinned else simplify(facts, facts.defined[term])
    if term.op in BINDERS:
        # Each round of a top-k has all the earlier ones in it, under conditions on its own lanes.
        is_position = term.sort is Sort.INT and (TermOp.COMPARE in term.ops or TermOp.RANKING in term.ops)
        outer = facts.around(term) if is_position else facts
        return _reduction(facts, term) if outer is facts else simplify(outer, term)
    if term.op is TermOp.SELECT:
        return _choice(facts, term)
    if term.op is TermOp.AND:
        return _conjunction(facts, term)
    if term.op is TermOp.PREVIOUS:  # Its counter names the scan, so no equal number can stand for it.
        return rebuild(term, [term.args[0], *(simplify(facts, index) for index in term.args[1:])])
    rebuilt = rebuild(term, [simplify(facts, arg) for arg in term.args])
    if rebuilt.op is not term.op:  # The constructor made something else of it, which may simplify further.
        return simplify(facts, rebuilt) if term.op in RULES else rebuilt
    if term.op is TermOp.MONOMIAL and TermOp.SELECT in rebuilt.ops:
        return flag_as_choice(facts, rebuilt)
    if term.op is TermOp.POLYNOMIAL and TermOp.MOD in rebuilt.ops:
        return joined_digits(rebuilt)
    if (rule := RULES.get(term.op)) is None:
        return rebuilt
    return proof_log.step(rule.__name__.replace("_", " "), facts.conditions, rebuilt, rule(facts, rebuilt))
