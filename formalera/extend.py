"""What it takes to write an abstract domain. docs/domains.md is the tutorial and the reference."""

from formalera.domains.dtypes import DType
from formalera.domains.interval import Interval
from formalera.domains.polyhedra import Facts
from formalera.domains.primitives import Location, Op, Primitive, Register
from formalera.domains.protocol import Domain
from formalera.domains.symbolic import lanes
from formalera.domains.terms import FALSE, TRUE, Term, all_of, any_of, equal, substitute
from formalera.domains.terms.core import unbind
from formalera.domains.terms.logic import exists
from formalera.engine.extensions.findings import Doubt, Note, Suspicion
from formalera.engine.extensions.launches import Launch
from formalera.engine.extensions.subjects import Input, Output, Subject

__all__ = [
    "FALSE",
    "TRUE",
    "DType",
    "Domain",
    "Doubt",
    "Facts",
    "Input",
    "Interval",
    "Launch",
    "Location",
    "Note",
    "Op",
    "Output",
    "Primitive",
    "Register",
    "Subject",
    "Suspicion",
    "Term",
    "all_of",
    "any_of",
    "equal",
    "exists",
    "lanes",
    "substitute",
    "unbind",
]
