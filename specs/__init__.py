"""Specs: a language for defining them, a library of operators, and the nodes of published models."""

from formalera.specs.configs import from_config
from formalera.specs.library import UnknownSpec, beside, describe, load, spec_ids
from formalera.specs.running import limited

__all__ = ["UnknownSpec", "beside", "describe", "from_config", "limited", "load", "spec_ids"]
