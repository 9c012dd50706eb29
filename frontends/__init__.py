"""From Python to the engine's inputs: host functions become Plans, with no GPU."""

from formalera.frontends.loading import import_module, load_module
from formalera.frontends.tracing import trace, warm_up

__all__ = ["import_module", "load_module", "trace", "warm_up"]
