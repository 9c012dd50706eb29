"""Runs verified Plans on a GPU and times them, for `bench` and for the gate."""
