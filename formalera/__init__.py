"""Formalera: a verifier for Triton kernels."""
