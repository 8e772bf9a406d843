"""Every primitive and cast, at the edges of every type, against the NumPy function that defines it."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import pmlang as pm
from pmlang.ir import Program, Role, Statement, Tensor, affine, box, build
from pmlang.ir.dtypes import BOOL, ValueType, is_float
from pmlang.ir.primitives import PRIMITIVES
from pmlang.reference import evaluate

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"]
TOLERANCE = {"float16": 2e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        sizes = [0, 1e-3, 0.1, 0.3, 0.5, 0.9, 1, 1.5, 2, 2.5, 3, 5.25, 7, 13, 44, 300, 12345.678, 3e8, np.inf]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *np.negative(sizes), np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 100, limits.max // 3, limits.max - 1, limits.max]
    return np.array(values + [-1, -2, -7, -100, limits.min + 1, limits.min] * (dtype.kind == "i"), dtype)


def compare(device, bodies, feeds):
    """`bodies` gives named expressions of the feeds' elements."""
    tensors = [Tensor(name, values.shape, values.dtype) for name, values in feeds.items()]
    shape = tensors[0].shape
    named = bodies(*(build.load(each, box(shape)) for each in tensors))
    statements = [
        Statement(Tensor(name, shape, body.dtype), box(shape), body) for name, body in named.items()
    ]
    outputs = {each.out.name: each.out for each in statements}
    program = Program("edges", dict.fromkeys(tensors, Role.DATA), tuple(statements), outputs)
    results, _ = device.compile(program, tune=False).run(feeds, list(outputs), ())
    faults = []
    for name, expected in evaluate(program, feeds).items():
        result, right = results[name], results[name] == expected
        assert result.dtype == expected.dtype
        if is_float(expected.dtype):
            tolerance = TOLERANCE[expected.dtype.name]
            floor = max(
                float(ml_dtypes.finfo(expected.dtype).tiny),
                tolerance / 100 * name.startswith(("sin", "cos", "log")),
            )
            right = np.isclose(result, expected, rtol=tolerance, atol=floor, equal_nan=True)
        faults += [
            f"{name}{[each[at].item() for each in feeds.values()]} = {result[at]}, not {expected[at]}"
            for at in np.flatnonzero(~right)[:3]
        ]
    assert not faults, "\n".join(faults)


def pairs(dtype):
    a, b = np.meshgrid(edges(dtype), edges(dtype))
    return {"a": a.reshape(-1), "b": b.reshape(-1)}


def takes(primitive, dtype):
    try:
        return primitive.operand_type([ValueType(dtype)] * primitive.arity).dtype == dtype
    except pm.DTypeError:
        return False


@pytest.mark.parametrize("dtype", [*map(np.dtype, DTYPES)], ids=str)
def test_primitives(gpu, dtype):
    rows = [row for row in PRIMITIVES.values() if takes(row, dtype)]
    compare(
        gpu, lambda *ab: {row.name: build.apply(row.name, *ab[: row.arity]) for row in rows}, pairs(dtype)
    )


@pytest.mark.parametrize("dtype", [*map(np.dtype, DTYPES)], ids=str)
def test_casts(gpu, dtype):
    others = [np.dtype(each) for each in DTYPES if each != dtype]
    compare(gpu, lambda a: {each.name: build.cast(a, each) for each in others}, {"a": edges(dtype)})


@pytest.mark.parametrize("dtype", [*map(np.dtype, ["int8", "int32", "uint32", "int64", "float32"])], ids=str)
def test_a_constant_operand_changes_nothing(gpu, dtype):
    numbers = {"f": [0.0, -1.0, 0.5, 3.0, np.inf, np.nan], "i": [0, -1, 3, 64], "u": [0, 3, 64]}[dtype.kind]
    ops = ["truediv", "pow", "min", "max"] if dtype.kind == "f" else ["floordiv", "mod", "lshift", "rshift"]

    def bodies(a):
        cases = itertools.product(ops, numbers, (1, -1))
        return {
            f"{op} {n} {way}": build.apply(op, *[a, build.constant(n, dtype)][::way]) for op, n, way in cases
        }

    compare(gpu, bodies, {"a": edges(dtype)[edges(dtype) != -np.inf]})


