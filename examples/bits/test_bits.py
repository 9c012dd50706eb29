from bits import ANY, BITS

from formalera.testing import check_domain


def contains(value, tile, registers):
    """What a value means: no lane has a bit that it lacks."""
    if value is None or tile.dtype.kind not in "iu":
        return value == ANY
    return all(int(lane) & ~value == 0 for lane in tile.flat)


def test_bits_is_sound():
    checked = check_domain(BITS, contains)
    assert all(checked[primitive] for primitive in BITS.transfers)
