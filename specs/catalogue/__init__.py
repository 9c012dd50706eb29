"""Finds the nodes of models, fuses adjacent ones, and makes a model from a config.json."""
