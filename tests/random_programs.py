"""Random programs in the language, each with the values that plain NumPy gives for it."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import pmlang as pm

# Every operation keeps moderate values moderate, so that one tolerance serves all programs.
UNARY = [
    (pm.tanh, np.tanh),
    (pm.sigmoid, lambda a: 1 / (1 + np.exp(-a))),
    (pm.sin, np.sin),
    (pm.abs, np.abs),
    (lambda a: -a, np.negative),
    (lambda a: pm.sqrt(pm.square(a) + 1), lambda a: np.sqrt(a * a + 1)),
    (lambda a: pm.exp(-pm.abs(a)), lambda a: np.exp(-np.abs(a))),
    (lambda a: pm.clip(-0.5, 0.75, a), lambda a: np.clip(a, -0.5, 0.75)),
    (lambda a: 0.5 * a + 1, lambda a: 0.5 * a + 1),
]
BINARY = [
    (lambda a, b: a + b, np.add),
    (lambda a, b: a - b, np.subtract),
    (lambda a, b: a * b, np.multiply),
    (lambda a, b: a / (2 + pm.abs(b)), lambda a, b: a / (2 + np.abs(b))),
    (pm.maximum, np.maximum),
    (pm.minimum, np.minimum),
    (lambda a, b: pm.where(a > 0, a * b, a), lambda a, b: np.where(a > 0, a * b, a)),
]
FOLDS = [(pm.sum, np.sum), (pm.sum, np.sum), (pm.max, np.max), (pm.min, np.min)]


@dataclass
class RandomProgram:
    graph: pm.Node
    sizes: dict  # the size parameters, for NormalizeGraph
    feeds: dict
    expected: dict  # each output and written state, in float64

    def __repr__(self):
        return f"{self.graph!r}\nsizes: {self.sizes}"


class _Maker:
    """A value is (node, array), where the array has one axis for each of the program's indices."""

    def __init__(self, draw, dtype, max_extent):
        self.draw, self.dtype = draw, dtype
        self.rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.extents = draw(st.lists(st.integers(1, max_extent), min_size=2, max_size=4))
        self.sizes, self.feeds, self.expected, self.arrays = {}, {}, {}, []
        self.declared = [self.size(f"n{k}", extent) for k, extent in enumerate(self.extents)]
        self.indices = [pm.index(0, size - 1, name=f"i{k}") for k, size in enumerate(self.declared)]
        self.grids = np.ix_(*map(np.arange, self.extents))

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def axes(self, least=1):
        numbers = st.integers(0, len(self.extents) - 1)
        return self.draw(st.lists(numbers, min_size=least, max_size=3, unique=True))

    def size(self, name, extent):
        if self.draw(st.booleans()):
            return extent
        self.sizes[name] = self.feeds[name] = extent
        return pm.parameter(name)

    def data(self, shape, kind=pm.input, declared=None):
        name = f"{kind.__name__}{len(self.feeds)}"
        self.feeds[name] = self.rng.uniform(-1, 1, shape).astype(self.dtype)
        return kind(name, shape=declared or tuple(shape)), self.feeds[name].astype(np.float64)

    def ids(self, axis, limit):
        name = f"ids{len(self.feeds)}"
        self.feeds[name] = self.rng.integers(0, limit, self.extents[axis]).astype(np.int32)
        node = pm.input(name, shape=(self.declared[axis],))
        return node[self.indices[axis]], self.feeds[name][self.grids[axis]]

    def subscript(self, axis):
        """A subscript, its values, and an axis length that holds them."""
        i, grid, extent = self.indices[axis], self.grids[axis], self.extents[axis]
        other = self.pick(range(len(self.extents)))
        match self.pick(["plain"] * 5 + ["strided", "window", "reversed", "cyclic", "halved", "gather"]):
            case "strided":
                return 2 * i + 1, 2 * grid + 1, 2 * extent
            case "window":
                return i + self.indices[other], grid + self.grids[other], extent + self.extents[other]
            case "reversed":
                return extent - i, extent - grid, extent + 1
            case "cyclic":
                return (i + 1) % 3, (grid + 1) % 3, 3
            case "halved":
                return i // 2, grid // 2, extent + 1
            case "gather":
                return *self.ids(axis, 4), 4
        return i, grid, extent + 1

    def leaf(self):
        match self.pick(["read"] * 4 + ["padded", "index"] + ["earlier"] * 3 * bool(self.arrays)):
            case "earlier":
                node, array, axes = self.pick(self.arrays)
                return node[tuple(self.indices[k] for k in axes)], array[tuple(self.grids[k] for k in axes)]
            case "padded":
                first, second = self.axes(least=2)[:2]
                node, array = self.data([self.extents[first] + 1])
                at, grid = (each[first] + each[second] - 1 for each in (self.indices, self.grids))
                value = pm.where((at >= 0) & (at < len(array)), node[at] * 2, 0)
                return value, np.where(
                    (grid >= 0) & (grid < len(array)), array.take(grid, mode="clip") * 2, 0
                )
            case "index":
                (node, array), axis = self.read(), self.axes()[0]
                return node * (self.indices[axis] % 3), array * (self.grids[axis] % 3)
        return self.read()

    def read(self):
        subscripts, grids, shape = zip(*map(self.subscript, self.axes()))
        node, array = self.data(shape)
        return node[subscripts], array[grids]

    def expression(self, depth):
        match self.pick(["leaf"] + ["unary", "binary", "binary", "fold", "product"] * bool(depth)):
            case "unary":
                (ours, theirs), (node, array) = self.pick(UNARY), self.expression(depth - 1)
                return ours(node), theirs(array)
            case "binary":
                ours, theirs = self.pick(BINARY)
                (a, x), (b, y) = self.expression(depth - 1), self.expression(depth - 1)
                return ours(a, b), theirs(x, y)
            case "fold":
                return self.fold(self.expression(depth - 1), self.axes(), self.pick(FOLDS))
            case "product":
                (a, x), (b, y) = self.expression(depth - 1), self.leaf()
                return self.fold((a * b, x * y), self.axes(), FOLDS[0])
        return self.leaf()

    def fold(self, value, axes, fold):
        node, array = value
        shape = [extent if k in axes else array.shape[k] for k, extent in enumerate(self.extents)]
        folded = fold[1](np.broadcast_to(array, shape), axis=tuple(axes), keepdims=True)
        result = fold[0]([self.indices[k] for k in axes], node)
        if fold is FOLDS[0] or fold is FOLDS[1]:
            count = int(np.prod([self.extents[k] for k in axes]))
            return result / count, folded / count
        return result, folded

    def over(self, axes):
        """An expression that depends on no other indices than these, and its values along them."""
        node, array = self.expression(self.pick([1, 2, 3]))
        extra = [k for k, i in enumerate(self.indices) if k not in axes and i in set(node.domain)]
        if extra:
            node, array = self.fold((node, array), extra, self.pick(FOLDS))
        shape = [extent if k in axes else 1 for k, extent in enumerate(self.extents)]
        ordered = np.moveaxis(np.broadcast_to(array, shape), axes, range(len(axes)))
        return node, ordered.reshape([self.extents[k] for k in axes])

    def statement(self):
        axes, name = self.axes(), f"y{len(self.expected)}_"
        node, values = self.over(axes)
        at = tuple(self.indices[k] for k in axes)
        declared = tuple(self.declared[k] for k in axes)
        match self.pick(["whole", "whole", "state", "partial", "scatter"]):
            case "whole":
                target = pm.output(name, shape=declared)
                target[at] = node
                result = values
                self.arrays.append((target, result, axes))
            case "state":
                target, old = self.data(values.shape, pm.state, declared)
                target[at] = target[at] - 0.5 * node
                result = old - 0.5 * values
                self.arrays.append((target, result, axes))
            case "partial":
                target, result = self.data((2 * len(values) + 1, *values.shape[1:]), pm.state)
                target[(2 * at[0] + 1, *at[1:])] = node
                result[1::2] = values
            case _:
                ids, positions = self.ids(axes[0], 3)
                target, result = pm.output(name, shape=(3, *declared[1:])), np.zeros((3, *values.shape[1:]))
                pm.scatter_add(target, [ids, *at[1:]], node + 0 * at[-1])
                np.add.at(result, positions.reshape(-1), values)
        self.expected[target.name] = result


@st.composite
def random_programs(draw, dtype=np.float32, max_extent=5):
    with pm.Node(name="random") as graph:
        maker = _Maker(draw, dtype, max_extent)
        for _ in range(draw(st.integers(1, 3))):
            maker.statement()
    return RandomProgram(graph, maker.sizes, maker.feeds, maker.expected)


def with_extremes(feeds, seed):
    """The feeds, with outliers, exact zeros, infinities and NaN in some of the floating-point arrays."""
    rng, spoilt = np.random.default_rng(seed), dict(feeds)
    kinds = [[1e6, -1e6], [1e-8], [0.0, -0.0], [np.inf], [np.inf, -np.inf], [np.nan]]
    for name, values in feeds.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size and rng.random() < 0.7:
            spoilt[name] = values = values.copy()
            count = rng.choice([1, 2, values.size], p=[0.5, 0.3, 0.2])
            values.flat[rng.integers(values.size, size=count)] = rng.choice(
                kinds[rng.integers(len(kinds))], count
            )
    return spoilt


def assert_matches(results, expected, tolerance=1e-4):
    for name, values in expected.items():
        np.testing.assert_allclose(results[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
        assert np.shape(results[name]) == np.shape(values)
