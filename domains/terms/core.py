"""The term node, substitution and binders.

Equal terms are the same object, so `is` and `==` both compare structure in constant time. A bound
variable is named after the height of its binder, which makes renamed reductions the same object too.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple
from weakref import ref

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms.ops import (
    Binder,
    Cause,
    FloatComparison,
    FloatLiteral,
    FloatOperation,
    Number,
    Sort,
    TermOp,
)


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

    # `data` again, under the name and type that it has for some ops. Test the op first: these check nothing.
    name: str  # VAR, READ, OPAQUE, FUNCTION, BITWISE, SHIFTED
    number: Number  # CONST, POWER
    integer: int  # A CONST of the sort INT; INFINITY
    numbers: tuple[Number, ...]  # POLYNOMIAL, MONOMIAL
    limits: tuple[int, int]  # WRAP, TRUNCATE
    binder: Binder  # BINDERS
    comparison: FloatComparison  # COMPARE
    literal: FloatLiteral  # LITERAL
    cause: Cause  # UNKNOWN
    rounding: DType  # ROUNDED
    operation: FloatOperation  # FLOAT

    # `operators` defines these.
    __add__: ClassVar[Callable[[Term, Term | Number], Term]]
    __radd__: ClassVar[Callable[[Term, Term | Number], Term]]
    __sub__: ClassVar[Callable[[Term, Term | Number], Term]]
    __rsub__: ClassVar[Callable[[Term, Number], Term]]
    __mul__: ClassVar[Callable[[Term, Term | Number], Term]]
    __rmul__: ClassVar[Callable[[Term, Term | Number], Term]]
    __floordiv__: ClassVar[Callable[[Term, Term | int], Term]]
    __mod__: ClassVar[Callable[[Term, Term | int], Term]]
    __ge__: ClassVar[Callable[[Term, Term | int], Term]]
    __gt__: ClassVar[Callable[[Term, Term | int], Term]]
    __le__: ClassVar[Callable[[Term, Term | int], Term]]
    __lt__: ClassVar[Callable[[Term, Term | int], Term]]
    __and__: ClassVar[Callable[[Term, Term], Term]]
    __or__: ClassVar[Callable[[Term, Term], Term]]
    __neg__: ClassVar[Callable[[Term], Term]]
    __invert__: ClassVar[Callable[[Term], Term]]

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value: compare it with TRUE, or ask Facts to prove it")

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.sort, self.args, self.data)


for _view in "name number integer numbers limits binder comparison literal cause rounding operation".split():  # noqa: SIM905
    setattr(Term, _view, vars(Term)["data"])  # The same slot, so that it is as quick to read.


class OpRow(NamedTuple):
    """What an op must supply."""

    sort: Sort | None  # None if it varies.
    data: Any  # The type of `Term.data`.
    build: Callable[..., Term | None] | None  # (data, *args) -> the simplified term. None leaves the node as it is.
    value: Callable[[Any, Term], Any] | None  # (evaluation, term) -> its value in numpy. None if it has none.
    text: Callable[[Term], tuple[str, int]]  # The text, and how tightly it binds.


TABLE: dict[TermOp, OpRow] = {}  # `table` fills it, since constructors both stand in it and rebuild through it.
BINDERS = frozenset({TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.EXISTS, TermOp.PRODUCT_OVER, TermOp.SCAN, TermOp.RANKING})
_KEY = attrgetter("key")
_NOTHING: frozenset[Any] = frozenset()


class _Entry(ref[Term]):
    """As in a WeakValueDictionary, whose methods are Python code and took longer than the rest of `node`."""

    __slots__ = ("identity",)
    identity: tuple[Any, ...]


_INTERNED: dict[tuple[Any, ...], _Entry] = {}


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _INTERNED) -> None:
    if table.get(entry.identity) is entry:
        del table[entry.identity]


@lru_cache(maxsize=1 << 12)
def _with_op(ops: frozenset[TermOp], op: TermOp) -> frozenset[TermOp]:
    return ops | {op}


def node(op: TermOp, sort: Sort, args: tuple[Term, ...] = (), data: Any = None) -> Term:
    """The one term with these parts. Only constructors call this: it simplifies nothing."""
    identity = (op, sort, args, data)
    entry = _INTERNED.get(identity)
    if entry is not None and (term := entry()) is not None:
        return term
    term = Term()
    term.op, term.sort, term.args, term.data = op, sort, args, data
    fields = tuple(data) if isinstance(data, tuple) else data  # A record's names have no part in the order.
    try:
        text = f"{op}{fields}"
    except ValueError:  # Python refuses to print a number of thousands of digits.
        text = f"{op}{hash(fields) if op in (TermOp.CONST, TermOp.POLYNOMIAL) else ''}"
    keys, free, ops, height = [zlib.crc32(text.encode())], _NOTHING, _NOTHING, 0
    for arg in args:  # A set is reused where it can be: most nodes have the same sets as a child.
        keys.append(arg.key)
        if not arg.free <= free:
            free = arg.free if free <= arg.free else free | arg.free
        if not arg.ops <= ops:
            ops = arg.ops if ops <= arg.ops else ops | arg.ops
        if arg.height > height:
            height = arg.height
    if op in BINDERS:
        height, free = term.binder.height, free.difference(bound_variables(term))
    term.key, term.height, term.ops = hash(tuple(keys)), height, ops if op in ops else _with_op(ops, op)
    term.free = frozenset((term,)) if op is TermOp.VAR else free
    entry = _Entry(term, _forget)
    entry.identity = identity
    _INTERNED[identity] = entry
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
    return term.op is TermOp.VAR and term.name[0].isalpha()


@lru_cache(maxsize=1 << 12)
def fresh(number: int, taken: frozenset[Term]) -> tuple[Term, ...]:
    """The first variables not in `taken`. Equal inputs give equal names, so caches keep hitting."""
    unused = (v for v in (var(f"'{i}") for i in count()) if v not in taken)
    return tuple(islice(unused, number))


def ordered(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(sorted(terms, key=_KEY))


def build(op: TermOp, sort: Sort, args: tuple[Term, ...], data: Any) -> Term:
    """The term with these parts, simplified by its op's constructor."""
    row = TABLE[op]
    built = row.build(data, *args) if row.build else None
    return node(op, row.sort or sort, args, data) if built is None else built


