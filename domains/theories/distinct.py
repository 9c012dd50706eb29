"""`distinct`: no two elements are equal."""

from __future__ import annotations

import math
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Term, equal
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.theories.theory import DrawRequest, LazyContents, TensorElement, Theory


class Distinct(Theory):
    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        return len(np.unique(contents)) == contents.size

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        return ~equal(a.value, b.value)

    def possible(self, sizes: tuple[Term, ...], least: Term, greatest: Term, dtype: DType) -> Term:
        return greatest - least + 1 >= multiply_out(sizes)

    def draw(self, request: DrawRequest) -> LazyContents | None:
        """An affine permutation of the range. The position that had a pin's value takes the one that the pin freed."""
        least, span, pinned = request.least, request.greatest - request.least + 1, request.pinned
        if request.elements > span or len(set(pinned.values())) < len(pinned):
            return None
        start, step = {"least": (0, 1), "greatest": (-1, -1)}.get(request.pattern) or (
            request.seed,
            next(k for k in count(span * 618 // 1000 + request.seed % 7) if math.gcd(k, span) == 1),
        )
        freed = {value - least: (start + step * position) % span for position, value in pinned.items()}

        def at(positions: NDArray[Any]) -> NDArray[Any]:
            wide = positions.ravel().astype(np.int64 if (request.elements + 1) * (span + 64) < 1 << 62 else object)
            steps = generated = (start + step * wide) % span
            for taken, spare in freed.items():
                for _ in freed:
                    spare = freed.get(spare, spare)
                steps = np.where(generated == taken, spare, steps)
            # Modulo 2^64, which is exact once it is read in the tensor's type.
            return np.asarray(steps.astype(np.uint64) + np.uint64(least % (1 << 64))).reshape(positions.shape)

        return at


DISTINCT = Distinct("distinct")
