"""Rules: named rewrites that the normal form applies."""
