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
    "Outcome",
    "Report",
    "Result",
    "UsageError",
    "analyze",
    "implements",
    "shapes",
    "verify",
]

_HOMES = {
    "Access": "_results",
    "Finding": "_results",
    "Gate": "_gate.gate",
    "Outcome": "_gate.outcome",
    "Report": "_results",
    "Result": "_results",
    "UsageError": "_errors",
    "analyze": "_api",
    "implements": "_marks",
    "shapes": "_marks",
    "verify": "_api",
}

if TYPE_CHECKING:
    from formalera._api import analyze, verify
    from formalera._errors import UsageError
    from formalera._gate.gate import Gate
    from formalera._gate.outcome import Outcome
    from formalera._marks import implements, shapes
    from formalera._results import Access, Finding, Report, Result
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'formalera' has no attribute {name!r}")
        return getattr(_import_module(f"formalera.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
