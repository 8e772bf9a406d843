"""Calling, compiling, lowering and TABLA agree on the values that don't fit a type."""

import operator
import tempfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends import tabla


def graph_of(formula, size=4, dtype=None):
    with pm.Node(name="g") as graph:
        x, p, i = pm.input("x", shape=size, dtype=dtype), pm.parameter("p"), pm.index(0, size - 1)
        pm.output("y").write(formula(x, p, i))
    return graph


def compiled(target):
    def prepare(graph):
        executable = pm.compile(graph, target=target)
        return lambda **feeds: executable(feeds)["y"]

    return prepare


def lowered(graph):
    with tempfile.TemporaryDirectory() as folder:
        return partial(pm.pb_load(pm.pb_store(pm.Lower({})(graph), folder)), "y")


def lowered_then_compiled(graph):
    return compiled("reference")(pm.ShareSubexpressions()(pm.Lower({})(graph)))


def on_tabla(graph):
    program = tabla.compile_graph(graph, {"NUM_PUS": 2, "PES_PER_PU": 2})
    return lambda **feeds: program.simulate(feeds).outputs["y"]


FORMS = {
    "called": lambda graph: partial(graph, "y"),
    "reference": compiled("reference"),
    "cpu": compiled("cpu"),
    "lowered": lowered,
    "unpacked": lowered_then_compiled,
    "tabla": on_tabla,
}
BYTES, SHORTS = np.uint8([0, 1, 200, 255]), np.int16([-5, 0, 300, 32767])


def overwriting(x, p, i):
    t = pm.temp(shape=4)
    t[i] = x[i]
    t[0] = p
    return t


# A formula, an array, and the result for each of the values that one executable is fed in turn.
MISFITS = {
    "comparison": (lambda x, p, i: x[i] < p, BYTES, {2: BYTES < 2, 256: [True] * 4, -1: [False] * 4}),
    "minimum": (
        lambda x, p, i: pm.minimum(x[i], p),
        SHORTS,
        {44100: np.int64(SHORTS), 1: SHORTS.clip(max=1)},
    ),
    "sum": (lambda x, p, i: x + p, BYTES, {1: BYTES + 1, 300: np.int64(BYTES) + 300, 2: BYTES + 2}),
    "product of parameters": (lambda x, p, i: x + p * p, BYTES, {15: BYTES + 225, 16: np.int64(BYTES) + 256}),
    "limited parameter": (
        lambda x, p, i: x + pm.maximum(p, 3),
        BYTES,
        {1: BYTES + 3, 255: BYTES + 255, 256: np.int64(BYTES) + 256},
    ),
    "one of two fits": (lambda x, p, i: (x + p) + (x + 1), BYTES, {256: np.int64([257, 259, 657, 511])}),
    "negative power": (
        lambda x, p, i: x**p,
        np.int32([1, 2, 4, 8]),
        {2: np.int32([1, 4, 16, 64]), -1: [1, 0.5, 0.25, 0.125]},
    ),
    "beyond int64": (lambda x, p, i: x[i] < p, np.int64([-1, 0, 1, 2**62]), {2**63: [True] * 4}),
    "negative beside uint64": (
        lambda x, p, i: x[i] > p,
        np.uint64([0, 1, 2**63, 2**64 - 1]),
        {-1: [True] * 4},
    ),
    "written to an element": (overwriting, BYTES, {300: [300, 1, 200, 255], 3: np.uint8([3, 1, 200, 255])}),
    "index over a parameter": (lambda x, p, i: x[i] * (i / p), np.ones(4), {2: [0, 0.5, 1, 1.5]}),
    "index": (lambda x, p, i: x[i] + (90 * (3 - i)), BYTES, {0: [270, 181, 290, 255]}),
    "product of indices": (lambda x, p, i: x[i] + (3 - i) * (90 + i), BYTES, {0: [270, 183, 292, 255]}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", MISFITS)
def test_an_integer_that_does_not_fit_widens_the_operation(case, form):
    formula, x, results = MISFITS[case]
    run = FORMS[form](graph_of(formula))
    for p, expected in results.items():
        np.testing.assert_array_equal(run(x=x, p=p), expected, strict=True)


@pytest.mark.parametrize("target", ["reference", "gpu"])
def test_a_choice_between_integers_that_do_not_fit_widens_too(target):
    graph = graph_of(lambda x, p, i: x[i] < pm.where(i > 1, p, 1))
    for run in (partial(graph, "y"), compiled(target)(graph)):
        assert [run(x=BYTES, p=p).sum() for p in (3, 201, 256, 3)] == [1, 2, 3, 1]


def test_python_s_arithmetic_on_parameters_never_wraps():
    large = graph_of(lambda x, p, i: x[i] * 2**p)
    ratio = graph_of(lambda x, p, i: x[i] * (p * p * p / p))
    for prepare in (FORMS["called"], FORMS["reference"]):
        assert [prepare(ratio)(x=np.ones(4), p=p)[0] for p in (3, 2**30)] == [9, 2.0**60]
    for form in ("called", "reference", "lowered", "tabla"):
        run = FORMS[form](large)
        assert run(x=np.ones(4), p=10)[0] == 1024
        with pytest.raises(pm.DTypeError, match="doesn't fit in 64 bits"):
            run(x=np.ones(4), p=70)


def test_a_parameter_that_changes_with_each_call_is_not_built_in():
    executable = pm.compile(graph_of(lambda x, p, i: x[i] + (p + 1)), target="reference")
    programs = set()
    for p in [*range(250, 260)] * 2:
        executable(x=BYTES, p=p)
        programs.add(id(executable.program))
    assert len(programs) == 2


EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32) for sign in (1, -1) for step in (-1, 0)]
OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.lt,
    operator.eq,
]
EXTREMES = {pm.minimum: np.minimum, pm.maximum: np.maximum}


