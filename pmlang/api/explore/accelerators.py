"""What a sweep needs to know of each accelerator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pmlang.backends import genesys, mapper, tabla
from pmlang.backends.energy import Prices, load_energy_table
from pmlang.backends.genesys.architecture import config as genesys_config
from pmlang.backends.genesys.architecture.older_schema import flat_settings
from pmlang.backends.genesys.simulator.energy import prices_of
from pmlang.backends.mapper.fields import with_fields
from pmlang.backends.mapper.report import areas as mapped_areas
from pmlang.backends.settings import Settings, nearest_key
from pmlang.backends.tabla.compiler import lowered_graph
from pmlang.errors import UnknownNameError, UnsupportedError
from pmlang.lang.node import Node


class Figures(NamedTuple):
    cycles: int
    lower_bound: int
    dram_bytes: int
    utilisation: float
    elements: int
    on_chip_bytes: int
    host_cycles: int
    seconds: float
    energy_pj: float
    area_mm2: float


class Accelerator(NamedTuple):
    name: str
    title: str  # in messages
    keys: tuple[str, ...]
    default: Settings
    tied: tuple[Mapping[str, int], ...]  # groups of keys that must stand in these ratios
    complete: Callable[[Settings], Settings]  # checks a config, and gives it as `keys`
    prepare: Callable[[Node, Settings], Any]  # from a graph and its shapes, what all designs share
    measure: Callable[[Any, Settings, Settings], Figures]  # of a config, with what a whole sweep shares
    area: Callable[[Settings, Settings], float]


def _figures(facts: Mapping[str, Any]) -> Figures:
    figures = Figures._make(facts[name] for name in Figures._fields)
    return figures._replace(utilisation=round(figures.utilisation, 4))


def _complete_genesys(settings: Settings) -> Settings:
    genesys_config.check_config(settings)
    return flat_settings(settings)


def _measure_genesys(network: genesys.Network, settings: Settings, shared: Settings) -> Figures:
    program = genesys.compile_graph(network, settings)
    run = program.simulate()
    run = run if shared["energy_table"] == load_energy_table() else run.priced(shared["energy_table"])
    if not run.layers:  # every design would give the same figures
        raise UnsupportedError(f"nothing in '{program.name}' runs on GeneSys: it is all left to the host")
    of_the_design = {"elements": program.config.lanes**2, "on_chip_bytes": program.hag.on_chip_bytes}
    return _figures(vars(run) | of_the_design | {"utilisation": run.array_use})


def _measure_tabla(lowered: Node, settings: Settings, shared: Settings) -> Figures:
    program = tabla.compile_graph(lowered, settings)
    report = program.simulate().priced(shared["energy_table"]).report()
    return _figures(report | {"elements": program.code.config.elements})


def _design(settings: Settings, shared: Settings) -> mapper.Design:
    return mapper.load_architecture(with_fields(shared["architecture"], settings), shared["energy_table"])


def _measure_mapped(workload: mapper.Workload, settings: Settings, shared: Settings) -> Figures:
    options = {key: shared[key] for key in ("mapping", "objective", "bits")}
    run = mapper.compile_graph(workload, design := _design(settings, shared), **options).simulate()
    if all(layer.unit == "host" for layer in run.layers):
        raise UnsupportedError(f"nothing in '{run.name}' runs on {design.name}: it is all left to the host")
    return _figures(vars(run) | {"utilisation": run.array_use})


ACCELERATORS = {
    "genesys": Accelerator(
        "genesys",
        "GeneSys",
        genesys_config.KEYS,
        genesys.DEFAULT_CONFIG,
        genesys_config.TIED_KEYS,
        _complete_genesys,
        genesys.Network,
        _measure_genesys,
        lambda settings, shared: sum(
            prices_of(genesys.define_genesys(settings).config, shared["energy_table"]).areas.values()
        ),
    ),
    "tabla": Accelerator(
        "tabla",
        "TABLA",
        tabla.KEYS,
        tabla.DEFAULT_CONFIG,
        (),
        lambda settings: tabla.check_config(settings).settings,
        lowered_graph,
        _measure_tabla,
        lambda settings, shared: sum(
            Prices(tabla.define_tabla(settings).graph_parts, shared["energy_table"]).areas.values()
        ),
    ),
}
# An architecture of the user's. Its keys depend on its file, and a config holds only the varied ones.
MAPPER = Accelerator(
    "mapper",
    "the architecture",
    (),
    {},
    (),
    lambda settings: settings,
    mapper.Workload,
    _measure_mapped,
    lambda settings, shared: sum(mapped_areas(_design(settings, shared), shared["bits"]).values()),
)
TARGETS = ACCELERATORS | {MAPPER.name: MAPPER}


def _likeness(key: str, accelerator: Accelerator) -> float:
    """A misspelt key counts a little, so that it is reported for the accelerator that was meant."""
    return 1 if key in accelerator.keys else 0.01 if nearest_key(key, accelerator.keys) else 0


def accelerator_for(target: str | None, keys: Sequence[str]) -> Accelerator:
    """The one that is named, or else the one that has most of these keys: GeneSys, in a tie."""
    if target is None:
        return max(
            ACCELERATORS.values(), key=lambda candidate: sum(_likeness(key, candidate) for key in keys)
        )
    if target not in ACCELERATORS:
        raise UnknownNameError(f"the accelerators are {' and '.join(ACCELERATORS)}, not {target!r}")
    return ACCELERATORS[target]
