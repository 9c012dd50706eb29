"""Random Triton programs, each put to the verifier, to its parts and to real Triton."""
