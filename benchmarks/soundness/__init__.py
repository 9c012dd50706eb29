"""Mutation testing: the verifier's verdict on broken kernels, against an oracle that shares nothing with it."""
