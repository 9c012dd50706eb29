"""What a document may hold: values of the declared types, and the terms that its reader allows."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Sort, Term, TermOp, var
from formalera.domains.terms.core import BINDERS, TABLE, build
from formalera.domains.terms.polynomials import NOT_ATOMS
from formalera.engine.ir.plan import Argument

_MOST_BITS = 4096
_MOST_BOUND = 1024  # Variables of one binder.

fields_of: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def conforms(value: Any, hint: Any) -> bool:
    """Whether the value has the type, all the way down."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if isinstance(hint, str | typing.ForwardRef):
        return conforms(value, Argument)  # The one type that is defined by itself.
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, part) for part in parts)
    if origin is typing.Literal:
        return type(value) is str and value in parts
    if origin is Mapping:
        return type(value) is dict and all(type(k) is str and conforms(v, parts[1]) for k, v in value.items())
    if origin in (tuple, frozenset):
        if type(value) is not origin:
            return False
        each = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        return len(each) == len(value) and all(map(conforms, value, each))
    if type(value) is not (hint or types.NoneType):
        return False
    is_record = hasattr(hint, "_fields") or (is_dataclass(hint) and hint is not DType)
    return not is_record or all(conforms(getattr(value, name), part) for name, part in fields_of(hint).items())


def _is_proper(op: TermOp, field: object) -> bool:
    """A number is short, a whole one is an int unless it is an exponent, and a dtype is a float's."""
    if isinstance(field, int | Fraction):
        is_short = max(field.numerator.bit_length(), field.denominator.bit_length()) <= _MOST_BITS
        return is_short and (isinstance(field, int) or field.denominator != 1 or op is TermOp.POWER)
    return not isinstance(field, DType) or field.is_float


class Vocabulary(NamedTuple):
    ops: Mapping[TermOp, Collection[Sort]]  # Each op that is allowed, with the sorts that its arguments may have.
    variables: Collection[Term] | None = None  # None allows any.
    highest_power: int | None = None

    def decode(self, name: str, sort: str, args: tuple[Term, ...], data: Any) -> Term:
        """The term that a row spells, made by its constructor. Raises ValueError or TypeError.

        Terms are interned, and 1 == 1.0 == True: data of the wrong type would stand for the true term from then on.
        """
        shown = f"a term `{str(name)[:20]}`"
        if name not in self.ops or any(arg.sort not in self.ops[TermOp(name)] for arg in args):
            raise ValueError(f"{shown} is not allowed here")
        op = TermOp(name)
        kind, fields = TABLE[op].data, data if type(data) is tuple else (data,)
        data = kind(*fields) if hasattr(kind, "_fields") else data
        if not (conforms(data, kind) and all(_is_proper(op, field) for field in fields)):
            raise ValueError(f"{shown} has the wrong data")
        if op is TermOp.VAR and self.variables is not None and var(data) not in self.variables:
            raise ValueError(f"the variable `{data[:20]}` is not allowed here")
        # The constructor would multiply out a power of a sum.
        too_large = op is TermOp.MONOMIAL and any(arg.op in NOT_ATOMS for arg in args)
        if op in (TermOp.MONOMIAL, TermOp.POWER) and self.highest_power:
            too_large |= not all(0 < abs(exponent) <= self.highest_power for exponent in fields)
        if too_large or (op in BINDERS and data.arity > _MOST_BOUND):
            raise ValueError(f"{shown} is too large")
        term = build(op, Sort(sort), args, data)
        if op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) and term.sort not in self.ops[op]:
            raise ValueError(f"{shown} is not an integer")
        return term


EVERY_TERM = Vocabulary(dict.fromkeys(TermOp, frozenset(Sort)))
