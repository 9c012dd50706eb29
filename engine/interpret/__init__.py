"""The abstract interpreter, over the primitives that `lowering` makes of a kernel's AST.

`fixpoint` runs any domain, with joins and widening. `symbolic` runs the symbolic domain under the
polyhedral facts, summarises loops through `loops` and `recurrences`, and records `events`.
"""
