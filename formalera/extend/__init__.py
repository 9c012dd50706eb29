"""What it takes to write a domain, a theory, a rule or a check. See docs/plugins.md and docs/domains.md."""

from formalera.domains.core.dtypes import DType
from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Location, Op, Primitive, Register
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import FALSE, TRUE, Term, TermOp, all_of, any_of, const, equal, reals, select, substitute
from formalera.domains.terms.core import unbind
from formalera.domains.terms.logic import exists
from formalera.domains.theories.theory import DrawRequest, TensorElement, Theory
from formalera.domains.values.domain import Domain
from formalera.domains.values.symbolic import lanes
from formalera.domains.values.term_values import TermValues
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.obligations import Check
from formalera.engine.plugins.findings import Doubt, Note, Suspicion
from formalera.engine.plugins.subjects import Input, Output, Subject

__all__ = [
    "FALSE",
    "TRUE",
    "Check",
    "DType",
    "Domain",
    "Doubt",
    "DrawRequest",
    "Facts",
    "Input",
    "Interval",
    "Launch",
    "Location",
    "Note",
    "Op",
    "Output",
    "Phase",
    "Primitive",
    "Prover",
    "Register",
    "Rule",
    "Subject",
    "Suspicion",
    "TensorElement",
    "Term",
    "TermOp",
    "TermValues",
    "Theory",
    "all_of",
    "any_of",
    "const",
    "equal",
    "exists",
    "lanes",
    "reals",
    "select",
    "substitute",
    "unbind",
]
