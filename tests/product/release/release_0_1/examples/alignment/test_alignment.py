import numpy as np
from formalera_alignment import ALIGNMENT

from formalera.testing import check_domain


def contains(value, tile, registers):
    if value is None or tile.dtype.kind not in "iu":
        return value == ALIGNMENT.top
    tile = np.atleast_2d(tile).astype(object)
    parts = tile[:1, :1], np.diff(tile, axis=1), np.diff(tile, axis=0)
    return all(np.all((part - low) % 2**known == 0) for part, (known, low) in zip(parts, value, strict=True))


def test_alignment_is_a_sound_lattice():
    checked = check_domain(ALIGNMENT, contains)
    assert all(checked[primitive] for primitive in ALIGNMENT.transfers)
