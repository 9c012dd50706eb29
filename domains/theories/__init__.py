"""Theories: what is declared of the contents of a tensor."""
