"""Messages over a socket, each after its length. A peer that stalls or floods cannot hold up the reader."""

from __future__ import annotations

import math
import os
import pickle
import select
import socket
import time
from typing import Any

_HEADER = 8
LONGEST_WAIT = 3600.0  # Timers overflow on a limit such as 1e300.


def send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(_HEADER, "big") + message, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket, seconds: float = math.inf, longest: float = math.inf) -> bytes:
    """Raises EOFError, TimeoutError, or OverflowError for a message that is too long."""
    end, poller = time.monotonic() + seconds, select.poll()
    poller.register(channel, select.POLLIN)

    def read(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if (left := end - time.monotonic()) <= 0:
                raise TimeoutError
            if not poller.poll(1000 * min(left, LONGEST_WAIT)):
                continue
            try:
                part = os.read(channel.fileno(), min(count - len(data), 1 << 20))
            except ConnectionError:
                raise EOFError from None
            if not part:
                raise EOFError
            data += part
        return bytes(data)

    length = int.from_bytes(read(_HEADER), "big")
    if length > longest:
        raise OverflowError
    return read(length)


def dump(channel: socket.socket, value: object) -> None:
    send(channel, pickle.dumps(value))


def load(channel: socket.socket, seconds: float = math.inf) -> Any:
    """Only from a peer that is trusted, since a pickle is code."""
    return pickle.loads(receive(channel, seconds))


def pair() -> tuple[socket.socket, socket.socket]:
    """Blocking, whatever default timeout the program has set."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends


def offer(control: socket.socket) -> socket.socket:
    """A new channel, whose other end goes to the process at `control`."""
    ours, theirs = pair()
    with theirs:
        try:
            socket.send_fds(control, [b"."], [theirs.fileno()])
        except OSError:
            ours.close()
            raise
    return ours


def accept(control: socket.socket) -> socket.socket:
    """The other end of an `offer`. Raises EOFError."""
    try:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    except ConnectionError:
        raise EOFError from None
    if not descriptors:
        raise EOFError
    return socket.socket(fileno=descriptors[0])
