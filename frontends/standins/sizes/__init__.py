"""Numbers that depend on the sizes, and the conditions that a trace relies on."""
