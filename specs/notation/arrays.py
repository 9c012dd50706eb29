"""Arrays in index notation: `y[t, i] = ...` defines one, and `x[t, j]` reads one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Sort, Term, const, integers, logic, reals, substitute, within_box
from formalera.specs.notation.errors import SpecError, Symbolic, named, refusing
from formalera.specs.notation.expressions import (
    ATOM,
    Expr,
    Index,
    Operand,
    Read,
    Size,
    dimension,
    distinct_indices,
    distinct_symbols,
    integer,
    number,
    of_sizes,
)


@dataclass(frozen=True, slots=True)
class Equation:
    indices: tuple[Index, ...]
    value: Expr


_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor"


@refusing(
    {
        "iter contains reversed": "`{0}` is a whole array, which Python cannot go through: reduce over an Index, as in "
        "total(j, {0}[j]) or greatest(j, {0}[j]), or list it, as in [{0}]",
        "len": "`{0}` has no len(): write {0}.shape[0]",
        "bool": "`{0}` has no truth value: write where({0}[i] > 0, a, b), or `{0} is not None`",
        "call": "`{0}` is not a function: write {0}[t, i]",
        "matmul rmatmul": "`{}` is a whole array: write total(j, a[t, j] * b[j, i]), or use operators.matmul",
        " ".join(f"{name} r{name}" for name in _ARITHMETIC.split())
        + " neg pos abs invert lt le gt ge index float round": "`{0}` is a whole array: index it, as in {0}[t, i], "
        "or as {0}[()] if it is a scalar",
    }
)
class Array(Symbolic):
    """A named quantity. Its one equation gives it a shape, and comes before any read of it."""

    _may_recur = False

    def __init__(self, name: str) -> None:
        self.name = named(name, 'Tensor("x", BF16, T, 64) or Array("ms")')
        self.shape: tuple[Expr, ...] = ()
        self.equation: Equation | None = None

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """Whether it is the same array."""
        if not isinstance(other, Array | str | None):
            raise SpecError(f"`{self}` is a whole array: index it, as in equal({self}[i], {other})")
        return self is other

    __hash__ = object.__hash__

    def __setitem__(self, key: Index | tuple[Index, ...], operand: Operand) -> None:
        indices, value = distinct_indices(key), number(operand)
        left = self.written(indices)
        if self.equation is not None:
            raise SpecError(f"{self} is defined twice: give it one equation, with where() for its cases")
        if any(read.array is self for read in value.reads) and not self._may_recur:
            raise SpecError(f"{left} is defined by itself: write total(j, value) for a sum, or use a State")
        symbols = distinct_symbols(symbol for part in (*indices, value) for symbol in part.symbols)
        for symbol in symbols:
            if isinstance(symbol, Index) and not any(symbol is i for i in indices):
                raise SpecError(
                    f"the index {symbol} is free in `{left} = {value}`: reduce over it, or add it to {left}"
                )
        self._take_shape(indices)
        self.equation = Equation(indices, value)

    def __getitem__(self, key: Expr | int | tuple[Expr | int, ...]) -> Expr:
        at = tuple(map(integer, key if isinstance(key, tuple) else (key,)))
        text, terms = self.written(at), [i.term for i in at]
        if not self._is_readable:
            raise SpecError(f"`{text}` is read before {self} is defined")
        self._check_rank(at)
        term = self._element(terms)
        # An index that runs over exactly its dimension needs no proof.
        outside = logic.any_of(
            ~within_box([i.term], [n.term])
            for i, n in zip(at, self.shape, strict=True)
            if not (isinstance(i, Index) and i.extent.term is n.term)
        )
        symbols = distinct_symbols(symbol for part in (*at, *self.shape) for symbol in part.symbols)
        return Expr(term, text, ATOM, symbols, (*(read for i in at for read in i.reads), Read(self, text, outside)))

    def written(self, at: tuple[Expr, ...]) -> str:
        return f"{self}[{', '.join(map(str, at))}]" if at else self.name

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(s for n in self.shape for s in n.symbols if isinstance(s, Size))

    @property
    def _is_readable(self) -> bool:
        return self.equation is not None

    def _element(self, at: Sequence[Term]) -> Term:
        assert self.equation is not None
        return substitute(self.equation.value.term, dict(zip((i.term for i in self.equation.indices), at, strict=True)))

    def left_side(self) -> str:
        assert self.equation is not None
        return self.written(self.equation.indices)

    def _check_rank(self, at: tuple[Expr, ...]) -> None:
        if len(at) != len(self.shape):
            raise SpecError(
                f"`{self.written(at)}` has rank {len(at)}, but {self.written(self.shape)} has rank {len(self.shape)}"
            )

    def _take_shape(self, indices: tuple[Index, ...]) -> None:
        self.shape = tuple(i.extent for i in indices)


class Tensor(Array):
    """A contiguous array in memory: an output if it has an equation, else an input.

    `within` is the least and the greatest value that the caller may put in an integer input.
    """

    def __init__(
        self, name: str, dtype: DType, *shape: Expr | int, within: tuple[Expr | int, Expr | int] | None = None
    ) -> None:
        super().__init__(name)
        if not isinstance(dtype, DType):
            raise SpecError(
                f"`{dtype}` is not a dtype: the second argument is BF16, F16, F32, I32 or I64 of "
                f'formalera.specs.language, as in Tensor("{name}", BF16, T, 64)'
            )
        if within is not None and not (isinstance(within, tuple | list) and len(within) == 2):
            raise SpecError(f"`{within}` is not a least and a greatest value: write within=(0, V - 1)")
        if not (dtype.is_float or dtype.is_integer):
            raise SpecError(f"{name} is {dtype}, but a tensor of a spec holds numbers")
        self.dtype = dtype
        self.shape = tuple(map(dimension, shape))
        self.within = None if within is None else (of_sizes(within[0]), of_sizes(within[1]))
        if self.within and not dtype.is_integer:
            raise SpecError(f"{name} is {dtype}, but only an integer tensor takes a range")

    @property
    def declaration(self) -> str:
        contents = " in {}..{}".format(*self.within) if self.within else ""
        return f"{self}: {self.dtype}[{', '.join(map(str, self.shape))}]{contents}"

    @property
    def _is_readable(self) -> bool:
        return True

    def _element(self, at: Sequence[Term]) -> Term:
        if self.equation is not None:
            return super()._element(at)
        if self.dtype.is_float:
            return reals.read(self.name, at)
        least, greatest = (end.term for end in self.within) if self.within else map(const, self.dtype.limits)
        return integers.within(reals.read(self.name, at, Sort.INT), least, greatest)

    def _take_shape(self, indices: tuple[Index, ...]) -> None:
        self._check_rank(indices)
        for i, n in zip(indices, self.shape, strict=True):
            if i.extent.term is not n.term:
                raise SpecError(f"{i} runs to {i.extent}, but that dimension of {self.declaration} is {n}")
