"""The page for a GeneSys simulation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.page_parts import bar, legend, page, section, table
from pmlang.api.pictures.roofline import Work, roofline
from pmlang.api.pictures.timeline import Lane, timeline
from pmlang.api.pictures.wording import brief, brief_bytes, counted, ratio, shortened
from pmlang.backends.genesys.report import LayerReport, Simulation
from pmlang.ir.dtypes import Array

_UNITS = {"array": "blue", "simd": "violet"}
_STAGES = {"load": "amber", "compute": "blue", "store": "green"}
_PORTS = 4  # for inputs, parameters, accumulators and the SIMD unit
_CLOSE_UPS, _TILES_IN_CLOSE_UP = 3, 24


def genesys_page(run: Simulation) -> str:
    report = run.report()
    peak, bus = report["peak_macs_per_cycle"], report["bus_bytes_per_cycle"]
    lanes = math.isqrt(peak)
    subtitle = (
        f"A {lanes} × {lanes} array with {bus * 8:,}-bit ports to DRAM. {counted(len(run.layers), 'layer')}"
        f" in {counted(report['words'], 'instruction')}. Cycles are those of pmlang's timing model."
    )
    if run.host_steps:
        steps = counted(len(run.host_steps), "host step")
        subtitle += f" They leave out {steps}, with {run.host_share:.1%} of the arithmetic."
    headlines = {
        "Cycles": f"{run.cycles:,}",
        "Over the lower bound": ratio(run.cycles, run.lower_bound),
        "Array use": f"{run.array_use:.0%}",
        "Multiply-adds": brief(run.macs),
        "DRAM traffic": brief_bytes(run.dram_bytes),
    }
    sections = []
    if layers := run.layers:
        spans = [layer.spans() for layer in layers]
        sections += [_timeline(layers, spans, run.cycles), _layers(layers)]
        sections += [_roofline(layers, peak, bus), _close_ups(layers, spans)]
    if run.host_steps:
        sections.append(_host_steps(run))
    return page(f"{report['name']} on GeneSys", subtitle, headlines, sections)


def _host_steps(run: Simulation) -> Markup:
    rows: list[list[str | int]] = [
        [shortened(step.name, 60), shortened(step.operation, 40), step.bytes] for step in run.host_steps
    ]
    explanation = "The accelerator has no instructions for these. Their time isn't among the cycles."
    return section("Host steps", explanation, table(["step", "operation", "bytes"], rows, range(2)))


def _layer_name(name: str) -> Markup:
    """A long one wraps, since the names of imported layers differ in the middle."""
    return tag("span", shortened(name, 90), title=name, kind="wrapped" if len(name) > 26 else "")


def _layers(layers: Sequence[LayerReport]) -> Markup:
    longest = max(layer.cycles for layer in layers)
    rows: list[list[str | int]] = [
        [
            tag("span", str(number), kind="faint"),
            _layer_name(each.name),
            tag("span", shortened(each.operation, 24), title=each.operation, kind="faint"),
            bar(
                {_UNITS[each.unit]: each.cycles - each.stalls, "grey": each.stalls}, longest, each.lower_bound
            ),
            each.cycles,
            ratio(each.cycles, each.lower_bound),
            f"{each.array_use:.0%}" if each.unit == "array" else "–",
            brief_bytes(each.dram_bytes),
        ]
        for number, each in enumerate(layers, 1)
    ]
    header = ["", "layer", "operation", "", "cycles", "over bound", "array use", "DRAM"]
    return section(
        "Cycles per layer",
        "A layer's bound is the time for its multiplies on a full array, or to load its weights once.",
        legend(
            {"array computing": "blue", "SIMD computing": "violet", "stalled": "grey", "lower bound": "ink"}
        ),
        table(header, rows, range(1, 3)),
    )


def _roofline(layers: Sequence[LayerReport], peak: int, bus: int) -> Markup:
    works = [
        Work(
            str(number), f"{number}. {each.name}", _UNITS[each.unit], each.macs, each.dram_bytes, each.cycles
        )
        for number, each in enumerate(layers, 1)
    ]
    return section(
        "Roofline",
        "A dot for each layer that multiplies, larger if it takes longer."
        " Under a slope DRAM is the limit, and under the flat roof the array is.",
        roofline(works, "multiply-adds", peak, {f"all {_PORTS} ports": _PORTS * bus, "one port": bus}),
    )


def _lanes(spans: Mapping[str, Array]) -> list[Lane]:
    return [Lane(stage, colour, spans[stage]) for stage, colour in _STAGES.items()]


def _timeline(layers: Sequence[LayerReport], spans: Sequence[Mapping[str, Array]], cycles: int) -> Markup:
    whole = {stage: np.concatenate([each[stage] for each in spans]) for stage in _STAGES}
    parts = [(layer.name, layer.start, layer.start + layer.cycles) for layer in layers]
    explanation = (
        "Loads, compute and stores overlap from tile to tile."
        " Where tiles are too many to draw, height is the share of the time that is busy."
    )
    return section("Timeline", explanation, timeline(_lanes(whole), 0, cycles, parts))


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
