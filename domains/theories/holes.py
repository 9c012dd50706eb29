"""`in -100 or 0..V-1`: a range with holes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.hashing import random_bits
from formalera.domains.terms import Term, all_of
from formalera.domains.theories.theory import DrawRequest, LazyContents, TensorElement, Theory


@dataclass(frozen=True, eq=False)
class Holes(Theory):
    holes: tuple[tuple[int, int], ...] = ()  # The first and the last value of each, in order. All lie above `least`.
    extends = True

    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        return not any(first <= value <= last for value in contents.ravel().tolist() for first, last in self.holes)

    def each(self, a: TensorElement) -> Term:
        return all_of((a.value < first) | (a.value > last) for first, last in self.holes)

    def draw(self, request: DrawRequest) -> LazyContents | None:
        """Each piece is as likely as any other, however few values it has."""
        starts = (request.least, *(last + 1 for _, last in self.holes))
        ends = (*(first - 1 for first, _ in self.holes), request.greatest)
        clipped = ((max(a, request.least), min(b, request.greatest)) for a, b in zip(starts, ends, strict=True))
        pieces = [(start, end) for start, end in clipped if start <= end]
        if not pieces or not self.holds(np.array([*request.pinned.values()], object), 0, 0):
            return None
        low, high = (pieces[0][0],) * 2, (pieces[-1][1],) * 2
        pieces = {"least": [low], "greatest": [high], "ends": [low, high]}.get(request.pattern, pieces)
        firsts = np.array([start % (1 << 64) for start, _ in pieces], np.uint64)
        spans = np.array([end - start + 1 for start, end in pieces], np.uint64)

        def at(positions: NDArray[Any]) -> NDArray[Any]:
            chosen = (random_bits(request.seed + 1, [positions]) >> np.uint64(32)).astype(np.int64) % len(pieces)
            return np.asarray(firsts[chosen] + random_bits(request.seed, [positions]) % spans[chosen])  # Modulo 2^64.

        return at