def rebuild(term: Term, args: Sequence[Term]) -> Term:
    """`term` with new arguments, simplified."""
    args = tuple(args)
    return term if args == term.args else build(term.op, term.sort, args, term.data)


def substitute(term: Term, values: Mapping[Term, Term]) -> Term:
    """Replaces variables, all at once."""
    if any(new.height for new in values.values()):
        names = frozenset(values)
        return _rewrite(term, lambda t: names.isdisjoint(t.free), values)
    return term if term.free.isdisjoint(values) else _substituted(term, frozenset(values.items()))


@lru_cache(maxsize=1 << 13)
def _substituted(term: Term, pairs: frozenset[tuple[Term, Term]]) -> Term:
    done = dict(pairs)
    return _visit(term, frozenset(done), done)


def _visit(term: Term, names: frozenset[Term], done: dict[Term, Term]) -> Term:
    result = done.get(term)
    if result is None:
        args = [arg if names.isdisjoint(arg.free) else _visit(arg, names, done) for arg in term.args]
        result = done[term] = rebuild(term, args)
    return result


def replace(term: Term, values: Mapping[Term, Term]) -> Term:
    """Replaces whole subterms, outermost first."""
    ops = frozenset(old.op for old in values)
    return _rewrite(term, lambda t: ops.isdisjoint(t.ops), values)


def moved(term: Term, values: Mapping[Term, Term]) -> Term:
    """As `replace`, but keeps the image of each subterm. A term that grows at each launch is then walked once."""
    if not values or any(new.height for new in values.values()) or not all(old.free for old in values):
        return replace(term, values)
    names, done = _images(frozenset(values.items()))
    if len(done) > LIMITS.kept_values:
        done.clear()
    done.update(values)
    return term if names.isdisjoint(term.free) else _visit(term, names, done)


@lru_cache(maxsize=32)
def _images(pairs: frozenset[tuple[Term, Term]]) -> tuple[frozenset[Term], dict[Term, Term]]:
    return _NOTHING.union(*(old.free for old, _ in pairs)), {}


def _rewrite(
    term: Term,
    untouched: Callable[[Term], bool],
    replacements: Mapping[Term, Term],
) -> Term:
    # A replacement with binders of its own raises the height of the binders above it.
    renames_binders = any(new.height for new in replacements.values())
    involved = (*replacements, *replacements.values()) if renames_binders else ()
    taken = term.free.union(*[t.free for t in involved]) if renames_binders else None
    return _rewritten(term, untouched, replacements, taken, {})


def _rewritten(
    t: Term,
    untouched: Callable[[Term], bool],
    replacements: Mapping[Term, Term],
    taken: frozenset[Term] | None,
    done: dict[Term, Term],
) -> Term:
    """Binders are opened only if names are `taken`. A closure that called itself would wait for the collector."""
    if untouched(t):
        return t
    result = done.get(t)
    if result is None:
        result = replacements.get(t)
    if result is None:
        if taken is not None and t.op in BINDERS:
            variables, *parts = unbind(t, taken)
            inner = taken.union(variables)
            result = rebind(t, variables, *(_rewritten(part, untouched, replacements, inner, {}) for part in parts))
        else:
            result = rebuild(t, [_rewritten(arg, untouched, replacements, taken, done) for arg in t.args])
    done[t] = result
    return result


def subterms(term: Term, *ops: TermOp) -> Iterator[Term]:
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


def bound_variables(term: Term) -> tuple[Term, ...]:
    arity, height = term.binder
    return tuple(var(f"#{height}.{i}") for i in range(arity))


def bind(op: TermOp, sort: Sort, variables: Sequence[Term], where: Term, body: Term) -> Term:
    """The reduction `op` of `body` over the integer points `variables` that satisfy `where`."""
    height = 1 + max(where.height, body.height)
    names = {v: var(f"#{height}.{i}") for i, v in enumerate(variables)}
    parts = (substitute(where, names), substitute(body, names))
    return build(op, sort, parts, Binder(len(variables), height))


@lru_cache(maxsize=1 << 12)
def unbind(term: Term, taken: frozenset[Term] = _NOTHING) -> tuple[tuple[Term, ...], Term, Term]:
    """(variables, where, body) of a reduction, with variables that are new to it and to `taken`."""
    variables = fresh(term.binder.arity, taken | term.free)
    names = dict(zip(bound_variables(term), variables, strict=True))
    where, body = term.args
    return variables, substitute(where, names), substitute(body, names)


def rebind(term: Term, variables: Sequence[Term], where: Term, body: Term) -> Term:
    return bind(term.op, term.sort, variables, where, body)


def rewritten(root: Term, op: TermOp, rewrite: Callable[[Term], Term]) -> Term:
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
