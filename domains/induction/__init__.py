"""Closed forms for coupled state, such as a running maximum with the sums that it rescales: guessed, then proved.

The interpreter leaves such a value unknown and records its `system`; `nesting` fuses those of nested loops.
`definitions` solves one when a comparison needs it. `cells` finds the scalars that one lane depends on, and `data`
hides what they read. `invariants` and `guess` propose forms built from `folds`, and `proof` checks the base and
the step, so those two need no trust. `ranking` solves a value carried with its position. State whose lanes mix
has no closed form: `matching` proves it equal to a scan of the spec.
"""

from formalera.domains.induction.definitions import compared
from formalera.domains.induction.nesting import fused
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable

__all__ = ["ClosedForm", "Iterations", "System", "Variable", "compared", "fused"]
