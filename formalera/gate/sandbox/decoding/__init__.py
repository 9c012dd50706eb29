"""Reads what a sandbox sent, as if the rollout had written every byte of it."""
