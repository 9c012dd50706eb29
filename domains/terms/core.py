"""The term node, substitution and binders.

Equal terms are the same object, so `is` and `==` both compare structure in constant time. A bound
variable is named after the height of its binder, which makes renamed reductions the same object too.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

from formalera.domains.terms.ops import TermOp

Number = int | Fraction


class Sort(Enum):
    BOOL = "bool"
    INT = "int"
    REAL = "real"


class Term:
    """`op(*args)`, with `data` for what is not a term. The operators do polynomial arithmetic."""

    __slots__ = ("__weakref__", "args", "data", "free", "height", "key", "op", "ops", "sort")

    op: TermOp
    args: tuple[Term, ...]
    data: Any
    sort: Sort
    free: frozenset[Term]  # The variables that occur unbound.
    ops: frozenset[TermOp]  # Every op at or below this node, so that walks can stop early.
    height: int  # How deeply binders nest inside.
    key: int  # Orders terms by structure alone, the same in every process.

    def __add__(self, other: Term | Number) -> Term:
        return polynomials.combine(((self, 1), (lift(other), 1)))

    def __sub__(self, other: Term | Number) -> Term:
        return polynomials.combine(((self, 1), (lift(other), -1)))

    def __rsub__(self, other: Number) -> Term:
        return lift(other) - self

    def __neg__(self) -> Term:
        return polynomials.combine(((self, -1),))

    def __mul__(self, other: Term | Number) -> Term:
        return polynomials.multiply(self, lift(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Term | int) -> Term:
        return integers.floordiv(self, lift(other))

    def __mod__(self, other: Term | int) -> Term:
        return integers.mod(self, lift(other))

    def __ge__(self, other: Term | int) -> Term:
        return logic.nonnegative(self - other)

    def __gt__(self, other: Term | int) -> Term:
        return logic.nonnegative(polynomials.combine(((self, 1), (lift(other), -1), (const(1), -1))))

    def __le__(self, other: Term | int) -> Term:
        return lift(other) >= self

    def __lt__(self, other: Term | int) -> Term:
        return lift(other) > self

    def __and__(self, other: Term) -> Term:
        return logic.all_of((self, other))

    def __or__(self, other: Term) -> Term:
        return logic.any_of((self, other))

    def __invert__(self) -> Term:
        return logic.negate(self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value: compare it with TRUE, or ask Facts to prove it")

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_parts, (self.op, self.args, self.data, self.sort)

    def __repr__(self) -> str:
        from formalera.domains.terms.printing import show

        return show(self)


BINDERS = frozenset({TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.EXISTS, TermOp.PRODUCT_OVER, TermOp.SCAN})
_NOTHING: frozenset[Any] = frozenset()
_INTERNED: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    """Reuses an operand where it can: most nodes have the same sets as a child."""
    result = _NOTHING
    for other in sets:
        if not other <= result:
            result = other if result <= other else result | other
    return result


def node(op: str, sort: Sort, args: tuple[Term, ...] = (), data: Any = None) -> Term:
    """The one term with these parts. Only constructors call this: it simplifies nothing."""
    identity = (op, sort.value, args, data)
    term = _INTERNED.get(identity)
    if term is None:
        term, op = Term(), TermOp(op)
        term.op, term.sort, term.args, term.data = op, sort, args, data
        term.key = hash((zlib.crc32(f"{op}{data}".encode()), *[arg.key for arg in args]))
        term.free = frozenset((term,)) if op == "var" else _union([arg.free for arg in args])
        below = _union([arg.ops for arg in args])
        term.ops = below if op in below else below | {op}
        term.height = max([arg.height for arg in args], default=0)
        if op in BINDERS:
            term.height = data[1]
            term.free = term.free.difference(bound_variables(term))
        _INTERNED[identity] = term
    return term


@lru_cache(maxsize=4096)
def const(value: Number) -> Term:
    if value.denominator == 1:
        return node(TermOp.CONST, Sort.INT, data=int(value))
    return node(TermOp.CONST, Sort.REAL, data=value)


def lift(value: Term | Number) -> Term:
    return value if isinstance(value, Term) else const(value)


@lru_cache(maxsize=4096)
def var(name: str) -> Term:
    """An integer variable. Names that start with a punctuation mark belong to the engine."""
    return node(TermOp.VAR, Sort.INT, data=name)


def is_size(term: Term) -> bool:
    """A variable that the user named. An index or a bound variable starts with a sign."""
    return term.op is TermOp.VAR and term.data[0].isalpha()


def fresh(number: int, taken: frozenset[Term]) -> tuple[Term, ...]:
    """The first variables not in `taken`. Equal inputs give equal names, so caches keep hitting."""
    unused = (v for v in (var(f"'{i}") for i in count()) if v not in taken)
    return tuple(islice(unused, number))


def ordered(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(sorted(terms, key=lambda term: term.key))


Constructor = Callable[..., Term]
_CONSTRUCTORS: dict[str, Constructor] = {}


def rebuilds(*ops: str) -> Callable[[Constructor], Constructor]:
    """Registers `f(old, *args)` as the way to rebuild these ops. Other ops are rebuilt as they are."""

    def register(constructor: Constructor) -> Constructor:
        _CONSTRUCTORS.update(dict.fromkeys(ops, constructor))
        return constructor

    return register


def rebuild(term: Term, args: Sequence[Term]) -> Term:
    """`term` with new arguments, simplified."""
    args = tuple(args)
    if args == term.args:
        return term
    constructor = _CONSTRUCTORS.get(term.op)
    return constructor(term, *args) if constructor else node(term.op, term.sort, args, term.data)


def rebuild_parts(op: str, args: tuple[Term, ...], data: Any, sort: Sort) -> Term:
    return node(op, sort, args, data)


def substitute(term: Term, values: Mapping[Term, Term]) -> Term:
    """Replaces variables, all at once."""
    names = frozenset(values)
    return _rewrite(term, lambda t: names.isdisjoint(t.free), values)


def replace(term: Term, values: Mapping[Term, Term]) -> Term:
    """Replaces whole subterms, outermost first."""
    ops = frozenset(old.op for old in values)
    return _rewrite(term, lambda t: ops.isdisjoint(t.ops), values)


def _rewrite(
    term: Term,
    untouched: Callable[[Term], bool],
    replacements: Mapping[Term, Term],
) -> Term:
    # A replacement with binders of its own raises the height of the binders above it.
    renames_binders = any(new.height for new in replacements.values())
    taken = _union([t.free for t in (term, *replacements, *replacements.values())]) if renames_binders else _NOTHING

    def walk(root: Term, taken: frozenset[Term]) -> Term:
        done: dict[Term, Term] = {}

        def visit(t: Term) -> Term:
            if untouched(t):
                return t
            result = done.get(t)
            if result is None:
                result = replacements.get(t)
            if result is None:
                if renames_binders and t.op in BINDERS:
                    variables, *parts = unbind(t, taken)
                    inner = taken.union(variables)
                    result = rebind(t, variables, *(walk(part, inner) for part in parts))
                else:
                    result = rebuild(t, [visit(arg) for arg in t.args])
            done[t] = result
            return result

        return visit(root)

    return walk(term, taken)


def subterms(term: Term, *ops: str) -> Iterator[Term]:
    """Each subterm once, children first; with `ops`, only those. Bound variables stay unopened."""
    wanted, seen = frozenset(ops), set[Term]()
    stack = [(term, False)]
    while stack:
        t, expanded = stack.pop()
        if expanded:
            yield t
        elif t not in seen and not (ops and wanted.isdisjoint(t.ops)):
            seen.add(t)
            if not ops or t.op in wanted:
                stack.append((t, True))
            stack.extend((arg, False) for arg in reversed(t.args))


def bound_variables(binder: Term) -> tuple[Term, ...]:
    number, height = binder.data
    return tuple(var(f"#{height}.{i}") for i in range(number))


def bind(op: str, sort: Sort, variables: Sequence[Term], where: Term, body: Term) -> Term:
    """The reduction `op` of `body` over the integer points `variables` that satisfy `where`."""
    height = 1 + max(where.height, body.height)
    names = {v: var(f"#{height}.{i}") for i, v in enumerate(variables)}
    parts = (substitute(where, names), substitute(body, names))
    return _CONSTRUCTORS[op](node(op, sort, parts, (len(variables), height)), *parts)


def unbind(binder: Term, taken: frozenset[Term] = _NOTHING) -> tuple[tuple[Term, ...], Term, Term]:
    """(variables, where, body) of a reduction, with variables that are new to it and to `taken`."""
    variables = fresh(binder.data[0], taken | binder.free)
    names = dict(zip(bound_variables(binder), variables, strict=True))
    where, body = binder.args
    return variables, substitute(where, names), substitute(body, names)


def rebind(binder: Term, variables: Sequence[Term], where: Term, body: Term) -> Term:
    return bind(binder.op, binder.sort, variables, where, body)


# The operators above need these modules, and they need the node.
from formalera.domains.terms import integers, logic, polynomials  # noqa: E402


def rewritten(root: Term, op: str, rewrite: Callable[[Term], Term]) -> Term:
    """Innermost first. Each binder is bound again, since its height may change."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if op in term.ops and term not in done:
            if term.op in BINDERS:
                variables, where, body = unbind(term)
                rebuilt = rebind(term, variables, visit(where), visit(body))
            else:
                rebuilt = rebuild(term, [*map(visit, term.args)])
            done[term] = rewrite(rebuilt) if rebuilt.op == op else rebuilt
        return done.get(term, term)

    return visit(root)
