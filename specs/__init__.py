"""Specs: a language for defining them, a library of operators, and the nodes of published models."""

from formalera.specs.library import UnknownSpec, describe, load, spec_ids

__all__ = ["UnknownSpec", "describe", "load", "spec_ids"]
