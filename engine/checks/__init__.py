"""The checks. Each proves its property, or yields a Suspicion that says where it might fail."""
