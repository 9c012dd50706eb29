"""The checks, which `table` lists. Each proves its property, or yields an Obligation that says where it may fail."""
