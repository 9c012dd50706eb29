"""What a term means, in plain Python, one point at a time. It shares no code with `terms.evaluate`."""

import math
import operator
import random
from fractions import Fraction
from functools import cache

from formalera.domains.terms import ONE, Sort
from formalera.domains.terms.core import bound_variables
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials

WINDOW = (-12, 40)  # Searched for a bound variable with no evident bounds. Generated sets lie inside.
JUNK = 0.8125  # The value of an undefined operation, when every operation is taken to be total.


class TooLarge(Exception):
    """Floats would overflow where the reals do not, so the point says nothing."""


def floordiv(n, d):
    return n // d if d else n


def truncdiv(n, d):
    return math.trunc(Fraction(n, d)) if d else n


def wrap(value, least, greatest):
    return least + (value - least) % (greatest - least + 1)


def add(*parts):
    """Cancellation down to rounding error gives exactly 0, as over the reals."""
    total = sum(parts)
    cancelled = isinstance(total, float) and math.isfinite(total) and abs(total) < 1e-11 * max(map(abs, parts))
    return 0.0 if cancelled else total


def greatest(*parts):
    return math.nan if any(map(math.isnan, parts)) else max(parts, default=-math.inf)


def power(base, exponent):
    if exponent.denominator != 1 and base < 0:
        return math.nan
    if base == 0 and exponent < 0:
        return math.nan
    if math.isfinite(base) and base and not 1e-30 < abs(base) < 1e30 and isinstance(base, float):
        raise TooLarge
    return base ** (int(exponent) if exponent.denominator == 1 else float(exponent))


def exp(a):
    if math.isfinite(a) and abs(a) > 12:
        raise TooLarge
    return math.exp(a)


def log(a):
    return -math.inf if a == 0 else math.nan if not a > 0 else 0.0 if abs(a - 1) < 1e-11 else math.log(a)


def compare(relation, a, b):
    if math.isfinite(a) and math.isfinite(b):
        a, b = add(a, -b), 0
    return {"<": a < b, "<=": a <= b, "==": a == b}[relation]


PLAIN = {
    "true": lambda: True,
    "false": lambda: False,
    "nan": lambda: math.nan,
    "pi": lambda: math.pi,
    "floordiv": floordiv,
    "mod": lambda n, d: n - d * floordiv(n, d),
    "truncdiv": truncdiv,
    "truncmod": lambda n, d: n - d * truncdiv(n, d),
    "min": min,
    "max": max,
    "within": lambda value, least, greatest: value,
    "nonnegative": lambda a: a >= 0,
    "zero": lambda a: a == 0,
    "not": operator.not_,
    "group": lambda a: a,
    "rounded": lambda a: a,
    "truncate": math.trunc,
    "add": add,
    "multiply": operator.mul,
    "negative": operator.neg,
    "exp": exp,
}


def tensors(seed):
    """Inputs with every index in range, and with many zeros and ties."""

    @cache
    def read(name, *indices):
        rng = random.Random(f"{seed}{name}{indices}")
        return rng.choice((-2.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 1.0, 1.5, 2.0)[5 * (seed % 2) :])

    return read


def value(term, point, read=None, *, total=False):
    """With `total`, what is undefined is an arbitrary finite number: that is how a normal form is read."""
    return _compiled(term, total)({**point, "read": read})


def _number(c):
    return c if isinstance(c, int) else float(c)


@cache
def _compiled(term, total):
    op, data = term.op, term.data
    args = [_compiled(arg, total) for arg in term.args]

    def defined(x):
        return JUNK if total and not math.isfinite(x) else x

    match op:
        case "var":
            return lambda env: env[term]
        case "const":
            return lambda env: _number(data)
        case "and" | "or":
            join = all if op == "and" else any
            return lambda env: join(arg(env) for arg in args)
        case "select":
            return lambda env: args[1](env) if args[0](env) else args[2](env)
        case "exists":
            points = _points(term, total)
            return lambda env: any(True for _ in points(env))
        case "sum":
            points = _points(term, total)
            return lambda env: add(0, *map(args[1], points(env)))
        case "most" | "greatest":
            candidates = _candidates(term, total)
            return lambda env: defined(greatest(*candidates(env)))
        case "read":
            convert = int if term.sort is Sort.INT else float
            return lambda env: convert(env["read"](data, *(arg(env) for arg in args)))
    function = (
        PLAIN.get(op)
        or {
            "poly": lambda *xs: add(*(_number(c) * x for c, x in zip(data, xs, strict=True))),
            "product": lambda *xs: math.prod(defined(power(x, e)) for x, e in zip(xs, data, strict=True)),
            "power": lambda x: defined(power(x, data)),
            "log": lambda x: defined(log(x)),
            "wrap": lambda x: wrap(x, *data),
            "bitwise": lambda a, b: {"and": a & b, "or": a | b, "xor": a ^ b}[data],
            "compare": lambda a, b: compare(data[0], a, b),
            "infinity": lambda: data * math.inf,
            "literal": lambda: data[0],
        }[op]
    )
    return lambda env: function(*[arg(env) for arg in args])


def _candidates(term, total):
    """The numbers that a maximum chooses from. A maximum over no points adds none."""
    if term.op == "greatest":
        parts = [_candidates(arg, total) for arg in term.args]
        return lambda env: [x for part in parts for x in part(env)]
    if term.op == "most":
        points, body = _points(term, total), _compiled(term.args[1], total)
        return lambda env: list(map(body, points(env)))
    single = _compiled(term, total)
    return lambda env: [single(env)]


def _points(binder, total):
    """Enumerates one variable after another, and tests each part of the set as early as it can."""
    variables, parts = bound_variables(binder), conjuncts(binder.args[0])
    last = {part: max((i for i, v in enumerate(variables) if v in part.free), default=-1) for part in parts}
    tests = {i: [_compiled(p, total) for p in parts if last[p] == i] for i in range(-1, len(variables))}
    ends = [[e for p in parts if last[p] == i and (e := _end(p, v, total))] for i, v in enumerate(variables)]

    def points(env, depth=0):
        if not all(test(env) for test in tests[depth - 1]):
            return
        if depth == len(variables):
            yield env
            return
        limits = [(c, rest(env)) for c, rest in ends[depth]]
        least = max((-(k // c) for c, k in limits if c > 0), default=WINDOW[0])
        most = min((k // -c for c, k in limits if c < 0), default=WINDOW[1])
        for i in range(least, most + 1):
            yield from points({**env, variables[depth]: i}, depth + 1)

    return points


def _end(part, variable, total):
    """(c, rest) if `part` is c * variable + rest >= 0."""
    parts = monomials(part.args[0]) if part.op == "nonnegative" else {}
    c = parts.pop(variable, 0)
    if not c or any(variable in monomial.free for monomial in parts):
        return None
    rest = [(k, _compiled(ONE * m, total)) for m, k in parts.items()]
    return c, lambda env: sum(k * monomial(env) for k, monomial in rest)


def close(a, b):
    return a == b or math.isclose(a, b, rel_tol=1e-7, abs_tol=1e-7) or (math.isnan(a) and math.isnan(b))
