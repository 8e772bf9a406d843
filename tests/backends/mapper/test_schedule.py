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
from pmlang.ir import affine, box
from pmlang.ir.traverse import substitute
from pmlang.reference import run_steps
from pmlang.reference.block import Block
from tests.backends.mapper.designs import (
    matrix_product,
    random_designs,
    random_masks,
    random_windows,
    small_design,
)
from tests.loop_programs import PROGRAMS
from tests.random_loops import random_loops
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
    for statement, pieces in program.schedules.items():
        arrays = {own: rng.uniform(0, 2, own.shape).astype(own.dtype) for own in statement.reads}
        trips = dict.fromkeys(statement.counters, 0)
        run_steps([statement], expected := arrays | trips)
        out, covered = statement.out, np.zeros(statement.out.shape, int)
        for chosen in pieces:
            start = arrays[statement.write.base] if statement.write else chosen.layer.identity.value
            own = np.zeros(out.shape, bool)
            block = Block([range(index.extent) for index in box(chosen.layer.extents)], trips)
            points = dict(zip(chosen.layer.indices, map(affine, box(chosen.layer.extents))))
            own[tuple(block.value(substitute(at, points)) for at in chosen.layer.target.subscripts)] = True
            covered += own
            for schedule in with_random_mappings(chosen, count):
                nest, result = schedule.nest(), np.full(out.shape, start, out.dtype)
                if not trips:
                    verify_nest(nest, nest.reads | nest.writes)
                counted = schedule.execute(arrays | {out: result}, trips)
                np.testing.assert_allclose(result[own], expected[out][own], 1e-4, 1e-4, err_msg=str(schedule))
                assert counted == [[own[:2] for own in levels] for levels in schedule.mapping.traffic], (
                    schedule
                )
        assert statement.write or (covered == 1).all()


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


def check_masks(case, design, objective, count):
    graph, feeds, expected, macs = case
    program = mapper.compile_graph(graph, design, objective=objective)
    run = program.simulate(feeds)
    assert_matches(run.outputs, {"y": expected})
    assert run.macs == macs
    assert_runs_as_predicted(program, count)


def check_loops(graph, feeds, expected, design):
    program = mapper.compile_graph(mapper.Workload(graph, examples=feeds), design)
    outputs = program.simulate(feeds).outputs
    for name, values in expected.items():
        np.testing.assert_allclose(outputs.get(name, feeds.get(name)), values, 1e-3, 1e-3)
    return program


@settings(max_examples=8)
@given(random_masks(), random_designs(), OBJECTIVES)
def test_masked_products_count_only_their_terms(case, design, objective):
    check_masks(case, design, objective, 0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_algorithms_with_loops_give_their_values(name):
    check_loops(*PROGRAMS[name](4), small_design(vector_unit={"lanes": 2}))


@pytest.mark.slow
@settings(max_examples=60)
@given(random_masks(), st.integers(0, 10**6), random_designs(), OBJECTIVES)
def test_many_masks_and_loops(case, seed, design, objective):
    check_masks(case, design, objective, 1)
    loops = random_loops(seed)
    assert_runs_as_predicted(check_loops(loops.graph, loops.feeds, loops.expected, design), 1)


@pytest.mark.slow
@settings(max_examples=60)
@given(random_windows(), random_programs(), random_designs(), OBJECTIVES)
def test_many_mappings_give_the_predicted_counts(window, formula, design, objective):
    check_windows(window, design, objective, 3)
    check_formulas(formula, design, objective, 2)


def test_the_interpreter_refuses_a_tile_that_overflows_its_memory():
    program = mapper.compile_graph(matrix_product(), small_design(), objective="energy")
    ((schedule,),) = program.schedules.values()
    problem = replace(schedule.problem, room=tuple((memory, 8) for memory, _ in schedule.problem.room))
    arrays = {tensor: np.ones(tensor.shape, "f4") for tensor in schedule.layer.statement.reads}
    out = schedule.layer.statement.out
    arrays[out] = np.zeros(out.shape, "f4")
    schedule.execute(arrays, {})
    assert (arrays[out] == 10).all()
    assert any(isinstance(node, For) and node.binding is Binding.PE for node in walk(schedule.nest()))
    with pytest.raises(AssertionError, match="overflows its 8 bits"):
        Schedule(schedule.layer, problem, schedule.mapping).execute(arrays, {})
