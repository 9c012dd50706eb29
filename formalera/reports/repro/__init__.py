"""Scripts that show a finding on real Triton."""
