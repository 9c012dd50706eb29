"""Proves that a function of one value in a kernel is close to the one in its spec, and puts the spec's in its place.

`shapes` finds such functions, and `guesses` pairs them by their values at a few points, which needs no trust. `gaps`
proves a bound on each cell of the range: `machine` follows the roundings, and `spans` and `models` enclose the rest.
`slack` says what a piece may be off by, given where it stands and the `ranges` of the values around it. `substitution`
joins these, after `products` has gathered the factors of one value, and `constants` does its job for numbers.
Arb is imported only when there is something to prove.
"""

from formalera.domains.univariate.ranges import Ranges
from formalera.domains.univariate.substitution import Miss, Piece, Substitution, as_the_spec, substituted

__all__ = ["Miss", "Piece", "Ranges", "Substitution", "as_the_spec", "substituted"]
