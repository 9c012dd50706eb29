"""`formalera serve`: one gate over HTTP. It needs the `serve` extra."""
