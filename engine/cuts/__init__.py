"""Cuts a proof at values that the Plan and the reference both have, so that a network is proved a layer at a time.

    reference   relu(norm(conv(x)))        cut at conv   relu(norm(c))     for every c
    Plan        kernel(conv(x))                          kernel(c)

- `flow` numbers the values of a Plan, and `hazards` finds those of the reference that are no place for a cut.
- `matching` pairs the two sides. A pair is a guess, unless its calls and all that went into them are the same.
- `pieces` makes a small Plan and Spec for each guess, and one for the results. The ordinary checks prove those.
"""
