"""From Python to the engine's inputs: host functions become Plans, with no GPU."""

from formalera.frontends.loading import import_module, load_module
from formalera.frontends.profiles import DEVICES
from formalera.frontends.references import Reference, lower
from formalera.frontends.tracing import trace, warm_up

__all__ = ["DEVICES", "Reference", "import_module", "load_module", "lower", "trace", "warm_up"]
