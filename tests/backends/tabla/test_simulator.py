import json
import operator
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

import pmlang as pm
from benchmarks.tabla import backprop
from pmlang.backends import tabla
from pmlang.backends.tabla.code import MNEMONICS, NOWHERE, Code
from pmlang.backends.tabla.dataflow import Sources
from pmlang.backends.tabla.hardware import Config
from pmlang.backends.tabla.simulator import execute
from pmlang.ir.scalars import Variable

D0, I0, I1 = 0, 2, 5


def run(*instructions, result=(0, I0), **config):
    """Instructions are (cycle, element, mnemonic, target, *reads). Every element has x = 3 in D0."""
    cycles, elements, names, writes = zip(*(each[:4] for each in instructions))
    reads = np.array([[*each[4:], NOWHERE, NOWHERE, NOWHERE][:3] for each in instructions]).T
    columns = *map(np.array, (cycles, elements, [*map(MNEMONICS.index, names)])), reads, reads == I1
    sources = Sources({"x": Variable("input", (), range(1))}, np.zeros(0, np.uint8), np.zeros(0, int))
    loads = np.array([[element, D0, 0] for element in range(64)]).T
    code = Code(
        "g", Config(**config), *columns, np.array(writes), sources, loads, {"y": np.array(result)}, {}
    )
    execution = execute(code)
    return execution.cycles, execution.outputs({"x": 3})["y"]


def relay(medium, listener, arrival, use):
    return run(
        (0, 0, "mul", I0, D0, D0),
        (0, 0, f"send.{medium}", NOWHERE, I0),
        (arrival, listener, f"receive.{medium}", I1),
        (use, listener, "add", I0, I1, D0),
        result=(listener, I0),
    )


@pytest.mark.parametrize(
    ("medium", "listener", "latency"), [("link", 1, 0), ("unit_bus", 5, 1), ("global_bus", 60, 2)]
)
def test_a_value_can_be_used_after_its_latency_and_no_sooner(medium, listener, latency):
    assert relay(medium, listener, latency, latency + 1) == (latency + 2, 12)
    with pytest.raises(pm.DeviceError, match="reads I1 before a value has arrived"):
        relay(medium, listener, latency, latency)
    with pytest.raises(pm.DeviceError, match="nothing has arrived"):
        relay(medium, listener, latency + 1, latency + 2)


@pytest.mark.parametrize(("medium", "listener", "latency"), [("link", 2, 0), ("unit_bus", 8, 1)])
def test_only_those_on_a_channel_hear_it(medium, listener, latency):
    with pytest.raises(pm.DeviceError, match="nothing has arrived"):
        relay(medium, listener, latency, 5)


@pytest.mark.parametrize(
    ("instructions", "config", "message"),
    [
        (
            [(0, k, "send.unit_bus", NOWHERE, D0) for k in (8, 15)],
            {},
            "clashes with another sender on pu1.bus",
        ),
        ([(0, k, "send.global_bus", NOWHERE, D0) for k in (0, 9)], {}, "clashes"),
        ([(0, 0, "neg", I0, D0), (0, 0, "neg", I1, D0)], {}, "two operations"),
        ([(0, 0, "neg", I0, D0), (1, 0, "neg", I0, D0)], {}, "overwrites I0"),
        ([(0, 0, "neg", I1, D0), (1, 0, "neg", I0, I1), (2, 0, "neg", I1, I1)], {}, "reads I1 before"),
        ([(0, 0, "neg", I1, D0)], {"interim_depth": 1}, "overfills its interim memory"),
        ([(0, 0, "neg", I1, D0), (1, 0, "neg", I0, I1)], {"instr_depth": 1}, "overfills its instruction"),
        ([(0, 1, "exp", I0, D0)], {}, "can't compute exp"),
        ([(0, 0, "neg", I1, D0)], {}, "ends without its part of 'y'"),
    ],
)
def test_broken_code_is_refused(instructions, config, message):
    with pytest.raises(pm.DeviceError, match=message):
        run(*instructions, **config)


def test_values_come_from_the_code():
    with pm.Node(name="g") as graph:
        pm.output("y").write(pm.input("a") * pm.input("b"))
    program = tabla.compile_graph(graph)
    edited = replace(program, code=replace(program.code, codes=np.array([MNEMONICS.index("sub")])))
    assert [each.simulate({"a": 5, "b": 3}).outputs["y"] for each in (program, edited)] == [15, 2]


def test_the_json_alone_is_enough_to_run_the_program(rng):
    """A second machine, written from the manual, with numbers in its memories."""
    graph = backprop(9, 20, 6)
    feeds = {name: rng.normal(size=graph.nodes[name].dims) for name in ("x", "y", "w1", "w2", "mu")}
    program = tabla.compile_graph(graph)
    listing = json.loads(program.emit("json"))
    functions = {
        "sum": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "sigmoid": scipy.special.expit,
    }
    memory, wires, steps = {}, {}, defaultdict(list)
    for number, element in enumerate(listing["elements"]):
        for load in element["loads"]:
            is_fed = "variable" in load
            memory[number, load["to"]] = (
                feeds[load["variable"]][*load["index"]] if is_fed else load["constant"]
            )
        for each in element["instructions"]:
            verb, _, medium = each["op"].partition(".")
            steps[each["cycle"], {"send": 1, "receive": 2}.get(verb, 0)].append((number, verb, medium, each))
    for (cycle, _), instructions in sorted(steps.items()):
        for number, verb, medium, each in instructions:
            values = [memory[number, place.rstrip("!")] for place in each["from"]]
            sender = number if verb == "send" else number // 8 * 8 + (number - 1) % 8
            wire, latency = {"link": (sender, 0), "unit_bus": (number // 8, 1)}.get(medium, (0, 2))
            if verb == "send":
                assert (medium, wire, cycle + latency) not in wires
                wires[medium, wire, cycle + latency] = values[0]
            else:
                memory[number, each["to"]] = (
                    wires[medium, wire, cycle] if medium else functions[verb](*values)
                )
    assert max(steps)[0] + 1 == program.simulate().compute_cycles
    for name, result in listing["results"].items():
        values = np.reshape([memory[*place] for place in result["places"]], result["shape"])
        np.testing.assert_allclose(values, graph(name, feeds))
    assert program.emit("text").count(" = sigmoid I") == 26
