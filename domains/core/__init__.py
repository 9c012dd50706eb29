"""Dtypes, intervals, the primitives, and the limits on an analysis."""
