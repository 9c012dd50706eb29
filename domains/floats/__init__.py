"""The proof that a kernel is, in floats, as stable as its reference."""
