"""The normal form of real terms, and proofs that two of them are equal.

`guards` and `positions` rewrite two idioms first. `definedness` splits a term into a finite real and the
conditions under which it is not one. `form` turns that real into a polynomial over atoms, with `powers`,
`reductions`, `maxima`, `products` and `literals`; `stages` and `unrolling` are variants of it. `equality`
compares two polynomials case by case, and hands what is left to `gaps`, and then to Z3 in `residue`.
"""
