"""Reports as tables of plain text, which are never cut to a terminal's width."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

from pmlang.api.pictures.wording import brief_bytes, brief_energy, brief_time

_MOST_MAPPED_ROWS = 100  # past which those whose names differ only in numbers are summed


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """The first column and columns of words are aligned left, and the rest right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    is_text = [k == 0 or not any(row[k][:1].isdigit() for row in cells) for k in range(len(header))]
    aligned = [
        [cell.ljust(width) if left else cell.rjust(width) for cell, width, left in zip(row, widths, is_text)]
        for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def format_counts(report: Mapping[str, Mapping[str, int]]) -> str:
    keys = list(dict.fromkeys(key for counts in report.values() for key in counts))
    rows = [[name, *(counts.get(key, "") for key in keys)] for name, counts in report.items()]
    totals = ["total", *(sum(counts.get(key, 0) for counts in report.values()) for key in keys)]
    return format_table(["layer", *keys], [*rows, totals])


def _title(row: Mapping[str, Any], count: str) -> str:
    return row["name"] + (f" (x{row[count]:,})" if row.get(count, 1) > 1 else "")


def format_genesys(report: Mapping[str, Any]) -> str:
    from pmlang.backends.genesys.simulator.report import MOST_LISTED

    layers, has_errors = report["layers"], report["error"] is not None
    listed = report["groups"] if len(layers) > MOST_LISTED else layers
    stalls = sum(layer["stalls"] for layer in layers)
    host = {"name": "host", "cycles": report["host_cycles"]}
    plain = ("unit", "cycles", "lower_bound", "stalls")
    rows = [
        [
            _title(row, "repeats"),
            row.get("operation", "").replace("elem_", ""),
            *(row.get(key, "") for key in plain),
            f"{row['array_use']:.0%}" if row.get("array_use") else "",
            row.get("dram_bytes", ""),
            *(["" if row.get("error") is None else f"{row['error']:.1%}"] if has_errors else []),
        ]
        for row in (*listed, host, {**report, "name": "total", "stalls": stalls})
    ]
    header = ["layer", "operation", "unit", "cycles", "bound", "stalls", "array use", "DRAM bytes"]
    sizes = f"{report['words']:,} instructions. The inputs take {report['input_bytes']:,} bytes."
    lines = [f"A run takes {1000 * report['seconds']:.3g} ms. {sizes}"]
    if has_errors:
        widened = f" {len(report['widened']):,} tensors were widened." * bool(report["widened"])
        lines.append(f"Errors are relative to floating point, on the samples.{widened}")
    return "\n".join([format_table(header + ["error"] * has_errors, rows), *_host_lines(report), *lines])


def _host_lines(report: Mapping[str, Any]) -> list[str]:
    by_operation: dict[str, list[Mapping[str, Any]]] = {}
    for step in report["host_steps"]:
        by_operation.setdefault(step["operation"], []).append(step)
    lines = []
    for operation, steps in by_operation.items():
        names = steps[0]["name"] + f" and {len(steps) - 1:,} more" * (len(steps) > 1)
        lines.append(f"Host step: {names} ({operation}), {sum(step['cycles'] for step in steps):,} cycles")
    if not report["layers"]:
        return [*lines, nothing_runs(report["name"])]
    converting = sum(conversion["cycles"] for conversion in report["conversions"])
    share = [f"Host steps do {report['host_share']:.1%} of the arithmetic."] if lines else []
    return [*lines, *share, f"The host converts the inputs and the outputs in {converting:,} cycles."]


def nothing_runs(name: str) -> str:
    return f"Nothing in {name} runs on GeneSys: it is all left to the host."


def format_tabla(report: Mapping[str, Any]) -> str:
    counts = ("operations", "cycles", "load_cycles", "compute_cycles", "lower_bound")
    uses = {"element": report["utilisation"], **report["bus_utilisation"]}
    rows = [[key.replace("_", " "), report[key]] for key in counts]
    rows += [[f"{name.replace('_', ' ')} use", f"{use:.0%}"] for name, use in uses.items()]
    return format_table(["TABLA", ""], rows)


def format_mapped(report: Mapping[str, Any]) -> str:
    """Each distinct loop nest, and then the figures."""
    layers, nests = report["layers"], dict[tuple[str, ...], list[Mapping[str, Any]]]()
    for layer in (layer for layer in layers if layer["loop_nest"]):
        loops = [line for line in layer["loop_nest"].splitlines() if line.lstrip().startswith("for ")]
        nests.setdefault((*loops, layer["operation"], layer["cycles"], layer["energy_pj"]), []).append(layer)
    lines = [
        first["name"]
        + f" and {len(others):,} more" * bool(others)
        + f":\n{indent(first['loop_nest'], '  ')}\n"
        for first, *others in nests.values()
    ]
    alike: dict[Any, list[Mapping[str, Any]]] = {}
    for number, layer in enumerate(layers):
        key = re.sub(r"[0-9]+", "*", layer["name"]), layer["operation"], layer["unit"]
        alike.setdefault(key if len(layers) > _MOST_MAPPED_ROWS else number, []).append(layer)
    alike["total"] = [{**report, "name": "total"}]
    rows = [
        [
            f"{key[0]} ({len(group):,} rows)" if group[1:] else _title(group[0], "trips"),
            *(group[0].get(word, "") for word in ("operation", "unit")),
            *(
                round(sum(row[figure] for row in group))
                for figure in ("macs", "cycles", "dram_bytes", "energy_pj")
            ),
        ]
        for key, group in alike.items()
    ]
    lines.append(
        format_table(["layer", "operation", "unit", "multiply-adds", "cycles", "DRAM bytes", "pJ"], rows)
    )
    lines.append(
        f"A run takes {brief_time(report['seconds'])}, with {report['host_cycles']:,} cycles on the host."
        f" The chip's memories hold {brief_bytes(report['on_chip_bytes'])}."
    )
    if report["executed_layers"] is not None:
        lines.append(
            f"The interpreter executed {report['executed_layers']:,} of {sum(map(len, nests.values())):,}"
            " mappings. The reference evaluator computed the rest."
        )
    return "\n".join(lines)


def format_costs(report: Mapping[str, Any]) -> str:
    largest = sorted(report["energy_by_component"].items(), key=lambda pair: -pair[1])[:4]
    shares = ", ".join(f"{name} {pj / report['energy_pj']:.0%}" for name, pj in largest if pj)
    energy = brief_energy(report["energy_pj"]) + f" ({shares})" * bool(shares)
    return f"Energy {energy}, area {report['area_mm2']:,.2f} mm². Energy table: {report['energy_table']}."
