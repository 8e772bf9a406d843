"""The `pmlang` command."""

import sys

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> None:
    try:
        from pmlang.cli.app import execute

        execute(arguments)
    except KeyboardInterrupt:  # before Typer is there to catch it
        sys.exit(130)
