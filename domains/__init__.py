"""Terms, intervals, polyhedra and the normal form. Knows nothing of Triton or torch."""
