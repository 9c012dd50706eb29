"""Proves host code that calls proved kernels in turn against a model's graph.

    Plan     launch, launch, cat, launch        the function, traced with its real kernels
    calls    norm,   linear, cat, attention     each run of launches is an instance of a Plan that was proved
    flow     each call is given what the graph gives some node, so it leaves what that node does

- `claims` says what a chain is given and must leave, as parts of one run of the model.
- `calls` finds the proved Plans in the chain's. Nothing rests on which Python function made them.
- `flow` follows the values through memory, `replay` looks for a witness to a mismatch, and `proof` gives the verdict.
"""
