"""What the accelerators' configs share: taking one from a dict or a file, and checking keys and values."""

from __future__ import annotations

import difflib
import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pmlang.errors import ConfigError, advice
from pmlang.files import PathLike

Settings = Mapping[str, Any]
Check = Callable[[Settings], object]  # raises a ConfigError


def nearest_key(key: Any, known: Sequence[str]) -> str | None:
    """The key of which this one may be a misspelling."""
    return next(iter(difflib.get_close_matches(str(key).strip().upper(), known, 1, 0.75)), None)


def unknown_key(key: Any, known: Sequence[str], accelerator: str) -> ConfigError:
    near = nearest_key(key, known)
    hint = f"did you mean '{near}'?" if near else f"its keys are {', '.join(known)}"
    return ConfigError(f"a {accelerator} config has no key {key!r}; {hint}")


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


def read_settings(path: PathLike, check: Check) -> dict[str, Any]:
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
        is_yaml = Path(path).suffix.lower() in (".yaml", ".yml")
        hint = f"; an architecture of your own goes to {advice('the mapper', '--arch')}" * is_yaml
        raise ConfigError(f"the config {path} isn't valid JSON: {error}{hint}") from None
    return settings


def as_settings(config: Settings | PathLike, check: Check) -> Settings:
    """A dict as it is, or the contents of a file. `check` runs on a file, so that its errors name it."""
    if isinstance(config, str | os.PathLike):
        return read_settings(config, check)
    if not isinstance(config, Mapping):
        raise ConfigError(f"a config is a dict or the path of a JSON file, not a {type(config).__name__}")
    return config
