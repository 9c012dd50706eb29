"""Numbers that depend on the sizes: a term, and its value at the example sizes.

torch.SymInt, SymFloat and SymBool hand all their work to a node. With this one, in place of torch's
own over sympy, a value can reach Python only through a `guard_` method, which records the condition.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partialmethod, reduce
from typing import Any

import torch

from formalera.domains.core.dtypes import F64
from formalera.domains.terms import ZERO, Term, TermOp, const, equal, integers, polynomials, reals
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import truth
from formalera.frontends.standins.base.recording import in_host_code, refuse
from formalera.frontends.standins.base.shown import text_is_only_shown
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.guards import GUARDS, NEEDS_A_NUMBER

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT = 1 << 53  # Every integer up to here is a float.
_VAST = 1 << 256
_WHOLE = (0, 1)  # An integer compares with these as its float does.
_FEW_STEPS = 64  # A staircase with no more than these over the domain gets a region for each.
_RELATIONS: dict[str, Callable[[Term, Term], Term]] = {
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
_MONOTONE = frozenset({"sqrt", "log", "log2", "exp", "tanh"})


def _constant(value: Any) -> Term:
    if isinstance(value, bool):
        return truth(value)
    return const(value) if isinstance(value, int) else reals.literal(value, F64)


def _is_negated(term: Term) -> bool:
    return term is not ZERO and all(c < 0 for c in polynomials.monomials(term).values())


def _power_of_positive(base: float, exponent: float) -> float:
    """A power is monotone only on one side of zero, so a curve ends there."""
    if base <= 0:
        raise ValueError("the base is not positive")
    return math.pow(base, exponent)


def _calling(method: str, detail: Any) -> Callable[[SizeNode, SizeNode], SizeNode]:
    """Unlike `partialmethod`, it finds a subclass's own method."""
    return lambda node, other: getattr(node, method)(other, detail)


