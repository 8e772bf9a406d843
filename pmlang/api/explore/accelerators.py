"""What a sweep needs to know of each accelerator, and the grid of its designs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pmlang.backends import genesys, mapper, tabla
from pmlang.backends.architecture import Prices, load_energy_table
from pmlang.backends.genesys import config as genesys_config
from pmlang.backends.genesys.config import RATES, flat_settings
from pmlang.backends.genesys.simulator.timing import prices_of
from pmlang.backends.mapper.hardware import with_fields
from pmlang.backends.mapper.report import areas as mapped_areas
from pmlang.backends.settings import Field, Settings, nearest_key, suggestion, unknown_key, whole_number
from pmlang.backends.tabla.compiler import lowered_graph
from pmlang.errors import ConfigError, LimitError, UnknownNameError, UnsupportedError, advice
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


MAX_POINTS = 100_000

Vary = Mapping[Any, Any]  # a key, or a tuple of keys that change together, and the values


class Grid:
    """With `fields`, the names that an architecture has, values needn't be whole."""

    def __init__(self, vary: Vary, fields: Sequence[str] | None = None) -> None:
        groups = [tuple(_key(str(key).strip(), fields) for key in _listed(group)) for group in vary]
        self.keys = [key for group in groups for key in group]
        if not self.keys:
            raise ConfigError("a sweep needs a key to vary, and its values")
        if repeated := [key for key in self.keys if self.keys.count(key) > 1]:
            raise ConfigError(f"{repeated[0]} is varied twice; list all of its values in one place")
        axes = [_axis(group, values, fields is None) for group, values in zip(groups, vary.values())]
        if (count := math.prod(map(len, axes))) > MAX_POINTS:
            raise LimitError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
        self.points = [dict(zip(self.keys, itertools.chain(*steps))) for steps in itertools.product(*axes)]

    def check_keys(self, accelerator: Accelerator) -> None:
        for key in self.keys:
            if "." in key:
                how = advice("architecture=", "--arch FILE")
                raise ConfigError(f"'{key.lower()}' is a field of an architecture of your own: give {how}")
            if key not in accelerator.keys:
                raise unknown_key(key, accelerator.keys, accelerator.title)


def settings_at(point: Mapping[str, int], base: Settings, accelerator: Accelerator) -> dict[str, Any]:
    """The config at a point. Keys that the hardware ties to a varied key follow it."""
    followers: dict[str, int] = {}
    for ratios in accelerator.tied:
        if leader := next((key for key in ratios if key in point), None):
            followers |= {key: point[leader] // ratios[leader] * ratio for key, ratio in ratios.items()}
    return {**base, **followers, **point}


def _key(name: str, fields: Sequence[str] | None) -> str:
    if fields is None:
        return name.upper()
    name = name.removeprefix("memories.")
    field = name if name in fields else {known.lower(): known for known in fields}.get(name.lower())
    if field is None:
        raise ConfigError(f"the architecture has no field '{name}'; {suggestion(name, fields)}")
    return field


def read_number(key: str, value: Any, is_whole: bool) -> Any:
    if is_whole and key not in RATES:
        return whole_number(key, value, 0)
    number = Field(value, key).real()
    return int(number) if number.is_integer() else number


def _listed(value: Any) -> tuple[Any, ...]:
    """A single value, or the items of an iterable. An endless one is cut just past the limit."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(itertools.islice(value, MAX_POINTS + 1))


def _axis(keys: tuple[str, ...], values: Any, is_whole: bool) -> list[tuple[int, ...]]:
    """The distinct steps along one axis, each with a value for every key."""
    steps = []
    for step in map(_listed, _listed(values)):
        if len(step) not in (1, len(keys)):
            raise ConfigError(f"{' and '.join(keys)} can't take the {len(step)} values {step} at once")
        steps.append(
            tuple(read_number(key, value, is_whole) for key, value in zip(keys, itertools.cycle(step)))
        )
    if not steps:
        raise ConfigError(f"{keys[0]} is given no values")
    return list(dict.fromkeys(steps))
