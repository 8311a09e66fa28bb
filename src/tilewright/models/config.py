"""Typed access to a checkpoint's config.json."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import ModelError

REQUIRED: Any = object()


@dataclass(frozen=True)
class Config:
    """The settings in `values`. A null counts as absent; a default is returned as it was given."""

    values: dict[str, Any]
    file: str = "config.json"  # for errors

    def get(self, name: str, default: Any = None) -> Any:
        """A setting of any type."""
        value = self.values.get(name)
        return default if value is None else value

    def integer[Default](self, name: str, default: Default = REQUIRED) -> int | Default:
        """A whole number above zero."""
        value = self._checked(
            name, default, "a positive integer", lambda v: _is_number(v) and v == int(v) > 0
        )
        return default if value is None else int(value)

    def count(self, name: str, limit: int) -> int:
        """A number of parts. Each costs time before any tensor is checked, hence the limit."""
        value: int = self.integer(name)
        if value > limit:
            raise ModelError(
                f"{_sets(self.file, name, value)}, which is above the limit of {limit}"
            )
        return value

    def number[Default](self, name: str, default: Default = REQUIRED) -> float | Default:
        """A finite number."""
        value = self._checked(name, default, "a number", _is_number)
        return default if value is None else float(value)

    def flag[Default](self, name: str, default: Default = REQUIRED) -> bool | Default:
        """True or false, which some checkpoints write as 1 or 0."""
        value = self._checked(name, default, "true or false", lambda v: v in (True, False))
        return default if value is None else bool(value)

    def text[Default](self, name: str, default: Default = REQUIRED) -> str | Default:
        """A string."""
        value = self._checked(name, default, "a string", lambda v: isinstance(v, str))
        return default if value is None else str(value)

    def choices[Item](self, name: str, allowed: Sequence[Item], default: list[Item]) -> list[Item]:
        """A list whose items are all allowed."""
        items = self._checked(name, default, "a list", lambda v: isinstance(v, list))
        for item in items or []:
            if item not in allowed:
                raise ModelError(
                    f"{self.file} has {_shown(item)} in {name}, which Tilewright does not implement"
                )
        return default if items is None else list(items)

    def section(self, name: str) -> Config:
        """The settings nested under a name, which may be none."""
        values = self._checked(name, {}, "an object", lambda v: isinstance(v, dict))
        return Config(values or {}, self.file)

    def spelling(self, name: str, alias: str) -> str:
        """The name under which a setting is given. As in transformers, the alias wins."""
        return name if self.get(alias) is None else alias

    def require(self, name: str, *allowed: object) -> None:
        """Refuse a setting that is present and not allowed: ignoring it would change results."""
        value = self.get(name)
        if value is not None and value not in allowed:
            raise ModelError(
                f"{_sets(self.file, name, value)}, which Tilewright does not implement"
            )

    def _checked(self, name: str, default: object, kind: str, valid: Callable[[Any], bool]) -> Any:
        value = self.get(name)
        if value is None and default is REQUIRED:
            raise ModelError(f"{self.file} does not set {name}")
        if value is not None and not valid(value):
            raise ModelError(f"{_sets(self.file, name, value)}, which is not {kind}")
        return value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _sets(file: str, name: str, value: object) -> str:
    return f"{file} sets {name}={_shown(value)}"


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
