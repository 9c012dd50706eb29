"""The normal forms of `sums`, `maxima` and `products` over a set. Each is first re-indexed by `reindex`."""
