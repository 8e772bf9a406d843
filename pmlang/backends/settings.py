"""Reading an accelerator's config file."""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pmlang.errors import ConfigError
from pmlang.files import PathLike


def whole_number(key: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        kind = "a positive whole number" if least == 1 else f"a whole number from {least} up"
        raise ConfigError(f"{key} must be {kind}, not {value!r}")
    if not value < 2**40:
        raise ConfigError(f"{key} is {value}, and the limit is 2**40")
    return int(float(value))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings and settings[key] != value:
            raise ConfigError(f"{key} is given twice, as {settings[key]} and as {value}")
        settings[key] = value
    return settings


def read_settings(path: PathLike, check: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    """The settings in a JSON file, once `check` has accepted them."""
    try:
        settings = json.loads(Path(path).read_bytes(), object_pairs_hook=_unique)
        if not isinstance(settings, dict):
            raise ConfigError("a config is a JSON object of keys and values")
        check(settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except OSError as error:
        raise ConfigError(f"can't read the config {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the config {path} isn't valid JSON: {error}") from None
    return settings
