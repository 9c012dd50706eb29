"""Proves the outputs of like analyses at once. Where that leaves any doubt, each is proved on its own.

Builds, safety and races depend on the very size of a tile, and are checked for each member before this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from formalera.domains.core.budget import OutOfTime, work_limit
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Term, TermOp, substitute
from formalera.domains.terms.core import subterms
from formalera.engine.checks.table import FLOATS, OUTPUTS
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.memory import KnownWrite
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.obligations import Check, CheckResult, Obligation, Undecided
from formalera.engine.ir.rewriting import rewritten
from formalera.engine.prove.general import Alike, alike, general

Results = Sequence[CheckResult]
_FEW_MEMBERS = 6


@dataclass(eq=False)
class Family:
    members: Alike
    _proofs: dict[Check[Analysis], Results | None] = field(default_factory=dict)
    _faults: Counter[Hashable] = field(default_factory=Counter)  # How many members had each, by its key.

    @cached_property
    def _general(self) -> Analysis:
        return replace(general(self.members), outputs_valid=True)

    @cached_property
    def _is_too_general(self) -> bool:
        """Whether a store's address divides by a block or multiplies two. In each member, it is linear."""
        if not self.members.analyses[0].signature.sizes and len({*map(_divisors, self.members.analyses)}) > 1:
            return True  # With such addresses, it is slow even to interpret the general program.
        offsets, blocks = _stored_at(self._general), self.members.variables
        quotients = (t for offset in offsets for t in subterms(offset, TermOp.FLOORDIV, TermOp.MOD))
        products = (t for offset in offsets for t in subterms(offset, TermOp.MONOMIAL))
        multiplies = any(sum(atom in blocks for atom in t.args) > 1 for t in products)
        return multiplies or any(not t.args[1].free.isdisjoint(blocks) for t in quotients)

    def proof(self, check: Check[Analysis]) -> Results | None:
        """The assumptions and bounds under which the check holds for every member, if it is proved to."""
        if check not in self._proofs:
            applies = check is OUTPUTS or (check is FLOATS and self._proofs.get(OUTPUTS) is not None)
            self._proofs[check] = self._attempt(check, ()) if applies else None
        return self._proofs[check]

    def note_faults(self, keys: Iterable[Hashable]) -> None:
        """The obligations of a member whose outputs were shown to be wrong."""
        self._faults.update(set(keys))

    def known_faults(self, member: Analysis) -> Results | None:
        """What the general proof leaves of its outputs, if two wrong members had just those obligations.

        The verdict is settled by then. The obligations only tell how far the fault goes, and they cover the member's.
        """
        if max(self._faults.values(), default=0) < 2 or self._leftovers is None:
            return None
        at_member = partial(substitute, values=self.members.values_in(member))
        results = (rewritten(result, at_member) for result in self._leftovers)
        return [*_within(member, results)]

    @cached_property
    def _leftovers(self) -> Results | None:
        return self._attempt(OUTPUTS, {key for key, members in self._faults.items() if members >= 2})

    def _attempt(self, check: Check[Analysis], accepted: Container[Hashable]) -> Results | None:
        results: list[CheckResult] = []
        with suppress(OutOfTime, Unsupported), work_limit(LIMITS.general_steps):
            if self._is_too_general:
                return None
            for result in check.function(self._general.with_results(self._proofs.get(OUTPUTS) or ())) or ():
                if isinstance(result, Undecided) or (isinstance(result, Obligation) and result.key not in accepted):
                    return None
                results.append(result)
            return results
        return None


def _stored_at(analysis: Analysis) -> list[Term]:
    layers = (layer for layers in analysis.memory.layers.values() for layer in layers)
    return [layer.write.offset for layer in layers if isinstance(layer, KnownWrite)]


def _divisors(analysis: Analysis) -> frozenset[Term]:
    return frozenset(
        t.args[1] for offset in _stored_at(analysis) for t in subterms(offset, TermOp.FLOORDIV, TermOp.MOD)
    )


def _within(member: Analysis, results: Iterable[CheckResult]) -> Iterator[CheckResult]:
    for result in results:
        if not isinstance(result, Obligation):
            yield result
        elif not (there := member.facts.assume(result.condition)).is_empty():
            yield replace(result, condition=there.condition)


def with_families(analyses: Iterable[Analysis]) -> Iterator[tuple[Analysis, Family | None]]:
    """In the order given. It looks ahead only as far as the first that is not safe."""
    batch: list[Analysis] = []
    for analysis in analyses:
        is_safe = not (analysis.stopped or analysis.obligations)
        batch += [analysis] if is_safe else []
        if not is_safe or len(batch) == LIMITS.family_members:
            yield from _grouped(batch)
            yield from [] if is_safe else [(analysis, None)]
            batch = []
    yield from _grouped(batch)


def _grouped(batch: Sequence[Analysis]) -> Iterator[tuple[Analysis, Family | None]]:
    # At fixed sizes each member's proof is linear, and a few of them cost less than a general one that fails.
    is_worth_it = len(batch) > (1 if batch and batch[0].signature.sizes else _FEW_MEMBERS)
    families = map(Family, alike(batch)) if is_worth_it else ()
    family_of = {member: family for family in families for member in family.members.analyses}
    return ((analysis, family_of.get(analysis)) for analysis in batch)