@pytest.mark.parametrize("dtype", [*map(np.dtype, ["float32", "float64"])], ids=str)
def test_functions_over_their_whole_range(gpu, dtype, rng):
    widest = 38 if dtype == np.float32 else 8
    values = rng.choice([-1, 1], 4000) * 10 ** np.append(
        rng.uniform(-9, 2, 3000), rng.uniform(2, widest, 1000)
    )
    names = ["exp", "expm1", "log", "log1p", "log2", "tanh", "sigmoid", "erf", "sin", "cos"]
    compare(gpu, lambda a: {name: build.apply(name, a) for name in names}, {"a": values.astype(dtype)})


def test_logarithms_keep_their_digits_near_one(gpu):
    a = 1 + np.float32([[-1], [1]]) * np.geomspace(1e-7, 0.5, 200, dtype=np.float32)
    with pm.Node(name="logarithms") as graph:
        x = pm.input("x", shape=a.shape)
        for name, value in {"ln": pm.log(x), "two": pm.log2(x), "ten": pm.log10(x)}.items():
            pm.output(name).write(value)
    found = pm.compile(graph, target=gpu)(x=a)
    for name, function in {"ln": np.log, "two": np.log2, "ten": np.log10}.items():
        np.testing.assert_allclose(found[name], function(np.float64(a)), rtol=3e-6)


def test_int64_without_the_feature_is_exact_or_refused(minimal_gpu):
    dtype = np.dtype("int64")
    ops = ["add", "sub", "mul", "neg", "abs", "min", "max", "and_", "invert"]
    ops += ["lt", "le", "gt", "ge", "eq", "ne"]

    def bodies(*ab):
        casts = {name: build.cast(ab[0], np.dtype(name)) for name in ("bool", "int8", "uint32", "float32")}
        widened = {"wide " + name: build.cast(each, dtype) for name, each in list(casts.items())[:3]}
        return casts | widened | {op: build.apply(op, *ab[: PRIMITIVES[op].arity]) for op in ops}

    compare(minimal_gpu, bodies, pairs(dtype))
    with pytest.raises(pm.UnsupportedError, match="shader-int64"):
        compare(minimal_gpu, lambda a, b: {"quotient": build.apply("floordiv", a, b)}, pairs(dtype))


@pytest.mark.parametrize("name", ["float64", "uint64"])
def test_a_missing_type_is_named(minimal_gpu, name):
    with pytest.raises(pm.UnsupportedError, match=f"{name} needs the feature 'shader-"):
        compare(minimal_gpu, lambda a: {"negated": build.apply("neg", a)}, {"a": edges(np.dtype(name))})


def test_a_widened_integer_compares_rightly_after_arithmetic_that_cancels(gpu):
    def bodies(a):
        one = build.constant(1, np.dtype("int64"))
        same = build.apply("add", build.apply("sub", build.cast(a, one.dtype), one), one)
        return {op: build.apply(op, same, one) for op in ("lt", "le", "gt", "ge")}

    compare(gpu, bodies, {"a": edges(np.dtype("int32"))})


def test_index_arithmetic_stays_exact_past_32_bits(gpu):
    def bodies(a):
        i = affine(box(a.tensor.shape)[0])
        product = build.apply("mul", i * 40000, i - 50)
        return {
            "hash": (i * 1103515245 + 12345) % 1000003,
            "large": i * -(2**40) + 7,
            "below zero": (i - 60) // 7 + (i * -3) % 5,
            "product": build.apply("mul", product, product),
            "test": build.cast(build.apply("xor", i, i // 3), BOOL),
        }

    compare(gpu, bodies, {"a": np.zeros(101, np.float32)})
