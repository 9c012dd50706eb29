"""Formalera: a verifier for Triton kernels.

The names in `__all__`, with the modules `adapters`, `extend` and `testing`, are the whole public interface. Each
loads on first use, so marking a function costs production code nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__all__ = [
    "Access",
    "Finding",
    "Gate",
    "GateUnavailable",
    "Outcome",
    "Report",
    "Result",
    "UsageError",
    "analyze",
    "chains",
    "implements",
    "shapes",
    "verify",
]

_HOMES = {
    "Access": "reports.results",
    "Finding": "reports.results",
    "Gate": "gate.client.gate",
    "GateUnavailable": "gate.messages",
    "Outcome": "gate.client.outcome",
    "Report": "reports.results",
    "Result": "reports.results",
    "UsageError": "runtime.errors",
    "analyze": "api.functions",
    "chains": "targets.marks",
    "implements": "targets.marks",
    "shapes": "targets.marks",
    "verify": "api.functions",
}

if TYPE_CHECKING:
    from formalera.api.functions import analyze, verify
    from formalera.gate.client.gate import Gate
    from formalera.gate.client.outcome import Outcome
    from formalera.gate.messages import GateUnavailable
    from formalera.reports.results import Access, Finding, Report, Result
    from formalera.runtime.errors import UsageError
    from formalera.targets.marks import chains, implements, shapes
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'formalera' has no attribute {name!r}")
        return getattr(_import_module(f"formalera.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
