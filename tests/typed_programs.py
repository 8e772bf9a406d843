"""Random programs of mixed element types, with awkward subscripts and writes, and NumPy's values for them.

Floats are small multiples of a half, so that comparisons and rounding come out the same on every target.
"""

import operator
import random
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import pmlang as pm
from pmlang.ir.dtypes import convert

NARROW = ("float32", "float32", "int32", "int32", "uint8", "int8")
WIDE = (*NARROW, "int64", "float64", "int16", "uint32")
UNARY = [
    (pm.abs, np.abs),
    (operator.neg,) * 2,
    (pm.sign, np.sign),
    (pm.floor, np.floor),
    (pm.round, np.round),
]
BINARY = [(pm.maximum, np.maximum), (pm.minimum, np.minimum)]
BINARY += [(each, each) for each in (operator.add, operator.sub, operator.mul, operator.mul)]
ON_INTEGERS = [(pm.fmod, np.fmod), (operator.floordiv,) * 2, (operator.mod,) * 2]
ON_INTEGERS += [(each, each) for each in (operator.xor, operator.lshift, operator.rshift)]


@dataclass
class TypedProgram:
    graph: pm.Node
    feeds: dict
    expected: dict

    def __repr__(self):
        return repr(self.graph)

    def check(self, results):
        for name, expected in self.expected.items():
            assert results[name].dtype == expected.dtype
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(results[name], expected, rtol=1e-4, atol=1e-4)
            else:
                np.testing.assert_array_equal(results[name], expected)


