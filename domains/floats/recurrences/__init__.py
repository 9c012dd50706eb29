"""Bounds for carried state that is more than a sum, a maximum or a rescaled sum.

Most kinds get a stand-in: a float term with the state's exact value, whose bound covers the state's own error.
`standins` finds them, by the rules in `folds`, `linear`, `positions`, `compensation`, `moments` and `softmax`. A loop
that is a scan of the reference needs none: `states` compares the two step by step.
"""
