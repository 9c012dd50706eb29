"""A fork pays for each page as it first touches it, which would double the time of a trace.

Traces touch much the same pages. So a trial run notes them, and each sandbox asks for them in bulk while it waits.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy

from formalera.engine.system.processes import LIBC
from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.workers import Fork

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Older kernels refuse these, which does no harm.
_PRESENT, _FROM_FILE, _EXCLUSIVE = (numpy.uint64(1 << bit) for bit in (63, 61, 56))  # In /proc/self/pagemap.
_LARGEST_MAPPING = 1 << 30

Span = tuple[int, int, int]  # An address, a length and the advice.


def _touched() -> Iterator[Span]:
    """The pages that this process has copied, or mapped from a file, since it was forked."""
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, rights, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split("-"))
            if rights[0] != "r" or end - start > _LARGEST_MAPPING:
                continue
            first, count = start // mmap.PAGESIZE, (end - start) // mmap.PAGESIZE
            entries = numpy.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), numpy.uint64)
            flag, advice = (_EXCLUSIVE, _POPULATE_WRITE) if rights[1] == "w" else (_FROM_FILE, _POPULATE_READ)
            wanted = entries & (_PRESENT | _FROM_FILE | flag) == _PRESENT | flag
            edges = numpy.flatnonzero(numpy.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist()
            yield from ((start + a * mmap.PAGESIZE, (b - a) * mmap.PAGESIZE, advice) for a, b in edges)


def _trial(work: Callable[[], object]) -> list[Span]:
    work()
    return [*_touched()]


def touched_by(work: Callable[[], object]) -> list[Span]:
    """What `work` touches in a fork of this process. Nothing, where the kernel does not say."""
    with Pool(Fork(work), 1) as pool:
        spans = pool.run(Task(_trial, (), None))
    return [] if isinstance(spans, Lost) else spans


def populate(spans: Iterable[Span]) -> None:
    """It changes no byte."""
    for address, length, advice in spans:
        LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)
