"""Discharges the obligations of a Plan, for each config and each path of its host code."""
