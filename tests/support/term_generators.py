"""Seeded random terms. An integer term or a condition comes with a Python function that means the same."""

import itertools
import operator
import random
from fractions import Fraction

import term_oracle as oracle

from formalera.domains.terms import ONE, TRUE, ZERO, const, equal, integers, reals, select, substitute, var, within_box
from formalera.domains.terms.logic import exists

A, B, C = VARIABLES = var("a"), var("b"), var("c")
I, M, N = var("i"), var("M"), var("N")  # noqa: E741
LIMITS = (-4, 3)

RING = [(operator.add,) * 2, (operator.sub,) * 2]
DIVISIONS = [
    (integers.floordiv, oracle.floordiv),
    (integers.mod, oracle.PLAIN["mod"]),
    (integers.truncdiv, oracle.truncdiv),
    (integers.truncmod, oracle.PLAIN["truncmod"]),
]
EXTREMES = [(integers.minimum, min), (integers.maximum, max)]
RELATIONS = [*((r, r) for r in (operator.lt, operator.le, operator.gt, operator.ge)), (equal, operator.eq)]


def _applied(pair, *operands):
    build, meaning = pair
    return build(*(term for term, _ in operands)), lambda point: meaning(*(f(point) for _, f in operands))


def _constant(k):
    return const(k), lambda point: k


