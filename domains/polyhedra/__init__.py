"""The polyhedral domain: what holds of indices, masks and addresses. Only this package uses isl.

A `conjunction` answers queries. Below it, `box` is the quick interval test, `relaxation` turns conditions into
isl sets, and `scaling` makes up for products of variables. Above it, `simplify` rewrites terms. `facts` is the
abstract value, which does both. With it, `solve` inverts address maps and `points` finds witnesses.
"""

from formalera.domains.polyhedra.facts import Facts
from formalera.domains.polyhedra.points import project, smallest_point
from formalera.domains.polyhedra.simplify import by_digits
from formalera.domains.polyhedra.solve import Solution, solve, within_group

__all__ = ["Facts", "Solution", "by_digits", "project", "smallest_point", "solve", "within_group"]
