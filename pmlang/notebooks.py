"""How a node shows itself in a notebook, without the language knowing of pictures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Each gives a node's pictures by MIME type. The package's own is entered when pmlang is imported.
PAINTERS: list[Callable[[Any], dict[str, str]]] = []
