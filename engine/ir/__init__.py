"""What the engine is given and what it returns, as plain data: Plans, Signatures, Specs and Verdicts."""
