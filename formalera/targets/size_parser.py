"""Python expressions over sizes, read into terms. Nothing is evaluated."""

from __future__ import annotations

import ast
import math
import operator
import warnings
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import TypeGuard

from formalera.domains.terms import ONE, Term, TermOp, all_of, any_of, const, equal, var
from formalera.domains.terms.polynomials import monomials
from formalera.runtime.errors import UsageError

# Terms are expanded polynomials, so a slip such as 2**2**40 would otherwise exhaust memory.
_LARGEST_EXPONENT = 128
_LARGEST_DEGREE = 8
_LARGEST_NUMBER = 2**128
_LARGEST_TOTAL_DEGREE = 32
_MOST_MONOMIALS = 1024


def _degree(term: Term) -> int:
    if term.op is TermOp.MONOMIAL:
        return sum(exponent * _degree(atom) for exponent, atom in zip(term.data, term.args, strict=True))
    return max(map(_degree, term.args), default=int(term.op is TermOp.VAR))


def _bounded(term: Term) -> Term:
    if any(abs(int(c)) > _LARGEST_NUMBER for c in monomials(term).values()):
        raise UsageError("a number is too large")
    return term


def _times(a: Term, b: Term) -> Term:
    """Checked at each step, since powers nest."""
    if _degree(a) + _degree(b) > _LARGEST_TOTAL_DEGREE or len(monomials(a)) * len(monomials(b)) > _MOST_MONOMIALS:
        raise UsageError("a product has too many factors to multiply out")
    return _bounded(a * b)


_RING: dict[type[ast.operator], Callable[[Term, Term], Term]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _times,
}
_DIVISIONS: dict[type[ast.operator], Callable[[Term, Term], Term]] = {
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_RELATIONS: dict[type[ast.cmpop], Callable[[Term, Term], Term]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: equal,
    ast.NotEq: lambda a, b: ~equal(a, b),
}
_MISTAKEN = {ast.BitXor: "write a power with **", ast.Div: "divide with //"}


def parse_expression(text: str) -> ast.expr:
    if not text.strip():
        raise UsageError("an expression is missing")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(f"cannot read {text.strip()!r}: {cause}") from None
    except MemoryError:
        raise UsageError("the expression is nested too deeply") from None
    # Python refuses even to print a long enough number.
    numbers = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    if any(isinstance(number, int) and number > _LARGEST_NUMBER for number in numbers):
        raise UsageError("a number is too large")
    return tree


def _size_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=tensor), attr="stride"):
            return f"{tensor}.stride"
    return None


def _is_cdiv(node: ast.AST) -> TypeGuard[ast.Call]:
    is_call = isinstance(node, ast.Call) and len(node.args) == 2 and not node.keywords
    return is_call and ast.unparse(node).startswith(("cdiv(", "triton.cdiv("))


def names_in(node: ast.AST) -> list[str]:
    """The sizes that an expression names, from left to right."""
    name, parts = _size_name(node), node.args if _is_cdiv(node) else ast.iter_child_nodes(node)
    return [name] if name else [inner for child in parts for inner in names_in(child)]


def least_value(term: Term, zeros: Collection[Term] = ()) -> int | None:
    """A lower bound that follows at a glance from every size being at least 1, but for the `zeros`."""
    parts = monomials(term)
    rising = all(c > 0 for monomial, c in parts.items() if monomial is not ONE)
    if rising and term.ops <= {TermOp.CONST, TermOp.VAR, TermOp.POLYNOMIAL, TermOp.MONOMIAL}:
        return int(sum(c for monomial, c in parts.items() if monomial.free.isdisjoint(zeros)))
    return None


def admitted_zeros(condition: Term) -> frozenset[Term]:
    """The sizes that a condition lets be 0 in so many words: `0 <= N` and `N in {0, 4}` do, `N <= 8` does not.

    A comparison that is always true or always false of positive sizes can have no other purpose.
    """
    if condition.op in (TermOp.AND, TermOp.OR):
        return frozenset().union(*map(admitted_zeros, condition.args))
    for side in (condition.args[0], -condition.args[0]) if condition.op in (TermOp.NONNEGATIVE, TermOp.ZERO) else ():
        if (least := least_value(side, side.free)) is not None and least >= 0:
            if least:
                raise UsageError("a size is never negative; to admit empty tensors, compare it with 0, as in 0 <= N")
            return side.free
    return frozenset()


def integer(node: ast.expr) -> Term:
    return _bounded(_integer(node))


def _whole(number: float) -> int:
    """1e6. It goes by the decimal digits, since the float nearest to 1e23 is another integer."""
    if not math.isfinite(number):
        raise UsageError("a number is too large")
    if not number.is_integer():
        raise UsageError(f"{number} is not an integer")
    return int(Fraction(repr(number)))


def _integer(node: ast.expr) -> Term:
    if name := _size_name(node):
        if not name.isascii():
            raise UsageError(f"the name of a size is ASCII, which {name!r} is not")
        return var(name)
    match node:
        case ast.Constant(value=value) if type(value) is int:
            return const(value)
        case ast.Constant(value=float(value)):
            return const(_whole(value))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -integer(operand) if isinstance(sign, ast.USub) else integer(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _RING:
            return _RING[type(op)](integer(left), integer(right))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _DIVISIONS:
            divisor = integer(right)
            if (least_value(divisor) or 0) < 1:
                raise UsageError(f"the divisor {ast.unparse(right)} must be positive at every size")
            return _DIVISIONS[type(op)](integer(left), divisor)
        case ast.Call(args=[n, d]) if _is_cdiv(node):
            above = ast.BinOp(ast.BinOp(n, ast.Add(), d), ast.Sub(), ast.Constant(1))
            return integer(ast.BinOp(above, ast.FloorDiv(), d))
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            base, exponent = integer(left), integer(right)
            limit = _LARGEST_DEGREE if base.free else _LARGEST_EXPONENT
            if exponent.op is not TermOp.CONST or not 0 <= exponent.data <= limit:
                raise UsageError(f"the exponent {ast.unparse(right)} must be a number from 0 to {limit}")
            return reduce(_times, [base] * exponent.data, ONE)
        case ast.BinOp(op=op) if type(op) in _MISTAKEN:
            raise UsageError(f"{ast.unparse(node)} is not integer arithmetic: {_MISTAKEN[type(op)]}")
    raise UsageError(f"{ast.unparse(node)} is not an integer, a size, or +, -, *, //, %, ** or cdiv of them")


def condition(node: ast.expr) -> Term:
    match node:
        case ast.BoolOp(op=op, values=values):
            return (all_of if isinstance(op, ast.And) else any_of)([condition(value) for value in values])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ~condition(operand)
        case ast.Compare(left=left, ops=ops, comparators=rest):
            pairs = pairwise([left, *rest])
            return all_of([_relation(a, op, b) for op, (a, b) in zip(ops, pairs, strict=True)])
        case ast.Tuple():
            raise UsageError("join conditions with `and`, and write numbers without commas")
    raise UsageError(f"{ast.unparse(node)} is not a condition, such as T <= 4096 or, by itself, (a <= b).all()")


def _relation(left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
    if type(op) in _RELATIONS:
        return _RELATIONS[type(op)](integer(left), integer(right))
    if not isinstance(op, ast.In | ast.NotIn):
        raise UsageError("compare sizes with ==, not `is`")
    if not isinstance(right, ast.Set | ast.Tuple | ast.List):
        raise UsageError("`in` takes a set of values, such as {64, 128}")
    member = any_of([equal(integer(left), integer(value)) for value in right.elts])
    return member if isinstance(op, ast.In) else ~member
