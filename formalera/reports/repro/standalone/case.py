"""The finding, and how the script ends."""

from typing import Any, NoReturn

import torch

CASE: dict[str, Any] = {}
DATA: dict[str, str] = {}  # Each input's elements: little-endian, compressed, in base 85.

SHOWN, NOT_SHOWN, CANNOT_TELL = 1, 0, 3


def finish(status: int, text: str) -> NoReturn:
    print({SHOWN: "reproduced:", NOT_SHOWN: "not reproduced:", CANNOT_TELL: "cannot tell:"}[status], text)
    raise SystemExit(status)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | list | tuple):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in tensors_in(item)]
    inner = getattr(value, "base", value)  # A tensor descriptor wraps one.
    return [inner] if isinstance(inner, torch.Tensor) else []
