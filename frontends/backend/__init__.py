"""Triton's back end, run on a Plan's kernels with no GPU. `kernels` rebuilds them, and `ttgir` reads the result."""
