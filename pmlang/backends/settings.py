"""Reading what describes an accelerator: YAML documents, and flat configs in JSON.

A YAML file is only parsed into nodes: no tag is obeyed, so loading never runs code, and each fault names its
line. Scalars stay text until a reader asks for a number or a flag, which is why `1e6` and a memory named `on`
mean what they seem to.
"""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pmlang.errors import ConfigError, LimitError, advice
from pmlang.files import PathLike

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
_MOST_LISTED = 32
_STANDARD_TAGS = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "seq", "map", "timestamp", "value"}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Field:
    """A value, with its key and its place. A list holds Fields, and so does a dict."""

    value: Any
    key: str
    place: str = dataclasses.field(default="", repr=False, compare=False)

    def fault(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place}: {message}" if self.place else message)

    def _is_not(self, expected: str) -> ConfigError:
        kinds = {dict: "keys and values", list: "a list", type(None): "empty"}
        return self.fault(
            f"{self.key} must be {expected}, not {kinds.get(type(self.value)) or repr(self.value)}"
        )

    def entries(self, known: Sequence[str] | None = None, required: Sequence[str] = ()) -> dict[str, Field]:
        """Its keys that have values."""
        if not isinstance(self.value, dict):
            raise self._is_not("keys and values")
        for key, field in self.value.items():
            if known is not None and key not in known:
                raise field.fault(f"{self.key} has no key '{key}'; {suggestion(key, known)}")
        given = {key: field for key, field in self.value.items() if field.value is not None or known is None}
        if missing := [key for key in required if key not in given]:
            raise self.fault(f"{self.key} needs '{missing[0]}'")
        return given

    def items(self) -> list[Field]:
        """A single value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def text(self, choices: Sequence[str] | None = None) -> str:
        if isinstance(self.value, dict | list | None):
            raise self._is_not("a name")
        if choices is not None and str(self.value) not in choices:
            raise self.fault(f"{self.key} can't be '{self.value}'; {suggestion(str(self.value), choices)}")
        return str(self.value)

    def pair(self, example: str) -> tuple[Field, Field]:
        """From `a, b` or `[a, b]`."""
        parts = self.value
        if isinstance(parts, str):
            parts = [Field(part.strip(), self.key, self.place) for part in parts.split(",")]
        if not isinstance(parts, list) or len(parts) != 2:
            raise self._is_not(f"a pair such as '{example}'")
        return parts[0], parts[1]

    def real(self, is_positive: bool = False) -> float:
        with suppress(ValueError, TypeError, OverflowError):
            is_hex = isinstance(self.value, str) and self.value.lower().startswith("0x")
            number = float(int(self.value, 16) if is_hex else self.value)
            if math.isfinite(number) and number >= 0 and (number or not is_positive):
                return number
        raise self._is_not("a positive number" if is_positive else "a number from 0 up")

    def whole(self, least: int = 1, most: int = 2**53) -> int:
        with suppress(ConfigError):
            if least <= (number := self.real()) <= most and number.is_integer():
                return int(number)
        raise self._is_not(f"a whole number from {least} " + (f"to {most:,}" if most < 2**53 else "up"))

    def flag(self) -> bool:
        if str(self.value).lower() not in _FLAGS:
            raise self._is_not("true or false")
        return _FLAGS[str(self.value).lower()]


def suggestion(word: str, known: Sequence[str]) -> str:
    if near := nearest_key(word, known):
        return f"did you mean '{near}'?"
    if len(known) > _MOST_LISTED:
        known = [name for name in known if word.lower() in name.lower()] or known
    return f"it takes {', '.join(known[:_MOST_LISTED])}" + ", ..." * (len(known) > _MOST_LISTED)


def read_document(source: Any, title: str) -> Field:
    """From the path of a YAML or JSON file, or from dicts and lists."""
    if not isinstance(source, str | os.PathLike):
        return _from_python(source, title, 0)
    try:
        with Path(source).open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"can't read {title} {source}: {error.strerror}") from None
    if len(contents) > MAX_BYTES:
        raise LimitError(f"{source} is larger than {MAX_BYTES:,} bytes, the limit for {title}")
    is_wide = contents[:2] in (b"\xff\xfe", b"\xfe\xff")
    # Another encoding most often shows in a comment, where it does no harm.
    text = contents.decode("utf-16" if is_wide else "utf-8-sig", "replace").replace("\xa0", " ")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "YAML is indented with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{source}, line {line}: this isn't valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: this isn't text, as YAML is") from None
    except RecursionError:
        raise LimitError(f"{source} is nested more than {MAX_DEPTH} deep") from None
    if root is None:
        raise ConfigError(f"{source} is empty")
    return Field(
        _Nodes(str(source)).value(root, title, 0), title, f"{source}, line {root.start_mark.line + 1}"
    )


def _from_python(value: Any, key: str, depth: int) -> Field:
    if depth > MAX_DEPTH:
        raise LimitError(f"{key} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return Field({str(name): _from_python(value[name], str(name), depth + 1) for name in value}, key)
    if isinstance(value, list | tuple):
        return Field([_from_python(item, key, depth + 1) for item in value], key)
    return Field(str(value) if isinstance(value, bool) else value, key)


class _Nodes:
    """Converts each node once, however many aliases it has."""

    def __init__(self, path: str) -> None:
        self._path, self._values = path, dict[yaml.Node, Any]()

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def value(self, node: yaml.Node, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise LimitError(f"{self._place(node)}: this is nested more than {MAX_DEPTH} deep")
        if (tag := node.tag.removeprefix(_STANDARD_TAGS)) not in _PLAIN_TAGS:
            raise ConfigError(f"{self._place(node)}: only plain values are read, not the tag '{tag}'")
        if isinstance(node, yaml.ScalarNode):
            return None if tag == "null" else node.value
        if node not in self._values:
            self._values[node] = (
                self._entries(node, depth + 1)
                if isinstance(node, yaml.MappingNode)
                else [Field(self.value(item, key, depth + 1), key, self._place(item)) for item in node.value]
            )
        return self._values[node]

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, Field]:
        """Of two lists under one key the last counts, as ZigZag's own files need. Other values must agree."""
        merged, direct = dict[str, Field](), dict[str, Field]()
        for name, child in node.value:
            if not isinstance(key := name.value, str):
                raise ConfigError(f"{self._place(name)}: a key must be a name")
            field = Field(self.value(child, key, depth), key, self._place(name))
            if key == "<<":
                for base in field.items():
                    merged = base.entries() | merged
                continue
            if key in direct and not isinstance(field.value, list) and direct[key].value != field.value:
                raise field.fault(
                    f"{key} is given twice; it is also at {direct[key].place.rpartition(', ')[2]}"
                )
            direct[key] = field
        return merged | direct


Settings = Mapping[str, Any]
Check = Callable[[Settings], object]  # raises a ConfigError


def nearest_key(key: Any, known: Sequence[str]) -> str | None:
    """The key of which this one may be a misspelling: about two letters in three must agree."""
    by_case = {name.lower(): name for name in known}
    return next(map(by_case.get, difflib.get_close_matches(str(key).strip().lower(), by_case, 1, 0.65)), None)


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
