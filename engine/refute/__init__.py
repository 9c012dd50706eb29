"""Looks for a concrete input that shows a fault. No pass rests on it."""
