"""Named rewrites. A set of rules is a tuple, so sets add up. `rewriter` applies them, with those that a user trusts.

`algebra` and `positions` hold over the reals, as do the identities in `powers` that the normal form is built from.
`guards` and `underflow` say what floats do.
"""
