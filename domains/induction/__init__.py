"""Closed forms for coupled state, such as a running maximum with the sums that it rescales: guessed, then proved.

The interpreter leaves such a value unknown and records its `system`. `cells` finds the scalars that one
lane depends on, `invariants` and `guess` propose a form for each in terms of `folds`, and `proof` checks
the base and the step. A guess can be anything, so only `cells`, `folds`, `proof` and `ranking` are trusted.
"""

from formalera.domains.induction.definitions import compared
from formalera.domains.induction.nesting import fused
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable

__all__ = ["ClosedForm", "Iterations", "System", "Variable", "compared", "fused"]
