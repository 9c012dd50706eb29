"""The normal form of real terms, and proofs that two of them are equal.

`values.definedness` first splits a term into a finite real and the conditions under which it is not one. `form` turns
that real into a polynomial over atoms, with `reductions`, `literals` and the `rules`. `equality` compares two such
polynomials, `to_term` writes one as a plain term again, and `laws` tests rules against evaluation.
"""
