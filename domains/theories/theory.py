"""What the prover and the witness search need of a theory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import TRUE, Term

LazyContents = Callable[[NDArray[Any]], NDArray[Any]]  # From row-major positions to the elements there.


class TensorElement(NamedTuple):
    """`tensor[indices]`, as terms. The tensor has these sizes, and its elements lie in least..greatest."""

    value: Term
    indices: tuple[Term, ...]
    least: Term
    greatest: Term
    sizes: tuple[Term, ...]


class DrawRequest(NamedTuple):
    """The tensor that a witness needs."""

    sizes: tuple[int, ...]
    least: int
    greatest: int
    seed: int
    pinned: Mapping[int, int]  # What some row-major positions must hold. A loaded theory may leave that to the engine.
    pattern: str = "normal"  # "least", "greatest" and "ends" ask for values at the ends of the range.

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


@dataclass(frozen=True, eq=False)
class Theory(ABC):
    """A fact about the elements of an integer tensor. `holds` defines it, and the axioms must follow from that."""

    name: str
    rank: int | None = None  # Of the tensors that it is about. None is any.
    # Whether every such tensor can be continued past its ends so that the axioms stay true. If not, they are applied
    # only to reads within bounds.
    extends: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name  # `Term.key` is made from this.

    @abstractmethod
    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        """Whether a tensor whose elements lie in the range has this property. Every witness must."""

    def each(self, a: TensorElement) -> Term:
        """An axiom about any one element."""
        return TRUE

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        """An axiom about any two elements at different indices."""
        return TRUE

    def possible(self, sizes: tuple[Term, ...], least: Term, greatest: Term, dtype: DType) -> Term:
        """An axiom about the sizes: it is true wherever such a tensor exists. A verdict leaves out the others."""
        return TRUE

    def draw(self, request: DrawRequest) -> NDArray[Any] | LazyContents | None:
        """Contents that are likely to satisfy `holds`, or None if there are none."""
        generator, dtype = np.random.default_rng(request.seed), np.uint64 if request.greatest >> 63 > 0 else np.int64
        return generator.integers(request.least, request.greatest, request.sizes, dtype, endpoint=True)
