"""The plug-ins that a user loaded for one verdict, beside the built-in ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from formalera.domains.rules.rule import Rule
from formalera.domains.theories import BUILT_IN
from formalera.domains.theories.theory import Theory
from formalera.domains.values.domain import Domain
from formalera.engine.ir.obligations import Check
from formalera.engine.ir.signature import Buffer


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

    def theory(self, name: str) -> Theory | None:
        return BUILT_IN.get(name) or next((theory for theory in self.theories if theory.name == name), None)

    def trusted_theory(self, tensor: Buffer) -> Theory | None:
        """The one whose axioms a proof may use for this input."""
        name = tensor.contents and tensor.dtype.is_integer and tensor.contents.theory
        return self.theory(name) if name and (name in BUILT_IN or name in self.trusted) else None


BUILT_IN_ONLY = Registry()
