"""Whole models: the search, what stays on chip, the host's work, and ZigZag's figures."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import pmlang as pm
from benchmarks.mapper import products, zigzag_mappings
from pmlang.backends import mapper
from pmlang.errors import ConfigError
from tests.backends.mapper.designs import matrix_product, small_design


def run(graph, design=None, **options):
    return mapper.compile_graph(graph, design or small_design(), **options).simulate()


def product_of(simulation):
    (layer,) = [layer for layer in simulation.layers if layer.macs]
    return layer


def two_layers():
    with pm.Node(name="two") as graph:
        x, first, second = (
            pm.input("x", shape=(8, 8)),
            pm.state("u", shape=(8, 8)),
            pm.state("v", shape=(8, 8)),
        )
        pm.output("y", shape=(8, 8))[()] = pm.maximum(x @ first, 0) @ second
    return graph


def test_a_single_multiplier_costs_what_can_be_counted_by_hand():
    memory = {"size": 1e6, "operands": ["I1", "I2", "O"], "bandwidth": 8, "r_cost": 2, "w_cost": 3, "area": 0}
    design = {"operational_array": {"sizes": [1], "unit_energy": 0.5}, "memories": {"dram": memory}}
    mapping = [{"name": "default", "temporal_ordering": [["j", "*"], ["r", "*"], ["i", "*"]]}]
    layer = product_of(run(matrix_product(2, 3, 5), design, mapping=mapping))
    reads, writes = 6 + 30 + 2 * 30, 2 * 30  # `a` stays while j runs, and a sum is two words
    assert (layer.macs, layer.dram_bytes) == (30, reads + writes)
    assert layer.energy_pj == 30 * 0.5 + 2 * reads + 3 * writes


def test_each_objective_is_best_at_its_own_figure():
    runs = [run(matrix_product(64, 96, 48), objective=name) for name in ("latency", "edp", "energy")]
    cycles, energy = [own.cycles for own in runs], [own.energy_pj for own in runs]
    assert cycles[0] <= 1.01 * min(cycles) and energy[2] <= 1.001 * min(energy)
    assert product_of(runs[0]).cycles < 1.05 * 64 * 96 * 48 / 16


def test_tiles_need_not_divide():
    assert product_of(run(matrix_product(61, 67, 59))).compute_cycles < 1.1 * 61 * 67 * 59 / 16


def test_a_mapping_limits_the_axes_and_orders_the_loops():
    entry = {"spatial_mapping": {"D1": ["K, 2"], "D2": ["C, 1"]}, "temporal_ordering": [["i", 4], ["C", 10]]}
    layer = product_of(run(matrix_product(), mapping=[{"name": "default", **entry}]))
    loops = [line.strip() for line in layer.loop_nest.splitlines() if "for " in line]
    assert loops[-3:] == ["for C in [0, 10)", "for B in [0, 4)", "for K in [0, 2) across D1"]
    assert layer.compute_cycles == 12 * 10 * 3


def test_the_host_takes_what_has_no_unit_and_everything_is_in_the_totals():
    found = run(two_layers(), small_design(host={"latency": 50, "ops_per_cycle": 2}, clock_mhz=500))
    (step,) = found.host_steps
    assert (step.cycles, step.macs, step.dram_bytes) == (50 + 64 // 2, 0, 128)
    assert [row.name for row in found.conversions] == ["x", "y"]
    assert found.cycles == sum(row.cycles for row in found.layers) == round(found.seconds * 500e6)
    assert found.energy_pj == pytest.approx(sum(row.energy_pj for row in found.layers))
    assert found.cycles >= found.dram_bytes * 8 / 64


def test_tensors_stay_on_chip_between_layers(rng):
    design = small_design(vector_unit={"lanes": 4})
    feeds = {name: rng.normal(size=(8, 8)).astype("f4") for name in "xuv"}
    kept = mapper.compile_graph(two_layers(), design, objective="energy").simulate(feeds)
    spilled = run(two_layers(), design, objective="energy", keep_on_chip=False)
    assert spilled.dram_bytes - kept.dram_bytes == 4 * 64 and not kept.host_steps
    assert kept.report()["executed_layers"] == 3
    expected = np.maximum(feeds["x"] @ feeds["u"], 0) @ feeds["v"]
    np.testing.assert_allclose(kept.outputs["y"], expected, rtol=1e-4, atol=1e-4)


def test_a_masked_product_runs_on_the_array():
    with pm.Node(name="causal") as graph:
        a, x, (i, j) = pm.input("a", shape=(6, 6)), pm.input("x", shape=6), pm.indices(6, 6)
        pm.output("y", shape=6)[i] = pm.sum([j], pm.where(j <= i, a[i, j] * x[j], 0))
    found = mapper.compile_graph(graph, small_design()).simulate({"a": np.ones((6, 6)), "x": np.ones(6)})
    assert found.outputs["y"].tolist() == [1, 2, 3, 4, 5, 6] and product_of(found).is_executed


@pytest.mark.parametrize(("taps", "pad", "most_cycles"), [(2, 0, 1), (3, 1, 1.07), (4, 1, 1.14)])
def test_a_transposed_convolution_takes_only_the_taps_that_meet_an_element(taps, pad, most_cycles):
    with pm.Node(name="upsample") as graph:
        x, w = pm.input("x", shape=(1, 8, 16, 16)), pm.state("w", shape=(8, 4, taps, taps))
        pm.conv_transpose(x, w, pm.output("y"), stride=2, pad=pad)
    layer = product_of(run(graph))
    assert layer.macs == 8 * 4 * (16 * taps - 2 * pad) ** 2
    assert layer.compute_cycles <= most_cycles * layer.macs / 16


def test_a_triangle_takes_little_more_than_half_of_its_box():
    with pm.Node(name="triangle") as graph:
        a, w, (i, k) = pm.input("a", shape=(64, 64)), pm.state("w", shape=(64, 32)), pm.indices(64, 32)
        j = pm.index(0, i)
        pm.output("y", shape=(64, 32))[i, k] = pm.sum([j], a[i, j] * w[j, k])
    layer = product_of(run(graph))
    assert layer.macs == 32 * 64 * 65 // 2 and layer.cycles < 0.65 * 32 * 64 * 64 / 16


def recurrence(steps):
    with pm.Node(name="recurrence") as graph:
        x, w, (i, j) = pm.input("x", shape=(steps, 8)), pm.state("w", shape=(8, 8)), pm.indices(8, 8)
        y = pm.output("y", shape=(steps + 1, 8))
        y[0, i] = 1.0
        with pm.loop(0, steps - 1) as t:
            y[t + 1, i] = pm.tanh(pm.sum([j], w[i, j] * y[t, j]) + x[t, i])
    return graph


def test_a_loop_is_its_body_times_its_trips_and_loads_its_weights_once(rng):
    design = small_design(vector_unit={"lanes": 4})
    x, w = rng.normal(size=(5, 8)), rng.normal(size=(8, 8))
    short = mapper.compile_graph(recurrence(5), design).simulate({"x": x, "w": w})
    expected = list(itertools.accumulate(x, lambda y, row: np.tanh(w @ y + row), initial=np.ones(8)))
    np.testing.assert_allclose(short.outputs["y"], expected, atol=1e-4)
    assert short.report()["executed_layers"] == 2
    few, many = product_of(short), product_of(long := run(recurrence(50_000), design))
    assert (many.trips, many.macs, many.cycles) == (50_000, 50_000 * 64, 10_000 * few.cycles)
    assert many.dram_bytes == 50_000 * 8 and len(long.layers) == len(short.layers)
    assert [row.dram_bytes for row in long.layers if row.operation == "load"] == [64]


def test_a_result_that_a_loop_reads_goes_out_before_it_is_loaded():
    with pm.Node(name="iterated") as graph:
        a, x, (i, j) = pm.input("a", shape=(8, 8)), pm.state("x", shape=8), pm.indices(8, 8)
        (square := pm.output("square")).write(a @ a)
        with pm.loop(1, 5):
            x[i] = pm.sum([j], square[i, j] * x[j])
    rows = [row for row in run(graph).layers if not row.is_conversion]
    assert [(row.operation == "load", row.dram_bytes) for row in rows[:2]] == [(False, 3 * 64), (True, 64)]


def test_a_state_is_not_converted_and_a_write_to_it_moves_only_its_row():
    with pm.Node(name="cache") as graph:
        x, cache, (i,) = pm.input("x", shape=8), pm.state("cache", shape=(500, 8)), pm.indices(8)
        cache[pm.input("position", shape=(), dtype="int32"), i] = x[i]
    found = run(graph)
    assert [row.name for row in found.conversions] == ["x"] and found.host_steps[0].dram_bytes < 32


def test_a_loop_without_a_greatest_number_of_trips_is_refused():
    def halving(bound):
        with pm.Node(name="halving") as graph:
            count, x = pm.input("count", shape=(), dtype="int32"), pm.state("x", shape=4)
            with pm.loop(1, bound(count)):
                x.write(x / 2)
        return graph

    with pytest.raises(pm.UnsupportedError, match="bounds come from data"):
        run(halving(lambda count: count))
    assert max(row.trips for row in run(halving(lambda count: pm.minimum(count, 9))).layers) == 9


def test_an_array_with_other_operations_takes_distances():
    with pm.Node(name="distances") as graph:
        a, b, (i, j, k) = pm.input("a", shape=(9, 5)), pm.input("b", shape=(7, 5)), pm.indices(9, 7, 5)
        pm.output("d", shape=(9, 7))[i, j] = pm.sum([k], pm.abs(a[i, k] - b[j, k]))
    assert len(run(graph).host_steps) == 1
    found = run(graph, small_design(operational_array={"sizes": [4, 4], "operations": ["sub", "abs"]}))
    assert not found.host_steps and "array" in [row.unit for row in found.layers]


@pytest.mark.parametrize(("name", "size", "enough"), [("sums", 8, 16), ("dram", 1000, 8 * (120 + 60 + 72))])
def test_a_layer_that_fits_nowhere_names_the_memory_and_a_size_that_does(name, size, enough):
    design = small_design()
    design["memories"][name]["size"] = size
    with pytest.raises(ConfigError, match=f"{name} has {size:,} bits, and a size of {enough:,} would do"):
        run(matrix_product(), design)
    design["memories"][name]["size"] = enough
    assert run(matrix_product(), design).macs == 720


def test_the_weights_of_all_the_layers_must_fit_at_once():
    design = small_design()
    design["memories"]["dram"]["size"] = 8 * 3 * 64
    with pytest.raises(ConfigError, match="a size of 2,048 would do"):
        run(two_layers(), design)


def test_a_sweep_for_energy_plots_energy_against_area():
    options = {"architecture": small_design(), "objective": "energy", "constraints": "area_mm2<9", "jobs": 1}
    found = pm.explore(matrix_product(), {"buffer.size": [512, 4096]}, **options)
    assert found.objectives == ("energy_pj", "area_mm2", "cycles")


def test_a_sweep_varies_any_field_under_constraints(tmp_path):
    vary = {"D1": [2, 4], "buffer.bandwidth": [16, 128], "weights.r_cost": [0.5]}
    found = pm.explore(matrix_product(), vary, architecture=small_design(), output=tmp_path / "a.csv", jobs=1)
    design = small_design()
    design["memories"]["weights"]["r_cost"] = 0.5
    direct = run(matrix_product(), design)
    assert [found.rows[-1][key] for key in ("cycles", "energy_pj")] == [direct.cycles, direct.energy_pj]
    again = pm.explore(
        matrix_product(), vary, architecture=small_design(), output=tmp_path / "a.csv", constraints=["D1<4"]
    )
    assert again.resumed == 4 and {row["D1"] for row in again.front} == {2}


def test_the_default_front_prices_a_key_that_area_ignores_and_may_span_models():
    models = {"a": matrix_product(), "b": two_layers()}
    found = pm.explore(models, {"dram.bandwidth": [8, 64]}, architecture=small_design(), joint=True, jobs=1)
    assert found.objectives == ("cycles", "area_mm2", "energy_pj", "dram.bandwidth") and len(found.front) == 2
    assert found.totals[0]["cycles"] == found.rows[0]["cycles"] + found.rows[2]["cycles"]


def test_the_command_line_maps_executes_and_guards_its_files(tmp_path, monkeypatch, capsys):
    from pmlang.cli.app import execute

    def pmlang(line):
        with pytest.raises(SystemExit) as end:
            execute(line.split())
        return end.value.code or capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    pm.pb_store(matrix_product(), ".", "m.srdfg")
    Path("a.yaml").write_text(text := yaml.safe_dump(small_design(), sort_keys=False))
    np.savez("in.npz", a=np.ones((12, 10), "f4"), w=np.ones((10, 6), "f4"))
    report = json.loads(pmlang("simulate m.srdfg --arch a.yaml --bits 4,4,8 --json -i in.npz -o out.npz"))
    assert report["cycles"] == run(matrix_product(), bits=(4, 4, 8)).cycles
    assert (np.load("out.npz")["y"] == 10).all() and report["executed_layers"] == 1
    assert "across D1" in pmlang("simulate m.srdfg --arch a.yaml --objective edp --html page.html")
    assert "Energy and area" in Path("page.html").read_text()
    assert (
        "a.yaml" in pmlang("simulate m.srdfg --arch a.yaml --html a.yaml")
        and Path("a.yaml").read_text() == text
    )
    assert pmlang("simulate m.srdfg --bits 8,8,16") == 2


@pytest.mark.filterwarnings("ignore:the external data file", "ignore:the mapping's entry")
@pytest.mark.parametrize("name", ["tpu_like", pytest.param("eyeriss_like", marks=pytest.mark.slow)])
def test_zigzags_mappings_cost_what_it_says_and_the_search_is_no_worse(shared_data, name):
    folder = shared_data / "zigzag"
    theirs = json.loads((folder / f"zigzag_resnet18_{name}_latency.json").read_text())
    files = folder / "resnet18.onnx", folder / f"hardware_{name}.yaml"
    rows, *_ = products(*files, mapping=zigzag_mappings(theirs["layers"]))
    for layer in theirs["layers"]:
        row = rows[layer["name"]]
        assert row.energy_pj == pytest.approx(layer["energy_pj"], rel=0.01)
        if row.dram_bytes / 8 < 1.1 * layer["cycles"]:  # else ZigZag moves far more than the bus can carry
            assert row.cycles == pytest.approx(layer["cycles"], rel=0.05)
    found = mapper.compile_graph(
        pm.from_onnx(files[0]), files[1], mapping=folder / f"mapping_{theirs['mapping']}.yaml"
    ).simulate()
    assert found.cycles - found.host_cycles <= theirs["cycles"]
    assert sum(row.energy_pj for row in found.layers if row.macs) <= 1.05 * theirs["energy_pj"]
