"""Proofs that two terms are equal.

`comparison` splits two normal forms into cases, and hands what is left to `gaps`, and then to Z3 in `residue`.
`stages`, `unrolling` and `summands` are the other routes that it tries.
"""
