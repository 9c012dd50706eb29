"""Finds a rollout's code, and refuses what is outside the allow-list."""
