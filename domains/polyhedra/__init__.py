"""The polyhedral domain: what holds of indices, masks and addresses. Only this package uses isl.

`facts` is the abstract value and answers queries. Behind it, `box` is the quick interval test,
`relaxation` turns conditions into isl sets and `scaling` makes up for products of variables. On top
of it, `simplify` rewrites terms, `solve` inverts address maps and `points` finds witnesses.
"""

from formalera.domains.polyhedra.facts import Facts
from formalera.domains.polyhedra.points import project, smallest_point
from formalera.domains.polyhedra.simplify import by_digits
from formalera.domains.polyhedra.solve import Solution, solve

__all__ = ["Facts", "Solution", "by_digits", "project", "smallest_point", "solve"]