def integer(rng, depth, scope=VARIABLES):
    if depth == 0 or rng.random() < 0.15:
        v = rng.choice(scope)
        return _constant(rng.randint(-3, 5)) if rng.random() < 0.25 else (v, lambda point: point[v])

    def operand():
        return integer(rng, depth - 1, scope)

    match rng.choice("+++**kk//%%mswb"):
        case "+":
            return _applied(rng.choice(RING), operand(), operand())
        case "*":
            return _applied((operator.mul,) * 2, operand(), integer(rng, 0, scope))
        case "k":
            return _applied((operator.mul,) * 2, operand(), _constant(rng.choice((-2, -1, 2, 3, 4))))
        case "/":
            return _applied(rng.choice(DIVISIONS), operand(), _constant(rng.choice((-2, 1, 2, 2, 3, 4))))
        case "%":
            return _applied(rng.choice(DIVISIONS), operand(), integer(rng, depth // 3, scope))
        case "m":
            return _applied(rng.choice(EXTREMES), operand(), operand())
        case "s":
            choose = (select, lambda c, a, b: a if c else b)
            return _applied(choose, condition(rng, depth - 1, scope), operand(), operand())
        case "w":
            return _applied((lambda t: integers.wrap(t, LIMITS), lambda x: oracle.wrap(x, *LIMITS)), operand())
    name, meaning = rng.choice([("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)])
    return _applied((lambda a, b: integers.bitwise(name, a, b), meaning), operand(), integer(rng, 0, scope))


def condition(rng, depth, scope=VARIABLES):
    kind = rng.choice("<<<&|~EE") if depth else "<"
    if kind == "<":
        return _applied(rng.choice(RELATIONS), integer(rng, min(depth + 1, 2), scope), integer(rng, depth // 2, scope))
    if kind == "~":
        return _applied((operator.invert, operator.not_), condition(rng, depth - 1, scope))
    if kind in "&|":
        connective = operator.and_ if kind == "&" else operator.or_
        return _applied((connective,) * 2, condition(rng, depth - 1, scope), condition(rng, depth - 1, scope))
    k, least, outer = var(f"k{len(scope)}"), rng.randint(-2, 1), rng.choice(scope)
    inside, holds = condition(rng, depth - 1, (*scope, k, k))
    found = exists([k], (k >= least) & (k <= outer) & inside)
    pair = found, lambda point: any(holds({**point, k: j}) for j in range(least, point[outer] + 1))
    return pair if rng.random() < 0.5 else _applied((operator.invert, operator.not_), pair)


def box(rng, variables=VARIABLES):
    """A small range for each variable, as a condition, and all its points in lexicographic order."""
    ranges = [range(least := rng.choice((-3, -1, 0, 0, 1, 1)), least + rng.choice((1, 3, 4, 5))) for _ in variables]
    inside = within_box([v - r.start for v, r in zip(variables, ranges, strict=True)], [len(r) for r in ranges])
    return inside, [dict(zip(variables, values, strict=True)) for values in itertools.product(*ranges)]


class Reals:
    """Real terms over i, M and N. `shape` chooses the formula, and `style` how it is tiled and spelt.

    One shape in two styles gives two equal terms, unless a slip, such as a mask off by one, gets in.
    """

    def __init__(self, shape, style=0, slips=0.0):
        self.shape, self.style, self.slips = random.Random(shape), random.Random(f"{shape}/{style}"), slips

    def slip(self):
        return self.style.choice((-1, 1)) if self.style.random() < self.slips else 0

    def index(self, scope):
        j, k = scope[-1], self.shape.choice(scope)
        return self.shape.choice((j, j, j, j, k, k, j + 1, j + k, 2 * j, j // 2, j % 2, N - 1 - j, ZERO)) + self.slip()

    def leaf(self, scope):
        pick = self.shape.random()
        if pick < 0.7:
            indices = [self.index(scope) for _ in range(self.shape.choice((1, 1, 2)))]
            return reals.read(self.shape.choice("xxy") * len(indices), indices)
        if pick < 0.93:
            return self.shape.choice((ZERO, ONE, const(2), const(-1), const(Fraction(1, 2)), N, M, scope[-1]))
        return self.shape.choice((reals.MINUS_INFINITY, reals.MINUS_INFINITY, reals.INFINITY))

    def mask(self, depth, scope):
        j, k = scope[-1], self.shape.choice((*scope, N, M))
        if self.shape.random() < 0.6:
            return self.shape.choice((j < M, j <= k, equal(j, k), equal(j % 2, 0), j + k > 1, N > 1))
        return reals.compare(self.shape.choice(("<", "<=", "==")), self.term(depth - 1, scope), self.leaf(scope))

    def reduction(self, fold, neutral, depth, scope):
        size = self.shape.choice((N, N, M, const(3), scope[-1], N - 1)) + self.slip()
        j, p, q = (var(f"{name}{len(scope)}") for name in "jpq")
        body = self.term(depth - 1, (*scope, j))
        combine, width = reals.add if fold is reals.total else reals.maximum, self.style.choice((2, 3))
        neutral = ONE if self.slip() else neutral

        def at(position):
            return substitute(body, {j: position})

        match self.style.choice(("plain", "plain", "tiled", "lanes", "reversed", "peeled", "split", "padded")):
            case "tiled" | "lanes" as order:
                position = width * p + q
                axes = [([p], (p >= 0) & (width * p < size)), ([q], within_box([q], [width]))]
                outer, inner = axes if order == "tiled" else axes[::-1]
                return fold(*outer, fold(*inner, select(position < size + self.slip(), at(position), neutral)))
            case "reversed":
                return fold([p], within_box([p], [size]), at(size - 1 - p + self.slip()))
            case "peeled":
                first = at(ZERO) if self.slip() else select(size > 0, at(ZERO), neutral)
                return combine(first, fold([j], (j >= 1 + self.slip()) & (j < size), body))
            case "split":
                inside = within_box([j], [size])
                return combine(fold([j], inside & (j < M + self.slip()), body), fold([j], inside & (j >= M), body))
            case "padded":
                return fold([j], within_box([j], [size + width]), select(j < size, body, neutral))
        return fold([j], within_box([j], [size]), body)

    def term(self, depth, scope=(I,)):
        if depth <= 0 or self.shape.random() < 0.1:
            return self.leaf(scope)
        kind = self.shape.choice("++-**//^^elgsscSSSMM" if len(scope) < 3 else "++-**//^^elgssc")
        if kind in "SM":
            fold = (reals.total, ZERO) if kind == "S" else (reals.max_over, reals.MINUS_INFINITY)
            return self.reduction(*fold, depth, scope)
        a = self.term(depth - 1, scope)
        if kind == "^":
            return reals.power(a, self.shape.choice((2, 2, 3, -1, -2, Fraction(1, 2), Fraction(1, 2), Fraction(-1, 2))))
        if kind in "el":
            return reals.exp(a) if kind == "e" else reals.log(a)
        b = self.term(depth - self.shape.choice((1, 2)), scope)
        if kind == "c":  # Something cancels, but only where it is defined and finite.
            detours = (
                reals.divide(reals.multiply(a, b), b),
                reals.subtract(reals.add(a, b), b),
                reals.exp(reals.log(a)),
                reals.log(reals.exp(a)),
                reals.power(reals.power(a, 2), Fraction(1, 2)),
                reals.power(reals.power(a, Fraction(1, 2)), 2),
            )
            return self.style.choice((a, a, a, reals.absolute(a), *detours))
        if kind == "s":
            mask = self.mask(depth - 1, scope)
            return self.style.choice((select(mask, a, b), select(~mask, b, a)))
        operations = {"+": reals.add, "-": reals.subtract, "*": reals.multiply, "/": reals.divide, "g": reals.maximum}
        return operations[kind](a, b)


SIZES = (N >= 0) & (M >= 1) & (I >= 0)


def real_inputs(count=12):
    """Points of SIZES, each with its tensors."""
    rng = random.Random(0)
    for seed in range(count):
        yield {N: seed % 5, M: rng.randint(1, 3), I: rng.randint(0, 2)}, oracle.tensors(seed)


def algebra(rng, depth):
    """Powers, logarithms and maxima of very few atoms, so that much cancels."""
    if depth == 0 or rng.random() < 0.1:
        x, y = reals.read("x", [I]), reals.read("y", [I])
        return rng.choice((x, x, x, x, y, N, M, ONE, const(2), const(-1), const(Fraction(1, 4))))
    a, pick = algebra(rng, depth - 1), rng.random()
    if pick < 0.3:
        return reals.power(a, rng.choice((2, 3, -1, -2, *map(Fraction, ("1/2", "-1/2", "3/2", "1/3", "2/3")))))
    if pick < 0.55:
        return rng.choice((reals.exp, reals.log, reals.negative, reals.absolute))(a)
    combine = rng.choice((reals.add, reals.subtract, reals.multiply, reals.multiply, reals.divide, reals.maximum))
    return combine(a, algebra(rng, rng.randrange(depth)))


def odd_reductions(rng):
    """Two reductions of one body, over sets and indices that are skewed, strided, overlapping or empty."""
    p, q = var("p"), var("q")

    def index():
        flat = p * rng.choice((0, 1, 1, 2, 3, -1, M)) + q * rng.choice((0, 1, 1, 2, -1)) + rng.choice((0, 0, 1, I))
        return rng.choice((flat, flat, flat, flat, flat // 2, flat % 2, flat % M, flat // M, integers.minimum(flat, M)))

    def where():
        starts, sizes = [rng.choice((0, 0, 0, 1)) for _ in "pq"], [rng.choice((N, M, 1, 2, 3)) for _ in "pq"]
        extra = rng.choice((TRUE, TRUE, index() < N, index() >= I, equal(index(), M), ~equal(p, q), q <= p))
        return within_box([p - starts[0], q - starts[1]], sizes) & extra

    x = reals.read("x", [index()])
    other = rng.choice((ONE, ONE, index(), reals.read("y", [index()]), reals.power(N, -1)))
    body = rng.choice((reals.multiply(x, other), reals.read("xx", [index(), index()]), other))
    fold, combine = rng.choice(
        ((reals.total, reals.add), (reals.total, reals.subtract), (reals.max_over, reals.maximum))
    )
    second = rng.choice((fold([p, q], where(), body), substitute(body, {p: ZERO, q: ZERO})))
    return combine(fold([p, q], where(), body), second)
