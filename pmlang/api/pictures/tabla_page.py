"""The page for a TABLA simulation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmlang.api.pictures.energy_page import cost_headlines, cost_sections
from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.page_parts import bar, legend, page, section, table
from pmlang.api.pictures.roofline import Work, roofline
from pmlang.api.pictures.timeline import Lane, timeline
from pmlang.api.pictures.wording import counted, ratio
from pmlang.backends.tabla import Simulation
from pmlang.backends.tabla.code import SEND, Code
from pmlang.backends.tabla.config import Config, Medium
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

Report = Mapping[str, Any]

_MEDIA = {
    Medium.LINK: ("links", "green"),
    Medium.UNIT_BUS: ("unit buses", "violet"),
    Medium.GLOBAL_BUS: ("global bus", "amber"),
}


def tabla_page(run: Simulation) -> str:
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
        _timeline(code, run.compute_cycles),
        _elements(report, config),
        _roofline(report, code),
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


def _timeline(code: Code, cycles: int) -> Markup:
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


def _roofline(report: Report, code: Code) -> Markup:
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
