"""PyTorch's operators: what each computes, and how a wrapper's calls become steps of a Plan."""
