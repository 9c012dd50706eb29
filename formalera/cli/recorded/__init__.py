"""What `pytest --formalera` and `formalera init` make of a run of tests."""
