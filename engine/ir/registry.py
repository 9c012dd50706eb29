"""The plug-ins that a user loaded for one verdict, beside the built-in ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from formalera.domains.rules.rule import Rule
from formalera.domains.theories.theory import Theory
from formalera.domains.values.domain import Domain


@dataclass(frozen=True, slots=True)
class Registry:
    """Any plug-in may take a pass away. A proof rests only on those that are `trusted`."""

    domains: tuple[Domain[Any], ...] = ()
    theories: tuple[Theory, ...] = ()
    rules: tuple[Rule, ...] = ()
    trusted: frozenset[str] = frozenset()  # Names.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(plugin.name for plugins in (self.domains, self.theories, self.rules) for plugin in plugins)

    @property
    def trusted_domains(self) -> tuple[Domain[Any], ...]:
        return tuple(domain for domain in self.domains if domain.name in self.trusted)

    @property
    def trusted_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.name in self.trusted)


BUILT_IN_ONLY = Registry()
