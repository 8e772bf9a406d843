"""`pm.report_page`."""

from __future__ import annotations

from typing import Any

from pmlang.errors import UnsupportedError
from pmlang.files import PathLike, write_atomically
from pmlang.progress import working


@working("Drawing the report")
def report_page(simulation: Any, path: PathLike | None = None) -> str:
    """A simulation as one HTML page that needs nothing else. It is written to any `path`."""
    # Drawing a graph shouldn't have to load the accelerators.
    from pmlang.api.pictures.energy_page import mapper_page
    from pmlang.api.pictures.genesys_page import genesys_page
    from pmlang.api.pictures.tabla_page import tabla_page
    from pmlang.backends import genesys, mapper, tabla

    if isinstance(simulation, genesys.Simulation):
        text = genesys_page(simulation)
    elif isinstance(simulation, tabla.Simulation):
        text = tabla_page(simulation)
    elif isinstance(simulation, mapper.Simulation):
        text = mapper_page(simulation.report())
    else:
        raise UnsupportedError(f"report_page takes what simulate() returns, not {type(simulation).__name__}")
    if path is not None:
        write_atomically(path, text)
    return text
