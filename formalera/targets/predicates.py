"""`--where '(q_len <= kv_len).all()'`: PyTorch's notation for a fact about each element. Nothing is evaluated."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from formalera.domains.core.dtypes import BOOL
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, equal, integers, var
from formalera.domains.terms.printing import show
from formalera.engine.interpret.memory import input_element
from formalera.engine.ir.signature import Buffer, Predicate
from formalera.runtime.errors import UsageError, suggestion
from formalera.targets.size_parser import integer, least_value, names_in, parse_expression

_Operation = Callable[..., Term]
# With the sort of its operands.
_OPERATIONS: dict[type[ast.AST], tuple[Sort, _Operation]] = {
    ast.Add: (Sort.INT, operator.add),
    ast.Sub: (Sort.INT, operator.sub),
    ast.Mult: (Sort.INT, operator.mul),
    ast.FloorDiv: (Sort.INT, operator.floordiv),
    ast.Mod: (Sort.INT, operator.mod),
    ast.USub: (Sort.INT, operator.neg),
    ast.Lt: (Sort.INT, operator.lt),
    ast.LtE: (Sort.INT, operator.le),
    ast.Gt: (Sort.INT, operator.gt),
    ast.GtE: (Sort.INT, operator.ge),
    ast.Eq: (Sort.INT, equal),
    ast.NotEq: (Sort.INT, lambda a, b: ~equal(a, b)),
    ast.BitAnd: (Sort.BOOL, operator.and_),
    ast.BitOr: (Sort.BOOL, operator.or_),
    ast.Invert: (Sort.BOOL, operator.invert),
}


class _Array(NamedTuple):
    sizes: tuple[Term, ...]
    at: Callable[[Sequence[Term]], Term]


def claim_in(node: ast.expr) -> ast.expr | None:
    """What is said of each element, if the condition is of that kind."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "all"), [claim], []) | ast.Call(
            ast.Attribute(claim, "all"), [], []
        ):
            return claim
    return None


def predicate(text: str, tensors: Mapping[str, Buffer], sizes: Sequence[str], domain: Term) -> Predicate:
    claim = claim_in(parse_expression(text))
    assert claim is not None
    whole = _Reader(tensors, sizes, Facts.of(domain)).array(claim)
    indices = tuple(var(f"%{d}") for d in range(len(whole.sizes)))
    if (holds := whole.at(indices)).sort is not Sort.BOOL or TermOp.READ not in holds.ops:
        raise UsageError("`.all()` follows a comparison of tensors, as in (q_len <= kv_len).all()")
    return Predicate(" ".join(text.split()), whole.sizes, indices, holds)


class _Reader(NamedTuple):
    tensors: Mapping[str, Buffer]
    sizes: Sequence[str]
    facts: Facts

    def array(self, node: ast.expr) -> _Array:
        match node:
            case ast.Name(name) if tensor := self.tensors.get(name):
                if not (tensor.dtype.is_integer or tensor.dtype == BOOL):
                    raise UsageError(f"{name} holds floats, and a predicate is about integers and booleans")
                return _Array(tensor.sizes, lambda at: input_element(tensor, at))
            case ast.Subscript(value, index):
                return self._indexed(self.array(value), index.elts if isinstance(index, ast.Tuple) else [index])
            case ast.Call(ast.Attribute(value, "diff"), [], []):
                x = self.array(value)
                if x.sizes:
                    return _Array((*x.sizes[:-1], x.sizes[-1] - 1), lambda at: x.at([*at[:-1], at[-1] + 1]) - x.at(at))
            case _ if self.tensors.keys().isdisjoint(names_in(node)):
                number = self._number(node)
                return _Array((), lambda at: number)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATIONS:
                return self._elementwise(node, op, left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATIONS:
                return self._elementwise(node, op, operand)
        raise UsageError(
            f"cannot read {ast.unparse(node)}: a predicate has + - * // %, single comparisons, & | ~, indices, .diff()"
        )

    def _number(self, node: ast.expr) -> Term:
        number = integer(node)
        for name in (name for name in names_in(node) if name not in self.sizes):
            raise UsageError(f"{name} is neither a tensor nor a size{suggestion(name, [*self.tensors, *self.sizes])}")
        return number

    def _elementwise(self, node: ast.expr, op: ast.AST, *operands: ast.expr) -> _Array:
        (sort, operation), arrays = _OPERATIONS[type(op)], [*map(self.array, operands)]
        samples = [x.at([var(f"%{d}") for d in range(len(x.sizes))]) for x in arrays]
        if any(sample.sort is not sort for sample in samples):
            kind = "integers" if sort is Sort.INT else "comparisons, each in its own brackets"
            raise UsageError(f"the operands of {ast.unparse(node)} must be {kind}")
        if isinstance(op, ast.FloorDiv | ast.Mod) and (least_value(samples[1], samples[1].free) or 0) < 1:
            raise UsageError(f"the divisor of {ast.unparse(node)} must be a positive number")

        def element(at: Sequence[Term]) -> Term:
            own = ([ZERO if n is ONE else i for n, i in zip(x.sizes[::-1], at[::-1], strict=False)] for x in arrays)
            return operation(*(x.at(index[::-1]) for x, index in zip(arrays, own, strict=True)))

        return _Array(reduce(self._broadcast, (x.sizes for x in arrays)), element)

    def _broadcast(self, a: tuple[Term, ...], b: tuple[Term, ...]) -> tuple[Term, ...]:
        pairs = [*zip((ONE,) * (len(b) - len(a)) + a, (ONE,) * (len(a) - len(b)) + b, strict=True)]
        for m, n in pairs:
            if ONE not in (m, n) and not self.facts.proves(equal(m, n)):
                raise UsageError(f"the sizes {show(m)} and {show(n)} do not broadcast")
        return tuple(n if m is ONE else m for m, n in pairs)

    def _position(self, node: ast.expr, size: Term) -> Term:
        """Counted from the end if it is negative."""
        number = self._number(node)
        if (is_negative := self.facts.decide(number < 0)) is None:
            raise UsageError(f"the index {ast.unparse(node)} may or may not be negative")
        return number + size if is_negative else number

    def _indexed(self, x: _Array, parts: Sequence[ast.expr]) -> _Array:
        left, sizes, places = [*x.sizes], list[Term](), list[tuple[Term, int | None]]()
        for part in parts:
            if isinstance(part, ast.Constant) and part.value is None:
                sizes.append(ONE)
            elif not left or (isinstance(part, ast.Slice) and part.step):
                raise UsageError("an index has too many parts, or a slice with a step")
            elif isinstance(part, ast.Slice):
                size = left.pop(0)
                first, last = (
                    end if node is None else integers.minimum(integers.maximum(self._position(node, size), 0), size)
                    for node, end in ((part.lower, ZERO), (part.upper, size))
                )
                places.append((self.facts.simplify(first), len(sizes)))
                sizes.append(self.facts.simplify(integers.maximum(last - first, 0)))
            else:
                position = self._position(part, size := left.pop(0))
                if not self.facts.proves((position >= 0) & (position < size)):
                    raise UsageError(f"the index {ast.unparse(part)} may lie outside a dimension of {show(size)}")
                places.append((position, None))
        rest = len(sizes)
        return _Array(
            (*sizes, *left), lambda at: x.at([*(i if d is None else i + at[d] for i, d in places), *at[rest:]])
        )
