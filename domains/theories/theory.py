"""What the prover and the witness search need of a theory."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Theory:
    name: str
