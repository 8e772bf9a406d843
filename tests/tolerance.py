"""What a result may differ by, from one form of a program to another.

A sum stays within 1e-4 of the summed magnitudes of its own terms, so it is exactly 0 where they all are.
Later operations carry that error on. NaN and infinities stand where the formula as written has them.
"""

from dataclasses import replace

import numpy as np

import pmlang as pm
from pmlang.ir import Apply, Const, Program, Reduce, Role, build
from pmlang.ir.primitives import FUNCTIONS
from pmlang.ir.traverse import postorder
from pmlang.reference import run_statements

SUM_ERROR = 1e-4
ROUNDING_ERROR = 2.0**-21  # of a product that is fused into an addition, or a GPU's division
FUNCTION_ERROR = 2e-5  # of the least exact elementary function on any target
TRIALS = 6


def assert_within(actual, expected, allowed, name=""):
    """`allowed` is each element's greatest error. Where it is infinite, any value will do."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    allowed = np.broadcast_to(allowed, expected.shape)
    is_wrong = ~(_distance(actual, expected) <= allowed)
    found = f"{actual[is_wrong][:5]} for {expected[is_wrong][:5]} ± {allowed[is_wrong][:5]}"
    assert not is_wrong.any(), f"{name}: {found}, at {np.argwhere(is_wrong)[:5].tolist()}"


def assert_sums_agree(actual, expected, magnitudes):
    """For one sum, whose terms' magnitudes add up to `magnitudes`."""
    assert_within(actual, expected, SUM_ERROR * np.where(np.isfinite(expected), magnitudes, 0))


def assert_as_written(results, graph, feeds):
    """Compare results, by name, with a graph's operations done one at a time. Each is stored in full."""
    binding = pm.to_program(graph, list(results), feeds)
    program, given = binding.program, {**binding.defaults, **feeds}
    arrays = {
        tensor: np.reshape(given[tensor.name], tensor.shape).astype(tensor.dtype) for tensor in program.inputs
    }
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        expected = _values(program, arrays, None)
        trials = [_values(program, arrays, rng) for _ in range(TRIALS)]
    for name, actual in results.items():
        tensor = program.outputs[name]
        allowed = np.max([_distance(trial[tensor], expected[tensor]) for trial in trials], axis=0)
        assert_within(actual, expected[tensor], allowed, name)


def _distance(a, b):
    """0 between like infinities or NaNs, and infinite between one of those and anything else."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.asarray(a, np.float64) - b)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def _values(program, arrays, rng):
    """Every tensor. With `rng`, each result is moved by about its greatest error, up or down."""
    values = {**arrays, **program.constants}
    for statement in program.statements:
        result = _run(statement, values)
        if rng is not None and result.dtype.kind == "f":
            step = _error(statement, result, values) * rng.choice([-1, 1], result.shape)
            moved = result + step * rng.uniform(0.5, 1, result.shape)
            result = np.where(np.isfinite(result), moved, result).astype(result.dtype)
        values[statement.out] = result
    return values


def _run(statement, values):
    alone = Program("", dict.fromkeys(statement.reads, Role.DATA), (statement,), {"out": statement.out})
    return run_statements(alone, {tensor.name: values[tensor] for tensor in statement.reads})["out"]


def _error(statement, result, values):
    body, write, size = statement.body, statement.write, np.abs(result)
    if isinstance(body, Reduce) and body.op == "add":
        terms = Reduce("add", body.over, build.apply("abs", body.body))
        return SUM_ERROR * _run(replace(statement, body=terms), values)
    if write and write.combine == "add":
        start = abs(write.base.value) if isinstance(write.base, Const) else np.abs(values[write.base])
        from_zero = replace(write, base=build.constant(0, result.dtype))
        terms = replace(statement, body=build.apply("abs", body), write=from_zero)
        return SUM_ERROR * (start + _run(terms, values))
    used = {part.op for part in postorder(body) if isinstance(part, Apply | Reduce)}
    if isinstance(body, Reduce) and body.op == "mul":
        return SUM_ERROR * size
    tiny = np.finfo(result.dtype).tiny
    flushed = np.where(size < tiny, 2 * size, 0)  # a GPU has no subnormal numbers
    if used & FUNCTIONS:
        return FUNCTION_ERROR * (size + bool(used & {"sin", "cos"})) + flushed
    return ROUNDING_ERROR * size * bool(used & {"add", "sub", "mul", "square", "truediv"}) + flushed
