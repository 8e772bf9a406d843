"""Mappings are executed, with capacities enforced, and move what the model said that they would."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmlang.backends import mapper
from pmlang.backends.loops.nest import Binding, For, walk
from pmlang.backends.loops.verify import verify_nest
from pmlang.backends.mapper import search
from pmlang.backends.mapper.model import Costs
from pmlang.backends.mapper.schedule import Schedule
from pmlang.reference import evaluate
from tests.backends.mapper.designs import matrix_product, random_designs, random_windows, small_design
from tests.random_programs import assert_matches, random_programs

OBJECTIVES = st.sampled_from(["latency", "energy", "edp"])


def with_random_mappings(schedule, count):
    """The chosen schedule, and some that the search would never choose."""
    problem, limits = schedule.problem, search.Limits((None,) * len(schedule.problem.unit.axes))
    unrollings = search._unrollings(problem, limits)
    founders = search._Breeder(problem, unrollings, limits).founders()
    fitting = np.flatnonzero(Costs(problem, unrollings, founders).fits)[::17][:count]
    mappings = [search.describe(problem, unrollings, search._selected(founders, [own])) for own in fitting]
    return [schedule, *(Schedule(schedule.layer, problem, mapping) for mapping in mappings)]


def assert_runs_as_predicted(program, count):
    rng = np.random.default_rng(0)
    for statement, chosen in program.schedules.items():
        arrays = {own: rng.uniform(0, 2, own.shape).astype(own.dtype) for own in statement.reads}
        alone = replace(
            program.workload.program,
            inputs=dict.fromkeys(arrays),
            steps=(statement,),
            outputs={"out": statement.out},
        )
        expected = evaluate(alone, {tensor.name: values for tensor, values in arrays.items()})["out"]
        for schedule in with_random_mappings(chosen, count):
            nest = schedule.nest()
            verify_nest(nest, nest.reads | nest.writes)
            result, counted = schedule.execute(arrays)
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, err_msg=str(schedule))
            assert counted == [[own[:2] for own in levels] for levels in schedule.mapping.traffic], schedule


def check_windows(case, design, objective, count):
    graph, feeds, expected = case
    program = mapper.compile_graph(graph, design, objective=objective)
    assert_matches(program.simulate(feeds).outputs, {"y": expected})
    assert_runs_as_predicted(program, count)


def check_formulas(case, design, objective, count):
    workload = mapper.Workload(case.graph, examples=case.feeds)
    program = mapper.compile_graph(workload, design, objective=objective, bits=(4, 4, 8))
    assert_matches(program.simulate(case.feeds).outputs, case.expected)
    assert_runs_as_predicted(program, count)


@settings(max_examples=8)
@given(random_windows(), random_designs(), OBJECTIVES)
def test_convolutions_give_numpys_values_and_the_predicted_counts(case, design, objective):
    check_windows(case, design, objective, 1)


@settings(max_examples=8)
@given(random_programs(), random_designs(), OBJECTIVES)
def test_random_formulas_give_numpys_values_and_the_predicted_counts(case, design, objective):
    check_formulas(case, design, objective, 1)


@pytest.mark.slow
@settings(max_examples=60)
@given(random_windows(), random_programs(), random_designs(), OBJECTIVES)
def test_many_mappings_give_the_predicted_counts(window, formula, design, objective):
    check_windows(window, design, objective, 3)
    check_formulas(formula, design, objective, 2)


def test_the_interpreter_refuses_a_tile_that_overflows_its_memory():
    (schedule,) = mapper.compile_graph(
        matrix_product(), small_design(), objective="energy"
    ).schedules.values()
    problem = replace(schedule.problem, room=tuple((memory, 8) for memory, _ in schedule.problem.room))
    arrays = {tensor: np.ones(tensor.shape, "f4") for tensor in schedule.layer.statement.reads}
    assert (schedule.execute(arrays)[0] == 10).all()
    assert any(isinstance(node, For) and node.binding is Binding.PE for node in walk(schedule.nest()))
    with pytest.raises(AssertionError, match="overflows its 8 bits"):
        Schedule(schedule.layer, problem, schedule.mapping).execute(arrays)
