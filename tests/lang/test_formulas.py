"""Each formula must give its value at every granularity, stored and reloaded, and on every target."""

import math
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import pmlang as pm

X, M = np.array([1.0, 2, 3, 4]), np.array([[1.0, 2], [3, 4]])
FEEDS = {"x": X, "M": M, "ids": np.array([3, 0, 0, 2]), "n": np.array([-7, 0, 7, 2], np.int32), "s": X + 4}


def build(formula):
    with pm.Node(name="formula") as graph:
        v = SimpleNamespace(
            i=pm.index(0, 3, name="i"), a=pm.index(0, 1, name="a"), b=pm.index(0, 1, name="b")
        )
        vars(v).update(
            {name: pm.input(name, shape=value.shape) for name, value in FEEDS.items() if name != "s"}
        )
        v.s, v.p = pm.state("s", shape=4), pm.parameter("p", default=8)
        result = formula(v)
        pm.output("y").write(result)
    return graph


def writing(*writes):
    def formula(v):
        for subscript, value in writes:
            v.s[subscript(v)] = value(v)
        return v.s

    return formula


def histogram(v):
    counts = pm.temp("counts", shape=4)
    pm.scatter_add(counts, [v.ids[v.i]], v.x[v.i])
    return counts


def updating(update, variable=lambda v: v.s):
    """The formula that applies an augmented assignment to a variable, by default the state 5, 6, 7, 8."""

    def formula(v):
        target = variable(v)
        exec(update, {"pm": pm, "y": target, **vars(v)})
        return target

    return formula


def blank(*shape):
    return lambda v: pm.output("blank", shape=shape or None)


def half_then_rest(v):
    y = pm.output("halves", shape=4)
    y[v.a] = v.x[v.a]
    y[v.a + 2] = y[v.a] * 10
    return y


def guarded_rewrite(v):
    y = pm.output("halves", shape=4)
    y[v.a] = v.x[v.a] * 10
    y[v.i] = pm.where(v.i < 2, y[v.i], v.x[v.i])
    return y


def drifted(value):
    """The value plus 60, in many more steps than a guard takes in at once."""
    for _ in range(60):
        value = value * 1 + 1
    return value


def rereading_a_slice(v):
    y = pm.output("halves", shape=4)
    y[v.a] = v.x[v.a]
    y[v.a + 2] = y[:2][v.a] + (y[v.i] * 2)[0]
    return y


def both_ways(v):
    half = v.i / 2
    return v.x[half] + half


def filled_then_patched(v):
    t = pm.temp("t", shape=4)
    t[v.i] = 0.5
    t[v.a] = v.ids[v.a]
    return t


def transposing(v):
    t = pm.temp("t", shape=(2, 2))
    t[v.a, v.b] = v.M[v.b, v.a]
    return t


def over(*bounds):
    return lambda formula: lambda v: formula(v, pm.index(*bounds))


