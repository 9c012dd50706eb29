"""Immutable, hash-consed terms over the booleans, the integers and the extended reals.

`ops` names the operations, and `table` says what each does. `core` has the node, substitution and binders.
`polynomials`, `integers`, `logic`, `reals` and `scans`
have the constructors, which apply only identities that hold everywhere. Whatever needs a side condition
lives with the facts that prove it, in `polyhedra` and `normal`.
"""

from formalera.domains.terms import operators, scans, table  # noqa: F401  # Importing two of them completes `Term`.
from formalera.domains.terms.core import Term, const, substitute, var
from formalera.domains.terms.logic import FALSE, TRUE, all_of, any_of, equal, select, within_box
from formalera.domains.terms.ops import Cause, Sort, TermOp
from formalera.domains.terms.polynomials import ONE, ZERO

__all__ = [
    "FALSE",
    "ONE",
    "TRUE",
    "ZERO",
    "Cause",
    "Sort",
    "Term",
    "TermOp",
    "all_of",
    "any_of",
    "const",
    "equal",
    "scans",
    "select",
    "substitute",
    "var",
    "within_box",
]
