"""Shapes: terms in the one real variable `T`. A proof about a shape serves every place where it occurs."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache, reduce

from formalera.domains.core.accuracy import NEAREST, Accuracy
from formalera.domains.core.dtypes import F32, DType
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, reals, select
from formalera.domains.terms.core import rebuild, subterms
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.terms.rounding import float_comparison

T = reals.opaque("t")
ARITHMETIC = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.POWER, TermOp.EXP, TermOp.LOG, TermOp.FUNCTION})
_EXACT = {TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.SELECT, TermOp.COMPARE, TermOp.NOT, TermOp.AND, TermOp.OR}
_NUMBERS = {TermOp.CONST, TermOp.LITERAL, TermOp.PI, TermOp.INFINITY, TermOp.NAN, TermOp.TRUE, TermOp.FALSE}
_OPS = ARITHMETIC | _EXACT | _NUMBERS | {TermOp.ROUNDED, TermOp.FLOAT}
_TWO = const(2)
# As coarse as any float32 operation of a GPU.
_COARSE = FloatOperation(F32, Accuracy(relative=16, argument=4, mode="approx", flushes=True), None)


def _square(x: Term) -> Term:
    return reals.power(x, 2)


DERIVATIVES: dict[str, Callable[[Term], Term]] = {
    "exp": reals.exp,
    "exp2": lambda x: reals.multiply(reals.LN2, reals.library("exp2", x)),
    "expm1": reals.exp,
    "log": lambda x: reals.power(x, -1),
    "log2": lambda x: reals.power(reals.multiply(reals.LN2, x), -1),
    "log1p": lambda x: reals.power(reals.add(ONE, x), -1),
    "tanh": lambda x: reals.subtract(ONE, _square(reals.library("tanh", x))),
    "erf": lambda x: reals.multiply(
        reals.multiply(_TWO, reals.power(reals.PI, Fraction(-1, 2))), reals.exp(reals.negative(_square(x)))
    ),
    "sin": reals.FUNCTIONS["cos"],
    "cos": lambda x: reals.negative(reals.FUNCTIONS["sin"](x)),
}


def near_one(bits: int, serial: int) -> Term:
    """Some number within 2^-bits of 1: one rounding error, which is the same wherever its value is used."""
    return reals.opaque("near one", (const(bits), const(serial)))


def name_of(term: Term) -> str:
    """Of an EXP, a LOG or a FUNCTION, as in `DERIVATIVES`."""
    return term.name if term.op is TermOp.FUNCTION else term.op.value


def local_derivative(term: Term, x: Term) -> Term:
    """That of the power or function at the top of `term`, at x."""
    if term.op is TermOp.POWER:
        return reals.multiply(const(term.number), reals.power(x, term.number - 1))
    return DERIVATIVES[name_of(term)](x)


@lru_cache(maxsize=1 << 10)
def derivative(shape: Term, by: Term = T) -> Term:
    """Of a shape with no branch."""
    if TermOp.OPAQUE not in shape.ops or shape.op is TermOp.OPAQUE:
        return ONE if shape is by else ZERO
    if shape.op in (TermOp.ADD, TermOp.NEGATIVE):
        return rebuild(shape, [derivative(arg, by) for arg in shape.args])
    x = shape.args[0]
    pairs = (shape.args, shape.args[::-1]) if shape.op is TermOp.MULTIPLY else ((x, local_derivative(shape, x)),)
    slopes = ((derivative(a, by), b) for a, b in pairs)
    return reduce(reals.add, (reals.multiply(slope, b) for slope, b in slopes if slope is not ZERO), ZERO)


def is_pointwise(term: Term) -> bool:
    if term.op is TermOp.FLOAT:
        return term.operation.repeats == 1
    return term.op in _OPS and (term.op is not TermOp.FUNCTION or term.name in DERIVATIVES)


class Arguments:
    """Call it for the values that a term is a function of, each alone: the term itself, and then ever deeper ones.

    They are its dominators on the way to the inputs. A constant has none. A rounding that is narrower than
    `working` has only itself, and so stays outside every shape.
    """

    def __init__(self, working: DType, *, rounds: bool) -> None:
        """`rounds` says that the kernel has a FLOAT around each operation."""
        self._working, self.rounds = working, rounds
        self._done: dict[Term, tuple[Term, ...]] = {}

    def __call__(self, term: Term) -> tuple[Term, ...]:
        if term not in self._done:
            is_narrow = term.op is TermOp.FLOAT and not term.operation.dtype.holds(self._working)
            if is_narrow or not is_pointwise(term):
                found: tuple[Term, ...] = (term,)
            elif chains := [chain for chain in map(self, term.args) if chain]:
                found = (term, *(t for t in chains[0] if all(t in chain for chain in chains[1:])))
            else:
                found = ()
            self._done[term] = found
        return self._done[term]

    def is_value(self, term: Term) -> bool:
        """Whether the kernel holds it in a register. The exact result inside a FLOAT is not held."""
        return not self.rounds or (term.op not in ARITHMETIC and term.op not in (TermOp.SUM_OVER, TermOp.PRODUCT_OVER))

    def regrouped(self, root: Term) -> Term:
        """Equal over the reals, with the factors of one value together: (x * y) * f(x) is (x * f(x)) * y."""
        done = {side: side for test in subterms(root, TermOp.COMPARE) for side in subterms(test)}  # Floats test these.

        def visit(term: Term) -> Term:
            if TermOp.MULTIPLY in term.ops and term.sort is Sort.REAL and term not in done:
                rebuilt = rebuild(term, [*map(visit, term.args)])
                is_mixed = len(self(rebuilt)) == 1
                done[term] = _GROUPED[rebuilt.op](self, rebuilt) if is_mixed and rebuilt.op in _GROUPED else rebuilt
            return done.get(term, term)

        return visit(root)


def _factors(arguments: Arguments, term: Term, depth: int = 5) -> list[Term]:
    """A function of one value stays whole."""
    if term.op is TermOp.MULTIPLY and len(arguments(term)) == 1 and depth:
        return [factor for arg in term.args for factor in _factors(arguments, arg, depth - 1)]
    return [term]


def _grouped_product(arguments: Arguments, term: Term) -> Term:
    groups: dict[tuple[Term, ...], Term] = {}
    for factor in (factors := _factors(arguments, term)):
        deepest = arguments(factor)[-1:]
        groups[deepest] = reals.multiply(groups.get(deepest, ONE), factor)
    return term if len(groups) == len(factors) else reduce(reals.multiply, groups.values())


def _grouped_choice(arguments: Arguments, term: Term) -> Term:
    """where(x > 20, x * y, f(x) * y) is where(x > 20, x, f(x)) * y."""
    test, (then, otherwise) = term.args[0], (_factors(arguments, arm) for arm in term.args[1:])
    shared = []
    for factor in [*then]:
        if factor in otherwise and arguments(factor)[-1:] != arguments(test)[-1:]:
            then.remove(factor)
            otherwise.remove(factor)
            shared.append(factor)
    choice = select(test, reduce(reals.multiply, then, ONE), reduce(reals.multiply, otherwise, ONE))
    return reduce(reals.multiply, shared, choice) if shared and len(arguments(choice)) > 1 else term


_GROUPED = {TermOp.MULTIPLY: _grouped_product, TermOp.SELECT: _grouped_choice}


def _mapped(root: Term, change: Callable[[Term], Term], done: dict[Term, Term]) -> Term:
    """Innermost first, for terms with no binder above those in `done`."""
    if root not in done:
        done[root] = change(rebuild(root, [_mapped(arg, change, done) for arg in root.args]))
    return done[root]


def shape_of(term: Term, argument: Term) -> Term:
    return _mapped(term, lambda t: t, {argument: T})


def applied(shape: Term, argument: Term) -> Term:
    """A test of a computed argument is then `on_machine`, so that real algebra does not decide it."""

    def tested(term: Term) -> Term:
        return float_comparison(term.comparison.relation, *term.args) if term.op is TermOp.COMPARE else term

    return _mapped(shape, tested, {T: argument})


@lru_cache(maxsize=1 << 10)
def as_torch_rounds(shape: Term, last: FloatOperation) -> Term:
    """With one rounding to nearest for each operation, and `last` for those that give the result."""

    @cache
    def visit(term: Term, operation: FloatOperation | None) -> Term:
        if term.op not in ARITHMETIC:
            return rebuild(term, [visit(arg, nearest if arg.sort is Sort.BOOL else operation) for arg in term.args])
        powers = [arg for arg in term.args if term.op is TermOp.MULTIPLY and arg.op is TermOp.POWER]
        exact = rebuild(term, [visit(a, None if a in powers and a.number == -1 else nearest) for a in term.args])
        return reals.computed(exact, operation) if operation else exact

    nearest = last._replace(accuracy=NEAREST)
    return visit(shape, last)


def _contracted(term: Term) -> Term:
    if term.op is TermOp.LOG and term.args[0].op is TermOp.ADD and ONE in term.args[0].args:
        a, b = term.args[0].args
        return reals.library("log1p", b if a is ONE else a)
    if term.op is TermOp.ADD and (ONE in term.args or -ONE in term.args):
        for x in (e.args[0] for e in subterms(term, TermOp.EXP)):
            if term is reals.FUNCTIONS["expm1"](x):
                return reals.library("expm1", x)
            for half in x.args if x.op is TermOp.MULTIPLY else ():
                if term is reals.FUNCTIONS["tanh"](half):
                    return reals.library("tanh", half)
    return term


@lru_cache(maxsize=1 << 10)
def without_roundings(shape: Term) -> Term:
    return _mapped(shape, lambda t: t.args[0] if t.op in (TermOp.ROUNDED, TermOp.FLOAT) else t, {})


@lru_cache(maxsize=1 << 10)
def ideal(shape: Term) -> Term:
    """With no rounding, and with tanh, expm1 and log1p in place of their formulas."""
    return _mapped(without_roundings(shape), _contracted, {})


@lru_cache(maxsize=1 << 10)
def with_rounded_tests(shape: Term) -> Term:
    """A shape over the reals in which floats still decide each comparison that is `on_machine`."""

    def rounded(term: Term) -> Term:
        if term.op is TermOp.ROUNDED:
            return reals.computed(term.args[0], _COARSE._replace(dtype=term.rounding))
        return reals.computed(term, _COARSE) if term.op in ARITHMETIC else term

    tests = (test for test in subterms(shape, TermOp.COMPARE) if test.comparison.on_machine)
    done = {test: _mapped(test, rounded, {}) for test in tests}
    return _mapped(shape, lambda t: t.args[0] if t.op is TermOp.ROUNDED else _contracted(t), done)
