"""PyTorch references become Specs."""

from formalera.frontends.references.lowering import Reference, lower

__all__ = ["Reference", "lower"]
