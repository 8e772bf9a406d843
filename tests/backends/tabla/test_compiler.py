import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from benchmarks.tabla import LEARNERS, measure
from pmlang.backends import tabla
from tests.learners import elements, regression, regression_step
from tests.random_programs import assert_matches, random_programs

configs = st.fixed_dictionaries(
    {
        "NUM_PUS": st.integers(1, 4),
        "PES_PER_PU": st.sampled_from([1, 2, 3, 12]),
        "UNIT_BUS_LATENCY": st.integers(0, 2),
        "GLOBAL_BUS_LATENCY": st.integers(0, 4),
    }
)


@settings(max_examples=40)
@given(random_programs(), configs, st.sampled_from(["staged", "staged", "list"]), st.booleans())
def test_any_program_on_any_machine_gives_numpys_values(case, config, scheduler, reorder):
    lowered = pm.Lower()(pm.NormalizeGraph(case.sizes)(case.graph))
    feeds = {name: value for name, value in case.feeds.items() if name in lowered.table.variables}
    program = tabla.compile_graph(case.graph, config, case.sizes, list(case.expected), scheduler, reorder)
    run = program.simulate(feeds)
    assert_matches(run.outputs, case.expected)
    assert run.cycles >= program.lower_bound
    for name in () if reorder else case.expected:
        np.testing.assert_array_equal(run.outputs[name], lowered(name, feeds), strict=True)


