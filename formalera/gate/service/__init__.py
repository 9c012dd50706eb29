"""The workers that judge rollouts, on this machine or on Ray."""
