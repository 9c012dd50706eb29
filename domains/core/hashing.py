"""Random numbers that are a function of a seed and an index, so that a huge tensor need not be allocated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ODD = np.uint64(0x9E3779B97F4A7C15)
_CHUNK = 1 << 13  # Elements whose temporaries fit in the cache.


def mixed(state: NDArray[Any]) -> NDArray[Any]:
    """The finaliser of SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ (state >> np.uint64(31)))


def random_bits(seed: int, indices: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The sizes play no part, so an element keeps its value when a witness shrinks."""
    state = np.asarray(seed, dtype=np.uint64)
    for index in indices:
        state = (state ^ (state >> np.uint64(32))) * ODD + index.astype(np.uint64)
    if state.size <= _CHUNK:
        return mixed(state * ODD)
    flat = state.ravel()
    for start in range(0, flat.size, _CHUNK):
        flat[start : start + _CHUNK] = mixed(flat[start : start + _CHUNK] * ODD)
    return flat.reshape(state.shape)


def uniform(bits: NDArray[Any]) -> NDArray[Any]:
    """Strictly between 0 and 1."""
    return np.asarray(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
