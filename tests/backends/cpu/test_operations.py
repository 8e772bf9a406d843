"""Each primitive and cast against the reference evaluator, at ordinary values and at the edges."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.cpu.device import CpuDevice
from pmlang.errors import DTypeError
from pmlang.ir import Program, Role, Statement, Tensor, box, build
from pmlang.ir.dtypes import ValueType
from pmlang.ir.primitives import PRIMITIVES
from pmlang.reference import evaluate

TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, limits.min, limits.max, limits.max - 1]
        return np.array([each for each in numbers if each >= limits.min], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 13, 44, 100, 1000, np.inf, limits.max, limits.smallest_subnormal]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def both(make, *arrays):
    """The values of `make(*loads)`, which is a dict of expressions, on the CPU and by the reference."""
    axes = box(arrays[0].shape)
    inputs = [Tensor(f"x{k}", each.shape, each.dtype) for k, each in enumerate(arrays)]
    bodies = make(*(build.load(each, axes) for each in inputs))
    statements = tuple(
        Statement(Tensor(name, arrays[0].shape, body.dtype), axes, body) for name, body in bodies.items()
    )
    program = Program(
        "ops", dict.fromkeys(inputs, Role.DATA), statements, {s.out.name: s.out for s in statements}
    )
    feeds = {tensor.name: array for tensor, array in zip(inputs, arrays)}
    runner = CpuDevice().compile(program, False)
    runner.hold({})
    return runner.run(feeds, list(bodies), [])[0], evaluate(program, feeds)


def takes(primitive, dtype):
    try:
        return primitive.operand_type([ValueType(dtype)] * primitive.arity).dtype == dtype
    except DTypeError:
        return False


def assert_close(ours, theirs, name):
    assert ours.dtype == theirs.dtype
    if ours.dtype.kind in "biu":
        return np.testing.assert_array_equal(ours, theirs, name)
    limits = ml_dtypes.finfo(ours.dtype)
    ours, theirs = (values.astype(np.result_type(values, np.float16)) for values in (ours, theirs))
    np.testing.assert_allclose(
        ours, theirs, 4 * float(limits.eps), 2 * float(limits.smallest_subnormal), err_msg=name
    )
    if name not in ("min", "max") and ours.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]), name)
    return None


@pytest.mark.parametrize("dtype", list(map(np.dtype, TYPES)), ids=str)
def test_primitives_and_casts_at_the_edges(dtype):
    def make(a, b):
        rows = [each for each in PRIMITIVES.values() if takes(each, dtype)]
        casts = {name: build.cast(a, np.dtype(name)) for name in TYPES}
        return casts | {each.name: build.apply(each.name, *(a, b)[: each.arity]) for each in rows}

    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype)
    ours, theirs = both(make, *np.resize(pairs, (-(-len(pairs) // 16) * 16, 2)).T)
    for name in theirs:
        assert_close(ours[name], theirs[name], name)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_constant_divisors(dtype):
    limits, divisors = np.iinfo(dtype), (1, 2, 7, 64)
    values = np.array([*range(14)] * 4 + [limits.min, limits.max, *np.arange(-30, 30).astype(dtype)], dtype)
    with pm.Node(name="divisions") as graph:
        x = pm.input("x", shape=len(values))
        for divisor in divisors:
            pm.output(f"quotient{divisor}").write(x // divisor)
            pm.output(f"remainder{divisor}").write(x % divisor)
    results = pm.compile(graph, target="cpu")(x=values)
    for divisor in divisors:
        np.testing.assert_array_equal(results[f"quotient{divisor}"], values // divisor)
        np.testing.assert_array_equal(results[f"remainder{divisor}"], values % divisor)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_exponents(dtype):
    def make(a):
        return {
            str(k): build.apply("pow", a, build.constant(k, a.dtype))
            for k in (-3, -1.5, -1, 1.5, 2, 3, 4, 0.3)
        }

    ours, theirs = both(make, edges(np.dtype(dtype)))
    for name in theirs:
        assert_close(ours[name], theirs[name], name)


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["float32", "float64"])), ids=str)
def test_whole_and_half_powers_keep_their_accuracy(dtype, rng):
    x = np.concatenate([rng.uniform(-3, 3, 5000), [0, -0.0, np.inf, -np.inf, np.nan, 1e30, -1e-30]]).astype(
        dtype
    )
    exponents = [5, -6, 7.5, 12, -13, 31, 64]
    ours, _ = both(
        lambda a: {str(k): build.apply("pow", a, build.constant(k, a.dtype)) for k in exponents}, x
    )
    with np.errstate(all="ignore"):
        for k in exponents:
            exact = (x.astype(np.longdouble) ** k).astype(dtype)
            limits = np.finfo(dtype)
            np.testing.assert_allclose(ours[str(k)], exact, rtol=4 * limits.eps, atol=limits.smallest_normal)
            np.testing.assert_array_equal(*(np.signbit(y[~np.isnan(y)]) for y in (ours[str(k)], exact)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_are_within_a_few_units_in_the_last_place(dtype, rng):
    names = ["exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sigmoid", "erf", "sin", "cos", "rsqrt"]
    reach = np.log(np.finfo(dtype).max)
    samples = [rng.uniform(-each, each, 50_000) for each in (1, 6, 1.2 * reach, 2e6)]
    samples += [np.exp(rng.uniform(-1.15 * reach, reach, 50_000)), np.arange(1, 50_001) * (np.pi / 2)]
    x = np.concatenate(samples).astype(dtype)
    ours, _ = both(lambda a: {name: build.apply(name, a) for name in names}, x)
    with np.errstate(all="ignore"):
        for name in names:
            exact = PRIMITIVES[name].compute(x.astype(np.float64)).astype(dtype)
            finite = np.isfinite(exact)
            np.testing.assert_array_equal(ours[name][~finite], exact[~finite], name)
            units = np.abs(ours[name] - exact)[finite] / np.spacing(np.abs(exact[finite]))
            assert units.max() <= (6 if name == "erf" else 4), (name, x[finite][units.argmax()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_angles_are_close_and_remainders_exact(dtype, rng):
    reach = np.log(np.finfo(dtype).max)
    sizes = [np.exp(rng.uniform(-1.1 * top, top, (2, 50_000))) for top in (1, 12, reach)]
    a, b = (np.concatenate(sizes, 1) * rng.choice([-1, 1], (2, 150_000))).astype(dtype)
    a[:9000] = b[:9000] * rng.integers(1, 99, 9000)  # whose quotients round to whole numbers
    names = ["atan2", "fmod", "mod", "floordiv"]
    ours, theirs = both(lambda a, b: {name: build.apply(name, a, b) for name in names}, a, b)
    np.testing.assert_array_max_ulp(ours.pop("atan2"), np.arctan2(a, b, dtype=float).astype(dtype), 4)
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name)


def test_float64_is_rounded_once_on_its_way_to_float16():
    x = 1 + 2.0**-11 + np.array([2.0**-40, 0, -(2.0**-40)])
    ours, _ = both(lambda a: {"y": build.cast(a, np.dtype("float16"))}, x)
    np.testing.assert_array_equal(ours["y"], x.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.dtype("complex64"), np.dtype("complex128")], ids=str)
def test_complex_arithmetic(dtype, rng):
    def make(a, b):
        names = ["add", "sub", "mul", "truediv", "neg", "square", "abs", "exp", "log", "eq", "ne", "isnan"]
        bodies = {name: build.apply(name, *(a, b)[: PRIMITIVES[name].arity]) for name in names}
        cubed = build.apply("pow", a, build.constant(3, dtype))
        return bodies | {"cubed": cubed, "through bool": build.cast(build.cast(a, np.dtype("bool")), dtype)}

    a, b = (rng.standard_normal((2, 40)) + 1j * rng.standard_normal((2, 40))).astype(dtype)
    a[:4], b[:4] = [0, 1 + 2j, 2j, 1], [3, 1 + 2j, 1e30 + 1e30j, 1e-30j]
    ours, theirs = both(make, a, b)
    for name in theirs:
        assert ours[name].dtype == theirs[name].dtype
        np.testing.assert_allclose(ours[name], theirs[name], 20 * np.finfo(dtype).eps, err_msg=name)


def test_complex_quotients_and_magnitudes_at_the_edges():
    parts = [0, 1, -3, 1e-300, 1e300, np.inf, -np.inf, np.nan]
    b = np.array([complex(*each) for each in itertools.product(parts, repeat=2)])
    a = np.full_like(b, 2 - 1j)
    ours, _ = both(lambda a, b: {"over": build.apply("truediv", a, b), "size": build.apply("abs", b)}, a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ours["over"].view(float), (a / b).view(float), rtol=1e-14)
    np.testing.assert_allclose(ours["size"].real, np.abs(b), rtol=1e-14)


def test_a_complex_sum_with_state(rng):
    with pm.Node(name="transform") as graph:
        x, (k, n) = pm.input("x", shape=(20,)), pm.indices(20, 20)
        total = pm.state("total", init_value=np.zeros(41, complex))
        total[2 * k] = total[2 * k] + pm.sum([n], x[n] * pm.exp(-2j * np.pi * k * n / 20))
    x, executable = rng.standard_normal(20), pm.compile(graph, target="cpu")
    executable(x=x)
    np.testing.assert_allclose(executable(x=x)["total"][:40:2], 2 * np.fft.fft(x), atol=1e-12)
