"""The confined processes in which a rollout or a reference runs."""