@pytest.mark.parametrize(
    ("learner", "sizes"),
    [
        ("linear", (2001,)),
        ("logistic", (2345,)),
        ("svm", (2050,)),
        ("recommender", (33, 34, 30)),
        ("recommender", (500, 130, 3)),
        ("backprop", (784, 3, 10)),
        ("backprop", (3, 93, 13)),
        ("backprop", (4, 278, 2)),
        ("backprop", (1, 714, 1)),
    ],
)
def test_learners_come_within_half_again_of_the_bound(learner, sizes):
    program, cycles, _ = measure(LEARNERS[learner][0](*sizes), None, "staged")
    assert program.operations >= 10_000 and program.lower_bound == -(-program.operations // 64)
    assert cycles <= 1.5 * program.lower_bound


def test_every_granularity_gives_one_program(rng):
    normalized = pm.NormalizeGraph({"m": 5})(regression())
    programs = [tabla.compile_graph(each, shapes={"m": 5}) for each in (regression(), pm.Lower()(normalized))]
    programs += [tabla.compile_graph(normalized), tabla.compile_graph(regression(), shapes={"x": (5,)})]
    assert len({each.emit("text") for each in programs}) == 1
    x, w = rng.normal(size=(2, 5))
    for feeds in ({"x": x, "w": w, "y": 1, "m": 5}, elements("x", x) | elements("w", w) | {"y": 1}):
        np.testing.assert_allclose(programs[0].simulate(feeds).outputs["w"], regression_step(x, 1, w))


def test_the_program_does_not_depend_on_the_hash_seed():
    script = "from benchmarks.tabla import *; print(tabla.compile_graph(backprop(5, 6, 7)).emit())"
    root = os.path.dirname(os.path.dirname(pm.__file__))
    listings = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(listings) == 1


def test_the_report():
    run = tabla.compile_graph(regression(), {"NUM_PUS": 1, "PES_PER_PU": 1}, {"m": 4}).simulate()
    report = json.loads(json.dumps(run.report()))
    assert (
        run.outputs == {} and report["compute_cycles"] == report["lower_bound"] == report["operations"] == 20
    )
    assert (report["critical_path"], report["load_cycles"], run.cycles) == (7, 10 + 2, 32)
    assert report["utilisation"] == 20 / 32
    assert report["dram_bytes"] == 4 * (10 + 4) and set(report["transfers"].values()) == {0}
    assert report["memory_words"]["data"] == 6 and report["memory_words"]["model"] == 4
    assert report["on_chip_bytes"] == 4 * (2 * 16384 + 8192) + 8 * 65536


@pytest.mark.parametrize("key", ["DATA_DEPTH", "MODEL_DEPTH", "INTERIM_DEPTH", "INSTR_DEPTH"])
def test_a_memory_that_is_too_small_is_named_with_a_depth_that_fits(key):
    config = {"NUM_PUS": 2, "PES_PER_PU": 2, key: 1}
    with pytest.raises(pm.ConfigError, match=f"needs {key} to be") as error:
        tabla.compile_graph(regression(), config, {"m": 40})
    config[key] = int(str(error.value).split(" to be ")[1].split()[0])
    assert tabla.compile_graph(regression(), config, {"m": 40}).simulate().cycles >= 50


def test_copies_constants_and_declared_types_need_no_operation():
    with pm.Node(name="g") as graph:
        x, i = pm.input("x", shape=3), pm.index(0, 2)
        pm.output("y", shape=4, dtype="int8")[i] = x[2 - i]
        pm.output("z").write(-np.inf)
        pm.state("s", init_value=np.arange(3.0))[1] = x[0]
    program = tabla.compile_graph(graph)
    run = program.simulate({"x": [1.5, 2.5, 300]})
    np.testing.assert_array_equal(run.outputs["y"], np.array([127, 2, 1, 0], np.int8), strict=True)
    assert (run.compute_cycles, run.outputs["z"], run.outputs["s"].tolist()) == (0, -np.inf, [0, 1.5, 2])
    json.loads(program.emit(), parse_constant=pytest.fail)


def test_a_gather_out_of_range_fails_only_where_it_is_used():
    with pm.Node(name="g") as graph:
        x, ids, i = pm.input("x", shape=3), pm.input("ids", shape=2, dtype="int32"), pm.index(0, 1)
        pm.output("y")[i] = pm.where(ids[i] >= 0, x[ids[i]], 0)
    program = tabla.compile_graph(graph)
    assert program.simulate({"x": [5, 6, 7]}, ids=[2, -1]).outputs["y"].tolist() == [7, 0]
    with pytest.raises(pm.SubscriptError, match="position 3"):
        program.simulate({"x": [5, 6, 7], "ids": [2, 3]})


def test_mistakes_are_named():
    program = tabla.compile_graph(regression(), shapes={"m": 2})
    with pytest.raises(pm.FeedError, match="'y' needs a value"):
        program.simulate({"x": [1, 2], "w": [1, 2]})
    with pytest.raises(pm.ShapeError, match="'x' has shape"):
        program.simulate({"x": [1, 2, 3], "w": [1, 2], "y": 0})
    with pytest.raises(pm.PmlangError, match="'json' or 'text'"):
        program.emit("binary")
    with pytest.raises(pm.UnknownNameError, match="named 'n'"):
        tabla.compile_graph(regression(), shapes={"m": 2, "n": 2})
    with pytest.raises(pm.FeedError, match="'m' needs a value"):
        tabla.compile_graph(regression())
    with pytest.raises(
        pm.LimitError, match=r"past TABLA's limit of 3,000,000 operations; use smaller sizes$"
    ):
        tabla.compile_graph(regression(), shapes={"m": 10**8})
    with pytest.raises(pm.ConfigError, match="a dict or the path of a JSON file, not a list"):
        tabla.compile_graph(regression(), [{"m": 2}])
    with pytest.raises(pm.UnsupportedError, match="kept 'guess' whole"):
        tabla.compile_graph(pm.Lower(["sum"])(pm.NormalizeGraph({"m": 2})(regression())))


@pytest.mark.parametrize("length", [128, 512])
def test_an_fft_crosses_between_units_once(length, rng):
    with pm.Node(name="g") as graph:
        pm.fft(pm.input("real", length), pm.input("imag", length), pm.output("a"), pm.output("b"))
    real, imag = rng.normal(size=(2, length))
    run = tabla.compile_graph(graph).simulate(real=real, imag=imag)
    np.testing.assert_allclose(run.outputs["a"] + 1j * run.outputs["b"], np.fft.fft(real + 1j * imag))
    assert run.report()["transfers"]["global_bus"] <= 2 * length * 7 / 8


def test_independent_work_stays_off_the_global_bus():
    with pm.Node(name="g") as graph:
        pm.black_scholes(
            *(pm.input(name, shape=128) for name in "abcde"), pm.output("call"), pm.output("put")
        )
    assert tabla.compile_graph(graph).simulate().report()["transfers"]["global_bus"] == 0


@pytest.mark.parametrize("scheduler", ["staged", "list"])
def test_a_chain_moves_on_when_an_elements_instructions_are_full(scheduler):
    with pm.Node(name="g") as graph:
        x = pm.input("x")
        for _ in range(60):
            x = x * x - x
        pm.output("y").write(x)
    run = tabla.compile_graph(graph, {"INSTR_DEPTH": 20}, scheduler=scheduler).simulate({"x": 0.5})
    assert run.outputs["y"] == graph("y", x=0.5)
