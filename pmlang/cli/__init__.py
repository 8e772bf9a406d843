"""The `pmlang` command."""

from pmlang.cli.app import main

__all__ = ["main"]
