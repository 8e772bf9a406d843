"""The energy table, and the counts that it prices for GeneSys and TABLA."""

from collections import Counter

import numpy as np
import pytest
import yaml

import pmlang as pm
from pmlang.backends import genesys, tabla
from pmlang.backends.architecture import DEFAULT_TABLE, load_energy_table
from pmlang.backends.genesys.simulator import machine, memories
from pmlang.backends.genesys.simulator.timing import prices_of
from pmlang.backends.tabla import simulator
from pmlang.errors import ConfigError


def layer(rows, inner, columns, dtype):
    with pm.Node(name="layer") as graph:
        x, w = (
            pm.input("x", shape=(rows, inner), dtype=dtype),
            pm.state("w", shape=(inner, columns), dtype=dtype),
        )
        i, j, k = pm.indices(rows, columns, inner)
        terms = pm.cast("int32", x[i, k]) * pm.cast("int32", w[k, j])
        pm.output("y", shape=(rows, columns))[i, j] = pm.maximum(pm.sum([k], terms), 0)
    return graph


def test_the_table_gives_its_own_rows_and_grows_between_and_beyond_them():
    table = load_energy_table()
    assert table.memory(32 * 8192, 256) == pytest.approx((26.84, 51.79, 0.1034))
    assert table.multiply_add(8, 8, 32).pj == pytest.approx(0.3)
    prices = np.array([table.memory(2**power, 128) for power in range(8, 30)])
    assert (np.diff(prices, axis=0) > 0).all()
    with pytest.raises(ConfigError, match="needs 'sources'"):
        load_energy_table({"name": "mine"})


def test_genesys_counts_what_the_simulator_does(monkeypatch, rng):
    seen = Counter()

    def watch(owner, name, count):
        original = getattr(owner, name)

        def watched(*arguments):
            result = original(*arguments)
            seen.update(count(result, *arguments))
            return result

        monkeypatch.setattr(owner, name, watched)

    config = genesys.DEFAULT_CONFIG | {"IBUF_DEPTH": 16, "WBUF_DEPTH": 4, "OBUF_DEPTH": 16}
    config |= {"PARAM_BUF_CHANNEL_BW": 32}  # DRAM moves whole bus words, which then waste nothing
    program = genesys.compile_graph(layer(40, 160, 96, "int8"), config)
    monkeypatch.setattr(machine, "multiplier_for", machine.StepByStep)
    watch(machine, "from_bytes", lambda values, data, bits: {bits: 8 * data.size})
    watch(memories.Scratchpad, "__setitem__", lambda _, pad, rows, __: {pad.name: 32 * pad.values[rows].size})
    watch(memories.Scratchpad, "__getitem__", lambda values, pad, _: {f"{pad.name}.read": 32 * values.size})
    watch(machine._Execution, "_saturate", lambda values, *_: {"SIMD": values.size})
    watch(memories.Memory, "gather", lambda data, *_: {"DRAM.read": 8 * data.size})
    watch(machine, "to_bytes", lambda data, *_: {"DRAM.write": 8 * data.size})
    watch(machine.StepByStep, "accumulate", lambda _, tile, *__: {"steps": len(tile.steps)})
    run = program.simulate(
        {"x": rng.integers(-9, 9, (40, 160), "i1"), "w": rng.integers(-9, 9, (160, 96), "i1")}
    )
    counts = sum((Counter(own.counts) for own in run.layers), Counter())
    assert counts["pe_array.multiply_add"] == seen["steps"] * 32**2 >= 40 * 160 * 96
    for name in ("OBUF", "VMEM1", "VMEM2"):
        assert counts[f"{name}.write"] == seen[name]
    assert counts["IBUF.write"] + counts["WBUF.write"] == seen[8]
    seen["DRAM.read"] -= 32 * 40 * 96  # the host's own reading of the result
    for event in ("VMEM1.read", "VMEM2.read", "DRAM.read", "DRAM.write"):
        assert counts[event] == seen[event]
    assert counts["SIMD.add"] + counts["SIMD.multiply"] == seen["SIMD"] > 0
    # The hardware reads a sum's row in its first step too.
    assert counts["OBUF.read"] == seen["OBUF.read"] + 32 * 40 * 96
    assert counts["WBUF.write"] > 0 and seen["VMEM1"] + seen["VMEM2"] > 0


def test_genesys_adds_up_and_takes_another_table():
    run = genesys.compile_graph(pm.models.lenet()).simulate()
    parts = [*run.layers, *run.host_steps, *run.conversions]
    assert run.energy_pj == pytest.approx(
        sum(own.energy_pj for own in parts) + run.energy_by_component["leakage"]
    )
    dearer = run.priced(yaml.safe_load(DEFAULT_TABLE.read_text()) | {"dram_pj_per_bit": 16, "name": "mine"})
    assert dearer.energy_pj - run.energy_pj == pytest.approx(run.energy_by_component["DRAM"])
    assert (dearer.cycles, dearer.area_mm2, dearer.report()["energy_table"]) == (
        run.cycles,
        run.area_mm2,
        "mine",
    )
    assert "Energy and area" in pm.report_page(run)


def test_tabla_counts_what_the_simulator_does(monkeypatch):
    program, written, original = (
        tabla.compile_graph(layer(3, 8, 4, "int32")),
        Counter(),
        simulator._Machine._write,
    )

    def write(self, cycle, element, place, value):
        written[("data", "model", "interim")[place % 3]] += 1
        original(self, cycle, element, place, value)

    monkeypatch.setattr(simulator._Machine, "_write", write)
    simulator.execute(program.code)
    monkeypatch.undo()
    report = program.simulate().report()
    assert {name: report["counts"][name]["write"] for name in written} == written and len(written) == 3
    assert report["counts"]["alu"]["multiply"] == report["macs"] == 3 * 8 * 4
    assert sum(report["counts"]["alu"].values()) == program.operations
    assert report["energy_pj"] == pytest.approx(sum(report["energy_by_component"].values()))


# Lanes, bits of the bus and of data, and mm². The table was fitted to the first three alone.
SYNTHESISED = [(8, 512, 8, 2.21), (16, 512, 8, 3.72), (4, 128, 8, 1.391)]
SYNTHESISED += [(4, 512, 8, 1.636), (8, 256, 4, 1.403)]


@pytest.mark.parametrize(("lanes", "bus", "data", "synthesised_mm2"), SYNTHESISED)
def test_genesys_logic_has_the_area_that_yosys_gives_in_sky130(lanes, bus, data, synthesised_mm2):
    sizes = {"ARRAY_N": lanes, "ARRAY_M": lanes, "PARAM_BUF_CHANNEL_BW": bus, "DATA_WIDTH": data}
    design = genesys.define_genesys(genesys.DEFAULT_CONFIG | sizes)
    areas = prices_of(design.config, load_energy_table()).areas
    logic = areas["pe_array"] + areas["SIMD"] + areas["control"]
    assert logic * (130 / 45) ** 2 == pytest.approx(synthesised_mm2, rel=0.02)
