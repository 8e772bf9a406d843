"""`pm.report_page`: a simulation of any accelerator as one page of HTML."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang.api.pictures.charts import CHART_STYLE, Lane, Work, roofline, timeline
from pmlang.api.pictures.wording import (
    Markup,
    brief,
    brief_bytes,
    brief_energy,
    brief_time,
    counted,
    ratio,
    shortened,
    tag,
)
from pmlang.backends import genesys, mapper, tabla
from pmlang.backends.genesys.simulator.report import MOST_LISTED, LayerGroup, LayerReport
from pmlang.backends.tabla.code import SEND, Code
from pmlang.backends.tabla.hardware import Config, Medium
from pmlang.errors import UnsupportedError
from pmlang.files import PathLike, write_atomically
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.progress import working

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)

Report = Mapping[str, Any]

_UNITS = {"array": "blue", "vector": "violet", "simd": "violet", "host": "amber", "memory": "grey"}
_MOST_LAYERS = 64

_STAGES = {"load": "amber", "compute": "blue", "store": "green"}
_CLOSE_UPS, _TILES_IN_CLOSE_UP = 3, 24

Rows = Sequence[LayerReport | LayerGroup]

_MEDIA = {
    Medium.LINK: ("links", "green"),
    Medium.UNIT_BUS: ("unit buses", "violet"),
    Medium.GLOBAL_BUS: ("global bus", "amber"),
}


@working("Drawing the report")
def report_page(simulation: Any, path: PathLike | None = None) -> str:
    """A simulation as one HTML page that needs nothing else. It is written to any `path`."""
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


_STYLE = """
body { margin: 0 auto; padding: 32px 24px 48px; max-width: 1000px; background: var(--paper);
  color: var(--ink); font: 14px/1.5 Inter, system-ui, sans-serif }
