"""`formalera bench`: verdicts beside the speed of the verified Plans on a GPU."""

from formalera.cli.bench.session import run

__all__ = ["run"]
