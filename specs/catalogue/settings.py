"""Reads the settings of a config.json, and keeps track of those that nothing has read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.expressions import number

_LONGEST_QUOTE = 60


def quoted(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


class ModelConfig:
    """One JSON object. A setting that is wrong, or that a spec cannot honour, raises SpecError with its name."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._read: set[str] = set()
        self._parts: list[ModelConfig] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = quoted(self._values[key]) if key in self._values else "left out"
        raise SpecError(f"`{self._prefix}{key}` is {value}, but {reason}")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 31) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"it must be an integer from {least} to {most}")
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a positive number")
        try:
            number(value)
        except SpecError:
            self.refuse(key, "a spec's constants are decimals of at most 14 digits")
        return int(value) if value < 1 << 53 and value == int(value) else value

    def choice(self, key: str, *supported: Any) -> Any:
        """The first of `supported` is the default."""
        value = self.get(key, supported[0])
        if not any(type(value) is type(other) and value == other for other in supported):
            self.refuse(
                key, f"the spec supports only {' or '.join(quoted(v) for v in supported if v is not None) or 'null'}"
            )
        return value

    def part(self, key: str) -> ModelConfig:
        """A nested object, which is empty if it is left out."""
        values = self.get(key) if self.has(key) else {}
        if not isinstance(values, dict):
            self.refuse(key, "it must be an object")
        self._parts.append(ModelConfig(values, f"{self._prefix}{key}."))
        return self._parts[-1]

    def unread(self, harmless: re.Pattern[str]) -> Iterator[str]:
        """A null turns nothing on."""
        keys = (key for key in self._values if key not in self._read and self.has(key))
        yield from (self._prefix + key for key in keys if not harmless.fullmatch(key))
        for part in self._parts:
            yield from part.unread(harmless)
