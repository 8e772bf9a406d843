"""The design's Verilog files."""

from __future__ import annotations

import importlib.util
from importlib import resources

from pmlang.backends.genesys.rtl.sizes import Sizes
from pmlang.errors import DeviceError


def packaged(name: str) -> str:
    """One of the files that are written by hand, and not generated."""
    return resources.files(__package__).joinpath(name).read_text()


def verilog_files(sizes: Sizes) -> dict[str, str]:
    """A file for each module, by name. The top one is genesys_top."""
    if importlib.util.find_spec("amaranth") is None:
        raise DeviceError("generating hardware needs Amaranth: install pmlang with its extra, as '.[rtl]'")
    from pmlang.backends.genesys.rtl.top import Top
    from pmlang.backends.genesys.rtl.units import Library

    modules = Library(Top(sizes)).verilog() | {"genesys_ram": packaged("genesys_ram.v")}
    return {f"{name}.v": text for name, text in sorted(modules.items())}
