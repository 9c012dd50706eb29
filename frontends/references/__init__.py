"""PyTorch references become Specs."""
