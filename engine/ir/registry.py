"""The plug-ins that a user loaded for one verdict, beside the built-in ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from formalera.domains.rules.rule import Rule
from formalera.domains.terms import ZERO, Term, const
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.theories import BUILT_IN
from formalera.domains.theories.distinct import Distinct
from formalera.domains.theories.holes import Holes
from formalera.domains.theories.offsets import Offsets, Sorted
from formalera.domains.theories.theory import Theory
from formalera.domains.values.domain import Domain
from formalera.engine.ir.obligations import Check
from formalera.engine.ir.signature import Buffer, Contents, LoadedContents


def built_in(contents: Contents, sizes: Mapping[Term, int] | None = None) -> Theory | None:
    """The theory of what is promised, unless it is a loaded one. To draw contents, it needs the sizes."""
    if isinstance(contents, LoadedContents):
        return None
    longest = const(evaluate(contents.longest, sizes)) if contents.longest is not None and sizes else contents.longest
    least = contents.least if contents.marked else ZERO  # No other theory depends on the range.
    return _built_in(replace(contents, least=least, greatest=ZERO, longest=longest))


@cache  # Terms hold a theory, and tell it from another by its identity.
def _built_in(contents: Contents) -> Theory | None:
    if (name := contents.theory) is None or name in BUILT_IN:
        return BUILT_IN.get(name or "")
    if contents.offsets:
        return Offsets(name, rank=1, rise=int(contents.distinct), longest=contents.longest)
    if contents.padded:
        return Distinct(name, in_rows=contents.in_rows, pads_high=True)
    if contents.distinct:
        start = contents.holes[0][1] + 1 if contents.holes else contents.least.integer + 1
        return Distinct(name, in_rows=contents.in_rows, start=start if contents.marked else None)
    return Sorted(name, rank=1) if contents.sorted else Holes(name, holes=contents.holes)


@dataclass(frozen=True, slots=True)
class Registry:
    """Any plug-in may take a pass away. A proof rests only on those that are `trusted`."""

    domains: tuple[Domain[Any], ...] = ()
    theories: tuple[Theory, ...] = ()
    rules: tuple[Rule, ...] = ()
    checks: tuple[Check[Any], ...] = ()
    trusted: frozenset[str] = frozenset()  # Names.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(p.name for plugins in (self.domains, self.theories, self.rules, self.checks) for p in plugins)

    @property
    def trusted_domains(self) -> tuple[Domain[Any], ...]:
        return tuple(domain for domain in self.domains if domain.name in self.trusted)

    @property
    def trusted_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.name in self.trusted)

    def theory(self, contents: Contents, sizes: Mapping[Term, int] | None = None) -> Theory | None:
        return built_in(contents, sizes) or next((t for t in self.theories if t.name == contents.theory), None)

    def trusted_theory(self, tensor: Buffer) -> Theory | None:
        """The one whose axioms a proof may use for this input."""
        if not ((contents := tensor.contents) and tensor.dtype.is_integer and contents.theory):
            return None
        return built_in(contents) or (self.theory(contents) if contents.theory in self.trusted else None)


BUILT_IN_ONLY = Registry()
