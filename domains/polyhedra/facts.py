"""What is known of the integer variables at some point of a proof."""

from __future__ import annotations

from formalera.domains.polyhedra.conjunction import Conjunction
from formalera.domains.polyhedra.simplify import simplify
from formalera.domains.terms import Term, all_of
from formalera.domains.terms.logic import conjuncts


class Facts(Conjunction):
    """A conjunction that also rewrites terms."""

    def simplify(self, term: Term) -> Term:
        """A term that equals `term` wherever these facts hold."""
        return simplify(self, term)

    def gist(self, condition: Term) -> Term:
        """`condition` without the parts that these facts and its other parts imply."""
        # The longest go first, so that of two equivalent parts the plainer one stays.
        parts = sorted(conjuncts(self.simplify(condition)), key=lambda part: (-len(part.ops), -len(part.free)))
        kept = [part for part in parts if not self.proves(part)]
        for part in list(kept):
            others = all_of(other for other in kept if other is not part)
            if part.free <= others.free | self.free and self.assume(others).proves(part):
                kept.remove(part)
        return all_of(kept)
