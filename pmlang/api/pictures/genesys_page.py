"""The page for a GeneSys simulation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pmlang.api.pictures.energy_page import cost_headlines, cost_sections
from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.page_parts import bar, legend, page, section, table
from pmlang.api.pictures.roofline import Work, roofline
from pmlang.api.pictures.timeline import Lane, timeline
from pmlang.api.pictures.wording import brief, brief_bytes, counted, ratio, shortened
from pmlang.backends.genesys.simulator.report import MOST_LISTED, LayerGroup, LayerReport, Simulation
from pmlang.ir.dtypes import Array

_UNITS = {"array": "blue", "simd": "violet"}
_STAGES = {"load": "amber", "compute": "blue", "store": "green"}
_CLOSE_UPS, _TILES_IN_CLOSE_UP = 3, 24

Rows = Sequence[LayerReport | LayerGroup]


def genesys_page(run: Simulation) -> str:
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


def _host_work(run: Simulation) -> Markup:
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


def _timeline(run: Simulation, spans: Sequence[Mapping[str, Array]]) -> Markup:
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
