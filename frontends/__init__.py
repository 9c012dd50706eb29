"""From Python to the engine's inputs: host functions become Plans, with no GPU."""

from formalera.frontends.backend.builds import BUILDS
from formalera.frontends.destinations import as_called, returning
from formalera.frontends.host.gradients import through
from formalera.frontends.host.tracing import trace, warm_up
from formalera.frontends.kernelbench.problems import Problem, is_problem
from formalera.frontends.loading import forget, import_module, load_module
from formalera.frontends.pytorch.aten.floats import Tf32
from formalera.frontends.pytorch.aten.table import operators_named
from formalera.frontends.references.lowering import Reference, lower
from formalera.frontends.references.plain import with_writes_of
from formalera.frontends.references.programs import by_calls, programs_of
from formalera.frontends.standins.base.profiles import DEVICES

__all__ = [
    "BUILDS",
    "DEVICES",
    "Problem",
    "Reference",
    "Tf32",
    "as_called",
    "by_calls",
    "forget",
    "import_module",
    "is_problem",
    "load_module",
    "lower",
    "operators_named",
    "programs_of",
    "returning",
    "through",
    "trace",
    "warm_up",
    "with_writes_of",
]