class _Maker:
    """A value is (node, array), where the array has one axis for each of the program's indices."""

    def __init__(self, seed, dtypes, extremes):
        self.extremes = extremes
        self.random, self.rng, self.dtypes = random.Random(seed), np.random.default_rng(seed), dtypes
        self.pick, self.feeds, self.arrays = self.random.choice, {}, []
        extents = [self.pick([0, *[1, 2, 3, 4, 5, 8, 9, 17, 33] * 4]) for _ in range(self.pick([1, 2, 3]))]
        self.indices = []
        for extent, steps in zip(extents, np.ix_(*map(np.arange, extents))):
            first, stride = self.pick([(0, 1)] * 5 + [(1, 1), (0, 2), (extent, -1), (-2, 1)])
            self.indices.append(
                (pm.index(first, first + stride * (extent - 1), stride), first + stride * steps)
            )

    def chance(self, probability):
        return self.random.random() < probability

    def feed(self, values):
        name = f"a{len(self.feeds)}"
        self.feeds[name] = values
        return pm.input(name, shape=values.shape), values

    def data(self, shape, dtype):
        values = self.rng.integers(0 if dtype.kind == "u" else -6, 7, shape).astype(dtype)
        if dtype.kind == "f":
            values /= 2
            if self.extremes and self.chance(0.5):
                values.flat[:: self.pick([1, 3, 7, 50])] = self.pick([np.inf, -np.inf, np.nan, 0.0])
        elif self.chance(0.2):
            values.flat[::5] = self.pick([np.iinfo(dtype).min, np.iinfo(dtype).max])
        return self.feed(values)

    def position(self, axes):
        node, values = self.indices[self.pick(axes)]
        for _ in range(self.pick([0, 0, 0, 1, 1, 2, 3])):
            if self.chance(0.6):
                apply = self.pick([operator.mul, operator.floordiv, operator.mod, lambda a, b: b - a])
                other = (self.random.randint(2, 5),) * 2
            else:
                apply, other = self.pick([operator.add, operator.sub]), self.indices[self.pick(axes)]
            node, values = apply(node, other[0]), apply(values, other[1])
        return node, values

    def subscript(self, axes, is_plain=False):
        """A position, or a gather through one, and the length of an axis that it fits."""
        node, values = self.indices[axes[0]] if is_plain else self.position(axes)
        if shift := -int(values.min(initial=0)):
            node, values = node + shift, values + shift
        extent = max(int(values.max(initial=0)) + 1, 2)
        if is_plain or self.chance(0.85):
            return node, values, extent
        table, entries = self.feed(self.rng.integers(0, 4, extent, np.int32))
        return table[node], entries[values], 4

    def load(self, dtype, axes):
        earlier = [each for each in self.arrays if each[1].dtype == dtype]
        if earlier and self.chance(0.4):
            return self.padded_load(*self.pick(earlier), axes)
        nodes, places, shape = zip(*(self.subscript(axes) for _ in range(self.pick([1, 2]))))
        array, values = self.data(shape, dtype)
        self.arrays.append((array, values))
        return array[nodes], values[places]

    def padded_load(self, array, values, axes):
        nodes, places = zip(*(self.position(axes) for _ in values.shape))
        inside = is_inside = True
        for node, place, extent in zip(nodes, places, values.shape):
            inside, is_inside = (node >= 0) & (node < extent) & inside, is_inside & (place % extent == place)
        wrapped = values[tuple(place % extent for place, extent in zip(places, values.shape))]
        return pm.where(inside, array[nodes], 1), np.where(is_inside, wrapped, 1)

    def value(self, dtype, axes, depth):
        if depth == 0:
            return self.load(dtype, axes)
        kind = self.pick(
            [self.binary] * 4 + [self.unary, self.choice, self.conversion] + [self.reduction] * 2
        )
        return kind(dtype, axes, depth - 1)

    def binary(self, dtype, axes, depth):
        ours, theirs = self.pick(BINARY if dtype.kind == "f" else BINARY + ON_INTEGERS)
        number = self.random.randint(0, 3)
        other = (number, dtype.type(number)) if self.chance(0.25) else self.value(dtype, axes, depth)
        nodes, arrays = zip(*self.random.sample([self.value(dtype, axes, depth), other], 2))
        return ours(*nodes), theirs(*arrays)

    def unary(self, dtype, axes, depth):
        return tuple(apply(each) for apply, each in zip(self.pick(UNARY), self.value(dtype, axes, depth)))

    def choice(self, dtype, axes, depth):
        test, types = (
            self.pick([operator.lt, operator.ge, operator.ne, operator.eq]),
            [self.dtype(), dtype, dtype],
        )
        sides = zip(*(self.value(each, axes, depth) for each in types))
        return tuple(where(test(c, 1), a, b) for where, (c, a, b) in zip((pm.where, np.where), sides))

    def conversion(self, dtype, axes, depth):
        node, values = self.value(self.dtype(), axes, depth)
        if dtype.kind == "f" and values.dtype.kind != "f":  # large integers would round
            node, values = node % 8, values % 8
        return pm.cast(dtype, node), convert(values, dtype)

    def reduction(self, dtype, axes, depth):
        free = [axis for axis in range(len(self.indices)) if axis not in axes]
        if not free:
            return self.value(dtype, axes, depth)
        index, steps = self.indices[axis := self.pick(free)]
        node, values = self.value(dtype, [*axes, axis], depth)
        op = self.pick(["sum", "sum", "max", "min", "argmax"]) if steps.size else "sum"
        total = getattr(np, op)(np.broadcast_arrays(values, steps)[0], axis=axis, keepdims=True)
        total = steps.ravel()[total] if op == "argmax" else total
        return pm.cast(dtype, getattr(pm, op)([index], node)), total.astype(dtype)

    def dtype(self):
        return np.dtype(self.pick(self.dtypes))

    def output(self, name):
        """One that is written over its old values, where the last of colliding values wins or all add up."""
        count, dtype, adds = len(self.indices), self.dtype(), self.chance(0.3)
        axes = sorted(self.random.sample(range(count), self.random.randint(1, count)))
        node, values = self.value(dtype, axes, self.random.randint(1, 3))
        nodes, places, shape = zip(*(self.subscript([axis], self.chance(0.6)) for axis in axes))
        base, result = self.data(shape, dtype)
        out, result = pm.output(name, shape=shape), result.copy()
        out.write(base)
        values, *places = (each.ravel() for each in np.broadcast_arrays(values, *places))
        if adds:
            pm.scatter_add(out, nodes, node)
            np.add.at(result, tuple(places), values)
        else:
            out[nodes] = node
            result.flat[np.ravel_multi_index(places, shape)] = values
        self.arrays.append((out, result))
        return result


def typed_program(seed, dtypes=WIDE, extremes=False):
    with pm.Node(name="typed") as graph, np.errstate(all="ignore"):
        maker = _Maker(seed, dtypes, extremes)
        expected = {f"out{k}": maker.output(f"out{k}") for k in range(maker.pick([1, 2, 3]))}
    return TypedProgram(graph, maker.feeds, expected)


def typed_programs(dtypes=WIDE, extremes=False):
    """With `extremes`, floating-point arrays hold infinities and NaN too."""
    return st.integers(0, 2**32).map(lambda seed: typed_program(seed, dtypes, extremes))
