"""The normal form of real terms, and proofs that two of them are equal.

`definedness` splits a term into a finite real and the conditions under which it is not one. `form`
turns that real into a polynomial over atoms, with `powers`, `reductions` and `literals`. `equality`
compares two polynomials case by case, and hands what is left to Z3 in `residue`.
"""
