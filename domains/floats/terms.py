"""Terms in which each machine operation is wrapped in a FLOAT node."""

from __future__ import annotations

from functools import cache, lru_cache

from formalera.domains.core.accuracy import NEAREST
from formalera.domains.core.dtypes import F32, DType
from formalera.domains.core.primitives import Location
from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.core import node, rebuild
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.terms.rounding import expanded

EACH_TERM = 0  # As a count: one rounding for each term of the reduction that the node wraps.
_TREE = 32  # torch adds in a tree, and no tensor has 2^32 elements along one.
_ROUNDING = frozenset(
    TermOp[name] for name in ("ADD", "MULTIPLY", "POWER", "EXP", "LOG", "FUNCTION", "POLYNOMIAL", "MONOMIAL")
)
WHOLE = frozenset({"floor", "rint"})
POSITION = "position of"  # An OPAQUE integer. Its indices are the best value, and what else decides it.


def annotated(formula: Term, dtype: DType, location: Location | None = None) -> Term:
    """A formula as torch computes it: each operation rounds once to `dtype`, and each cast to its own format."""

    @cache
    def visit(term: Term, wrapped: bool = True) -> Term:
        if not term.args or (term.op is TermOp.READ and term.ops.isdisjoint({TermOp.TRUNCATE, TermOp.COMPARE})):
            return term
        is_quotient = term.op is TermOp.MULTIPLY  # a * b^-1 is one division.
        args = [visit(arg, not (is_quotient and arg.op is TermOp.POWER and arg.number == -1)) for arg in term.args]
        if term.op is TermOp.ROUNDED and term.rounding == dtype and term.args[0].op is TermOp.POWER:
            return args[0]  # A reciprocal, which is rounded once.
        if term.op is TermOp.ROUNDED:
            return reals.computed(args[0], FloatOperation(term.rounding, NEAREST, location))
        if term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL):  # Arithmetic on sizes.
            return (
                reals.computed(term, FloatOperation(dtype, NEAREST, location))
                if term.sort is Sort.REAL
                else rebuild(term, args)
            )
        exact = rebuild(term, args)
        if term.sort is not Sort.REAL or not wrapped or (term.op is TermOp.FUNCTION and term.name in WHOLE):
            return exact
        if term.op in (TermOp.SUM_OVER, TermOp.PRODUCT_OVER):  # A scatter is done by atomics, one after another.
            is_serial = term.op is TermOp.PRODUCT_OVER or TermOp.READ in term.args[0].ops
            return reals.computed(exact, FloatOperation(dtype, NEAREST, location, EACH_TERM if is_serial else _TREE))
        return reals.computed(exact, FloatOperation(dtype, NEAREST, location)) if term.op in _ROUNDING else exact

    return visit(formula)


@lru_cache(maxsize=1 << 12)
def unwrapped(term: Term) -> Term:
    """Without its FLOAT nodes, and so over the reals."""
    if TermOp.FLOAT not in term.ops and TermOp.COMPARE not in term.ops:
        return term
    args = tuple(map(unwrapped, term.args))
    if term.op is TermOp.COMPARE:
        return reals.compare(term.comparison.relation, *args)
    return args[0] if term.op is TermOp.FLOAT else rebuild(term, args)


def over_the_reals(term: Term) -> Term:
    return expanded(unwrapped(term))


def bare(term: Term) -> Term:
    """The operation under the FLOAT nodes at the top."""
    return bare(term.args[0]) if term.op is TermOp.FLOAT else term


def as_operand(term: Term, tensors: tuple[str, ...]) -> Term:
    """With its last rounding marked as that of a matrix product's operand."""
    if term.op is TermOp.FLOAT:
        return reals.computed(term.args[0], term.operation._replace(operand_of=tensors))
    if term.op in (TermOp.SELECT, TermOp.NEGATIVE) and TermOp.FLOAT in term.ops:
        return rebuild(term, [arg if arg.sort is Sort.BOOL else as_operand(arg, tensors) for arg in term.args])
    return term


@lru_cache(maxsize=1 << 10)
def recipe(term: Term) -> Term | None:
    """The roundings of a value, without lines or indices. None unless they give the same bits on every machine.

    A quotient by a constant counts as correctly rounded, since torch too multiplies by the reciprocal.
    """
    if term.op is TermOp.READ or term.sort is not Sort.REAL:
        return reals.opaque(term.name if term.op is TermOp.READ else "integer")
    if term.op is TermOp.SELECT and TermOp.COMPARE not in term.args[0].ops:  # A mask.
        arms = {recipe(arm) for arm in term.args[1:] if TermOp.READ in arm.ops} or {recipe(term.args[1])}
        return arms.pop() if len(arms) == 1 else None
    parts = [recipe(arg) for arg in term.args[term.op is TermOp.MAX_OVER :]]
    args = tuple(part for part in parts if part is not None)
    if len(args) < len(parts) or term.op in (TermOp.SUM_OVER, TermOp.PRODUCT_OVER):
        return None
    if term.op is TermOp.FLOAT:
        inner, accuracy = term.args[0], term.operation.accuracy
        scales = inner.op is TermOp.MULTIPLY and any(TermOp.READ not in arg.ops for arg in inner.args)
        if accuracy.mode == "approx" and not scales:
            return None
        if inner.sort is Sort.INT or TermOp.READ not in inner.ops or not accuracy.relative:
            return args[0]
        if term.operation.dtype.bits == 16 and accuracy.mode == "rn" and inner.op in (TermOp.ADD, TermOp.MULTIPLY):
            args = (reals.opaque(f"{F32} rn", args),)  # torch rounds to float32 first, which gives the same bits.
        return reals.opaque(f"{term.operation.dtype} {'rn' if scales else accuracy.mode}", args)
    if term.op in (TermOp.CONST, TermOp.LITERAL):
        return node(TermOp.CONST, Sort.REAL, data=term.data) if term.op is TermOp.CONST else term
    return reals.opaque(term.op, args) if term.op is TermOp.MAX_OVER else rebuild(term, args)
