"""Theories: what is declared of the contents of an integer tensor, beyond their range.

`theory` is the interface. `axioms` instantiates a theory for the polyhedra, and `drawing` gets contents from it for a
witness. `laws` tests one. `distinct`, `offsets` and `holes` have the built-in ones.
"""

from formalera.domains.theories.distinct import DISTINCT
from formalera.domains.theories.offsets import Offsets
from formalera.domains.theories.theory import Theory

# By the words that declare them. No plug-in may have one of these names.
BUILT_IN: dict[str, Theory] = {
    "distinct": DISTINCT,
    "offsets": Offsets("offsets", rank=1),
    "offsets distinct": Offsets("offsets", rank=1, rise=1),
}