class SizeNode:
    shape_env = None  # Tells torch to ask the node itself.

    def __init__(self, hint: Any, term: Term | None = None) -> None:
        self.hint = self._hint = hint
        self.pytype = type(hint)
        self._term, self._guards = term, GUARDS.get()
        # What else is known of a float: that it is a monotone function of an integer, or a ratio of two.
        self.curve: tuple[SizeNode, Callable[[Any], Any]] | None = None
        self.ratio: tuple[SizeNode, SizeNode] | None = None
        self.span: tuple[float, float] | None = None  # Of an argument that may be any float in a range.

    @property
    def term(self) -> Term:
        """A number that was kept from a call at other sizes is the constant that it was then."""
        return _constant(self.hint) if self._term is None or self._guards is not GUARDS.get() else self._term

    @property
    def expr(self) -> Any:
        """torch's shape rules look at this only to tell constants and equal sizes."""
        import sympy

        return sympy.Symbol(f"s{id(self.term)}") if self.term.free else sympy.sympify(self.hint)

    def guard_bool(self, *where: Any) -> bool:
        if self.term.free and self._guards:
            return self._guards.outcome(self.term, at_example=bool(self.hint))
        return bool(self.hint)

    def guard_int(self, *where: Any) -> int:
        if self.term.free and self._guards:
            return self._guards.value(self.term, int(self.hint))
        return int(self.hint)

    def guard_float(self, *where: Any) -> float:
        if self.term.free and self._guards:
            self._guards.pin_sizes(self.term)
        return float(self.hint)

    def value(self) -> Any:
        return {bool: self.guard_bool, int: self.guard_int, float: self.guard_float}[self.pytype]()

    def guard_or_false(self, file: builtins.str = "", line: int = 0) -> bool:
        """Autograd asks whether each size is 1. Told no, it goes on to require that the gradient's is the same."""
        return self.statically_known_true() if file.endswith("input_metadata.cpp") else self.guard_bool()

    expect_true = guard_size_oblivious = guard_or_true = guard_bool
    int_ = guard_int

    def bool_(self) -> bool:
        return self.guard_bool() if self.pytype is bool else self.ne(SizeNode(self.pytype(0))).guard_bool()

    def statically_known_true(self, *where: Any) -> bool:
        if not self.term.free:
            return bool(self.hint)
        return bool(self._guards and self._guards.is_evident(self.term, at_example=bool(self.hint)))

    def is_constant(self) -> bool:
        """torch unwraps a constant. Host code gets every comparison that way, since `is True` cannot be watched."""
        return not self.term.free or (self.pytype is bool and in_host_code())

    def maybe_as_int(self) -> int | None:
        return None if self.term.free else int(self.hint)

    def shown(self) -> Any:
        """For text that nothing reads. Making it must not raise at other sizes, as it does for a vast integer."""
        if self.pytype is int and self._term is not None and self.term.free and self._guards:
            span = self._guards.domain.box.bounds(self.term)
            if max(-span.lo, span.hi) > _VAST:
                self.lt(SizeNode(_VAST)).sym_and(self.gt(SizeNode(-_VAST))).guard_bool()
                return self.hint if abs(self.hint) < _VAST else self.value()
        return self.hint

    def _graph_repr(self) -> builtins.str:
        return repr(self.hint if not in_host_code() else self.shown() if text_is_only_shown() else self.value())

    def _integer(self, other: SizeNode, on_values: Callable[..., Any], on_terms: Callable[..., Term]) -> SizeNode:
        if {self.pytype, other.pytype} == {int, bool}:
            return self._as_int()._integer(other._as_int(), on_values, on_terms)
        return SizeNode(on_values(self.hint, other.hint), on_terms(self.term, other.term))

    def _as_int(self) -> SizeNode:
        """Beside an integer, True is 1. Which operators torch converts it for depends on the release."""
        return SizeNode(int(self.guard_bool())) if self.pytype is bool else self

    def _real(self, other: SizeNode, on_values: Callable[..., Any], on_terms: Callable[..., Term]) -> SizeNode:
        value = on_values(self.hint, other.hint)
        if not (self.term.free or other.term.free) or not math.isfinite(value):
            return self._by_value(other, on_values)
        result = SizeNode(value, on_terms(self.term, other.term))
        if self.curve and not other.term.free:
            left = self.curve[1]
            result.curve = self.curve[0], lambda n: on_values(left(n), other.hint)
        elif other.curve and not self.term.free and on_values is not operator.truediv:
            right = other.curve[1]
            result.curve = other.curve[0], lambda n: on_values(self.hint, right(n))
        return result

    def _arithmetic(self, other: SizeNode, operation: Callable[..., Any], on_reals: Callable[..., Term]) -> SizeNode:
        if float in (self.pytype, other.pytype):
            return self.sym_float()._real(other.sym_float(), operation, on_reals)
        return self._integer(other, operation, operation)

    def _by_value(self, other: SizeNode, operation: Callable[..., Any]) -> SizeNode:
        return SizeNode(operation(self.value(), other.value()))

    def _compare(self, other: SizeNode, name: builtins.str) -> SizeNode:
        relation = getattr(operator, name)
        if self.pytype is other.pytype is int:
            return self._integer(other, relation, _RELATIONS[name])
        if TermOp.OPAQUE in self.term.ops | other.term.ops:
            return self.sym_float()._compare_reals(other.sym_float(), name)
        if float not in (self.pytype, other.pytype) or (self.term.free and other.term.free):
            return self._by_value(other, relation)
        moving, fixed = (self, other.hint) if self.term.free else (other, self.hint)
        if moving._is_read and (whole := moving.sym_float().curve) and whole[1] is float and fixed in _WHOLE:
            sides = whole[0], SizeNode(int(fixed))
            return SizeNode._compare(*(sides if moving is self else sides[::-1]), name)
        moving.sym_float()._step(lambda x: (x > fixed) - (x < fixed))
        return SizeNode(relation(self.hint, other.hint))

    def _compare_reals(self, other: SizeNode, name: builtins.str) -> SizeNode:
        """Where one of the two was read from a tensor."""
        relation, spans = getattr(operator, name), [x.span if x.term.free else (x.hint,) * 2 for x in (self, other)]
        if (outcome := throughout(relation, *spans)) is not None:
            return SizeNode(outcome)
        a, b = (other.term, self.term) if name in ("gt", "ge") else (self.term, other.term)
        test = reals.compare({"lt": "<", "gt": "<", "le": "<=", "ge": "<="}.get(name, "=="), a, b)
        return SizeNode(relation(self.hint, other.hint), ~test if name == "ne" else test)

    @property
    def _is_read(self) -> bool:
        """Whether it depends on a tensor's element, so that its example says nothing."""
        return self._guards is not None and not self.term.free.isdisjoint(self._guards.meanings)

    def _step(self, staircase: Callable[[float], int]) -> int:
        """A monotone function of this float."""
        if self.curve is None or not self.term.free:
            return staircase(self.guard_float())
        base, curve = self.curve
        return _level(base, lambda n: staircase(curve(n)))

    def _check_is_divisor(self) -> None:
        if not (is_nonzero := self.bool_()) and self.hint:
            raise ZeroDivisionError("division by zero")
        as_at_example(is_nonzero == bool(self.hint))

    def _divide(self, other: SizeNode, operation: Callable[..., Any]) -> SizeNode:
        if float in (self.pytype, other.pytype):
            return self._by_value(other, operation)
        if bool in (self.pytype, other.pytype):
            return self._as_int()._divide(other._as_int(), operation)
        other._check_is_divisor()
        value = operation(self.hint, other.hint)
        quotient, remainder = polynomials.divide(self.term, other.term)
        if remainder is ZERO:
            return SizeNode(value, quotient if operation is operator.floordiv else ZERO)
        # `-(n // -d)` and `-(-n // d)` are ways to write a ceiling, and get its one form.
        if operation is operator.floordiv and _is_negated(other.term) != _is_negated(self.term):
            n, d = (self.term, -other.term) if _is_negated(other.term) else (-self.term, other.term)
            if self._guards and self._guards.decide(d > 0):
                return SizeNode(value, -integers.ceildiv(n, d))
        # torch's shape rules order strides by taking remainders. A branch keeps that linear.
        if other.term.free and not in_host_code() and holds((self.term >= 0) & (self.term < other.term)):
            return SizeNode(0) if operation is operator.floordiv else self
        return SizeNode(value, operation(self.term, other.term))

    def _extreme(self, other: SizeNode, greatest: bool) -> SizeNode:
        if isinstance(other, _Staircase) and other._takes(self):
            return other._extreme(self, greatest)
        first = (self.ge if greatest else self.le)(other)
        second = (self.le if greatest else self.ge)(other)
        if first.statically_known_true() or second.statically_known_true():
            return self if first.statically_known_true() else other
        if self.pytype is other.pytype is int and in_host_code():
            return self._integer(other, *((max, integers.maximum) if greatest else (min, integers.minimum)))
        return self if first.guard_bool() else other

    def _whole(self, rounding: Callable[[float], int]) -> SizeNode:
        if self.pytype is int:
            return self
        if self.curve and self.curve[1] is float:  # An integer that only passed through a float.
            base = self.curve[0]
            if base.gt(SizeNode(-_EXACT)).guard_bool() and base.lt(SizeNode(_EXACT)).guard_bool():
                return base
        if self.ratio and rounding is not round:
            n, d = self.ratio
            # A quotient of such integers is never rounded onto or across a whole number.
            zero, end = SizeNode(0), SizeNode(_EXACT)
            if all(test.guard_bool() for test in (n.ge(zero), n.lt(end), d.gt(zero), d.lt(end))):
                return (n.add(d).add(SizeNode(-1)) if rounding is math.ceil else n).int_floordiv(d)
        if self.curve and self.term.free and self._has_many_steps():
            base, curve = self.curve
            return _Staircase(base, lambda n: rounding(curve(n)))
        return SizeNode(self._step(rounding))

    def _has_many_steps(self) -> bool:
        assert self.curve is not None and self._guards is not None
        base, curve = self.curve
        ends = self._guards.domain.bounds(base.term)
        try:
            return bool(abs(curve(min(ends.hi, _EXACT)) - curve(max(ends.lo, 1))) > _FEW_STEPS)
        except (ArithmeticError, ValueError):  # Outside the function's domain.
            return False

    def float_truediv(self, other: SizeNode) -> SizeNode:
        other._check_is_divisor()
        result = self.sym_float()._real(other.sym_float(), operator.truediv, reals.divide)
        if self.pytype is other.pytype is int:
            result.ratio = self, other
        elif self.curve and self.curve[1] is float and not other.term.free and float(other.hint).is_integer():
            result.ratio = self.curve[0], SizeNode(int(other.hint))
        return result

    def pow_by_natural(self, other: SizeNode) -> SizeNode:
        exponent = other.guard_int()
        return SizeNode(self.hint**exponent, polynomials.multiply_out([self.term] * exponent))

    def float_pow(self, other: SizeNode) -> SizeNode:
        exponent = other.value()
        if (ratio := Fraction(exponent)).denominator > 64 or not self.gt(SizeNode(0.0)).guard_bool():
            return self._by_value(other, operator.pow)
        as_at_example(self.hint > 0)
        return self.sym_float()._real(SizeNode(exponent), _power_of_positive, lambda a, _: reals.power(a, ratio))

    def function(self, name: builtins.str) -> SizeNode:
        """One of `math`'s, of one argument."""
        on_values, x = getattr(math, name), self.sym_float()
        if name not in _MONOTONE or not x.gt(SizeNode(0.0)).guard_bool():
            return SizeNode(on_values(self.value()))
        as_at_example(x.hint > 0)
        return x._real(SizeNode(0.0), lambda a, _: on_values(a), lambda a, _: reals.FUNCTIONS[name](a))

    def sym_float(self) -> SizeNode:
        if self.pytype is not int:
            return self if self.pytype is float else SizeNode(float(self.guard_bool()))
        result = SizeNode(float(self.hint), self.term)
        result.curve = self, float
        return result

    def bitwise_and(self, other: SizeNode) -> SizeNode:
        return self._integer(other, operator.and_, lambda a, b: integers.bitwise("and", a, b))

    def lshift(self, other: SizeNode) -> SizeNode:
        return self.mul(SizeNode(1 << other.guard_int()))

    def rshift(self, other: SizeNode) -> SizeNode:
        return self.int_floordiv(SizeNode(1 << other.guard_int()))

    def neg(self) -> SizeNode:
        return self.mul(SizeNode(-1))

    def abs(self) -> SizeNode:
        return self._extreme(self.neg(), greatest=True)

    def sym_not(self) -> SizeNode:
        return SizeNode(not self.hint, ~self.term)

    def sym_ite(self, then: SizeNode, otherwise: SizeNode) -> SizeNode:
        return then if self.guard_bool() else otherwise

    def sym_sum(self, parts: Sequence[SizeNode]) -> SizeNode:
        return reduce(SizeNode.add, parts)

    def round(self, digits: int | None = None) -> SizeNode:
        return self._whole(round) if digits is None else SizeNode(round(self.value(), digits))

    def is_integer(self) -> SizeNode:
        return SizeNode(self.guard_float().is_integer())

    def clone(self) -> SizeNode:
        return self

    def has_hint(self) -> bool:
        """Told no, torch does not ask whether a dimension that would broadcast anyway has size 1."""
        return not self._is_read

    def is_symbolic(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def _is(self, pytype: type) -> bool:
        return self.pytype is pytype

    def _layout(self, sizes: Sequence[SizeNode], strides: Sequence[SizeNode], test: layouts.Test) -> SizeNode:
        condition = test([n.term for n in sizes], [n.term for n in strides])
        guards = GUARDS.get()
        return SizeNode(bool(evaluate(condition, guards.values if guards else {})), condition)

    def mul(self, other: SizeNode) -> SizeNode:
        return self._arithmetic(other, operator.mul, reals.multiply)

    def int_floordiv(self, other: SizeNode) -> SizeNode:
        return self._divide(other, operator.floordiv)

    def add(self, other: SizeNode) -> SizeNode:
        return self._arithmetic(other, operator.add, reals.add)

    def wrap_int(self, value: Any) -> SizeNode:
        return SizeNode(value)

    # The rest of what torch calls on a node.
    wrap_float = wrap_bool = wrap_int
    pos, int_truediv, truediv, pow = clone, float_truediv, float_truediv, float_pow
    is_int, is_float, is_bool = partialmethod(_is, int), partialmethod(_is, float), partialmethod(_is, bool)
    sub = partialmethod(_arithmetic, operation=operator.sub, on_reals=reals.subtract)
    floordiv = int_floordiv
    mod = partialmethod(_divide, operation=operator.mod)
    sym_and = and_ = partialmethod(_integer, on_values=operator.and_, on_terms=operator.and_)
    sym_or = or_ = partialmethod(_integer, on_values=operator.or_, on_terms=operator.or_)
    bitwise_or = partialmethod(_by_value, operation=operator.or_)
    bitwise_xor = xor = partialmethod(_by_value, operation=operator.xor)
    sym_max, sym_min = (_calling("_extreme", greatest) for greatest in (True, False))
    eq, ne, lt, le, gt, ge = (_calling("_compare", name) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
    ceil, floor = partialmethod(_whole, math.ceil), partialmethod(_whole, math.floor)
    trunc = sym_int = partialmethod(_whole, math.trunc)
    sym_sqrt, sym_log2 = partialmethod(function, "sqrt"), partialmethod(function, "log2")
    is_contiguous = partialmethod(_layout, test=layouts.contiguous)
    is_non_overlapping_and_dense = partialmethod(_layout, test=layouts.dense)
    is_channels_last_contiguous_2d = partialmethod(_layout, test=layouts.channels_last(4))
    is_channels_last_contiguous_3d = partialmethod(_layout, test=layouts.channels_last(5))
    is_channels_last_strides_2d = partialmethod(_layout, test=layouts.like_channels_last(4))
    is_channels_last_strides_3d = partialmethod(_layout, test=layouts.like_channels_last(5))
    str = _graph_repr


def throughout(
    relation: Callable[[int, int], bool], a: Sequence[float] | None, b: Sequence[float] | None
) -> bool | None:
    """The outcome of a comparison, if it is the same for any numbers in these two ranges."""
    if not (a and b) or any(end != end for end in (*a, *b)):
        return None
    orders = {(x > y) - (x < y) for x in a for y in b}
    outcomes = {relation(order, 0) for order in range(min(orders), max(orders) + 1)}
    return outcomes.pop() if len(outcomes) == 1 else None


def as_at_example(outcome: bool) -> None:
    """For a test that was made to hold at the example. One of a tensor's element may fail all the same."""
    if not outcome:
        refuse(NEEDS_A_NUMBER)


def _level(base: SizeNode, staircase: Callable[[int], int]) -> int:
    """A monotone function of an integer, guarded by the run of integers on which it does not change."""
    level = staircase(base.hint)

    def same(n: int) -> bool:
        try:
            return staircase(n) == level
        except (ArithmeticError, ValueError, TypeError):  # Outside the function's domain.
            return False

    for sign in (-1, 1):
        near, far = 0, 1 << 64
        while far - near > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if same(base.hint + sign * middle) else (near, middle)
        as_at_example((base.le if sign > 0 else base.ge)(SizeNode(base.hint + sign * near)).guard_bool())
    return level


class _Staircase(SizeNode):
    """An integer such as `ceil(sqrt(n))`, which no term describes. Its value is relied on only once it is needed,
    since what is made of it, such as the next power of 2, may have far fewer steps.
    """

    def __init__(self, base: SizeNode, function: Callable[[int], int]) -> None:
        super().__init__(function(base.hint))
        self._base, self._function = base, function

    @property
    def term(self) -> Term:
        self._term = const(_level(self._base, self._function)) if self._term is None else self._term
        return self._term

    def is_constant(self) -> bool:
        return False

    def _takes(self, other: SizeNode) -> bool:
        return type(other) is SizeNode and other.pytype is int and not other.term.free

    def _then(self, operation: Callable[..., Any], other: SizeNode) -> SizeNode:
        return _Staircase(self._base, lambda n: operation(self._function(n), other.hint))

    def _integer(self, other: SizeNode, on_values: Callable[..., Any], on_terms: Callable[..., Term]) -> SizeNode:
        is_monotone = on_values in (operator.add, operator.sub, operator.mul) and self._takes(other)
        return self._then(on_values, other) if is_monotone else super()._integer(other, on_values, on_terms)

    def int_floordiv(self, other: SizeNode) -> SizeNode:
        return self._then(operator.floordiv, other) if self._takes(other) else super().int_floordiv(other)

    def _compare(self, other: SizeNode, name: builtins.str) -> SizeNode:
        if not self._takes(other):
            return super()._compare(other, name)
        relation = getattr(operator, name)
        side = (lambda a, b: (a > b) - (a < b)) if name in ("eq", "ne") else relation
        _level(self._base, lambda n: side(self._function(n), other.hint))
        return SizeNode(relation(self.hint, other.hint))

    def _extreme(self, other: SizeNode, greatest: bool) -> SizeNode:
        return self._then(max if greatest else min, other) if self._takes(other) else super()._extreme(other, greatest)


def wrap(node: SizeNode) -> Any:
    """What host code holds for this number."""
    if node.is_constant():
        return node.value()
    wrapper: Any = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[node.pytype]
    return wrapper(node)


def node_of(number: Any) -> SizeNode:
    node: SizeNode = number.node if isinstance(number, SYMBOLIC) else SizeNode(number)
    return node


def term_of(number: Any) -> Term:
    return node_of(number).term


def number_for(term: Term) -> Any:
    guards = GUARDS.get()
    return wrap(SizeNode(evaluate(term, guards.values if guards else {}), term))


def pinned(value: Any) -> Any:
    """`value` as a plain Python object, at the price of a guard."""
    return node_of(value).value() if isinstance(value, SYMBOLIC) else value


def holds(condition: Term) -> bool:
    """Branches on a condition on the sizes."""
    return bool(number_for(condition))
