"""Specs: a language for defining them, a library of operators, and the nodes of published models."""

from formalera.specs.catalogue.configs import from_config
from formalera.specs.catalogue.library import beside, describe, load, spec_ids
from formalera.specs.catalogue.running import UnknownSpec, limited

__all__ = ["UnknownSpec", "beside", "describe", "from_config", "limited", "load", "spec_ids"]
