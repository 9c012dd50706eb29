"""The smallest place where two formulas part. It is a guess: parts that are not proved equal may yet be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from typing import NamedTuple

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.dtypes import F32
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, TermOp, all_of, equal
from formalera.domains.terms.cases import number_of, tensors_read
from formalera.engine.explain.notation import ELIDED, PRODUCT, RANGE, SUM, Phrase

PART_WIDTH = 110  # Characters.
_FEW = 6  # Operands, of which each is compared with each.
_KINDS = {SUM: "term", PRODUCT: "factor", RANGE: "condition"}


class Parting(NamedTuple):
    """One side is None if it lacks a term, a factor or a condition of the other's."""

    ours: Phrase | None
    theirs: Phrase | None
    kind: str = ""

    @property
    def is_short(self) -> bool:
        return all(len(side.text) <= PART_WIDTH for side in (self.ours, self.theirs) if side)

    def __str__(self) -> str:
        ours, theirs = (side and side.within(PART_WIDTH) for side in (self.ours, self.theirs))
        if ours and theirs:
            return f"the kernel has `{ours}` where the reference has `{theirs}`"
        return f"only the {'kernel' if ours else 'reference'} has the {self.kind} `{ours or theirs}`"


def _of_ranges(a: Phrase, b: Phrase) -> Parting:
    ours, theirs = (Phrase(side.head, (side.parts[0], Phrase(ELIDED))) for side in (a, b))
    return Parting(ours, theirs)


def _likeness(a: Phrase, b: Phrase) -> float:
    return SequenceMatcher(None, a.text[:PART_WIDTH], b.text[:PART_WIDTH]).ratio()


@dataclass(frozen=True)
class _Descent:
    facts: Facts
    normal: Normaliser

    def is_same(self, a: Phrase, b: Phrase) -> bool:
        x, y, facts = a.term, b.term, self.facts
        if a.text == b.text or x is None or y is None:
            return a.text == b.text
        if Sort.BOOL in (x.sort, y.sort):
            return x.sort is y.sort and facts.assume(x).proves(y) and facts.assume(y).proves(x)
        if (ours := number_of(x)) is not None and (theirs := number_of(y)) is not None:
            return math.isclose(ours, theirs, rel_tol=F32.roundoff)
        if x.op is y.op is TermOp.READ:
            return x.name == y.name and facts.proves(all_of(map(equal, x.args, y.args)))
        return tensors_read(x) == tensors_read(y) and self.normal.equal(facts, x, y)

    def parting(self, a: Phrase, b: Phrase) -> Parting:
        """Of two that are not the same."""
        for head in dict.fromkeys(head for head in (a.head, b.head) if head in (SUM, PRODUCT)):
            if found := self._among(head, *(side.parts if side.head == head else (side,) for side in (a, b))):
                return found
        if a.head != b.head or len(a.parts) != len(b.parts) or a.head.endswith("["):
            return Parting(a, b)
        if a.is_reduction or b.is_reduction:
            return self._in_reductions(a, b) if a.is_reduction and b.is_reduction else Parting(a, b)
        pairs = [pair for pair in zip(a.parts, b.parts, strict=True) if not self.is_same(*pair)]
        is_deeper = len(pairs) == 1 and (a.head != "^" or pairs[0][0] is a.parts[0])
        return self.parting(*pairs[0]) if is_deeper else Parting(a, b)

    def _in_reductions(self, a: Phrase, b: Phrase) -> Parting:
        ours, theirs = a.parts[0], b.parts[0]
        inside = replace(self, facts=self.facts.assume(all_of(r.term for r in (ours, theirs) if r.term is not None)))
        is_body_alike = inside.is_same(a.parts[-1], b.parts[-1])
        if self.is_same(ours, theirs):
            return Parting(a, b) if is_body_alike else inside.parting(a.parts[-1], b.parts[-1])
        if not is_body_alike or (whole := _of_ranges(a, b)).is_short:
            return whole if is_body_alike else Parting(a, b)
        return Parting(self._unimplied(ours, theirs), self._unimplied(theirs, ours), _KINDS[RANGE])

    def _unimplied(self, own: Phrase, other: Phrase) -> Phrase | None:
        """The conditions of a long range that the other does not imply."""
        given = self.facts if other.term is None else self.facts.assume(other.term)
        left = tuple(part for part in own.parts if part.term is not None and not given.proves(part.term))
        return Phrase(RANGE, left) if left else None

    def _among(self, head: str, left: tuple[Phrase, ...], right: tuple[Phrase, ...]) -> Parting | None:
        """What is left once equal operands are struck out. None if that says nothing."""
        ours, theirs = [*left], [*right]
        for is_same in (Phrase.__eq__, self.is_same):
            for own in [*ours] if is_same is Phrase.__eq__ or len(ours) * len(theirs) <= _FEW**2 else ():
                check_deadline()
                if (other := next((part for part in theirs if is_same(own, part)), None)) is not None:
                    ours.remove(own)
                    theirs.remove(other)
        if len(ours) == len(theirs) <= _FEW:  # One slip may show in several operands.
            inner = {self.parting(own, max(theirs, key=partial(_likeness, own))) for own in ours}
            if len(inner) == 1:
                return inner.pop()
        if len(ours) == len(left) or not (ours or theirs):
            return None
        a, b = (Phrase(head, tuple(p)) if len(p) > 1 else next(iter(p), None) for p in (ours, theirs))
        return Parting(a, b, _KINDS[head])


def _within(root: Phrase) -> dict[Phrase, None]:
    """Each of its phrases once, the innermost first."""
    found = dict[Phrase, None]()

    def visit(phrase: Phrase) -> None:
        check_deadline()
        for part in (part for part in phrase.parts if part not in found):
            visit(part)
        found[phrase] = None

    visit(root)
    return found


def _leaves(descent: _Descent, ours: Phrase, theirs: Phrase) -> Iterator[Parting]:
    """In formulas of different shapes: one body over two ranges, or the one read of a tensor at two places."""
    left, right = _within(ours), _within(theirs)
    own, other = ([part for part in a if part not in b and part.parts] for a, b in ((left, right), (right, left)))
    for a in own:
        alike = [b for b in other if b.head == a.head]
        if a.is_reduction:
            alike = [b for b in alike if b.is_reduction and b.parts[-1] == a.parts[-1]]
            yield from (_of_ranges(a, b) for b in alike if not descent.is_same(a.parts[0], b.parts[0]))
        elif a.head.endswith("[") and len(alike) == 1 == sum(part.head == a.head for part in left):
            is_comparable = a.term is not None and alike[0].term is not None and a.term.free == alike[0].term.free
            yield from [Parting(a, alike[0])] if is_comparable and not descent.is_same(a, alike[0]) else []


def parting_of(normal: Normaliser, ours: Phrase, theirs: Phrase) -> Parting | None:
    """None if no part of them is to blame."""
    descent = _Descent(normal.given, normal)
    found = descent.parting(ours, theirs)
    is_part = found[:2] not in ((ours, theirs), (None, None))
    if is_part and (found.is_short or found.kind == _KINDS[RANGE]):
        return found
    return next((leaf for leaf in _leaves(descent, ours, theirs) if leaf.is_short), found if is_part else None)
