"""Contents for a witness. A loaded theory's draw is only a proposal, which its `holds` has to accept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.errors import blaming
from formalera.domains.core.limits import LIMITS
from formalera.domains.theories.distinct import Distinct
from formalera.domains.theories.holes import Holes
from formalera.domains.theories.offsets import Offsets, Sorted
from formalera.domains.theories.theory import DrawRequest, LazyContents, Theory


def drawn_whole(theory: Theory, request: DrawRequest) -> NDArray[Any] | None:
    with blaming(theory.name), np.errstate(all="ignore"):
        if (drawn := theory.draw(request)) is None:
            return None
        contents = np.asarray(drawn(np.arange(request.elements)).reshape(request.sizes) if callable(drawn) else drawn)
        if contents.shape != request.sizes or (contents.size and contents.dtype.kind not in "iu"):
            raise TypeError(f"`draw` returned {contents.dtype}{list(contents.shape)}, not int{list(request.sizes)}")
        return contents.astype(np.uint64 if request.greatest >> 63 > 0 else np.int64)


def admits(theory: Theory, contents: NDArray[Any], least: int, greatest: int) -> bool:
    with blaming(theory.name):
        in_range = not contents.size or least <= int(contents.min()) <= int(contents.max()) <= greatest
        return in_range and bool(theory.holds(contents.copy(), least, greatest))


def _with_pins(contents: NDArray[Any], pinned: Mapping[int, int]) -> Iterator[NDArray[Any]]:
    """The pins written over the draw; then put in by exchanging values, which keeps what is distinct distinct."""
    written = contents.copy()
    for position, value in pinned.items():
        written.flat[position] = value
    yield written
    for position, value in pinned.items():
        old, new = contents.flat[position], contents.dtype.type(value)
        contents = np.where(contents == old, new, np.where(contents == new, old, contents))
    if all(contents.flat[position] == value for position, value in pinned.items()):
        yield contents


def witness_contents(theory: Theory, request: DrawRequest) -> LazyContents | None:
    """They satisfy the theory, the range and the pins. None if no such contents were found."""
    if type(theory) in (
        Distinct,
        Offsets,
        Holes,
        Sorted,
    ):  # Their draws are exact and lazy, so they serve at any size.
        return lazy if callable(lazy := theory.draw(request)) else None
    draws = min(LIMITS.draws, 1 + LIMITS.redrawn_elements // max(request.elements, 1))
    for attempt in range(draws if request.elements <= LIMITS.drawn_elements else 0):
        drawn = drawn_whole(theory, request._replace(seed=request.seed + attempt))
        for contents in () if drawn is None else _with_pins(drawn, request.pinned):
            if admits(theory, contents, request.least, request.greatest):
                return np.append(contents, contents.dtype.type(0)).take  # An empty tensor is read too, under a mask.
    return None