@settings(max_examples=40)
@given(
    st.sampled_from(["int8", "uint8", "int16", "uint16", "int32", "uint32"]),
    st.sampled_from([*OPERATIONS, *EXTREMES]),
    st.sampled_from([operator.pos, operator.neg, lambda p: p + 1, lambda p: p // 2]),
    st.lists(st.sampled_from(EDGES), min_size=3, max_size=3),
    st.sampled_from(["reference", "cpu", "lowered", "tabla"]),
)
def test_any_parameter_gives_numpy_s_value_in_a_type_that_holds_it(dtype, operation, derive, values, form):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, 1, 100, limits.max], dtype)
    run = FORMS[form](graph_of(lambda x, p, i: operation(x[i], derive(p))))
    for p in values:
        fits = limits.min <= derive(p) <= limits.max
        with np.errstate(all="ignore"):
            expected = EXTREMES.get(operation, operation)(x if fits else x.astype(np.int64), derive(p))
        np.testing.assert_array_equal(run(x=x, p=p), expected, strict=True)


def layer(template, *others, **settings):
    def formula(x, p, i):
        out = pm.temp()
        template(x, *others, out, **settings)
        return out

    return formula


def accumulating(op, start, dtype=None):
    def formula(x, p, i):
        total, at = pm.state("total", init_value=start, dtype=dtype), i // 4
        total[at] = op(total[at], x[i])
        return total

    return formula


