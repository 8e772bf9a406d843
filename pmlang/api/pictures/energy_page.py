"""Energy and area on the report pages, and the page for an architecture of the user's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.page_parts import bar, legend, page, section, table
from pmlang.api.pictures.wording import brief, brief_bytes, brief_energy, brief_time, shortened

Report = Mapping[str, Any]

_UNITS = {"array": "blue", "vector": "violet", "simd": "violet", "host": "amber", "memory": "grey"}
_MOST_LAYERS = 64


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
