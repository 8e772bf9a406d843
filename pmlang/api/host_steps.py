"""Moved to `pmlang.api.stepped`."""

from pmlang.api.stepped import SteppedExecutable  # noqa: F401
