"""What ATen's operators compute, in index notation. It serves references and the torch operations of wrappers."""

# Importing these, with what they import, fills the table.
from formalera.frontends.pytorch.aten import (  # noqa: F401
    bits,
    contractions,
    layers,
    lookups,
    movement,
    recurrent,
    sorting,
    views,
    windows,
)
from formalera.frontends.pytorch.aten.table import RULES, name_of

__all__ = ["RULES", "name_of"]
