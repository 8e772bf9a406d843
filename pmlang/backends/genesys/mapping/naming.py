"""The names that layers and loops have in output. Nothing is decided by them."""

from __future__ import annotations

from pmlang.backends.genesys.mapping.codelet import ArrayPart
from pmlang.backends.genesys.mapping.fusion import Group
from pmlang.backends.genesys.mapping.nest import Nest
from pmlang.ir import Index, Label, Reduce
from pmlang.ir.padding import summed_factors


def layer_name(group: Group) -> tuple[str, str]:
    """A layer's name and its operation: those of its templates, or for a bare formula, its kind."""
    layers = list(dict.fromkeys(label.layer for label in group.labels if label.layer))
    if layers:
        main = group.statements[0].label.layer if isinstance(group.statements[0].body, Reduce) else None
        operations = dict.fromkeys(name for layer in layers for name in layer.op_name.split("+"))
        return (main or layers[-1]).name, "_".join(operations)
    body = group.statements[0].body
    if not isinstance(body, Reduce):
        kind = "elementwise"
    else:
        kind = "contraction" if summed_factors(body) else "sum" if body.op == "add" else body.op
    return group.labels[-1].name or group.last.out.name, kind


def loop_names(nest: Nest, lane: Index, array: ArrayPart | None, label: Label) -> dict[Index, str]:
    """GeneSys's usual names if the nest has a usual form, and otherwise the formula's own."""
    loops = nest.loops
    others = [loop for loop in nest.axes if loop is not lane]
    taps = [loop for loop in nest.reduced if not array or loop is not array.input_lane]
    passes = {loop: f"PASS{number}" for number, loop in enumerate(nest.passes, 1)}
    if array and len(others) == 3 and len(taps) in (0, 2):
        batch, row, column = others
        window = dict(zip(taps, ["KH", "KW"]))
        return {lane: "OC", batch: "N", array.input_lane: "IC", **window, row: "OH", column: "OW", **passes}
    if array and len(others) == 1 and not taps:
        return {lane: "P", array.input_lane: "N", others[0]: "M", **passes}
    if not array and len(nest.axes) == 4 and not passes and len(taps) in (0, 2):
        return dict(zip(loops, ["N", "C", "OH", "OW", "KH", "KW"] if taps else "NCHW"))
    own = dict(enumerate(label.index_names))
    fixed = {lane: "OC", array.input_lane: "IC"} if array else {}
    names = [fixed.get(loop) or own.get(loop.number, "").upper() for loop in loops]
    return {
        loop: name if name.isalpha() and names.count(name) == 1 else f"L{at}"
        for at, (loop, name) in enumerate(zip(loops, names))
    }
