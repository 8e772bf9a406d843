"""Formulas at and just beside the structures that have recipes, drawn with awkward sizes and values."""

import numpy as np

import pmlang as pm
from tests.formulas import Maker

SMALL, MEDIUM, LONG = (1, 2, 3, 5, 8), (9, 12, 17, 31, 32, 33, 48, 67), (64, 70, 129, 200, 257)
FAMILIES = {}


class Draw(Maker):
    def __init__(self, seed):
        super().__init__()
        self.rng, self.choices = np.random.default_rng(seed), []

    def pick(self, *options):
        self.choices.append(at := int(self.rng.integers(len(options))))
        return options[at]

    def values(self, *shape, dtype="float32", rare=()):
        """Few distinct values, so that there are ties, and each of `rare` in one place."""
        values = self.rng.integers(-4, 5, shape)
        values = (values / 4 if np.dtype(dtype).kind == "f" else values).astype(dtype)
        for each in rare if values.dtype.kind == "f" else ():
            values.flat[self.pick(0, -1, self.rng.integers(values.size))] = each
        return self.given(values)[0]

    def oddities(self):
        return self.pick((), (), (np.nan,), (np.inf,), (-np.inf, np.inf))


def draw(family, seed):
    maker = Draw(seed)
    with pm.Node(name=family) as graph:
        FAMILIES[family](maker, pm.output("y"))
    return graph, maker.feeds


def family(formula):
    FAMILIES[formula.__name__] = formula
    return formula


