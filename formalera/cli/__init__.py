"""The commands, their flags, and the pytest plugin."""