h1 { font-size: 26px; letter-spacing: -.02em; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 17px; margin: 36px 0 2px }
h3 { font-size: 13px; margin: 16px 0 4px; overflow-wrap: anywhere }
p { color: var(--faint); margin: 0 0 12px }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 10px; margin: 20px 0 0 }
dl div { background: var(--wash); border-radius: 8px; padding: 10px 14px }
dt { color: var(--faint); font-size: 12px }
dd { margin: 0; font-size: 22px; font-weight: 600; letter-spacing: -.02em }
section { overflow-x: auto }
section > svg, table { display: block; width: 100%; min-width: 720px }
table { display: table; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th { color: var(--faint); font-size: 12px; font-weight: 500; border-bottom: 1px solid var(--rule) }
th, td { padding: 2px 7px; text-align: right; white-space: nowrap }
tbody tr:hover { background: var(--wash) }
.words { text-align: left }
.wrapped { display: block; width: 200px; white-space: normal; overflow-wrap: anywhere; line-height: 1.2 }
.faint { color: var(--faint) }
td:has(.bar) { width: 100%; min-width: 140px }
.bar { display: flex; position: relative; height: 12px }
.strip { display: grid; grid-auto-flow: column; grid-auto-columns: 1fr; gap: min(6px, .4%) }
.bar b { position: absolute; top: -2px; bottom: -2px; border-left: 2px solid var(--ink); margin-left: -1px }
.legend span { margin-right: 16px; font-size: 12px; white-space: nowrap }
.legend i { display: inline-block; width: 10px; height: 10px; margin: 0 6px -1px 0; border-radius: 2px }
.legend i.ink { width: 2px; height: 13px; margin-bottom: -2px }
i { print-color-adjust: exact }
""" + "".join(
    f"i.{name} {{ background: var(--{name}) }}\n"
    for name in ("ink", "blue", "amber", "green", "violet", "grey")
)


def page(title: str, subtitle: str, headlines: Mapping[str, str], sections: Iterable[Markup]) -> str:
    tiles = tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in headlines.items()))
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(CHART_STYLE + _STYLE)))
    body = tag("body", tag("h1", title), tag("p", subtitle), tiles, sections)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def section(title: str, explanation: str, *contents: Markup) -> Markup:
    return tag("section", tag("h2", title), tag("p", explanation), contents)


def legend(colours: Mapping[str, str]) -> Markup:
    return tag(
        "p", (tag("span", tag("i", kind=colour), name) for name, colour in colours.items()), kind="legend"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str | int]], words: range = range(1)) -> Markup:
    """The columns in `words` are aligned left."""

    def row(name: str, cells: Sequence[str | int]) -> Markup:
        texts = [cell if isinstance(cell, str) else f"{cell:,}" for cell in cells]
        return tag("tr", (tag(name, text, kind="words" * (at in words)) for at, text in enumerate(texts)))

    return tag("table", tag("thead", row("th", header)), tag("tbody", (row("td", cells) for cells in rows)))


def bar(lengths: Mapping[str, float], longest: float, mark: float | None = None) -> Markup:
    """Stacked lengths, by colour."""

    def percent(length: float) -> str:
        return f"{100 * length / (longest or 1):.2f}%"

    pieces = [tag("i", kind=colour, style=f"width:{percent(length)}") for colour, length in lengths.items()]
    return tag("div", pieces, [tag("b", style=f"left:{percent(mark)}")] if mark else [], kind="bar")


def cost_headlines(report: Report) -> dict[str, str]:
    return {
        "Time": brief_time(report["seconds"]),
        "Energy": brief_energy(report["energy_pj"]),
        "Area": f"{brief(report['area_mm2'])} mm²",
    }


def cost_sections(report: Report) -> list[Markup]:
    energies, areas = report["energy_by_component"], report["area_by_component"]
    rows = [
        [
            shortened(name, 40),
            f"{areas[name]:.3g}" if name in areas else "",
            brief_energy(energies.get(name, 0)),
            bar({"green": energies.get(name, 0)}, max(energies.values(), default=0)),
        ]
        for name in sorted({*energies, *areas}, key=lambda name: (-energies.get(name, 0), name))
    ]
    explanation = f"Whatever the design doesn't price itself comes from the table '{report['energy_table']}'."
    sections = [section("Energy and area", explanation, table(["component", "mm²", "energy", ""], rows))]
    if len(layers := report["layers"]) > 1:
        costly = sorted(layers, key=lambda layer: -layer["energy_pj"])[:_MOST_LAYERS]
        rows = [
            [
                shortened(layer["name"], 48),
                brief_energy(layer["energy_pj"]),
                bar({_UNITS[layer["unit"]]: layer["energy_pj"]}, costly[0]["energy_pj"]),
            ]
            for layer in costly
        ]
        sections.append(
            section("Energy by layer", "The costliest first.", table(["layer", "energy", ""], rows))
        )
    return sections


def mapper_page(report: Report) -> str:
    layers = report["layers"]
    subtitle = (
        f"Mapped for the least {report['objective']}. Figures are those of pmlang's analytic model,"
        f" and include {report['host_cycles']:,} cycles on the host."
    )
    headlines = {"Cycles": f"{report['cycles']:,}", **cost_headlines(report)}
    headlines |= {
        "Array use": f"{report['array_use']:.0%}",
        "DRAM traffic": brief_bytes(report["dram_bytes"]),
    }
    longest = max((layer["cycles"] for layer in layers), default=0)
    rows = [
        [
            shortened(layer["name"], 48),
            layer["unit"],
            layer["cycles"],
            bar({_UNITS[layer["unit"]]: layer["cycles"]}, longest, layer["compute_cycles"]),
        ]
        for layer in layers
    ]
    colours = legend({layer["unit"]: _UNITS[layer["unit"]] for layer in layers} | {"arithmetic alone": "ink"})
    nests = [
        tag("details", tag("summary", layer["name"]), tag("pre", layer["loop_nest"]))
        for layer in layers
        if layer["loop_nest"]
    ]
    sections = [
        section(
            "Cycles",
            "In the order of the run.",
            colours,
            table(["layer", "unit", "cycles", ""], rows, range(2)),
        ),
        *cost_sections(report),
        section("Loop nests", "Outermost loops first.", *nests),
    ]
    return page(f"{report['name']} on {report['architecture']}", subtitle, headlines, sections)


def genesys_page(run: genesys.Simulation) -> str:
    report = run.report()
    peak, bus = report["peak_macs_per_cycle"], report["bus_bytes_per_cycle"]
    lanes = math.isqrt(peak)
    subtitle = (
        f"A {lanes} × {lanes} array with {bus * 8:,}-bit ports to DRAM. {counted(len(run.layers), 'layer')}"
        f" in {counted(report['words'], 'instruction')}. Cycles are those of pmlang's timing model."
    )
    subtitle += f" They include {run.host_cycles:,} on the host"
    if run.host_steps:
        subtitle += (
            f", whose {counted(len(run.host_steps), 'step')} do {run.host_share:.1%} of the arithmetic"
        )
    subtitle += "."
    headlines = {
        "Cycles": f"{run.cycles:,}",
        **cost_headlines(report),
        "Over the lower bound": ratio(run.cycles, run.lower_bound),
        "Array use": f"{run.array_use:.0%}",
        "Multiply-adds": brief(run.macs),
        "DRAM traffic": brief_bytes(run.dram_bytes),
    }
    if run.error is not None:
        headlines["Error on the samples"] = f"{run.error:.1%}"
    sections = []
    if layers := run.layers:
        spans = [layer.spans() for layer in layers]
        listed: Rows = run.groups if len(layers) > MOST_LISTED else layers
        sections += [_timeline(run, spans), _layers(listed)]
        sections += [_roofline(listed, peak, report["dram_bytes_per_cycle"]), _close_ups(layers, spans)]
    sections.append(_host_work(run))
    return page(f"{report['name']} on GeneSys", subtitle, headlines, [*sections, *cost_sections(report)])


def _host_work(run: genesys.Simulation) -> Markup:
    works = sorted((*run.host_steps, *run.conversions), key=lambda work: -work.cycles)
    rows: list[list[str | int]] = [
        [
            shortened(work.name, 60),
            shortened(work.operation, 40),
            work.operations,
            work.dram_bytes,
            work.cycles,
        ]
        for work in sorted(works[:MOST_LISTED], key=lambda work: work.start)
    ]
    explanation = "Conversions, and steps for which the accelerator has no instructions. It waits meanwhile."
    explanation += f" These are the longest of {len(works):,}." * (len(works) > MOST_LISTED)
    header = ["step", "operation", "operations", "DRAM bytes", "cycles"]
    return section("The host's work", explanation, table(header, rows, range(2)))


def _layer_name(layer: LayerReport | LayerGroup) -> Markup:
    """A long one wraps, since the names of imported layers differ in the middle."""
    name = layer.name
    if isinstance(layer, LayerGroup):
        name += f" × {layer.repeats}" * (layer.repeats > 1)
    else:
        name += f", with {layer.beside}" * bool(layer.beside) + f", trip {layer.trip}" * (
            layer.trip is not None
        )
    return tag("span", shortened(name, 90), title=name, kind="wrapped" if len(name) > 26 else "")


def _layers(layers: Rows) -> Markup:
    longest = max(layer.cycles for layer in layers)
    has_errors = any(layer.error is not None for layer in layers)
    rows: list[list[str | int]] = [
        [
            tag("span", str(number), kind="faint"),
            _layer_name(layer),
            tag("span", shortened(layer.operation, 24), title=layer.operation, kind="faint"),
            bar(
                {_UNITS[layer.unit]: layer.cycles - layer.stalls, "grey": layer.stalls},
                longest,
                layer.lower_bound,
            ),
            layer.cycles,
            ratio(layer.cycles, layer.lower_bound),
            f"{layer.array_use:.0%}" if layer.unit == "array" else "–",
            brief_bytes(layer.dram_bytes),
            *(["–" if layer.error is None else f"{layer.error:.1%}"] if has_errors else []),
        ]
        for number, layer in enumerate(layers, 1)
    ]
    header = ["", "layer", "operation", "", "cycles", "over bound", "array use", "DRAM"] + [
        "error"
    ] * has_errors
    return section(
        "Cycles per layer",
        "A layer's bound is the time for its multiplies on a full array, or to load its weights once.",
        legend(
            {"array computing": "blue", "SIMD computing": "violet", "stalled": "grey", "lower bound": "ink"}
        ),
        table(header, rows, range(1, 3)),
    )


def _roofline(layers: Rows, peak: int, bandwidth: float) -> Markup:
    works = [
        Work(
            str(number),
            f"{number}. {layer.name}",
            _UNITS[layer.unit],
            layer.macs,
            layer.dram_bytes,
            layer.cycles,
        )
        for number, layer in enumerate(layers, 1)
    ]
    return section(
        "Roofline",
        "A dot for each layer that multiplies, larger if it takes longer."
        " Under a slope DRAM is the limit, and under the flat roof the array is.",
        roofline(works, "multiply-adds", peak, {"DRAM": bandwidth}),
    )


def _lanes(spans: Mapping[str, Array]) -> list[Lane]:
    return [Lane(stage, colour, spans[stage]) for stage, colour in _STAGES.items()]


def _timeline(run: genesys.Simulation, spans: Sequence[Mapping[str, Array]]) -> Markup:
    whole = {stage: np.concatenate([span[stage] for span in spans]) for stage in _STAGES}
    parts = [(layer.name, layer.start, layer.start + layer.cycles) for layer in run.layers]
    on_host = [(work.start, work.start + work.cycles) for work in (*run.host_steps, *run.conversions)]
    lanes = [*_lanes(whole), Lane("host", "grey", np.array(sorted(on_host), int).reshape(-1, 2))]
    explanation = (
        "Loads, compute and stores overlap from tile to tile."
        " Where tiles are too many to draw, height is the share of the time that is busy."
    )
    return section("Timeline", explanation, timeline(lanes, 0, run.cycles, parts))


def _close_ups(layers: Sequence[LayerReport], spans: Sequence[Mapping[str, Array]]) -> Markup:
    unlike = {(layer.stalls, layer.cycles): at for at, layer in reversed(list(enumerate(layers)))}
    contents = []
    for key in sorted(unlike, reverse=True)[:_CLOSE_UPS]:
        layer, tiles = layers[at := unlike[key]], spans[at]["compute"]
        is_cut = len(tiles) > _TILES_IN_CLOSE_UP
        end = int(tiles[_TILES_IN_CLOSE_UP - 1, 1]) if is_cut else layer.start + layer.cycles
        shown = f"the first {_TILES_IN_CLOSE_UP} of " * is_cut + counted(len(tiles), "tile")
        heading = f"{at + 1}. {shortened(layer.name, 60)} stalls for {layer.stalls:,} cycles: {shown}"
        contents += [tag("h3", heading), timeline(_lanes(spans[at]), layer.start, end)]
    explanation = "Tile by tile. A store includes any SIMD work that is fused after the array's."
    return section("The layers that stall most", explanation, *contents)


def tabla_page(run: tabla.Simulation) -> str:
    report, code = run.report(), run.program.code
    config = code.config
    subtitle = (
        f"{counted(config.num_pus, 'unit')} of {counted(config.pes_per_pu, 'processing element')}."
        " Cycles are those of pmlang's model of the machine."
    )
    headlines = {
        "Cycles": f"{run.cycles:,}",
        **cost_headlines(report),
        "Schedule over its bound": ratio(run.compute_cycles, report["lower_bound"]),
        "Element use": f"{report['utilisation']:.0%}",
        "Operations": f"{report['operations']:,}",
        "Cycles to load": f"{report['load_cycles']:,}",
    }
    sections = [
        _bounds(report, config),
        _tabla_timeline(code, run.compute_cycles),
        _elements(report, config),
        _tabla_roofline(report, code),
        _memories(report, config),
    ]
    return page(f"{code.name} on TABLA", subtitle, headlines, [*sections, *cost_sections(report)])


def _bounds(report: Report, config: Config) -> Markup:
    lengths = [
        ("the schedule", "blue", report["compute_cycles"]),
        ("operations per element", "grey", ceil_div(report["operations"], config.elements)),
        ("critical path", "grey", report["critical_path"]),
    ]
    rows = [
        [name, bar({colour: cycles}, report["compute_cycles"]), cycles] for name, colour, cycles in lengths
    ]
    explanation = "No schedule is shorter than its longest chain, or than its work shared out evenly."
    return section("Cycles against the bound", explanation, table(["", "", "cycles"], rows))


def _tabla_timeline(code: Code, cycles: int) -> Markup:
    def lane(name: str, colour: str, is_shown: Array, capacity: int) -> Lane:
        return Lane(name, colour, code.cycles[is_shown, None] + np.arange(2), capacity)

    lanes = [lane("compute", "blue", code.codes < SEND, code.config.elements)]
    for (medium, look), count in zip(_MEDIA.items(), code.config.channel_counts):
        lanes.append(lane(*look, code.codes == SEND + medium, count))
    explanation = "A lane's height is the share of the elements, links or buses that are busy."
    return section("Timeline", explanation, timeline(lanes, 0, cycles))


def _elements(report: Report, config: Config) -> Markup:
    uses = np.reshape(report["element_utilisation"], (config.num_pus, config.pes_per_pu))
    rows = [
        [f"unit {unit}", _strip(shares.tolist(), unit * config.pes_per_pu), f"{shares.mean():.0%}"]
        for unit, shares in enumerate(uses)
    ]
    explanation = "Each element's cycles. The first of a unit runs the nonlinear functions."
    key = legend({"computing": "blue", "idle": "grey"})
    return section("Elements", explanation, key, table(["", "", "use"], rows))


def _strip(uses: list[float], first: int) -> Markup:
    cells = (
        tag("div", bar({"blue": use, "grey": 1 - use}, 1), title=f"element {number}: {use:.0%}")
        for number, use in enumerate(uses, first)
    )
    return tag("div", cells, kind="strip")


def _tabla_roofline(report: Report, code: Code) -> Markup:
    word = code.config.data_width / 8
    loaded, cycles = round(report["loaded_values"] * word), report["cycles"]
    work = Work("one run, with loading", code.name, "blue", report["operations"], loaded, cycles)
    explanation = "Inputs and state arrive before the run, a value each cycle. Here that time counts too."
    return section(
        "Roofline", explanation, roofline([work], "operations", code.config.elements, {"bus": word})
    )


def _memories(report: Report, config: Config) -> Markup:
    depths = zip(report["memory_words"].items(), config.depths)
    rows = [
        [name, bar({"blue": used, "grey": depth - used}, depth), used, depth]
        for (name, used), depth in depths
    ]
    explanation = "The most that any one element needs, in words or instructions."
    return section("Memories", explanation, table(["", "", "needed", "depth"], rows))