CASES = {
    "difference": (over(0, 2)(lambda v, k: v.x[k + 1] - v.x[k]), [1, 1, 1]),
    "stride": (lambda v: v.x[2 * v.a], [1, 3]),
    "reversal": (lambda v: v.x[3 - v.i], [4, 3, 2, 1]),
    "rotation": (lambda v: v.x[(v.i + 1) % 4], [2, 3, 4, 1]),
    "index division": (lambda v: v.x[v.i / 2], [1, 1, 2, 2]),
    "index division, then a product": (lambda v: v.x[(v.i / 2) * 2], [1, 1, 3, 3]),
    "index division, then a limit": (lambda v: v.x[pm.minimum(v.i / 2 + 2, 2)], [3, 3, 3, 3]),
    "index division by a real number": (lambda v: v.x[v.i / 2.0 * 2], X),
    "index division, rounded up": (lambda v: v.x[pm.ceil(v.i / 2)], [1, 2, 2, 3]),
    "element division in a subscript": (lambda v: v.x[v.ids[v.i] / 2], [2, 1, 1, 2]),
    "division in a bound": (lambda v: v.x[pm.index(0, v.p / 3)], [1, 2, 3]),
    "division in a slice": (lambda v: v.x[: v.p / 3] * 1, [1, 2]),
    "division as a value": (lambda v: pm.sin(2 * np.pi * (v.i / v.p)), np.sin(np.pi * np.arange(4) / 4)),
    "division as a value and a subscript": (both_ways, [1, 1.5, 3, 3.5]),
    "whole state -=": (updating("y -= 0.5 * y"), [2.5, 3, 3.5, 4]),
    "whole state **= and //=": (updating("y **= 2; y //= x"), [25, 18, 16, 16]),
    "whole output +=": (updating("y += x; y += x", blank()), 2 * X),
    "scalar output += elements": (updating("y += x[i]", blank()), 10),
    "shapeless output +=": (updating("y[i] += x[i]", blank()), X),
    "colliding +=": (
        updating("j = pm.index(0, 3); y[i + j] += x[i] * x[j]", blank(7)),
        [1, 4, 10, 20, 25, 24, 16],
    ),
    "histogram by +=": (updating("y[ids[i]] += 1", blank(4)), [2, 0, 1, 1]),
    "+= over a free index": (updating("y[a] += M[a, b]", blank(2)), [3, 7]),
    "+= on one element": (updating("y[0] += x[i]"), [15, 6, 7, 8]),
    "colliding -=": (updating("y[ids[i]] -= x[i]"), [0, 6, 3, 7]),
    "colliding *=": (updating("y[i // 2] *= x[i]"), [10, 72, 7, 8]),
    "/= that never collides": (updating("y[2 * a + b] /= M[a, b]"), (X + 4) / X),
    "an element's name bound anew": (updating("t = y[i]; t += 1"), X + 4),
    "a write that reads written elements": (half_then_rest, [1, 2, 10, 20]),
    "a write that guards its unwritten elements": (guarded_rewrite, [10, 20, 3, 4]),
    "a temp reads as zero": (updating("y[a + 1] = y[a] + x[a]", lambda v: pm.temp(shape=3)), [0, 1, 2]),
    "equality of parameters": (lambda v: pm.where(v.p == pm.parameter(default=8), v.x[v.i], 0), X),
    "equality of whole arrays": (lambda v: pm.where(v.x == v.s - 4, v.x, 0), X),
    "equality of variables": (lambda v: v.n == v.ids, [False, True, False, True]),
    "equality with a list": (lambda v: v.x == [1, 0, 3, 0], [True, False, True, False]),
    "equality with itself": (lambda v: pm.where((r := v.n[v.i] ** 0.5) == r, 1, 0), [0, 1, 1, 1]),
    "negated condition on a parameter": (lambda v: pm.where(~(v.p > 3), 0, v.x[v.i]), X),
    "divmod": (lambda v: divmod(v.n[v.i], 4)[0] * 10 + divmod(9, v.ids[v.i] + 1)[1], [-19, 0, 10, 0]),
    "rounding to digits": (
        lambda v: round(v.x[v.i] / 3, 1) + round(v.x[v.i] * 17, -1),
        [20.3, 30.7, 51, 71.3],
    ),
    "length": (lambda v: v.x[v.i] / len(v.x) * np.ndim(v.M), X / 2),
    "Python's sum of indices": (lambda v: sum([v.x[v.a], v.a, v.b]), [[1, 2], [3, 4]]),
    "index bits": (lambda v: v.x[(v.i >> 1) | ((v.i & 1) << 1)], [1, 3, 2, 4]),
    "index product": (lambda v: v.x[(v.a + 1) * v.b], [[1, 2], [1, 3]]),
    "at most": (lambda v: v.x[v.i] <= 2, [True, True, False, False]),
    "equality": (lambda v: v.x[v.i] == 2, [False, True, False, False]),
    "equality of one element": (lambda v: pm.where(v.x[0] == 1, v.x[v.i], 0), X),
    "equality of two elements": (lambda v: (v.x[1] == v.M[0, 1]) * v.x[v.i], X),
    "equality of a sum": (lambda v: (pm.sum([v.i], v.x[v.i]) == 10) * v.x[v.i], X),
    "equality of a parameter": (lambda v: (v.p == 8) * v.x[v.i], X),
    "equality of a whole array": (lambda v: pm.where(v.x == 2, v.x, 0), [0, 2, 0, 0]),
    "negative power of an index": (lambda v: v.x[v.i] * 2**-v.i, X / [1, 2, 4, 8]),
    "negative power of a parameter": (lambda v: v.x[v.i] * v.p**-1, X / 8),
    "negative power of integers": (lambda v: (v.ids[v.i] + 1) ** -1, [1 / 4, 1, 1, 1 / 3]),
    "half of a size": (lambda v: v.x[v.a + v.p / 4] * pm.sum([pm.index(1, v.p)], 1), [24, 32]),
    "booleans count": (lambda v: (v.x[v.i] > 1) + (v.x[v.i] > 3), [0, 1, 1, 2]),
    "reflected division": (lambda v: v.p / v.x[v.i], 8 / X),
    "constant subscript": (lambda v: v.x[v.i] * v.x[1], [2, 4, 6, 8]),
    "row": (lambda v: v.M[1, v.a], [3, 4]),
    "domain order": (lambda v: v.x[v.b] * v.M[v.a, v.b], [[1, 3], [4, 8]]),
    "positional subscripts": (lambda v: (v.M[v.a, v.b] * 1)[pm.indices(2, 2)], M),
    "scalar subscript": (lambda v: pm.sum([v.a], v.x[v.a])[v.i] * v.x[v.i], 3 * X),
    "index as a value": (lambda v: v.x[v.i] * v.i, [0, 2, 6, 12]),
    "negation": (lambda v: (-v.x[v.i]) * v.x[v.i], -X * X),
    "sigmoid of integers": (lambda v: pm.sigmoid(v.ids[v.i]), 1 / (1 + np.exp(-FEEDS["ids"]))),
    "root of an integer": (lambda v: pm.sqrt(2) * v.x[v.i], np.sqrt(2) * X),
    "floor": (lambda v: pm.floor(v.x[v.i] / 2), [0, 1, 1, 2]),
    "cast": (lambda v: pm.cast("int32", v.x[v.i] * 1e9), [10**9, 2 * 10**9, 2**31 - 1, 2**31 - 1]),
    "floor division": (lambda v: v.n[v.i] // 2 + 10 * (v.n[v.i] % 2), [6, 0, 13, 1]),
    "division by zero": (lambda v: 14 // v.n[v.i], [-2, 0, 2, 7]),
    "truncating division": (lambda v: pm.truncdiv(v.n[v.i], 2), [-3, 0, 3, 1]),
    "clip": (lambda v: pm.clip(None, 3, v.x[v.i]), [1, 2, 3, 3]),
    "offset range": (over(1, 3)(lambda v, k: pm.sum([k], v.x[k])), 9),
    "offset range, subscripted": (over(1, 3)(lambda v, k: pm.sum([k], (v.x[k] * 2)[k])), 18),
    "strided range": (over(0, 3, 2)(lambda v, k: pm.sum([k], v.x[k])), 4),
    "empty range": (over(0, -1)(lambda v, k: pm.sum([k], v.x[k]) + v.x[v.i]), X),
    "trace": (lambda v: pm.sum([v.a], v.M[v.a, v.a]), 5),
    "repeated operand": (lambda v: pm.sum([v.a, v.b], v.x[v.a + v.b]), 8),
    "unread index": (over(0, 2)(lambda v, k: pm.sum([v.a, k], v.x[v.a])), 9),
    "one term": (over(0, 0)(lambda v, k: pm.sum([k], v.M[v.a, k])), [1, 3]),
    "product": (lambda v: pm.prod([v.a], v.M[v.a, v.b]), [3, 8]),
    "count": (lambda v: pm.sum([v.i], v.x[v.i] > 1), 3),
    "argmin takes the first": (lambda v: pm.argmin([v.i], v.ids[v.i]), 1),
    "argmax": (lambda v: pm.argmax([v.b], v.n[2 * v.a + v.b]), [1, 0]),
    "argmax gives the index": (over(1, 3)(lambda v, k: pm.argmax([k], v.n[k])), 2),
    "bitreverse": (lambda v: pm.bitreverse([v.i], v.n[v.i]), 0b1010),
    "gather": (lambda v: v.x[v.ids[v.i]], [4, 1, 1, 3]),
    "gather of a gather": (lambda v: v.x[v.ids[v.ids[v.i]]], [3, 4, 4, 1]),
    "gather on two axes": (lambda v: v.M[v.ids[v.i] // 2, v.ids[v.i] % 2], [4, 1, 1, 3]),
    "constant gather": (lambda v: v.x[pm.variable([2, 2, 0, 1])[v.i]], [3, 3, 1, 2]),
    "clamped subscript": (lambda v: v.x[pm.minimum(v.i + 1, 3)], [2, 3, 4, 4]),
    "guarded read": (lambda v: pm.where(v.i > 0, 2 * v.x[v.i - 1], -1), [-1, 2, 4, 6]),
    "distant guard": (lambda v: pm.where(v.i > 0, drifted(v.x[v.i - 1]), -1), [-1, 61, 62, 63]),
    "distant guard of a gather": (
        lambda v: pm.where(abs(v.n[v.i]) < 4, pm.sum([v.a], drifted(v.x[v.n[v.i]])), 0),
        [0, 122, 0, 126],
    ),
    "two distant guards": (
        lambda v: pm.where(v.i > 0, pm.where(v.i < 3, drifted(v.x[v.i - 1] + v.x[v.i + 1]), 0), 0),
        [0, 64, 66, 0],
    ),
    "a write that picks the written elements": (rereading_a_slice, [1, 2, 3, 4]),
    "guarded sum": (lambda v: pm.where(v.i < 3, pm.sum([v.a], v.x[v.i + v.a]), 0), [3, 5, 7, 0]),
    "guarded gather": (lambda v: pm.where(abs(v.n[v.i]) < 4, v.x[v.n[v.i]] * 2, 0), [0, 2, 0, 6]),
    "guard that the data decides": (lambda v: pm.where(v.x[v.i] > 1, v.x[v.i - 1], 0), [0, 1, 2, 3]),
    "partial write": (writing((lambda v: v.a, lambda v: 10 * v.x[v.a])), [10, 20, 7, 8]),
    "partial fill": (writing((lambda v: v.a, lambda v: 0)), [0, 0, 7, 8]),
    "shifting write": (writing((lambda v: v.a + 1, lambda v: v.s[v.a])), [5, 5, 6, 8]),
    "two writes": (
        writing((lambda v: v.i, lambda v: v.s[v.i] + 1), (lambda v: 0, lambda v: v.s[3])),
        [9, 7, 8, 9],
    ),
    "empty write past the end": (over(4, 3)(lambda v, k: (v.s.__setitem__(k, v.x[k]), v.s)[1]), X + 4),
    "empty scatter": (over(0, -1)(lambda v, k: (pm.scatter_add(v.s, [v.ids[k]], 1), v.s)[1]), X + 4),
    "last write wins": (writing((lambda v: v.i // 2, lambda v: v.x[v.i])), [2, 4, 7, 8]),
    "scatter": (writing((lambda v: v.ids[v.i], lambda v: v.x[v.i])), [3, 6, 4, 1]),
    "scatter_add": (histogram, [5, 0, 4, 1]),
    "fill, then integers": (filled_then_patched, [3, 0, 0.5, 0.5]),
    "transposing write": (transposing, M.T),
    "whole arrays": (lambda v: 2 * v.M + v.M[0, 1] - np.array([1, 2]), 2 * M + 2 - [1, 2]),
    "matrix product": (lambda v: v.M @ v.M, M @ M),
    "vector product": (lambda v: v.x @ v.x + v.x, 30 + X),
    "slice": (lambda v: v.x[1:] - v.x[:-1] * v.M[:, 0][1], X[1:] - 3 * X[:-1]),
    "reshape": (lambda v: pm.reshape(v.x, (-1, 2)), M),
    "transpose": (lambda v: pm.flatten(pm.transpose(v.M, (1, 0)), 0), [[1, 3, 2, 4]]),
    "flip": (lambda v: pm.squeeze(pm.flip(pm.unsqueeze(v.M, 0), (1, 2))), M[::-1, ::-1]),
    "pad": (lambda v: pm.pad(v.M, (0, 1), (1, 0)), np.pad(M, [(0, 1), (1, 0)])),
    "take": (lambda v: pm.gather(v.M, np.array([-1, 0, 1]), axis=1), M[:, [-1, 0, 1]]),
    "take along": (lambda v: pm.gather_elements(v.M, np.array([[1], [0]]), axis=1), [[2], [3]]),
}


def check(result, expected, tolerance=1e-12):
    assert np.shape(np.atleast_1d(result)) == np.shape(np.atleast_1d(expected))
    np.testing.assert_allclose(result, expected, rtol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_every_granularity_and_its_file(case, tmp_path):
    formula, expected = CASES[case]
    graph = build(formula)
    normalized = pm.NormalizeGraph({})(graph)
    for each in (graph, normalized, pm.Lower({})(normalized)):
        reloaded = pm.pb_load(pm.pb_store(each, tmp_path))
        assert reloaded.func_hash() == each.func_hash()
        check(each("y", FEEDS), expected)
        check(reloaded("y", FEEDS), expected)


@pytest.mark.parametrize("case", CASES)
def test_unpacked_to_nodes_and_back(case):
    formula, expected = CASES[case]
    lowered = pm.Lower({})(build(formula))
    check(lowered("y", FEEDS, callback=pm.Profiler()), expected)
    with lowered:
        pm.parameter("unused")
    check(lowered("y", FEEDS), expected)


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize("case", CASES)
def test_every_target(case, target):
    formula, expected = CASES[case]
    check(pm.compile(build(formula), ["y"], target=target)(FEEDS)["y"], expected, 1e-6)


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        (lambda v: v.x[v.i - 1], IndexError, r"x\[i - 1\] reaches position -1 on axis 0, which has size 4"),
        (lambda v: v.M[v.a, v.i] * 2, IndexError, "reaches position 3 on axis 1, which has size 2"),
        (lambda v: pm.unsqueeze(v.x)[v.a, v.i], IndexError, "position 1 on axis 0, which has size 1"),
        (lambda v: v.x[-1], IndexError, "position -1"),
        (lambda v: v.x[v.n[v.i]], IndexError, "position -7"),
        (lambda v: pm.where(v.i > 0, v.x[v.i - 2], 0), IndexError, "position -1"),
        (writing((lambda v: v.i + 1, lambda v: 0)), IndexError, r"s\[i \+ 1\] reaches position 4"),
        (writing((lambda v: v.a, lambda v: v.M[v.a, v.b])), ValueError, "index 'b'"),
        (writing((lambda v: v.a, lambda v: v.x)), ValueError, r"given a value of shape \(4,\)"),
        (lambda v: v.x[v.x[v.i]], TypeError, "must be an integer"),
        (lambda v: v.x[v.i] << 1, TypeError, "takes integers"),
        (lambda v: v.M[v.a], ValueError, "has 2 axes"),
        (lambda v: v.x[v.i] * v.x, ValueError, "needs subscripts"),
        (lambda v: v.x + v.M, ValueError, "don't broadcast"),
        (lambda v: v.M @ v.x, ValueError, "inner sizes"),
        (lambda v: pm.reshape(v.x, (3, -1)), ValueError, "can't be reshaped"),
        (lambda v: pm.sum([v.i + 1], v.x[v.i]), ValueError, "isn't one"),
        (lambda v: v.x.__setitem__(0, 1), ValueError, "read-only"),
        (lambda v: max(v.x[v.i], 0), ValueError, "pm.maximum"),
        (lambda v: 0 < v.x[v.i] < 4, ValueError, "can't decide"),
        (lambda v: 1 if v.i > 0 else 0, ValueError, "pm.where"),
        (lambda v: 1 if v.x[0] > v.x[1] else 0, ValueError, "pm.where"),
        (lambda v: np.dot(v.x, v.x), TypeError, "np.dot needs values"),
        (lambda v: math.exp(v.x[v.i]), TypeError, "no value until"),
        (lambda v: range(v.p), TypeError, "pm.index"),
        (lambda v: v.x(v.i), TypeError, "square brackets"),
        (lambda v: pm.sum(v.x, axis=0), ValueError, r"pm.sum\(\[i\], x\[i\]\)"),
        (lambda v: pm.sum(0, v.x), ValueError, "0 isn't one"),
        (lambda v: pm.max(v.i, 0), ValueError, "pm.maximum"),
        (lambda v: pm.clip(v.x[v.i], 0, 1), ValueError, "limits first"),
        (lambda v: pm.temp("t").__setitem__(1, v.x[0]), ValueError, "give it a shape"),
        (lambda v: pm.scatter_add(pm.temp("t"), [v.ids[v.i]], 1), ValueError, "give it a shape"),
        (lambda v: pm.relu(v.x), TypeError, r"relu\(inp, out\): missing"),
        (lambda v: pm.relu(v.s, v.x), ValueError, "'x' is read-only"),
        (lambda v: pm.leaky_relu(v.x, v.s, alhpa=0.5), TypeError, "did you mean 'alpha'"),
        (lambda v: pm.softmax(v.M, pm.temp(), dim=1), TypeError, "did you mean 'axis'"),
        (lambda v: pm.cast("real", v.x), TypeError, "not an element type"),
    ],
)
def test_a_mistake_is_named_with_its_line(formula, error, words):
    with pytest.raises(error, match=words) as caught:
        build(formula)("y", FEEDS)
    assert caught.value.at.file == __file__


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu", "lowered"])
@pytest.mark.parametrize("shape", [(0,), (1,), (1, 2), (0, 2), (2, 0)])
def test_a_gather_checks_an_axis_however_short(shape, target):
    with pm.Node(name="g") as graph:
        table, ids, i = pm.input("table", shape=shape), pm.input("ids", shape=2), pm.index(0, 1)
        pm.output("y")[i] = pm.where(ids[i] < 100, table[(ids[i], 0)[: len(shape)]], -1)
    lowered = pm.Lower({})(graph)
    run = (
        pm.compile(graph, target=target) if target != "lowered" else lambda feeds: {"y": lowered("y", feeds)}
    )
    assert run({"table": np.ones(shape), "ids": [100, 100]})["y"].tolist() == [-1, -1]
    with pytest.raises(IndexError):
        run({"table": np.ones(shape), "ids": [100, 1]})


def test_a_lowered_gather_checks_its_range():
    lowered = pm.Lower({})(build(lambda v: v.x[v.n[v.i]]))
    with pytest.raises(IndexError, match="position -7"):
        lowered("y", FEEDS)


def test_an_output_that_is_never_written_is_refused():
    with pm.Node(name="g") as graph:
        pm.output("y", shape=2)
    for call in (lambda: graph("y"), lambda: pm.compile(graph, ["y"], target="reference")()):
        with pytest.raises(pm.GraphError, match="'y' is never written"):
            call()


def test_a_first_write_gives_an_output_its_shape():
    with pm.Node(name="g") as graph:
        x, down = pm.input("x", shape=4), pm.index(3, 0, -1)
        pm.output("column")[down, 0] = x[down]
    check(graph("column", x=X), X[:, None])


def test_an_array_of_another_length_is_refused():
    with pytest.raises(pm.ShapeError, match=r"'x' has shape \(4,\), and is given an array of shape \(6,\)"):
        build(lambda v: v.x[v.i])("y", x=np.ones(6))


def test_a_misspelt_attribute_of_an_array_is_an_error():
    with pytest.raises(AttributeError, match="shpae"):
        build(lambda v: v.x.shpae)


def test_an_index_and_index_arithmetic_fetch_as_flat_arrays():
    with pm.Node(name="g") as graph:
        i, j = pm.index(1, 5, 2), pm.index(0, 1)
        both = 10 * i + j
    assert [each.tolist() for each in graph([i, both])] == [[1, 3, 5], [10, 11, 30, 31, 50, 51]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_python_scalars_and_indices_take_the_arrays_type(dtype):
    with pm.Node(name="g") as graph:
        x, y, i = pm.input("x", shape=3), pm.output("y", shape=4), pm.index(0, 2)
        y[pm.index(0, 3)] = 0
        y[i] = x[i] * pm.parameter("scale", default=2) + i - 1
    for each in (graph, pm.Lower({})(graph)):
        result = each("y", x=np.arange(3, dtype=dtype))
        assert (result.dtype, result.tolist()) == (dtype, [-1, 2, 5, 0])


def test_a_declared_type_converts_floats_and_refuses_inexact_integers():
    with pm.Node(name="g") as graph:
        real, whole = pm.input("real", shape=2, dtype="float32"), pm.input("whole", shape=2, dtype="int8")
        (real + whole).set_name("y")
    assert graph("y", real=[1, 2], whole=[3.0, 4.0]).dtype == np.float32
    with pytest.raises(TypeError, match="'whole' holds int8 values, and is given 300"):
        graph("y", real=[1, 2], whole=[3, 300])


def test_a_large_product_never_stores_its_terms(rng):
    a = rng.random((400, 400))
    with pm.Node(name="g") as graph:
        x, (i, j, k) = pm.input("x", shape=a.shape), pm.indices(400, 400, 400)
        product, shortest = pm.sum([k], x[i, k] * x[k, j]), pm.min([k], x[i, k] + x[k, j])
    tracemalloc.start()
    results = graph([product, shortest], x=a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(results[0], a @ a)
    np.testing.assert_allclose(results[1][7], (a[7][:, None] + a).min(axis=0))
    assert peak < 20 * a.nbytes


@pytest.mark.parametrize(
    "formula", [lambda k: k % (2**63 - 1), lambda k: k // (2**63 - 1), lambda k: k & (2**63 - 1)]
)
def test_index_arithmetic_with_the_largest_integers(formula):
    with pm.Node(name="g") as graph:
        (i,) = pm.indices(100)
        pm.output("y")[i] = formula(i - 50)
    np.testing.assert_array_equal(graph("y"), formula(np.arange(100) - 50))


@pytest.mark.parametrize("by_position", [False, True])
def test_a_guard_reaches_through_many_choices_that_share_an_operand(by_position):
    with pm.Node(name="g") as graph:
        x, ids, (i,) = pm.input("x", shape=40), pm.input("ids", shape=40), pm.indices(40)
        value = x[ids[i]] + x[i - 1]
        for k in range(12):
            value = pm.where((i if by_position else value) > k, value, value + 1)
        pm.output("y")[i] = pm.where((ids[i] >= 0) & (i > 0), value, 0)
    x, ids = np.arange(40.0), np.arange(40) % 7 - 1
    expected = x[ids] + np.roll(x, 1)
    for k in range(12):
        expected = np.where((x if by_position else expected) > k, expected, expected + 1)
    np.testing.assert_array_equal(graph("y", x=x, ids=ids), np.where((ids >= 0) & (x > 0), expected, 0))


def test_a_long_recurrence_of_gathers_can_be_guarded():
    with pm.Node(name="g") as graph:
        x, ids, i = pm.input("x", shape=4), pm.input("ids", shape=4), pm.index(0, 3)
        total = 0
        for _ in range(400):
            total = total + x[ids[i]] * 1
        pm.output("y")[i] = pm.where(ids[i] >= 0, total, 0)
    assert graph("y", x=X, ids=[3, -1, 0, 1]).tolist() == [1600, 0, 400, 800]
