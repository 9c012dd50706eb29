"""Tensors with no memory behind them."""
