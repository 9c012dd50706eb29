"""What ATen's operators compute, in index notation. It serves references and the torch operations of wrappers."""

from formalera.frontends.pytorch.aten import (
    contractions,
    layers,
    lookups,
    movement,
    pointwise,
    reductions,
    views,
    windows,
)
from formalera.frontends.pytorch.aten.table import RULES, name_of

__all__ = [
    "RULES",
    "contractions",
    "layers",
    "lookups",
    "movement",
    "name_of",
    "pointwise",
    "reductions",
    "views",
    "windows",
]
