"""Reports as tables of plain text, which are never cut to a terminal's width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """The first column and columns of words are aligned left, and the rest right."""
    cells = [[f"{each:,}" if type(each) is int else str(each) for each in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    is_text = [k == 0 or not any(row[k][:1].isdigit() for row in cells) for k in range(len(header))]
    aligned = [
        [each.ljust(width) if left else each.rjust(width) for each, width, left in zip(row, widths, is_text)]
        for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def format_counts(report: Mapping[str, Mapping[str, int]]) -> str:
    keys = list(dict.fromkeys(key for counts in report.values() for key in counts))
    rows = [[name, *(counts.get(key, "") for key in keys)] for name, counts in report.items()]
    totals = ["total", *(sum(counts.get(key, 0) for counts in report.values()) for key in keys)]
    return format_table(["layer", *keys], [*rows, totals])


def format_genesys(report: Mapping[str, Any]) -> str:
    layers = report["layers"]
    stalls = sum(each["stalls"] for each in layers)
    total = {**report, "name": "total", "operation": "", "unit": "", "stalls": stalls}
    plain = ("name", "operation", "unit", "cycles", "lower_bound", "stalls")
    rows = [
        [*map(each.get, plain), f"{each['array_use']:.0%}" if each["array_use"] else "", each["dram_bytes"]]
        for each in (*layers, total)
    ]
    header = ["layer", "operation", "unit", "cycles", "bound", "stalls", "array use", "DRAM bytes"]
    sizes = f"{report['words']:,} instructions. The inputs take {report['input_bytes']:,} bytes."
    return "\n".join([format_table(header, rows), *_host_lines(report), sizes])


def _host_lines(report: Mapping[str, Any]) -> list[str]:
    by_operation: dict[str, list[Mapping[str, Any]]] = {}
    for step in report["host_steps"]:
        by_operation.setdefault(step["operation"], []).append(step)
    lines = []
    for operation, steps in by_operation.items():
        names = steps[0]["name"] + f" and {len(steps) - 1:,} more" * (len(steps) > 1)
        lines.append(f"Host step: {names} ({operation}), {sum(each['bytes'] for each in steps):,} bytes")
    if not report["layers"]:
        return [*lines, nothing_runs(report["name"])]
    share = f"Host steps do {report['host_share']:.1%} of the arithmetic"
    return [*lines, f"{share}, and their time isn't among the cycles."] if lines else []


def nothing_runs(name: str) -> str:
    return f"Nothing in {name} runs on GeneSys: it is all left to the host."


def format_tabla(report: Mapping[str, Any]) -> str:
    counts = ("operations", "cycles", "lower_bound", "load_cycles")
    uses = {"element": report["utilisation"], **report["bus_utilisation"]}
    rows = [[key.replace("_", " "), report[key]] for key in counts]
    rows += [[f"{name.replace('_', ' ')} use", f"{use:.0%}"] for name, use in uses.items()]
    return format_table(["TABLA", ""], rows)
