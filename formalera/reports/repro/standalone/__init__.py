"""The parts of a repro script. `script.py` joins them into one file, which must not need Formalera."""
