"""The plug-ins that a user loaded for one verdict, beside the built-in ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from formalera.domains.rules.rule import Rule
from formalera.domains.terms import Term
from formalera.domains.theories.theory import Theory
from formalera.domains.values.domain import Domain
from formalera.engine.ir.obligations import Check
from formalera.engine.ir.signature import Buffer, Contents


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
        return contents.built_in(sizes) or next((t for t in self.theories if t.name == contents.theory), None)

    def trusted_theory(self, tensor: Buffer) -> Theory | None:
        """The one whose axioms a proof may use for this input."""
        if not ((contents := tensor.contents) and tensor.dtype.is_integer and contents.theory):
            return None
        return contents.built_in() or (self.theory(contents) if contents.theory in self.trusted else None)


BUILT_IN_ONLY = Registry()
