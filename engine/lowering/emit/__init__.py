"""A kernel's values, their types, and the primitives that compute them."""