def scattering_fractions(x, p, i):
    total = pm.temp(shape=1, dtype="int32")
    pm.scatter_add(total, [i // 4], x[i])
    return total


HALVES, LARGE_BYTES = np.full(4, 300, np.float16), np.full(4, 200, np.uint8)
NARROW = {
    "rms_norm of float16": (layer(pm.rms_norm, None), HALVES, np.ones(4, np.float16)),
    "rms_norm of uint8": (layer(pm.rms_norm, None), LARGE_BYTES, np.ones(4)),
    "rms_norm of an expression": (
        lambda x, p, i: layer(pm.rms_norm, None)(x + 1, p, i),
        HALVES,
        np.ones(4, np.float16),
    ),
    "softmax of uint8": (layer(pm.softmax), np.uint8([0, 0, 200, 200]), [0, 0, 0.5, 0.5]),
    "running product of float16": (
        layer(pm.cumulative_prod),
        np.float16([2**-10, 2**10, 2**10, 2**-10]),
        np.float16([2**-10, 1, 2**10, 1]),
    ),
    "running sum of float16": (
        layer(pm.cumulative_sum),
        np.float16([2048, 1, 1, 1]),
        np.float16([2048, 2049, 2050, 2051]),
    ),
    "running sum of uint8": (layer(pm.cumulative_sum), LARGE_BYTES, np.uint64([200, 400, 600, 800])),
    "sum of one term": (
        lambda x, p, i: pm.sum([pm.index(0, 0)], x[i]) * 2,
        LARGE_BYTES,
        np.uint64([400] * 4),
    ),
    "sum of one product": (
        lambda x, p, i: pm.sum([pm.index(0, 0)], x[i] * 1) * 2,
        LARGE_BYTES,
        np.uint64([400] * 4),
    ),
    "int8 product": (lambda x, p, i: x @ x, np.int8([10, 10, 0, 0]), np.int8(-56)),
    "float16 product": (lambda x, p, i: x @ x, np.float16([32, 32, 1, 1]), np.float16(2050)),
    "int8 sum": (lambda x, p, i: pm.sum([i], x[i]), np.int8([100] * 4), np.int64(400)),
    "float16 sum": (lambda x, p, i: pm.sum([i], x[i]) - 2048, np.float16([2048, 1, 1, 1]), np.float16(4)),
    "bytes added to floats": (accumulating(operator.iadd, [0.5]), LARGE_BYTES, 800.5),
    "bytes taken from floats": (accumulating(operator.isub, [0.5]), LARGE_BYTES, -799.5),
    "bytes taken from integers": (accumulating(operator.isub, [0], "int32"), LARGE_BYTES, np.int32(-800)),
    "fractions added to integers": (scattering_fractions, np.full(4, 1.5), np.int32(4)),
}


@pytest.mark.parametrize("form", ["called", "lowered", "tabla"])
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("case", NARROW)
def test_narrow_types_give_the_graph_s_values_in_every_form(case, declared, form):
    formula, x, expected = NARROW[case]
    result = FORMS[form](graph_of(formula, dtype=x.dtype if declared else None))(x=x)
    assert result.dtype == np.asarray(expected).dtype
    np.testing.assert_allclose(np.ravel(result), np.ravel(expected), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("case", [name for name in NARROW if "float16 " not in name])
def test_an_edited_lowered_graph_compiles_to_the_same_values(case):
    formula, x, expected = NARROW[case]
    result = lowered_then_compiled(graph_of(formula))(x=x)
    np.testing.assert_allclose(np.ravel(result), np.ravel(expected), rtol=1e-3, atol=1e-9)


def patched(x, p, i):
    t = pm.temp(shape=4)
    t[i] = x[i]
    t[0] = np.float32(1)
    return t[i] * t[i]


@pytest.mark.parametrize("form", ["lowered", "tabla"])
@pytest.mark.parametrize(
    "formula",
    [
        patched,
        lambda x, p, i: pm.square(pm.where(i > 0, x[i], 1.0)),
        lambda x, p, i: pm.square(pm.where(i > 0, x[i], pm.cast("int32", x[i]))),
        lambda x, p, i: pm.square(pm.sum([pm.index(0, 0)], x[i])),
    ],
)
def test_declared_types_meet_in_a_lowered_graph_as_they_do_in_the_graph(formula, form):
    graph = graph_of(formula, dtype="uint8")
    assert FORMS[form](graph)(x=LARGE_BYTES)[1] == graph("y", x=LARGE_BYTES)[1] == 40_000


@pytest.mark.parametrize("form", ["lowered", "tabla"])
@pytest.mark.parametrize(
    "formula",
    [
        patched,
        lambda x, p, i: pm.square(pm.where(i > 0, x[i], 1.0)),
        lambda x, p, i: pm.where(i > 0, x[i], 300) * 2,
        lambda x, p, i: pm.pad(x, [1], [1]) - 1,
    ],
)
def test_undeclared_parts_of_different_types_give_the_graph_s_values_or_an_error(formula, form):
    graph = graph_of(formula)
    run = FORMS[form](graph)
    for x in (np.float32(LARGE_BYTES), np.int64(LARGE_BYTES)):
        np.testing.assert_array_equal(run(x=x), graph("y", x=x))
    with pytest.raises(pm.DTypeError, match="declare the variables' dtype"):
        run(x=LARGE_BYTES)


@pytest.mark.parametrize("form", ["lowered", "tabla"])
def test_narrow_parts_that_change_no_value_are_taken(form):
    padded = FORMS[form](graph_of(lambda x, p, i: pm.pad(x, [1], [1]) * 2))
    assert padded(x=BYTES).tolist() == [0, 0, 2, 144, 254, 0]
    assert FORMS[form](graph_of(patched))(x=np.uint8([1, 2, 3, 4])).tolist() == [1, 4, 9, 16]


@pytest.mark.parametrize("form", ["called", "cpu", "lowered", "tabla"])
def test_a_part_of_a_product_or_a_scatter_does_not_overflow(form):
    product = FORMS[form](graph_of(lambda x, p, i: pm.prod([i], x[i])))
    for x, expected in (([0, 1, 1e30, 1e30], 0), ([1e-30, 1e-30, -1e30, 1e30], -1), ([1e30] * 4, np.inf)):
        np.testing.assert_allclose(product(x=np.float32(x)), expected, rtol=1e-4)
    total = graph_of(accumulating(operator.iadd, np.float16([0])))
    assert FORMS[form](total)(x=np.float16([60000, 60000, -60000, 1])) == 60000
    assert FORMS[form](total)(x=np.float16([2048, 1, 1, 0])) == 2050


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("setting", "p", "expected"),
    [
        (lambda p: 1 / p, 0, np.inf),
        (lambda p: 1 // p, 0, 0),
        (lambda p: 1 % p, 0.0, np.nan),
        (lambda p: p**0.5, -4, np.nan),
        (lambda p: 10.0**p + 1, 400, np.inf),
        (lambda p: pm.where(p != 0, 1 / p, 2), 0, 2),
    ],
)
def test_arithmetic_on_parameters_gives_an_array_what_arrays_give(setting, p, expected, form):
    result = FORMS[form](graph_of(lambda x, p, i: x[i] * setting(p)))(x=np.ones(4), p=p)
    np.testing.assert_array_equal(result, np.full(4, expected, float), strict=True)


@pytest.mark.parametrize("form", ["called", "cpu", "lowered", "tabla"])
def test_a_bad_gather_fails_if_and_only_if_it_is_read(form):
    def run(formula):
        return FORMS[form](graph_of(formula))(x=np.int32([0, 9, 1, 2]))

    assert not run(lambda x, p, i: (x[x[i]] > 0) & False).any()
    assert run(lambda x, p, i: True | (x[x[i]] > 0)).all()
    with pytest.raises(pm.SubscriptError):
        run(lambda x, p, i: pm.argmax([pm.index(0, 0)], x[x[i]]))


@pytest.mark.parametrize("form", ["called", "reference"])
def test_a_subscript_that_divides_by_zero_is_an_error(form):
    with pytest.raises(ZeroDivisionError):
        FORMS[form](graph_of(lambda x, p, i: x[i] + x[3 // p]))(x=np.ones(4), p=0)