@family
def attention(m, y):
    heads, rows, keys = m.pick(1, 2, 4), m.pick(*MEDIUM), m.pick(*MEDIUM, *LONG)
    depth, width, share = m.pick(3, 16, 20, 33), m.pick(1, 2, 7, 32, 40), m.pick(1, min(heads, 2))
    q, k = m.values(heads, rows, depth), m.values(heads // share, keys, depth, rare=m.pick((), (), (np.nan,)))
    v = m.values(heads // share, keys, width, rare=m.oddities())
    h, i, j, d, e = pm.indices(heads, rows, keys, depth, width)
    terms = m.pick(lambda a, b: a * b, lambda a, b: -pm.square(a - b))
    score = pm.sum([d], terms(q[h, i, d], k[h // share, j, d]))
    score = m.pick(
        lambda: score,
        lambda: pm.where(j < i, score, -np.inf),  # the first row has no key
        lambda: pm.where(j > keys - i, score, -np.inf),
        lambda: pm.where(pm.abs(i - j) < 4, score, -1e9),
        lambda: pm.where(m.values(heads, keys)[h, j] > 0.8, score, -np.inf),
        lambda: pm.tanh(score) * 30 + m.values(rows + keys, rare=m.oddities())[i - j + keys],
        lambda: pm.where(m.values(rows)[i] > 0, score * 4, -np.inf),
    )()
    top = pm.max([j], score)
    raised = pm.exp(score - top)
    total, value = pm.sum([j], raised), v[h // share, j, e]
    y[i, h, e] = m.pick(
        lambda: pm.sum([j], raised / total * value),
        lambda: pm.sum([j], raised * value) / total,
        lambda: pm.sum([j], raised * value) / (total + 1),
        lambda: pm.sum([j], raised * value) / total + top,
        lambda: pm.sum([j], raised * value) / pm.sum([j], raised * raised),
        lambda: pm.sum([j], raised / total * pm.where(j <= i, value, 0)),
        lambda: pm.sum([j], raised / pm.sum([i], raised) * value),
    )()


@family
def two_way(m, y):
    rows, width = m.pick((1031, 130), (3000, 47), (515, 256), (512, 512), (8200, 17))
    x, w = m.values(rows, width, rare=m.pick((), (), (np.nan,), (np.inf,))), m.values(width)
    i, j, k = pm.indices(rows, width, width)
    row = m.pick(
        lambda: pm.minimum(pm.sum([k], x[i, k] * w[k]), 3),  # exact, so that ties are ties
        lambda: pm.max([k], x[i, k] + w[k]),
        lambda: pm.sum([k], pm.exp(x[i, k] - pm.max([k], x[i, k]))) / width,
        lambda: pm.argmax([k], x[i, k] * w[k]) == j,
        lambda: pm.sum([k], x[i, k]) * m.values(7)[m.ids(7, rows)[0][i]],
        lambda: pm.sum([k], x[rows - 1 - i, k]),
    )()
    y[j] = m.pick(pm.sum, pm.sum, pm.max, pm.argmin)([i], x[i, j] * row) + w[j]


@family
def contraction(m, y):
    batch, rows, columns, terms = m.pick(1, 1, 3), m.pick(*MEDIUM, 130), m.pick(*MEDIUM), m.pick(*MEDIUM, 515)
    dtype = m.pick("float32", "float32", "float32", "float64", "int8", "int32", "int64", "uint8")
    n, i, j, k = pm.indices(batch, rows, columns, terms)

    def operand(index, extent):
        rare = m.oddities()
        return m.pick(
            lambda: m.values(batch, extent, terms, dtype=dtype, rare=rare)[n, index, k],
            lambda: m.values(terms, extent + 3, dtype=dtype, rare=rare)[terms - 1 - k, index + 3],
            lambda: m.values(terms, extent, dtype=dtype, rare=rare)[k, index],
            lambda: m.values(extent + terms, dtype=dtype, rare=rare)[index + k],
            lambda: m.values(5, terms, dtype=dtype, rare=rare)[m.ids(5, extent)[0][index], k],
        )()

    a, b = operand(i, rows), operand(j, columns)
    term = m.pick(
        lambda: a * b, lambda: a + b, lambda: pm.abs(a - b), lambda: pm.minimum(a, b), lambda: a == b,
        lambda: pm.where(k < i + j, a * b, 1),
    )()  # fmt: skip
    table = m.pick(pm.sum, pm.sum, pm.max, pm.min, pm.argmax)([k], term)
    outer = m.pick(None, None, pm.sum, pm.min, pm.argmax)
    if outer is None:
        y[n, j, i] = table
    else:
        y[n, i] = outer([j], table)


@family
def long_reduction(m, y):
    outer, length, inner = m.pick(1, 3, 13), m.pick(1000, 4099, 20001), m.pick(1, 1, 3, 8)
    dtype = m.pick("float32", "float32", "float64", "int8", "uint32", "int64", "bool")
    x = m.values(outer, length, inner, dtype=dtype, rare=m.oddities())
    a, k, b = pm.indices(outer, length, inner)
    term = m.pick(lambda: x[a, k, b], lambda: pm.where(k > length - 3 + a, x[a, k, b] * 1.0, -np.inf))()
    first, second = (m.pick(pm.sum, pm.max, pm.min, pm.argmax, pm.argmin) for _ in range(2))
    y[a, b] = first([k], term)
    pm.output("z")[a, b] = m.pick(lambda: second([k], term), lambda: second([k], term == pm.max([k], term)))()


@family
def scatter(m, y):
    count, slots, width = m.pick(50, 999, 20003), m.pick(1, 7, 300), m.pick(1, 3, 4)
    dtype = m.pick("float32", "float32", "int8", "int32", "int64")
    x, base = m.values(count, width, dtype=dtype, rare=m.oddities()), m.values(slots, width, dtype=dtype)
    ids, (i, j, s) = m.ids(slots, count)[0], pm.indices(count, width, slots)
    y[s, j] = base[s, j]
    place = m.pick(lambda: ids[i], lambda: i % slots, lambda: i * slots // count)()
    value = m.pick(lambda: x[i, j], lambda: x[i, j] + y[place, j], lambda: pm.max([j], x[i, j]) + x[i, j])()
    m.pick(pm.scatter_add, pm.scatter_add, lambda y, at, value: y.__setitem__(tuple(at), value))(
        y, [place, j], value
    )
    pm.output("z")[s, j] = y[s, j] - base[s, j]


@family
def overwriting(m, y):
    size = m.pick(9, 12, 33, 64)
    x, (i, j, k) = m.values(size, size), pm.indices(size, size, size)
    inner, half = pm.index(1, size - 2), pm.index(0, size // 2 - 1)
    y[i, j] = x[i, j]
    for _ in range(3):
        subscripts, value = m.pick(
            lambda: ((inner, j), y[inner - 1, j] - y[inner + 1, j]),
            lambda: ((i, j), y[j, i]),
            lambda: ((i, i), pm.max([k], y[i, k])),
            lambda: ((2 * half, j), pm.sum([k], x[half, k] * y[k, j]) / 4),
            lambda: ((i, inner), x[inner, i]),
            lambda: ((half + inner // size, inner), x[half, inner] + 1),
            lambda: ((size - 1 - i, 0), y[i, 0]),
        )()
        y[subscripts] = value


@family
def convolution(m, y):
    batch, groups, channels, filters = m.pick(1, 2), m.pick(1, 2, 5), m.pick(1, 3, 8), m.pick(1, 2, 9, 16)
    height, width, window = m.pick(7, 10), m.pick(8, 13), m.pick(1, 2, 3)
    step, gap, pad = m.pick(1, 2, 3), m.pick(1, 2), m.pick(0, 1, 2)
    dtype, is_transposed = m.pick("float32", "float32", "int32"), m.pick(False, True)
    x = m.values(batch, groups * channels, height, width, dtype=dtype, rare=m.oddities())
    weights = m.rng.integers(-3, 4, (groups * filters, channels, window, window)).astype(dtype)
    w = pm.state(init_value=weights) if m.pick(True, False) else m.given(weights)[0]
    reach = gap * (window - 1) + 1
    sizes = [
        (each - 1) * step + reach - pad if is_transposed else (each + 2 * pad - reach) // step + 1
        for each in (height, width)
    ]
    n, o, u, v, c, r, s = pm.indices(batch, groups * filters, *sizes, channels, window, window)
    if is_transposed:
        down, across = u + pad - r * gap, v + pad - s * gap
        inside, down, across = (down % step == 0) & (across % step == 0), down // step, across // step
    else:
        inside, down, across = True, u * step + r * gap - pad, v * step + s * gap - pad
    inside = inside & (down >= 0) & (down < height) & (across >= 0) & (across < width)
    pixel = x[n, o // filters * channels + c, down, across]
    term = m.pick(
        lambda: pm.where(inside, pixel, 0) * w[o, c, r, s], lambda: pm.where(inside, pixel * w[o, c, r, s], 0)
    )
    y[n, o, u, v] = pm.sum([c, r, s], term())
