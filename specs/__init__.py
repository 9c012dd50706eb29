"""Specs: a language for defining them, a library of operators, and the nodes of published models."""

from formalera.specs.library import UnknownSpec, beside, describe, load, spec_ids

__all__ = ["UnknownSpec", "beside", "describe", "load", "spec_ids"]
